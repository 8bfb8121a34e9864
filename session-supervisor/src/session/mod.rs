//! A session: its parts, and its life from create to delete.
//!
//! Runs, file calls and diffs share a session. Commit, checkpoint, rollback and fork have it alone.

mod activity;
mod artifacts;
mod checkpoints;
mod create;
mod foreseen;
mod fork;
mod quota;
mod record;
mod runs;
mod sources;
mod spare;
mod workspaces;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use isoexec_protocol::{
    ChannelError, Context, Death, DeathReason, FileRequest, Host, Inspection, Kind, Reason, Reply, Result,
    RunState, Spec, Status, Time, Uuid,
};
use tokio::sync::{Mutex, RwLock, Semaphore};
use tokio_util::sync::CancellationToken;

use self::activity::Activity;
use self::checkpoints::Checkpoints;
use self::record::Recorder;
pub use self::spare::Spare;
use self::workspaces::Workspace;
use crate::client::Client;
use crate::files::{Files, Served};
use crate::init::messages::Call;
use crate::layers::{Stage, Volume};
use crate::run::{Registry, Run, Runner};
use crate::sandbox::Sandbox;
use crate::view::private::Furniture;
use crate::view::{Layout, View};

/// How long a request that needs the session alone waits for it.
const PATIENCE: Duration = Duration::from_secs(600);
const MAX_FILE_CALLS: usize = 64;
const MAX_EVENTS: usize = 100;

pub struct Session {
    id: Uuid,
    host: Rc<Host>,
    spec: Spec,
    created_at: Time,
    stage: Arc<Stage>,
    /// The overlay workspaces first, in the order of `workspaces`; then the private directories.
    volumes: RefCell<Vec<Volume>>,
    workspaces: Vec<Workspace>,
    /// `None` for a closed session that is served from its record.
    live: Option<Live>,
    recorder: Option<Recorder>,

    /// Foreground runs queue here with those who need the session alone, so that these do not wait at `access`,
    /// where they would hold up every file call until the run ends.
    turn: Mutex<()>,
    access: RwLock<()>,
    /// Held by whoever has the session alone, so that a delete can let them finish.
    exclusive_work: Mutex<()>,
    file_calls: Semaphore,
    activity: Activity,
    runs: RefCell<Registry>,
    checkpoints: RefCell<Checkpoints>,
    events: RefCell<VecDeque<(Time, String)>>,

    death: RefCell<Option<Death>>,
    /// What its runs end with, once nothing may run any more.
    ending: Cell<Option<Reason>>,
    /// Cancelled when the session has been deleted.
    pub closed: CancellationToken,
}

/// What only a session with a namespace has.
struct Live {
    runner: Runner,
    layout: Layout,
    view: RefCell<View>,
    /// When the view last changed, on the clock that stamps files.
    shown_at: Cell<Time>,
    furniture: Furniture,
    served: Vec<Served>,
}

impl Live {
    fn sandbox(&self) -> &Sandbox {
        &self.runner.launcher.sandbox
    }

    /// Does `work` with every process but the idle `shell` stopped.
    async fn frozen<T>(&self, shell: Option<u32>, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = match self.sandbox().call(Call::Freeze { except: shell }).await {
            Ok(_) => work.await,
            Err(failure) => Err(failure),
        };
        // This fails only if `init` has gone, and every process with it.
        let _ = self.sandbox().call(Call::Thaw).await;
        result
    }

    /// What is made anew in any volume that lacks it.
    fn fixtures(&self) -> Vec<PathBuf> {
        self.layout.dests().cloned().chain(self.furniture.paths()).collect()
    }
}

/// What a session is put together from.
struct Parts {
    id: Uuid,
    host: Rc<Host>,
    spec: Spec,
    created_at: Time,
    stage: Arc<Stage>,
    volumes: Vec<Volume>,
    workspaces: Vec<Workspace>,
    live: Option<Live>,
    recorder: Option<Recorder>,
}

impl Session {
    fn new(
        Parts { id, host, spec, created_at, stage, volumes, workspaces, live, recorder }: Parts,
    ) -> Rc<Self> {
        Rc::new(Self {
            id,
            host,
            spec,
            created_at,
            stage,
            volumes: RefCell::new(volumes),
            workspaces,
            live,
            recorder,
            turn: Mutex::new(()),
            access: RwLock::new(()),
            exclusive_work: Mutex::new(()),
            file_calls: Semaphore::new(MAX_FILE_CALLS),
            activity: Activity::new(created_at),
            runs: RefCell::default(),
            checkpoints: RefCell::default(),
            events: RefCell::default(),
            death: RefCell::default(),
            ending: Cell::new(None),
            closed: CancellationToken::new(),
        })
    }

    fn live(&self) -> Result<&Live> {
        match (&self.live, self.ending.get(), &*self.death.borrow()) {
            (Some(live), None, _) => Ok(live),
            (.., Some(death)) => Err(Kind::Dead.because(format!("the session is dead: {}", death.detail))),
            _ => Err(Kind::NoSession.because(format!("session {} has ended", self.id))),
        }
    }

