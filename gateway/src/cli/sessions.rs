//! `ls`, `inspect`, `logs`, `kill` and `rm`.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use indicatif::{HumanBytes, HumanDuration};
use isoexec_protocol::{Inspection, Kind, LogSpan, Process, Result, RunState, Status, Time, Uuid, call};
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;

use super::finder::{all_ids, by_prefix, resolve};
use super::output::{Output, print, printable, table};
use crate::api::{RunStatus, SessionSettings, Timestamp};
use crate::service::Sessions;
use crate::supervisors;

/// A supervisor that takes longer to say its status is listed as not answering.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default, Serialize)]
struct Row {
    session_id: Uuid,
    /// `active`, `dead`, `retained` or `unresponsive`.
    status: &'static str,
    workspace: Option<String>,
    supervisor_pid: Option<u32>,
    created_at: Option<Timestamp>,
    idle_seconds: Option<u64>,
    expires_at: Option<Timestamp>,
}

fn idle_seconds(status: &Status) -> u64 {
    status.idle_since.map_or(0, |since| Time::now().since(since).as_secs())
}

fn status_name(status: &Status) -> &'static str {
    if status.death.is_some() { "dead" } else { "active" }
}

/// `None` for a spare.
async fn row(sessions: &Sessions, session_id: Uuid) -> Option<Row> {
    let workspace =
        |spec: &isoexec_protocol::Spec| spec.workspaces.first().map(|first| first.path.display().to_string());
    let Ok(Ok(link)) = timeout(STATUS_TIMEOUT, sessions.link(session_id)).await else {
        let process = sessions.runtime_dir.connect(session_id).and_then(supervisors::Process::behind);
        return Some(match (process, sessions.retained(session_id).ok().flatten()) {
            (Ok(process), _) => Row {
                session_id,
                status: "unresponsive",
                supervisor_pid: Some(process.pid),
                ..Row::default()
            },
            (_, None) => sessions.runtime_dir.socket(session_id).exists().then(|| Row {
                session_id,
                status: "dead",
                ..Row::default()
            })?,
            (_, Some(record)) => Row {
                session_id,
                status: if record.death.is_some() || record.closed_at.is_none() {
                    "dead"
                } else {
                    "retained"
                },
                workspace: workspace(record.spec()),
                created_at: Some(Timestamp(record.created_at)),
                expires_at: record.expires_at().map(Timestamp),
                ..Row::default()
            },
        });
    };
    let status = link.ask(call::status()).await.ok()?;
    Some(Row {
        session_id,
        status: status_name(&status),
        workspace: workspace(&status.spec),
        supervisor_pid: Some(status.supervisor_pid),
        created_at: Some(Timestamp(status.created_at)),
        idle_seconds: Some(idle_seconds(&status)),
        expires_at: None,
    })
}

pub async fn list(sessions: &Sessions, output: Output) -> Result<()> {
    let rows = stream::iter(all_ids(sessions)?).map(|id| row(sessions, id)).buffer_unordered(64);
    let mut rows: Vec<_> = rows.collect::<Vec<_>>().await.into_iter().flatten().collect();
    rows.sort_by_key(|row| row.created_at.map(|at| at.0));
    output.show(&rows, || {
        let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
        let cells = rows.iter().map(|row| {
            [
                row.session_id.to_string(),
                row.status.into(),
                or_dash(row.supervisor_pid.map(|pid| pid.to_string())),
                or_dash(row.created_at.map(|at| format!("{:#}", HumanDuration(Time::now().since(at.0))))),
                or_dash(
                    row.idle_seconds.map(|idle| format!("{:#}", HumanDuration(Duration::from_secs(idle)))),
                ),
                or_dash(row.workspace.clone()),
            ]
        });
        table(
            [["ID", "STATUS", "PID", "AGE", "IDLE", "WORKSPACE"].map(String::from)].into_iter().chain(cells),
        )
    })
}

async fn inspection(sessions: &Sessions, prefix: &str) -> Result<Inspection> {
    sessions.link_or_retained(resolve(sessions, prefix).await?).await?.ask(call::inspect()).await
}

