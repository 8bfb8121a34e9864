//! `ls`, `inspect`, `logs`, `kill` and `rm`.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use indicatif::{HumanBytes, HumanDuration};
use isoexec_protocol::{
    Context, Inspection, Kind, Process, Reply, Request, Result, Role, RunRequest, RunState, Status, Time,
    Uuid,
};
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;

use super::finder::{Finder, by_prefix};
use super::output::{Output, print, printable, table};
use crate::api::{RunStatus, SessionSettings, Timestamp};
use crate::supervisors::{self, Link, unexpected};

/// A supervisor that takes longer to say its status is listed as not answering.
const PATIENCE: Duration = Duration::from_secs(2);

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
async fn row(finder: &Finder, session_id: Uuid) -> Option<Row> {
    let workspace =
        |spec: &isoexec_protocol::Spec| spec.workspaces.first().map(|first| first.path.display().to_string());
    let Ok(Ok(mut link)) = timeout(PATIENCE, Link::connect(&finder.runtime_dir, session_id)).await else {
        let process = finder.runtime_dir.connect(session_id).and_then(supervisors::Process::behind);
        return Some(match (process, finder.record(session_id).ok().flatten()) {
            (Ok(process), _) => Row {
                session_id,
                status: "unresponsive",
                supervisor_pid: Some(process.pid),
                ..Row::default()
            },
            (_, None) => finder.runtime_dir.socket(session_id).exists().then(|| Row {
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
                workspace: workspace(&record.spec),
                created_at: Some(Timestamp(record.created_at)),
                expires_at: record.expires_at().map(Timestamp),
                ..Row::default()
            },
        });
    };
    let status = link.status().await.ok()?;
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

pub async fn list(finder: &Finder, output: Output) -> Result<()> {
    let rows = stream::iter(finder.ids()?).map(|id| row(finder, id)).buffer_unordered(64);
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

async fn inspection(finder: &Finder, prefix: &str) -> Result<Inspection> {
    match finder.link_or_retained(finder.resolve(prefix).await?).await?.ask(&Request::Inspect).await? {
        Reply::Inspection(inspection) => Ok(*inspection),
        other => Err(unexpected(&other)),
    }
}

pub async fn inspect(finder: &Finder, prefix: &str, output: Output) -> Result<()> {
    let Inspection { status, processes, queue, upper_bytes, runs, cpu_ms, .. } =
        inspection(finder, prefix).await?;
    let (spec, is_live) =
        (SessionSettings::from(&status.spec), finder.runtime_dir.socket(status.id).exists());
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

pub async fn logs(finder: &Finder, prefix: &str, run: Option<&str>, output: Output) -> Result<()> {
    let Some(run) = run else {
        let events = inspection(finder, prefix).await?.events;
        let json: Vec<_> =
            events.iter().map(|(at, event)| json!({"at": Timestamp(*at), "event": event})).collect();
        return output.show(&json, || {
            events.iter().map(|(at, event)| format!("{}  {}\n", Timestamp(*at), printable(event))).collect()
        });
    };
    let mut link = finder.link(prefix).await?;
    let id = match link.call(&Request::Run(RunRequest::List)).await? {
        Reply::Runs(runs) => by_prefix("run", run, runs.iter().map(|run| run.id))?,
        other => return Err(unexpected(&other)),
    };
    // A log is its first part and its last, with a gap if it grew too long.
    let mut cursor = 0;
    for _ in 0..2 {
        match link.call(&Request::Run(RunRequest::Log { id, cursor })).await? {
            Reply::Log { next_cursor, skipped } => {
                cursor = next_cursor;
                (skipped > 0).then(|| eprintln!("isoexec: {skipped} bytes of the log were dropped here"));
            }
            other => return Err(unexpected(&other)),
        }
        while let Some(bytes) = link.data().await? {
            print(bytes)?;
        }
    }
    Ok(())
}

/// Ends a session as DELETE does, whatever state its supervisor is in.
pub async fn end(finder: &Finder, prefix: &str, purge: bool) -> Result<()> {
    let (id, runtime_dir) = (finder.resolve(prefix).await?, &finder.runtime_dir);
    let process = runtime_dir.connect(id).and_then(supervisors::Process::behind);
    if async { Link::connect(runtime_dir, id).await?.ask(&Request::Delete { purge }).await }.await.is_ok() {
        return Ok(());
    }
    // With its socket gone first, a gateway takes the end for a delete and not for a crash.
    let had_socket = std::fs::remove_file(runtime_dir.socket(id)).is_ok();
    if let Ok(process) = process {
        process.kill();
        timeout(Duration::from_secs(30), process.ended()).await.cannot("end the supervisor")?;
    }
    if finder.record(id)?.is_some() {
        finder.launcher()?.helper(id, Role::Retained).await?.ask(&Request::Delete { purge }).await?;
    } else if !had_socket {
        return Err(Kind::NoSession.because(format!("no session {id}")));
    }
    match finder.launcher() {
        Ok(launcher) if had_socket => launcher.helper(Uuid::nil(), Role::Collect).await.map(drop),
        _ => Ok(()),
    }
}
