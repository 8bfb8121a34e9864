//! The gateway's table of sessions. It is a cache: the sockets and the records are the truth.

mod adopt;

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use isoexec_protocol::{
    Created, Death, DeathReason, Host, ImageRef, Kind, Result, Selector, Shape, Status, Time, Uuid, call,
};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::launcher::{Launched, Launcher, Supervisor};
use super::link::Link;
use super::peer::{Fate, Peer, unknown};
use super::retention::{Retention, mark_lost};
use super::spares::Spares;
use crate::lock;
use crate::metrics::Metrics;

/// A list waits this long for fresh news, and otherwise tells what was last known.
const LIST_TIMEOUT: Duration = Duration::from_millis(250);
/// The same for one session's status, which takes its supervisor microseconds.
const STATUS_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Table {
    pub launcher: Arc<Launcher>,
    pub spares: Spares,
    pub retention: Retention,
    metrics: Arc<Metrics>,
    entries: Mutex<HashMap<Uuid, Arc<Entry>>>,
    places: Arc<Semaphore>,
    max_sessions: usize,
    /// The images of the sessions that have ended, by their digests, until [`Table::released_images`] takes them.
    released: Mutex<HashMap<String, ImageRef>>,
    has_released: Notify,
}

pub struct Entry {
    pub peer: Arc<Peer>,
    /// `None` for a session that was found dead.
    pub supervisor: Option<Arc<Supervisor>>,
    /// Cancelled when the supervisor has gone, and `seen` and the record say what became of the session.
    pub gone: CancellationToken,
    seen: Mutex<Seen>,
    /// Whether a question about its status is still unanswered.
    is_asked: AtomicBool,
    /// Whether someone else has deleted it. Its supervisor may take a while longer to clear up.
    is_deleted: AtomicBool,
    place: Mutex<Option<OwnedSemaphorePermit>>,
}

/// What was last known of a session.
#[derive(Clone)]
pub struct Seen {
    pub id: Uuid,
    /// `None` if its supervisor has never answered this gateway.
    pub status: Option<Arc<Status>>,
    /// When anyone had last committed, just before that status was asked for.
    last_commit: Time,
    pub found_at: Time,
    pub death: Option<Death>,
}

impl Seen {
    pub fn new(id: Uuid, status: Option<Status>, found_at: Time, death: Option<Death>) -> Self {
        Self { id, status: status.map(Arc::new), last_commit: Time::default(), found_at, death }
    }
}

impl Entry {
    pub fn has_ended(&self) -> bool {
        self.supervisor.as_ref().is_none_or(|supervisor| supervisor.process.has_ended())
    }

    fn settle(&self) {
        let death = lock(&self.seen).death.clone();
        self.peer.seal(death.map_or(Fate::Ended, |death| Fate::Died(death.detail)));
        self.gone.cancel();
    }

    /// Whether the supervisor would give the same status as last time.
    fn is_current(&self, host: &Host, last_commit: Time) -> bool {
        let seen = lock(&self.seen);
        let Some(Status { socket_time: Some(promised), commits_dir, .. }) = seen.status.as_deref() else {
            return false;
        };
        // `last_commit` says nothing of a session that was started with another upper root.
        let has_no_commit =
            |directory: &Path| directory == host.commits_dir() && seen.last_commit == last_commit;
        let modified = || std::fs::symlink_metadata(host.runtime_dir.socket(seen.id))?.modified();
        commits_dir.as_deref().is_none_or(has_no_commit)
            && modified().is_ok_and(|time| time == SystemTime::from(*promised))
    }

    /// Asks the supervisor, and updates what is known.
    async fn refresh(self: Arc<Self>, last_commit: Time) -> Result<()> {
        let asked = async { Link::to(self.peer.clone()).await?.ask(call::status()).await }.await;
        self.is_asked.store(false, Ordering::Relaxed);
        match asked {
            Ok(status) if !self.gone.is_cancelled() => {
                let mut seen = lock(&self.seen);
                seen.death = status.death.clone();
                seen.status = Some(status.into());
                seen.last_commit = last_commit;
                Ok(())
            }
            Err(failure) if failure.kind == Kind::NoSession => {
                self.is_deleted.store(true, Ordering::Relaxed);
                Err(failure)
            }
            _ => Ok(()),
        }
    }
}

