//! The gateway's table of sessions. It is a cache: the sockets and the records are the truth.

mod adopt;
mod create;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use isoexec_protocol::{
    AsyncChannel, Death, DeathReason, Failure, Host, Kind, Reply, Request, Result, Role, Shape, Status, Time,
    Uuid,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::launcher::Supervisor;
use super::link::Peer;
use super::retention::Retention;
use super::spares::Spares;
use super::{Launcher, Link, load_record, lock, mark_lost};
use crate::metrics::Metrics;

const MAX_IDLE_CONNECTIONS: usize = 2;
/// A list waits this long for fresh news, and otherwise tells what was last known.
const LIST_PATIENCE: Duration = Duration::from_millis(250);
/// For one supervisor to say something about itself, which takes it microseconds.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Sessions {
    launcher: Arc<Launcher>,
    spares: Arc<Spares>,
    retention: Retention,
    metrics: Arc<Metrics>,
    entries: Mutex<HashMap<Uuid, Arc<Entry>>>,
    places: Arc<Semaphore>,
    max_sessions: usize,
}

pub struct Entry {
    id: Uuid,
    seen: Mutex<Seen>,
    /// `None` for a session that was found dead.
    supervisor: Option<Arc<Supervisor>>,
    idle: Mutex<Vec<AsyncChannel>>,
    /// Whether a question about its status is still unanswered.
    is_asked: AtomicBool,
    /// Cancelled when the supervisor has gone and `seen` says what became of the session.
    gone: CancellationToken,
    place: Mutex<Option<OwnedSemaphorePermit>>,
}

/// What was last known of a session.
#[derive(Clone)]
pub struct Seen {
    pub id: Uuid,
    /// `None` if its supervisor has never answered this gateway.
    pub status: Option<Status>,
    pub found_at: Time,
    pub death: Option<Death>,
}

pub struct Created {
    pub status: Status,
    pub warnings: Vec<String>,
}

fn unknown(id: Uuid) -> Failure {
    Kind::NoSession.because(format!("no session {id}"))
}

impl Entry {
    pub(super) fn keep_idle(&self, channel: AsyncChannel) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE_CONNECTIONS && !self.gone.is_cancelled() {
            idle.push(channel);
        }
    }

    /// What to tell a caller whose connection to the supervisor has closed.
    pub(super) async fn why_gone(&self) -> Failure {
        let has_gone = timeout(PATIENCE, self.gone.cancelled()).await.is_ok();
        match &lock(&self.seen).death {
            Some(death) if has_gone => Kind::Dead.because(format!("the session is dead: {}", death.detail)),
            _ if has_gone || lock(&self.place).is_none() => unknown(self.id),
            _ => Kind::Unavailable.because("the session's supervisor closed the connection"),
        }
    }

    fn has_ended(&self) -> bool {
        self.supervisor.as_ref().is_none_or(|supervisor| supervisor.process.has_ended())
    }
}