pub async fn inspect(sessions: &Sessions, prefix: &str, output: Output) -> Result<()> {
    let Inspection { status, processes, queue, upper_bytes, runs, cpu_ms, .. } =
        inspection(sessions, prefix).await?;
    let spec = SessionSettings::from(&status);
    let is_live = sessions.runtime_dir.socket(status.id).exists();
    let state = if is_live || status.death.is_some() { status_name(&status) } else { "retained" };
    let resident_bytes: u64 = processes.iter().map(|process| process.resident_bytes).sum();
    let json = json!({
        "session_id": status.id,
        "status": state,
        "reason": status.death.as_ref().map(|death| death.reason),
        "detail": status.death.as_ref().map(|death| &death.detail),
        "stale": status.stale,
        "spec": spec,
        "supervisor_pid": is_live.then_some(status.supervisor_pid),
        "created_at": Timestamp(status.created_at),
        "idle_seconds": idle_seconds(&status),
        "upper_bytes": upper_bytes,
        "usage": {"runs": runs, "cpu_ms": cpu_ms, "resident_bytes": resident_bytes},
        "processes": processes,
        "queue": queue.iter().map(|run| RunStatus::new(status.id, *run)).collect::<Vec<_>>(),
    });
    output.show(&json, || {
        let facts = [
            ("session_id", status.id.to_string()),
            ("status", status.death.as_ref().map_or(state.into(), |death| format!("dead: {}", death.detail))),
            ("stale", status.stale.to_string()),
            ("supervisor_pid", json["supervisor_pid"].to_string()),
            ("created_at", Timestamp(status.created_at).to_string()),
            ("idle", format!("{} s", idle_seconds(&status))),
            ("upper", HumanBytes(upper_bytes).to_string()),
            ("usage", format!("{runs} runs, {cpu_ms} ms of CPU, {} resident", HumanBytes(resident_bytes))),
            ("spec", json["spec"].to_string()),
        ];
        let queue = queue.iter().map(|run| {
            let state = if run.state == RunState::Queued {
                "queued"
            } else if run.background {
                "background"
            } else {
                "running"
            };
            [format!("  {}", run.id), state.into(), Timestamp(run.started_at).to_string()]
        });
        let mut tree = Vec::new();
        add_children(&processes, 1, 1, &mut tree);
        format!(
            "{}\nprocesses\n{}\nqueue\n{}",
            table(facts.map(|(name, value)| [name.into(), value])),
            table(tree),
            table(queue)
        )
    })
}

fn add_children(processes: &[Process], parent: u32, depth: usize, rows: &mut Vec<[String; 4]>) {
    for process in processes.iter().filter(|process| process.parent == parent && depth <= processes.len()) {
        let command = format!("{}{}", "  ".repeat((depth - 1).min(40)), process.command);
        rows.push([
            format!("  {}", process.pid),
            process.state.into(),
            HumanBytes(process.resident_bytes).to_string(),
            command,
        ]);
        add_children(processes, process.pid, depth + 1, rows);
    }
}

pub async fn logs(sessions: &Sessions, prefix: &str, run: Option<&str>, output: Output) -> Result<()> {
    let Some(run) = run else { return show_session_log(inspection(sessions, prefix).await?, output) };
    let mut link = sessions.link(resolve(sessions, prefix).await?).await?;
    let id = by_prefix("run", run, link.call(call::list_runs()).await?.iter().map(|run| run.id))?;
    // A log is its first part and its last, with a gap if it grew too long.
    let mut cursor = 0;
    for _ in 0..2 {
        let LogSpan { next_cursor, skipped } =
            link.call(call::read_log(id, cursor, std::time::Duration::ZERO)).await?;
        cursor = next_cursor;
        if skipped > 0 {
            eprintln!("isoexec: {skipped} bytes of the log were dropped here");
        }
        while let Some(bytes) = link.data().await? {
            print(bytes)?;
        }
    }
    Ok(())
}

fn show_session_log(Inspection { events, failures, .. }: Inspection, output: Output) -> Result<()> {
    let mut lines: Vec<_> = events.into_iter().map(|(at, text)| (at, "info", text)).collect();
    lines.extend(failures.into_iter().map(|(at, text)| (at, "warn", text)));
    lines.sort_by_key(|(at, ..)| *at);
    let json: Vec<_> = lines
        .iter()
        .map(|(at, level, text)| json!({"at": Timestamp(*at), "level": level, "event": text}))
        .collect();
    output.show(&json, || {
        lines.iter().map(|(at, _, text)| format!("{}  {}\n", Timestamp(*at), printable(text))).collect()
    })
}

pub async fn end(sessions: &Sessions, prefix: &str, purge: bool) -> Result<()> {
    let id = resolve(sessions, prefix).await?;
    match sessions.delete(id, purge).await {
        // A retained session is listed, so ending it again is no mistake.
        Err(failure) if failure.kind == Kind::NoSession && sessions.retained(id)?.is_some() => Ok(()),
        ended => ended,
    }
}