impl Table {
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
            released: Mutex::default(),
            has_released: Notify::new(),
        }))
    }

    fn host(&self) -> &Host {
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

    /// Places for `count` more sessions.
    pub fn reserve(&self, count: u32) -> Result<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_many_owned(count).map_err(|_| {
            Kind::TooMany.because(format!(
                "this gateway serves at most {} sessions; delete some, or raise --max-sessions",
                self.max_sessions
            ))
        })
    }

    /// Keeps and enters a new session, which `took` that long to make.
    pub fn admit(
        self: &Arc<Self>,
        launched: Launched,
        created: &Created,
        took: Duration,
        place: Option<OwnedSemaphorePermit>,
    ) {
        let Created { status, namespace_micros, .. } = created;
        let entry = self.enter(launched.id, Some(status.clone()), Some(launched.supervisor.clone()), place);
        if let Some(channel) = launched.keep() {
            entry.peer.keep_idle(channel);
        }
        self.metrics.created.inc();
        self.metrics.create_seconds.observe(took.as_secs_f64());
        self.metrics.namespace_seconds.observe(Duration::from_micros(*namespace_micros).as_secs_f64());
        tracing::info!(session_id = %status.id, supervisor_pid = status.supervisor_pid, "session created");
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
            peer: Peer::watched(self.launcher.runtime_dir.clone(), id),
            supervisor,
            gone: CancellationToken::new(),
            seen: Mutex::new(Seen::new(id, status, Time::now(), death)),
            is_asked: AtomicBool::new(false),
            is_deleted: AtomicBool::new(false),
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
        let id = entry.peer.id;
        lock(&entry.seen).death =
            crash.map(|detail| Death { reason: DeathReason::SupervisorLost, detail: detail.into() });
        if lock(&entry.seen).status.as_ref().is_none_or(|status| status.spec.retention().is_some()) {
            match mark_lost(self.host(), id, crash.unwrap_or("its supervisor could not record its end")) {
                Ok(record) => record.iter().for_each(|record| self.retention.schedule(record)),
                Err(failure) => {
                    tracing::warn!(session_id = %id, error = failure.message, "cannot start the retention")
                }
            }
        }
        match crash {
            Some(detail) => {
                self.metrics.crashes.inc();
                tracing::warn!(session_id = %id, detail, "session died");
            }
            None => self.forget(id),
        }
        entry.settle();
        if let Some(image) = lock(&entry.seen).status.as_ref().and_then(|status| status.spec.shape.stored()) {
            lock(&self.released).insert(image.digest.clone(), image.clone());
            self.has_released.notify_one();
        }
    }

    /// Waits until supervisors have let go of images, and says of which.
    pub async fn released_images(&self) -> Vec<ImageRef> {
        self.has_released.notified().await;
        lock(&self.released).drain().map(|(_, image)| image).collect()
    }

    pub fn forget(&self, id: Uuid) {
        let mut entries = lock(&self.entries);
        if let Some(entry) = entries.remove(&id) {
            lock(&entry.place).take();
            entry.peer.seal(Fate::Ended);
            tracing::info!(session_id = %id, "session ended");
        }
        self.metrics.sessions.set(entries.len().try_into().unwrap_or(0));
    }

    pub fn known(&self, id: Uuid) -> Option<Arc<Entry>> {
        lock(&self.entries).get(&id).cloned()
    }

    /// The session's entry. One that another process started is adopted.
    pub async fn find(self: &Arc<Self>, id: Uuid) -> Result<Arc<Entry>> {
        match self.known(id) {
            Some(entry) => Ok(entry),
            None if self.launcher.is_watching(id) => Err(unknown(id)),
            None => Box::pin(self.adopt(id)).await,
        }
    }

    /// The session's status, or the last known if its supervisor is slow to give one.
    pub async fn status(self: &Arc<Self>, id: Uuid) -> Result<Seen> {
        let entry = self.find(id).await?;
        timeout(STATUS_TIMEOUT, entry.clone().refresh(self.last_commit())).await.unwrap_or(Ok(()))?;
        Ok(lock(&entry.seen).clone())
    }

    fn last_commit(&self) -> Time {
        isoexec_supervisor::last_commit(&self.host().commits_dir())
    }

    /// The sessions that have the labels of all `selectors`.
    pub async fn list(self: &Arc<Self>, selectors: &[Selector]) -> Result<Vec<Seen>> {
        // Tasks of their own, so that they go on for the next list if this one stops waiting.
        if let Ok(Ok(adopted)) = timeout(LIST_TIMEOUT, tokio::spawn(self.clone().adopt_strangers())).await {
            adopted?;
        }
        // Labels never change, so only a session that has never answered may yet turn out to have them.
        let has_labels =
            |entry: &Entry| lock(&entry.seen).status.as_ref().map(|it| it.provenance.matches(selectors));
        let mut entries: Vec<_> = lock(&self.entries).values().cloned().collect();
        entries.retain(|entry| has_labels(entry) != Some(false));
        let last_commit = self.last_commit();
        let worth_asking = entries.iter().filter(|entry| {
            // A supervisor that has not answered the last list delays no other.
            !entry.gone.is_cancelled()
                && !entry.is_current(self.host(), last_commit)
                && !entry.is_asked.swap(true, Ordering::Relaxed)
        });
        let asked = join_all(worth_asking.map(|entry| tokio::spawn(entry.clone().refresh(last_commit))));
        timeout(LIST_TIMEOUT, asked).await.ok();
        let shown = |entry: &Arc<Entry>| {
            let is_selected = has_labels(entry).unwrap_or(selectors.is_empty());
            let seen = lock(&entry.seen).clone();
            let is_there = seen.death.is_some() || !entry.is_deleted.load(Ordering::Relaxed);
            (is_selected && is_there && self.known(seen.id).is_some()).then_some(seen)
        };
        Ok(entries.iter().filter_map(shown).collect())
    }
}