impl Sessions {
    pub fn new(
        launcher: Arc<Launcher>,
        metrics: Arc<Metrics>,
        spares: usize,
        usual: Shape,
        max_sessions: usize,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            spares: Spares::new(launcher.clone(), metrics.clone(), spares, usual)?,
            retention: Retention::new(launcher.clone(), metrics.clone()),
            launcher,
            metrics,
            entries: Mutex::default(),
            places: Arc::new(Semaphore::new(max_sessions)),
            max_sessions,
        }))
    }

    pub fn host(&self) -> &Host {
        &self.launcher.host
    }

    /// Keeps spares, retention and collection going. Never returns.
    pub async fn maintain(self: &Arc<Self>) {
        tokio::join!(
            self.spares.refill(),
            self.retention.expire(|id| self.forget(id)),
            self.retention.collect(),
            self.sweep()
        );
    }

    /// A commit leaves a stamp for its workspace, which may be a temporary one. So they are collected now and then.
    pub fn count_commit(&self) {
        if self.metrics.commits.inc() % 256 == 255 {
            self.launcher.litter.notify_one();
        }
    }

    pub async fn dismiss_spares(&self) {
        self.spares.dismiss().await;
    }

    fn enter(
        self: &Arc<Self>,
        id: Uuid,
        status: Option<Status>,
        supervisor: Option<Arc<Supervisor>>,
        place: Option<OwnedSemaphorePermit>,
    ) -> Arc<Entry> {
        let death = status.as_ref().and_then(|status| status.death.clone());
        let entry = Arc::new(Entry {
            id,
            seen: Mutex::new(Seen { id, status, found_at: Time::now(), death }),
            supervisor,
            idle: Mutex::default(),
            is_asked: AtomicBool::new(false),
            gone: CancellationToken::new(),
            place: Mutex::new(place),
        });
        let mut entries = lock(&self.entries);
        entries.insert(id, entry.clone());
        self.metrics.sessions.set(entries.len().try_into().unwrap_or(0));
        tokio::spawn(self.clone().see_out(entry.clone()));
        entry
    }

    async fn see_out(self: Arc<Self>, entry: Arc<Entry>) {
        let Some(supervisor) = &entry.supervisor else { return };
        let crash = supervisor.ended().await;
        let id = entry.id;
        lock(&entry.seen).death =
            crash.map(|detail| Death { reason: DeathReason::SupervisorLost, detail: detail.into() });
        match crash {
            Some(detail) => {
                self.metrics.crashes.inc();
                tracing::warn!(session_id = %id, detail, "session died");
            }
            None => self.forget(id),
        }
        if lock(&entry.seen).status.as_ref().is_none_or(|status| status.spec.retention().is_some()) {
            match mark_lost(self.host(), id, crash.unwrap_or("its supervisor could not record its end")) {
                Ok(record) => record.iter().for_each(|record| self.retention.schedule(record)),
                Err(failure) => {
                    tracing::warn!(session_id = %id, error = failure.message, "cannot start the retention")
                }
            }
        }
        entry.gone.cancel();
        lock(&entry.idle).clear();
    }

    fn forget(&self, id: Uuid) {
        let mut entries = lock(&self.entries);
        if let Some(entry) = entries.remove(&id) {
            lock(&entry.place).take();
            tracing::info!(session_id = %id, "session ended");
        }
        self.metrics.sessions.set(entries.len().try_into().unwrap_or(0));
    }

    fn known(&self, id: Uuid) -> Option<Arc<Entry>> {
        lock(&self.entries).get(&id).cloned()
    }

    async fn find(self: &Arc<Self>, id: Uuid) -> Result<Arc<Entry>> {
        match self.known(id) {
            Some(entry) => Ok(entry),
            None if self.launcher.is_watching(id) => Err(unknown(id)),
            None => Box::pin(self.adopt(id)).await,
        }
    }

    async fn link_to(&self, entry: Arc<Entry>) -> Result<Link> {
        let idle = lock(&entry.idle).pop();
        let peer = Peer { runtime_dir: self.launcher.runtime_dir.clone(), id: entry.id, entry: Some(entry) };
        match idle {
            Some(channel) => Ok(Link::new(channel, peer)),
            None => Box::pin(peer.connect()).await,
        }
    }

    /// A connection to the session's supervisor.
    pub async fn link(self: &Arc<Self>, id: Uuid) -> Result<Link> {
        self.link_to(self.find(id).await?).await
    }

    /// A connection to whoever can serve the session's changes, even after it has ended.
    pub async fn link_for_artifacts(self: &Arc<Self>, id: Uuid) -> Result<Link> {
        let live = match self.find(id).await {
            Ok(entry) if entry.has_ended() => Err(entry.why_gone().await),
            Ok(entry) => self.link_to(entry).await,
            Err(failure) => Err(failure),
        };
        match live {
            Err(failure)
                if matches!(failure.kind, Kind::NoSession | Kind::Dead) && self.is_retained(id)? =>
            {
                self.launcher.helper(id, Role::Retained).await
            }
            live => live,
        }
    }

    fn is_retained(&self, id: Uuid) -> Result<bool> {
        Ok(load_record(self.host(), id)?
            .is_some_and(|record| record.expires_at().is_none_or(|at| at > Time::now())))
    }

    /// Asks the supervisor, and updates what is known.
    async fn refresh(self: Arc<Self>, entry: Arc<Entry>) -> Result<()> {
        let asked = async { self.link_to(entry.clone()).await?.ask(&Request::Status).await }.await;
        entry.is_asked.store(false, Ordering::Relaxed);
        match asked {
            Ok(Reply::Status(status)) if !entry.gone.is_cancelled() => {
                let mut seen = lock(&entry.seen);
                (seen.death, seen.status) = (status.death.clone(), Some(*status));
                Ok(())
            }
            Err(failure) if failure.kind == Kind::NoSession => Err(failure),
            _ => Ok(()),
        }
    }

    /// The session's status, or the last known if its supervisor is slow to give one.
    pub async fn status(self: &Arc<Self>, id: Uuid) -> Result<Seen> {
        let entry = self.find(id).await?;
        timeout(2 * PATIENCE, self.clone().refresh(entry.clone())).await.unwrap_or(Ok(()))?;
        Ok(lock(&entry.seen).clone())
    }

    pub async fn list(self: &Arc<Self>) -> Result<Vec<Seen>> {
        timeout(
            LIST_PATIENCE,
            to_the_end({
                let sessions = self.clone();
                async move { sessions.adopt_strangers().await }
            }),
        )
        .await
        .unwrap_or(Ok(()))?;
        let entries: Vec<_> = lock(&self.entries).values().cloned().collect();
        // One that has not answered the last list delays no other.
        let worth_asking = entries
            .into_iter()
            .filter(|entry| !entry.gone.is_cancelled() && !entry.is_asked.swap(true, Ordering::Relaxed));
        let asked: Vec<_> = worth_asking.map(|entry| tokio::spawn(self.clone().refresh(entry))).collect();
        let _ = timeout(LIST_PATIENCE, futures_util::future::join_all(asked)).await;
        Ok(lock(&self.entries).values().map(|entry| lock(&entry.seen).clone()).collect())
    }

    /// Ends a session, whatever state its supervisor is in. With `purge`, one that has ended already loses its uppers.
    pub async fn delete(self: &Arc<Self>, id: Uuid, purge: bool) -> Result<()> {
        let entry = match self.find(id).await {
            Err(failure) if failure.kind == Kind::NoSession && purge && self.is_retained(id)? => {
                return self.retention.purge(id).await;
            }
            entry => entry?,
        };
        let asked = async { self.link_to(entry.clone()).await?.call(&Request::Delete { purge }).await };
        match asked.await {
            Ok(_) => {}
            Err(failure) if failure.kind == Kind::NoSession => return Err(failure),
            Err(_) => Box::pin(self.delete_by_force(&entry, purge)).await?,
        }
        self.forget(id);
        Ok(())
    }

    async fn delete_by_force(&self, entry: &Entry, purge: bool) -> Result<()> {
        entry.supervisor.iter().for_each(|supervisor| supervisor.process.kill());
        let stuck = |_| Kind::Unavailable.because("the supervisor was killed but does not end");
        timeout(Duration::from_secs(30), entry.gone.cancelled()).await.map_err(stuck)?;
        if load_record(self.host(), entry.id)?.is_some() {
            self.launcher.helper(entry.id, Role::Retained).await?.ask(&Request::Delete { purge }).await?;
        }
        Ok(())
    }
}

/// Carries `work` through even if the caller stops waiting, so that no session is made and then not entered.
async fn to_the_end<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(|_| Kind::Unavailable.because("the gateway is stopping"))?
}
