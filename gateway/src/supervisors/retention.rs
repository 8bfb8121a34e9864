//! Closed sessions: keeping their records until their retention ends, and clearing up after crashes.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use isoexec_protocol::{Context, Death, DeathReason, Host, Kind, Result, Time, Uuid, call};
use isoexec_supervisor::record::{Record, Records};
use rustix::fs::{FlockOperation, flock};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::launcher::Launcher;
use crate::lock;
use crate::metrics::Metrics;

const RETRY_AFTER: Duration = Duration::from_secs(5);
/// For a crashed supervisor's processes to go, and for more crashes to be cleared up in one pass.
const LITTER_DELAY: Duration = Duration::from_millis(100);

/// The record of a session that is closed, or of this runtime directory. Gateways may share an upper root.
pub fn load_record(host: &Host, id: Uuid) -> Result<Option<Record>> {
    let is_ours = |record: &Record| record.closed_at.is_some() || record.runtime_dir == host.runtime_dir.0;
    Ok(load_any(host, id)?.filter(is_ours))
}

fn load_any(host: &Host, id: Uuid) -> Result<Option<Record>> {
    let Some(upper_root) = &host.upper_root else { return Ok(None) };
    Records::under(upper_root).load(id).cannot(format_args!("read the record of session {id}"))
}

/// Starts the retention of a session whose supervisor went without doing so. Leaves one that still lives.
pub fn mark_lost(host: &Host, id: Uuid, detail: &str) -> Result<Option<Record>> {
    let Some((upper_root, record)) = host.upper_root.as_ref().zip(load_any(host, id)?) else {
        return Ok(None);
    };
    if record.closed_at.is_some() {
        return Ok(Some(record));
    }
    let records = Records::under(upper_root);
    let held = records.lock_file(id).cannot("open a record's lock")?;
    let Ok(Some(mut record)) =
        flock(&held, FlockOperation::NonBlockingLockExclusive).map_or(Ok(None), |()| records.load(id))
    else {
        return Ok(None);
    };
    record.closed_at.get_or_insert(Time::now());
    record.death = Some(Death { reason: DeathReason::SupervisorLost, detail: detail.into() });
    // On a full disk the old record stands, and the next gateway starts the retention anew.
    if let Err(error) = records.save(&record, false) {
        tracing::warn!(session_id = %id, %error, "cannot record that a supervisor was lost");
    }
    Ok(Some(record))
}

pub struct Retention {
    launcher: Arc<Launcher>,
    metrics: Arc<Metrics>,
    due: Mutex<BTreeSet<(Time, Uuid)>>,
    added: Notify,
}

impl Retention {
    pub fn new(launcher: Arc<Launcher>, metrics: Arc<Metrics>) -> Self {
        Self { launcher, metrics, due: Mutex::default(), added: Notify::new() }
    }

    pub fn schedule(&self, record: &Record) {
        self.edit(|due| due.extend(record.expires_at().map(|at| (at, record.id))));
        self.added.notify_one();
    }

    fn edit<T>(&self, change: impl FnOnce(&mut BTreeSet<(Time, Uuid)>) -> T) -> T {
        let mut due = lock(&self.due);
        let result = change(&mut due);
        self.metrics.retained.set(due.len().try_into().unwrap_or(0));
        result
    }

    /// Drops a closed session's uppers now.
    pub async fn purge(&self, id: Uuid) -> Result<()> {
        self.launcher.retained(id).await?.ask(call::delete(true)).await?;
        self.edit(|due| due.retain(|(_, other)| *other != id));
        Ok(())
    }

    /// Purges each session when its time comes, and tells `expired`. Never returns.
    pub async fn expire(&self, expired: impl Fn(Uuid)) {
        loop {
            let next = lock(&self.due).first().copied();
            match next.map(|(at, id)| (at.since(Time::now()), at, id)) {
                None => self.added.notified().await,
                Some((wait, ..)) if !wait.is_zero() => {
                    timeout(wait, self.added.notified()).await.unwrap_or_default()
                }
                Some((_, at, id)) => {
                    self.edit(|due| due.remove(&(at, id)));
                    match self.purge(id).await {
                        Err(failure) if failure.kind != Kind::NoSession => {
                            tracing::warn!(session_id = %id, error = failure.message, "cannot remove an expired upper");
                            self.edit(|due| due.insert((Time::now().after(RETRY_AFTER), id)));
                        }
                        _ => expired(id),
                    }
                }
            }
        }
    }

    /// Collects at the start and after every crash or logged failure. Never returns.
    pub async fn collect(&self) {
        loop {
            if let Err(failure) = self.launcher.collect().await {
                tracing::warn!(error = failure.message, "cannot collect what crashes left");
                sleep(RETRY_AFTER).await;
                continue;
            }
            self.launcher.litter.notified().await;
            sleep(LITTER_DELAY).await;
        }
    }
}
