//! The session service: what is done to sessions, the same for HTTP and for the command line.
//!
//! It works from the sockets and the records alone. In a gateway it also has a [`Table`], which adds spares, a bound
//! on sessions, connections that are kept open, and word of how a supervisor ended.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures_util::future::{join_all, ready};
use futures_util::{StreamExt, stream};
use isoexec_protocol::{
    Context, Create, Created, Failure, Host, Kind, Labels, Offer, Preparation, Provenance, Result, RunSpec,
    RuntimeDir, Spec, Status, Time, Uuid, call,
};
use isoexec_supervisor::record::{Record, Records};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::network::{AskedNetwork, prefer_private};
use crate::supervisors::{Launched, Launcher, Link, Peer, Process, Starter, Table, load_record};

/// For a supervisor to be gone once it has been killed or abandoned.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How many sessions of a batch are deleted at once.
const DELETE_WIDTH: usize = 32;
/// How many forks are in the making at once.
static FORK_WIDTH: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(2, usize::from) * 2);

pub struct Sessions {
    pub runtime_dir: Arc<RuntimeDir>,
    /// `None` where no gateway has ever said how supervisors are to be started.
    launcher: Option<Arc<Launcher>>,
    table: Option<Arc<Table>>,
}

impl Sessions {
    pub fn in_gateway(table: Arc<Table>) -> Self {
        let launcher = table.launcher.clone();
        Self { runtime_dir: launcher.runtime_dir.clone(), launcher: Some(launcher), table: Some(table) }
    }

    /// `host` is what the last gateway here published. The caller's own variables reach no session.
    pub fn standalone(runtime_dir: RuntimeDir, host: Option<Host>) -> Self {
        let launcher = host.map(|host| Launcher::new(host, Vec::new(), Starter::Exec));
        Self { runtime_dir: Arc::new(runtime_dir), launcher, table: None }
    }

    pub fn host(&self) -> Option<&Host> {
        self.launcher.as_ref().map(|launcher| &launcher.host)
    }

    fn launcher(&self) -> Result<&Arc<Launcher>> {
        let never_served =
            || Kind::Unavailable.because(format!("no gateway has run in {:?}", self.runtime_dir.0));
        self.launcher.as_ref().ok_or_else(never_served)
    }

    /// A connection to the session's supervisor.
    pub async fn link(&self, id: Uuid) -> Result<Link> {
        if let Some(table) = &self.table {
            return Link::to(table.find(id).await?.peer.clone()).await;
        }
        Link::to(Peer::unwatched(self.runtime_dir.clone(), id)).await.map_err(|failure| {
            match self.retained(id) {
                Ok(Some(record)) if record.closed_at.is_some() => failure
                    .kind
                    .because(format!("session {id} has ended; changes, diff and commit still serve it")),
                _ => failure,
            }
        })
    }

    /// A connection, good for one request, to whoever can serve the session's changes, even after it has ended.
    pub async fn link_or_retained(&self, id: Uuid) -> Result<Link> {
        let live = match self.table.as_ref().and_then(|table| table.known(id)) {
            // A connection that was kept open would not tell until it is used.
            Some(entry) if entry.has_ended() => Err(entry.peer.why_gone().await),
            _ => self.link(id).await,
        };
        match live {
            Err(failure)
                if matches!(failure.kind, Kind::NoSession | Kind::Dead) && self.retained(id)?.is_some() =>
            {
                self.launcher()?.retained(id).await
            }
            live => live,
        }
    }

    /// The session's record. One that has expired counts as gone where a gateway is there to remove it.
    pub fn retained(&self, id: Uuid) -> Result<Option<Record>> {
        let is_kept =
            |record: &Record| self.table.is_none() || record.expires_at().is_none_or(|at| at > Time::now());
        Ok(self.record(id)?.filter(is_kept))
    }

    /// The ids of all records under the upper root, other gateways' too.
    pub fn recorded_ids(&self) -> Result<Vec<Uuid>> {
        let upper_root = self.host().and_then(|host| host.upper_root.as_ref());
        upper_root.map_or(Ok(Vec::new()), |root| Records::under(root).ids().cannot("list the records"))
    }