    /// Waits to have the session alone, until the result is dropped.
    async fn alone(&self, client: &Client) -> Result<impl Sized + use<'_>> {
        crate::threads::keep_pace().await;
        let access = tokio::select! {
            biased;
            access = async { (self.turn.lock().await, self.access.write().await) } => access,
            () = client.closed() => return Err(ChannelError::Closed.into()),
            () = tokio::time::sleep(PATIENCE) => return Err(Kind::Conflict.because("the session is busy; interrupt its run first")),
        };
        let work = self.exclusive_work.lock().await;
        match self.closed.is_cancelled() {
            true => Err(Kind::NoSession.because(format!("session {} has ended", self.id))),
            false => Ok((access, work)),
        }
    }

    /// Adds to what `isoexec logs` shows.
    fn note(&self, event: String) {
        let mut events = self.events.borrow_mut();
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back((Time::now(), event));
    }

    fn files(&self) -> Result<Files> {
        let live = self.live()?;
        let mut mounts = live.served.clone();
        for (workspace, volume) in self.workspaces.iter().zip(&*self.volumes.borrow()) {
            let mount = mounts.iter_mut().filter(|mount| mount.dest == volume.dest);
            mount.for_each(|mount| mount.allowance.used = Some(workspace.gauge.clone()));
        }
        Ok(Files::new(live.sandbox(), mounts, live.runner.launcher.rights))
    }

    /// Shares the session with a thread that serves `client`.
    async fn share<W>(&self, client: &mut Client, prepare: impl FnOnce() -> Result<W>) -> Result<Reply>
    where
        W: FnOnce(&mut isoexec_protocol::Channel) -> Result<Reply> + Send + 'static,
    {
        let too_many =
            |_| Kind::TooMany.because(format!("a session serves {MAX_FILE_CALLS} file calls at once"));
        let (_slot, _busy) = (self.file_calls.try_acquire().map_err(too_many)?, self.activity.hold());
        let _access = self.access.read().await;
        client.on_thread(prepare()?).await
    }

    pub async fn serve_file(&self, request: FileRequest, client: &mut Client) -> Result<Reply> {
        if matches!(request, FileRequest::Upload(..) | FileRequest::Replace(_)) {
            self.measure_if_tight().await?;
        }
        self.share(client, || self.files().map(|files| move |client: &mut _| files.serve(request, client)))
            .await
    }

    /// The status, but for whether it is stale, which takes a look at the disk.
    pub fn fresh_status(&self) -> Status {
        Status {
            id: self.id,
            spec: self.spec.clone(),
            supervisor_pid: std::process::id(),
            created_at: self.created_at,
            last_run_at: self.activity.last_run_at(),
            idle_since: self.activity.idle_since(),
            stale: false,
            death: self.death.borrow().clone(),
        }
    }

    pub fn status(&self) -> Status {
        let (stamps, volumes) = (self.host.commits_dir(), self.volumes.borrow());
        let is_stale =
            |volume: &Volume| crate::artifacts::stamps::is_stale(&stamps, &volume.dest, &volume.ledger);
        Status { stale: volumes[..self.workspaces.len()].iter().any(is_stale), ..self.fresh_status() }
    }

    pub async fn inspect(&self) -> Result<Inspection> {
        let mut upper_bytes = 0;
        for index in 0..self.workspaces.len() {
            upper_bytes += self.measure(index).await?;
        }
        let processes = self.live().map_or(Ok(Vec::new()), |live| live.sandbox().procfs.describe());
        let runs = self.runs.borrow();
        Ok(Inspection {
            status: self.status(),
            processes: processes.cannot("list the session's processes")?,
            queue: runs.unfinished().iter().map(|run| run.status()).collect(),
            upper_bytes,
            runs: runs.total,
            cpu_ms: runs.cpu_ms,
            events: self.events.borrow().iter().cloned().collect(),
        })
    }

    /// Kills every process, and ends the runs with `reason`. Those that wait their turn go only if the session does.
    async fn kill_all(&self, live: &Live, reason: Reason) -> Result<()> {
        let is_doomed =
            |run: &&Rc<Run>| self.ending.get().is_some() || run.status().state != RunState::Queued;
        self.runs
            .borrow()
            .unfinished()
            .iter()
            .filter(is_doomed)
            .for_each(|run| run.stop(libc::SIGKILL, reason));
        live.sandbox().call(Call::KillAll).await.map(drop)
    }

    /// After this, nothing runs in the session again.
    async fn halt(&self, reason: Reason) {
        let Some(live) = &self.live else { return };
        let reason = *self.ending.get().get_or_insert(reason);
        self.ending.set(Some(reason));
        // If `init` is gone, so are they.
        let _ = self.kill_all(live, reason).await;
        live.sandbox().destroy();
    }

    /// Kills the session, which keeps its uppers until it is deleted.
    async fn die(&self, reason: DeathReason, detail: String) {
        if self.ending.get().is_none() {
            self.note(format!("died: {detail}"));
            self.death.replace(Some(Death { reason, detail }));
            self.halt(if reason == DeathReason::UpperLimit {
                Reason::UpperLimit
            } else {
                Reason::SessionEnded
            })
            .await;
        }
    }

    async fn mourn_sandbox(&self) {
        self.die(DeathReason::SandboxLost, "its init process was killed".into()).await;
    }

    /// Deletes the session. When this returns, its processes are gone and what is persisted is on record.
    pub async fn delete(&self, purge: bool) -> Result<()> {
        let _work = self.exclusive_work.lock().await;
        if self.closed.is_cancelled() {
            return Ok(());
        }
        self.halt(Reason::SessionEnded).await;
        let recorded = self.recorder.as_ref().map_or(Ok(()), |recorder| recorder.close(purge));
        if self.live.is_some() {
            let _ = std::fs::remove_file(self.host.runtime_dir.socket(self.id));
        }
        self.closed.cancel();
        recorded
    }

    /// Watches over a new session until it is deleted.
    async fn watch(self: Rc<Self>) {
        let Some(live) = &self.live else { return };
        let lost = async {
            live.sandbox().lost().await;
            self.mourn_sandbox().await;
        };
        let idle = async {
            self.activity.idle_for(Duration::from_secs(self.spec.idle_timeout_seconds)).await;
            let _ = self.delete(false).await;
        };
        self.closed.run_until_cancelled(async { tokio::join!(lost, idle, self.enforce_limits()) }).await;
    }
}
