//! Rebuilding the table from sockets and records.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use isoexec_protocol::{Context, Kind, Record, Records, Reply, Request, Result, Status, Uuid};
use tokio::time::{sleep, timeout};

use super::{Entry, PATIENCE, Sessions, unknown};
use crate::supervisors::{Link, Process, mark_lost};

const SWEEP_PAUSE: Duration = Duration::from_secs(10);

impl Sessions {
    /// Adopts the supervisors that are running, and takes stock of the records of those that are not.
    pub async fn recover(self: &Arc<Self>) -> Result<()> {
        self.adopt_strangers().await?;
        self.take_stock(&mut HashSet::new())
    }

    /// Finds the records of sessions that ended unwatched, such as the command line's forks. Never returns.
    pub(super) async fn sweep(self: &Arc<Self>) {
        let mut settled = HashSet::new();
        loop {
            sleep(SWEEP_PAUSE).await;
            // A shortage that fails this sweep may spare the next.
            let _ = self.take_stock(&mut settled);
        }
    }

    /// Starts or resumes the retention of each record that is not watched or `settled` already.
    fn take_stock(self: &Arc<Self>, settled: &mut HashSet<Uuid>) -> Result<()> {
        let Some(upper_root) = &self.host().upper_root else { return Ok(()) };
        let ids = HashSet::from_iter(Records::under(upper_root).ids().cannot("list the records")?);
        settled.retain(|id| ids.contains(id));
        for id in &ids - settled {
            if self.known(id).is_some() || self.launcher.is_watching(id) {
                continue;
            }
            let detail =
                self.launcher.take_last_words(id).unwrap_or("ended while no gateway was watching".into());
            match mark_lost(self.host(), id, &format!("its supervisor {detail}")) {
                Ok(None) => continue,
                Ok(Some(record)) => self.retain(record),
                Err(failure) => {
                    tracing::warn!(session_id = %id, error = failure.message, "leaving a record alone")
                }
            }
            settled.insert(id);
        }
        Ok(())
    }

    fn retain(self: &Arc<Self>, record: Record) {
        self.retention.schedule(&record);
        // Gateways may share an upper root, and each lists only its own.
        if record.death.is_some() && record.runtime_dir == self.host().runtime_dir.0 {
            let Record { id, spec, created_at, death, .. } = record;
            let status = Status {
                id,
                spec,
                supervisor_pid: 0,
                created_at,
                last_run_at: created_at,
                idle_since: None,
                stale: false,
                death,
            };
            self.enter(id, Some(status), None, None).gone.cancel();
        }
    }

    pub(super) async fn adopt_strangers(self: &Arc<Self>) -> Result<()> {
        let ids = self.host().runtime_dir.ids().cannot("list the sessions' sockets")?;
        let strangers = ids.into_iter().filter(|&id| !self.launcher.is_watching(id));
        stream::iter(strangers).for_each_concurrent(64, |id| async move { drop(self.adopt(id).await) }).await;
        Ok(())
    }

    /// Enters a supervisor that another gateway, or the command line, started.
    pub(super) async fn adopt(self: &Arc<Self>, id: Uuid) -> Result<Arc<Entry>> {
        let runtime_dir = &self.host().runtime_dir;
        let process = match runtime_dir.connect(id).and_then(Process::behind) {
            Ok(process) => process,
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                let _ = std::fs::remove_file(runtime_dir.socket(id));
                self.launcher.litter.notify_one();
                return Err(unknown(id));
            }
            Err(error) if Kind::of(&error) == Kind::Internal => return Err(unknown(id)),
            Err(error) => return Err(error).cannot("reach the session's supervisor"),
        };
        let ask = async { Link::connect(runtime_dir, id).await?.ask(&Request::Status).await };
        let status = match timeout(PATIENCE, ask).await {
            Ok(Ok(Reply::Status(status))) => Some(*status),
            Ok(Err(failure)) if failure.kind == Kind::NoSession => {
                // A spare, or one that is ending. That holds its record's lock for longer than its socket.
                if runtime_dir.connect(id).is_err() {
                    let _ = timeout(PATIENCE, process.ended()).await;
                }
                return Err(unknown(id));
            }
            // It hangs, or speaks a later version. It can still be listed and deleted.
            _ => None,
        };
        if self.launcher.is_watching(id) {
            return self.known(id).ok_or_else(|| unknown(id));
        }
        tracing::info!(session_id = %id, supervisor_pid = process.pid, "session adopted");
        let supervisor = self.launcher.watch(id, process, true);
        Ok(self.enter(id, status, Some(supervisor), self.places.clone().try_acquire_owned().ok()))
    }
}