    /// The records of the sessions that were made here. One that cannot be read is left out.
    pub fn records(&self) -> Result<Vec<Record>> {
        let records = self.recorded_ids()?.into_iter().filter_map(|id| self.retained(id).ok()?);
        Ok(records.filter(|record| record.runtime_dir == self.runtime_dir.0).collect())
    }

    fn record(&self, id: Uuid) -> Result<Option<Record>> {
        self.host().map_or(Ok(None), |host| load_record(host, id))
    }

    /// With `first_run`, the session stays only if that background run starts.
    pub async fn create(
        &self,
        spec: Spec,
        provenance: Provenance,
        first_run: Option<RunSpec>,
    ) -> Result<Created> {
        let mut places = self.reserve(1)?;
        let mut made = self.make(&Create { spec, parent: None, is_lenient: false, provenance }).await?;
        if let Some(run) = first_run {
            made.launched.link.call(call::start_run(run, 0)).await?;
        }
        Ok(self.keep(made, &mut places))
    }

    /// Makes `count` forks, or none. Each ends with its connection until all are made, so a caller that stops
    /// waiting, or a process that is killed, leaves none either.
    pub async fn fork(
        &self,
        parent: Uuid,
        checkpoint: Option<Uuid>,
        count: u32,
        network: AskedNetwork,
        labels: Labels,
    ) -> Result<Vec<Created>> {
        // The offer lasts as long as this connection.
        let mut link = self.link(parent).await?;
        let mut places = self.reserve(count)?;
        let offer = Offer { session: parent, id: link.call(call::offer(checkpoint)).await?.id };
        // The offer may have waited long, and `allow` have changed meanwhile.
        let Status { mut spec, provenance, .. } = self.link(parent).await?.ask(call::status()).await?;
        let provenance =
            Provenance::new(provenance.labels.into_iter().chain(labels).collect(), Some(parent))?;
        network.apply(&mut spec);
        let warning = prefer_private(&mut spec, &self.launcher()?.host)?;
        let create = Create { spec, parent: Some(offer), is_lenient: false, provenance };

        let _burst = self.table.as_ref().filter(|_| count > 1).map(|table| table.spares.bursts.try_read());
        let has_failed = AtomicBool::new(false);
        let wanted = stream::iter(0..count).take_while(|_| ready(!has_failed.load(Ordering::Relaxed)));
        let mut attempts = wanted.map(|_| self.make(&create)).buffer_unordered(*FORK_WIDTH);
        let mut forks = Vec::new();
        let mut first_failure = None;
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(fork) => forks.push(fork),
                Err(failure) => {
                    has_failed.store(true, Ordering::Relaxed);
                    first_failure.get_or_insert(failure);
                }
            }
        }
        if let Some(failure) = first_failure {
            timeout(EXIT_TIMEOUT, join_all(forks.into_iter().map(|fork| fork.launched.end()))).await.ok();
            return Err(failure);
        }
        forks.iter_mut().for_each(|fork| fork.created.warnings.extend(warning.clone()));
        Ok(forks.into_iter().map(|fork| self.keep(fork, &mut places)).collect())
    }

    fn reserve(&self, count: u32) -> Result<Option<OwnedSemaphorePermit>> {
        self.table.as_ref().map(|table| table.reserve(count)).transpose()
    }

    async fn make(&self, create: &Create) -> Result<NewSession> {
        let started = Instant::now();
        let (launched, created) = match &self.table {
            Some(table) => table.spares.create(create).await?,
            None => {
                let mut launched = self.launcher()?.spare(Preparation::Nothing)?;
                let created = launched.create(create.clone()).await?;
                (launched, created)
            }
        };
        Ok(NewSession { launched, created, took: started.elapsed() })
    }

    /// Lets a new session live on. It does not wait, so nothing can cancel a batch half-way.
    fn keep(
        &self,
        NewSession { launched, created, took }: NewSession,
        places: &mut Option<OwnedSemaphorePermit>,
    ) -> Created {
        match &self.table {
            Some(table) => {
                table.admit(launched, &created, took, places.as_mut().and_then(|all| all.split(1)))
            }
            // A gateway adopts the session when it is next asked for it.
            None => {
                launched.keep();
            }
        }
        created
    }

    /// Ends a session, whatever state its supervisor is in. With `purge`, one that has ended already loses its uppers.
    pub async fn delete(&self, id: Uuid, purge: bool) -> Result<()> {
        match async { self.link(id).await?.call(call::delete(purge)).await }.await {
            Ok(()) => {}
            Err(failure) if failure.kind == Kind::NoSession => {
                Box::pin(self.delete_ended(id, purge, failure)).await?
            }
            Err(_) => Box::pin(self.delete_by_force(id, purge)).await?,
        }
        if let Some(table) = &self.table {
            table.forget(id);
        }
        Ok(())
    }

    /// Deletes each of `ids`, though some fail, and gives the first failure. One that has gone meanwhile is none.
    pub async fn delete_all(&self, ids: &[Uuid], purge: bool) -> Result<()> {
        let deletes = stream::iter(ids.to_vec()).map(|id| async move {
            match self.delete(id, purge).await {
                Err(failure) if failure.kind != Kind::NoSession => {
                    Err(failure.kind.because(format!("session {id}: {failure}")))
                }
                _ => Ok(()),
            }
        });
        deletes.buffer_unordered(DELETE_WIDTH).collect::<Vec<_>>().await.into_iter().collect()
    }

    /// A session with no supervisor is `unknown`, unless its record is to be purged or has yet to be closed well.
    async fn delete_ended(&self, id: Uuid, purge: bool, unknown: Failure) -> Result<()> {
        let is_ours =
            |record: &Record| self.host().is_some_and(|host| host.runtime_dir.0 == record.runtime_dir);
        let is_dead = |record: &Record| record.death.is_some() || record.closed_at.is_none();
        match self.retained(id)? {
            Some(record) if purge || (is_ours(&record) && is_dead(&record)) => {
                self.delete_record(id, purge).await
            }
            _ => Err(unknown),
        }
    }

    async fn delete_by_force(&self, id: Uuid, purge: bool) -> Result<()> {
        let entry = self.table.as_ref().and_then(|table| table.known(id));
        let watched = entry.as_ref().and_then(|entry| entry.supervisor.as_ref());
        let found = watched.is_none().then(|| self.runtime_dir.connect(id).and_then(Process::behind));
        let process = match &found {
            // Out of descriptors, say. The supervisor may well be alive.
            Some(Err(error)) if Kind::of(error) == Kind::Unavailable => {
                return Err(
                    Kind::Unavailable.because(format!("cannot reach the session's supervisor: {error}"))
                );
            }
            Some(found) => found.as_ref().ok(),
            None => watched.map(|supervisor| &supervisor.process),
        };
        // With its socket gone first, a gateway takes the supervisor's end for a delete and not for a crash.
        let had_socket = std::fs::remove_file(self.runtime_dir.socket(id)).is_ok();
        let end = async {
            if let Some(process) = process {
                process.kill();
                process.ended().await;
            }
            if let Some(entry) = &entry {
                entry.gone.cancelled().await;
            }
        };
        let stuck = |_| Kind::Unavailable.because("the supervisor was killed but does not end");
        timeout(EXIT_TIMEOUT, end).await.map_err(stuck)?;
        if self.record(id)?.is_some() {
            self.delete_record(id, purge).await?;
        }
        match self.launcher.as_ref().filter(|_| had_socket) {
            Some(launcher) if self.table.is_some() => launcher.litter.notify_one(),
            Some(launcher) => launcher.collect().await?,
            None => {}
        }
        Ok(())
    }

    async fn delete_record(&self, id: Uuid, purge: bool) -> Result<()> {
        match &self.table {
            Some(table) if purge => table.retention.purge(id).await,
            _ => self.launcher()?.retained(id).await?.ask(call::delete(purge)).await,
        }
    }
}

/// A session that still ends with its connection.
struct NewSession {
    launched: Launched,
    created: Created,
    took: Duration,
}
