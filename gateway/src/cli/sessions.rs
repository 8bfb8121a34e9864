//! `inspect` and `logs`.

use indicatif::HumanBytes;
use isoexec_protocol::{Inspection, LogSpan, Process, Result, RunState, Status, Time, call};
use serde_json::json;

use super::finder::{by_prefix, resolve};
use super::labels::shown;
use super::output::{Output, print, printable, table};
use crate::api::{RunStatus, SessionSettings, Timestamp};
use crate::service::Sessions;

pub fn idle_seconds(status: &Status) -> u64 {
    status.idle_since.map_or(0, |since| Time::now().since(since).as_secs())
}

pub fn status_name(status: &Status) -> &'static str {
    if status.death.is_some() { "dead" } else { "active" }
}

pub fn resident_bytes(processes: &[Process]) -> u64 {
    processes.iter().map(|process| process.resident_bytes).sum()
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
    let resident_bytes = resident_bytes(&processes);
    let json = json!({
        "session_id": status.id,
        "status": state,
        "reason": status.death.as_ref().map(|death| death.reason),
        "detail": status.death.as_ref().map(|death| &death.detail),
        "labels": status.provenance.labels,
        "parent_id": status.provenance.parent_id,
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
            ("labels", shown(&status.provenance.labels)),
            ("parent_id", status.provenance.parent_id.map(|id| id.to_string()).unwrap_or_default()),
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
