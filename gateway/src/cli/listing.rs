//! `ls`, `kill` and `rm`.

use std::time::Duration;

use clap::Args;
use futures_util::{StreamExt, stream};
use indicatif::{HumanBytes, HumanDuration};
use isoexec_protocol::{Inspection, Provenance, Result, Selector, Status, Time, Uuid, call};
use serde::Serialize;
use tokio::time::timeout;

use super::finder::{all_ids, resolve};
use super::labels::{SelectorFlags, shown};
use super::output::{Output, printable, table};
use super::sessions::{idle_seconds, resident_bytes, status_name};
use crate::api::Timestamp;
use crate::service::Sessions;
use crate::supervisors::Process;

/// A supervisor that takes longer to say its status is listed as not answering.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// A session whose files take longer to measure is listed without its usage.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How many supervisors are asked at once. Measuring takes CPU, and the sessions need that too.
const STATUS_WIDTH: usize = 64;
const USAGE_WIDTH: usize = 8;

#[derive(Default, Serialize)]
struct Row {
    session_id: Uuid,
    /// `active`, `dead`, `retained` or `unresponsive`.
    status: &'static str,
    /// Whether a run or a transfer is under way.
    busy: bool,
    image: Option<String>,
    workspace: Option<String>,
    #[serde(flatten)]
    provenance: Provenance,
    supervisor_pid: Option<u32>,
    created_at: Option<Timestamp>,
    idle_seconds: Option<u64>,
    expires_at: Option<Timestamp>,
    cpu_ms: Option<u64>,
    resident_bytes: Option<u64>,
    upper_bytes: Option<u64>,
}

impl Row {
    /// What holds of a session whether or not it lives.
    fn of(Status { id, spec, created_at, provenance, .. }: &Status, status: &'static str) -> Self {
        Self {
            session_id: *id,
            status,
            image: spec.shape.stored().map(|image| image.name.clone()),
            workspace: spec.workspaces.first().map(|first| first.path.display().to_string()),
            provenance: provenance.clone(),
            created_at: Some(Timestamp(*created_at)),
            ..Self::default()
        }
    }

    /// `None` for a spare.
    async fn fetch(sessions: &Sessions, id: Uuid) -> Option<Self> {
        let Ok(Ok(link)) = timeout(STATUS_TIMEOUT, sessions.link(id)).await else {
            return Self::unanswered(sessions, id);
        };
        let status = link.ask(call::status()).await.ok()?;
        Some(Self {
            busy: status.idle_since.is_none(),
            supervisor_pid: Some(status.supervisor_pid),
            idle_seconds: Some(idle_seconds(&status)),
            ..Self::of(&status, status_name(&status))
        })
    }

    fn unanswered(sessions: &Sessions, session_id: Uuid) -> Option<Self> {
        if let Ok(process) = sessions.runtime_dir.connect(session_id).and_then(Process::behind) {
            let supervisor_pid = Some(process.pid);
            return Some(Self { session_id, status: "unresponsive", supervisor_pid, ..Self::default() });
        }
        let Some(record) = sessions.retained(session_id).ok().flatten() else {
            let has_socket = sessions.runtime_dir.socket(session_id).exists();
            return has_socket.then(|| Self { session_id, status: "dead", ..Self::default() });
        };
        let status = if record.death.is_some() || record.closed_at.is_none() { "dead" } else { "retained" };
        Some(Self { expires_at: record.expires_at().map(Timestamp), ..Self::of(&record.status(), status) })
    }

    async fn add_usage(&mut self, sessions: &Sessions) {
        let ask = async { sessions.link(self.session_id).await?.ask(call::inspect()).await };
        if let Ok(Ok(Inspection { cpu_ms, processes, upper_bytes, .. })) = timeout(USAGE_TIMEOUT, ask).await {
            self.cpu_ms = Some(cpu_ms);
            self.resident_bytes = Some(resident_bytes(&processes));
            self.upper_bytes = Some(upper_bytes);
        }
    }

