//! Rebuilding the table from sockets and records.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use isoexec_protocol::{Context, Kind, Result, Uuid, call, ids_in};
use isoexec_supervisor::record::{Record, Records};
use tokio::time::{sleep, timeout};

use super::{Entry, Table};
use crate::supervisors::link::Link;
use crate::supervisors::peer::{Peer, unknown};
use crate::supervisors::process::Process;
use crate::supervisors::retention::mark_lost;

/// For a supervisor to say its status, or to exit if it has none any more.
const ADOPT_TIMEOUT: Duration = Duration::from_secs(2);
const SWEEP_PAUSE: Duration = Duration::from_secs(10);

impl Table {
    /// Adopts the supervisors that are running, and takes stock of the records of those that are not.
    pub async fn recover(self: &Arc<Self>) -> Result<()> {
        self.clone().adopt_strangers().await?;
        self.take_stock(&mut HashSet::new())
    }

    /// Finds the records of sessions that ended unwatched, such as the command line's forks. Never returns.
    pub(super) async fn sweep(self: &Arc<Self>) {
        let mut settled = HashSet::new();
        loop {
            sleep(SWEEP_PAUSE).await;
            // A shortage that fails this sweep may spare the next.
            if let Err(failure) = self.take_stock(&mut settled) {
                tracing::debug!(error = failure.message, "cannot take stock of the records");
            }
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

    /// Logs the failures of supervisors that ended unwatched.
    fn relay_orphaned_failures(&self) -> Result<()> {
        let runtime_dir = &self.host().runtime_dir;
        for id in ids_in(&runtime_dir.sessions(), ".log").cannot("list the supervisors' logs")? {
            if !self.launcher.is_watching(id) && !runtime_dir.socket(id).exists() {
                self.launcher.relay_failures(id);
            }
        }
        Ok(())
    }

    fn retain(self: &Arc<Self>, record: Record) {
        self.retention.schedule(&record);
        // Gateways may share an upper root, and each lists only its own.
        if record.death.is_some() && record.runtime_dir == self.host().runtime_dir.0 {
            self.enter(record.id, Some(record.status()), None, None).settle();
        }
    }

    pub(super) async fn adopt_strangers(self: Arc<Self>) -> Result<()> {
        self.relay_orphaned_failures()?;
        let ids = self.host().runtime_dir.ids().cannot("list the sessions' sockets")?;
        let strangers = ids.into_iter().filter(|&id| !self.launcher.is_watching(id));
        stream::iter(strangers)
            .for_each_concurrent(64, async |id| {
                // A stranger that cannot be adopted now is tried again when it is asked for.
                self.adopt(id).await.ok();
            })
            .await;
        Ok(())
    }

    /// Enters a supervisor that another gateway, or the command line, started.
    pub(super) async fn adopt(self: &Arc<Self>, id: Uuid) -> Result<Arc<Entry>> {
        let runtime_dir = &self.host().runtime_dir;
        let process = match runtime_dir.connect(id).and_then(Process::behind) {
            Ok(process) => process,
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                if std::fs::remove_file(runtime_dir.socket(id)).is_ok() {
                    self.launcher.litter.notify_one();
                }
                return Err(unknown(id));
            }
            Err(error) if Kind::of(&error) == Kind::Internal => return Err(unknown(id)),
            Err(error) => return Err(error).cannot("reach the session's supervisor"),
        };
        let ask = async {
            Link::to(Peer::unwatched(self.launcher.runtime_dir.clone(), id)).await?.ask(call::status()).await
        };
        let status = match timeout(ADOPT_TIMEOUT, ask).await {
            Ok(Ok(status)) => Some(status),
            Ok(Err(failure)) if matches!(failure.kind, Kind::NoSession | Kind::Dead) => {
                // This is a spare, or a supervisor that is ending, which holds its record's lock for longer than its socket.
                if runtime_dir.connect(id).is_err() {
                    timeout(ADOPT_TIMEOUT, process.ended()).await.ok();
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