    fn cells(&self) -> [String; 9] {
        let ago = |time| format!("{:#}", HumanDuration(time));
        let bytes = |count: Option<u64>| count.map(|count| HumanBytes(count).to_string());
        let status = match (self.status, self.idle_seconds) {
            ("active", _) if self.busy => "busy".into(),
            ("active", Some(idle)) => format!("idle {}", ago(Duration::from_secs(idle))),
            (other, _) => match self.expires_at {
                Some(at) => format!("{other} for {}", ago(at.0.since(Time::now()))),
                None => other.into(),
            },
        };
        let cells = [
            Some(self.session_id.to_string()),
            Some(status),
            self.created_at.map(|at| ago(Time::now().since(at.0))),
            self.cpu_ms.map(|ms| format!("{:.1}s", Duration::from_millis(ms).as_secs_f64())),
            bytes(self.resident_bytes),
            bytes(self.upper_bytes),
            self.image.clone(),
            self.workspace.clone(),
            Some(shown(&self.provenance.labels)).filter(|labels| !labels.is_empty()),
        ];
        cells.map(|cell| cell.unwrap_or("-".into()))
    }
}

/// Oldest first.
async fn rows(sessions: &Sessions, selectors: &[Selector]) -> Result<Vec<Row>> {
    let rows = stream::iter(all_ids(sessions)?).map(|id| Row::fetch(sessions, id));
    let rows = rows.buffer_unordered(STATUS_WIDTH).collect::<Vec<_>>().await.into_iter().flatten();
    let mut rows: Vec<_> = rows.collect();
    let is_silent = |row: &&Row| row.status == "unresponsive" && !selectors.is_empty();
    for Row { session_id, .. } in rows.iter().filter(is_silent) {
        eprintln!("isoexec: warning: session {session_id} does not answer, so its labels are unknown");
    }
    rows.retain(|row| row.provenance.matches(selectors));
    rows.sort_by_key(|row| row.created_at.map(|at| at.0));
    Ok(rows)
}

#[derive(Args)]
pub struct ListFlags {
    #[command(flatten)]
    selectors: SelectorFlags,
    /// Print only the ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

pub async fn list(sessions: &Sessions, flags: ListFlags, output: Output) -> Result<()> {
    let mut rows = rows(sessions, &flags.selectors.label).await?;
    if flags.quiet {
        return super::output::print(
            rows.iter().map(|row| format!("{}\n", row.session_id)).collect::<String>(),
        );
    }
    let answering = rows.iter_mut().filter(|row| row.idle_seconds.is_some());
    stream::iter(answering).for_each_concurrent(USAGE_WIDTH, |row| row.add_usage(sessions)).await;
    let titles = ["ID", "STATUS", "AGE", "CPU", "MEMORY", "DISK", "IMAGE", "WORKSPACE", "LABELS"];
    output.show(&rows, || table([titles.map(String::from)].into_iter().chain(rows.iter().map(Row::cells))))
}

#[derive(Args)]
pub struct EndFlags {
    #[arg(value_name = "ID", required_unless_present = "label", conflicts_with = "label")]
    ids: Vec<String>,
    #[command(flatten)]
    selectors: SelectorFlags,
}

/// Ends every session that it can, and fails if there was one that it could not find or end.
pub async fn end(sessions: &Sessions, EndFlags { ids, selectors }: EndFlags, purge: bool) -> Result<()> {
    let (mut found, mut failures) = (Vec::new(), Vec::new());
    for prefix in &ids {
        match resolve(sessions, prefix).await {
            Ok(id) => found.push(id),
            Err(failure) => failures.push(failure),
        }
    }
    if ids.is_empty() {
        let rows = rows(sessions, &selectors.label).await?.into_iter();
        found.extend(rows.filter(|row| purge || row.status != "retained").map(|row| row.session_id));
    }
    match sessions.delete_all(&found, purge).await {
        Ok(()) if ids.is_empty() || (!failures.is_empty() && !found.is_empty()) => {
            eprintln!("isoexec: {} {} session(s)", if purge { "removed" } else { "ended" }, found.len());
        }
        result => failures.extend(result.err()),
    }
    let last = failures.pop();
    failures.iter().for_each(|failure| eprintln!("isoexec: {}", printable(&failure.message)));
    last.map_or(Ok(()), Err)
}
