//! A session: its parts, and its life from create to delete. What each request does with it is in `requests`.

mod activity;
mod beacon;
mod checkpoints;
mod gate;
mod life;
mod live;
mod notes;
mod packed;
mod pause;
mod recorder;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use isoexec_images::Held;
use isoexec_protocol::{
    Context, Death, DeathReason, Failure, Host, Provenance, Reason, Result, RunState, Status, Time, Uuid,
};
use tokio::sync::{Mutex, Semaphore, watch};

use self::activity::Activity;
pub use self::activity::Busy;
use self::beacon::Beacon;
use self::checkpoints::Checkpoints;
pub use self::checkpoints::Saved;
use self::gate::Gate;
pub use self::gate::Steady;
use self::life::Life;
pub use self::live::{Live, Still};
pub use self::notes::Witnesses;
pub use self::recorder::Intent;
use self::recorder::Recorder;
use crate::commits::{stamps, undo};
use crate::image::MountedImage;
use crate::init::messages::Call;
use crate::layers::LayerStore;
use crate::log::{self, OrLog};
use crate::plan::{Plan, Sources, VolumePlan};
use crate::quota::Books;
use crate::run::{Main, Registry};
use crate::storage::{Manifest, Storage};
use crate::threads;
use crate::tree::{self, Root};
use crate::view::Change;

pub const MAX_TRANSFERS: usize = 64;

pub type Share<'a> = gate::Share<'a, Main>;
pub type Alone<'a> = gate::Alone<'a, Main>;

pub struct Session {
    pub id: Uuid,
    pub host: Rc<Host>,
    pub plan: Arc<Plan>,
    created_at: Time,
    provenance: Provenance,
    life: watch::Sender<Life>,
    /// It guards the main shell. Storage is replaced only under [`Alone`].
    pub gate: Gate<Main>,
    storage: RefCell<Storage>,
    /// `None` for a session that is served from its record.
    live: Option<Live>,
    /// `None` unless a workspace is persisted.
    pub recorder: Option<Recorder>,
    pub checkpoints: RefCell<Checkpoints>,
    pub runs: RefCell<Registry>,
    pub activity: Activity,
    pub books: Books,
    /// The image that a step of a build has left, which has no name to keep it.
    pub saved_step: OnceCell<Held>,
    /// Bounds the threads that serve file calls and diffs. No one waits for it.
    pub transfers: Semaphore,
    witnesses: Arc<Mutex<Witnesses>>,
    /// Held while the session is paused.
    pause: Mutex<()>,
}

/// A session that is ready for its first run, but has not begun.
pub struct Parts {
    pub plan: Arc<Plan>,
    pub storage: Storage,
    pub live: Live,
    pub main: Main,
}

impl Session {
    pub fn begin(id: Uuid, host: Rc<Host>, provenance: Provenance, parts: Parts) -> Result<Self> {
        let Parts { plan, storage, live, main } = parts;
        let created_at = Time::now();
        let recorder = Recorder::create(&host, id, &plan, created_at, &provenance)?;
        recorder.iter().try_for_each(|recorder| recorder.begin(&storage))?;
        let origin = Manifest { plan, chains: storage.sealed_chains(), shell: live.runner.state() };
        let origin = Saved { manifest: origin, at: live.shown_at.get() };
        let session = Self::new(id, host, created_at, Life::Active, storage, origin);
        Ok(Self { gate: Gate::new(main), live: Some(live), recorder, provenance, ..session })
    }

    /// A closed session, from its record.
    pub fn reopen(id: Uuid, host: Rc<Host>, intent: Intent) -> Result<Self> {
        let recorder = Recorder::open(&host, id, intent)?;
        let record = recorder.record();
        crate::mounts::leave_container()?;
        let root = Arc::new(Root::open("/".as_ref()).cannot("open the root")?);
        let store = Arc::new(LayerStore::mount(&host, id)?);
        let plan = &record.manifest.plan;
        let image = plan.spec.shape.stored().filter(|_| plan.volumes.iter().any(VolumePlan::is_root));
        let image = image.map(|image| MountedImage::mount(&host, &store, image).map(Arc::new)).transpose()?;
        let storage = Storage::reopen(store, &Sources::new(root, image), &record.manifest)?;
        let chains = recorder.adopt(&storage)?;
        let origin = Manifest { plan: record.manifest.plan, chains, shell: record.manifest.shell };
        let origin = Saved { manifest: origin, at: record.created_at };
        let session = Self::new(id, host, record.created_at, Life::Retained(record.death), storage, origin);
        Ok(Self { recorder: Some(recorder), provenance: record.provenance, ..session })
    }

    fn new(id: Uuid, host: Rc<Host>, created_at: Time, life: Life, storage: Storage, origin: Saved) -> Self {
        let beacon = Beacon::new(host.runtime_dir.socket(id));
        Self {
            id,
            host,
            plan: origin.manifest.plan.clone(),
            created_at,
            provenance: Provenance::default(),
            life: watch::Sender::new(life),
            gate: Gate::new(Main::default()),
            books: Books::open(&storage),
            storage: RefCell::new(storage),
            live: None,
            recorder: None,
            checkpoints: RefCell::new(Checkpoints::new(origin)),
            runs: RefCell::default(),
            saved_step: OnceCell::new(),
            activity: Activity::new(created_at, beacon),
            transfers: Semaphore::new(MAX_TRANSFERS),
            witnesses: Arc::default(),
            pause: Mutex::default(),
        }
    }

    /// Fails unless the session is active.
    pub fn live(&self) -> Result<&Live> {
        self.live.as_ref().filter(|_| *self.life.borrow() == Life::Active).ok_or_else(|| self.refusal())
    }

    /// Whether it is active, and has a request under way or any process but its shell.
    pub fn is_at_work(&self) -> bool {
        self.live()
            .is_ok_and(|live| self.activity.is_busy() || live.runner.has_other_processes().unwrap_or(false))
    }

    /// Fails unless the session is active, or a rollback could make it so.
    pub fn restorable(&self) -> Result<&Live> {
        let is_whole = |live: &&Live| self.life.borrow().is_restorable() && !live.sandbox().is_lost();
        self.live().or_else(|refusal| self.live.as_ref().filter(is_whole).ok_or(refusal))
    }

    /// Lets a session that died of its size go on, now that it is shown other storage.
    pub fn revive(&self, _still: &Still<'_>) {
        if self.life.borrow().is_restorable() {
            self.enter(Life::Active);
        }
    }

    fn enter(&self, life: Life) {
        self.activity.beacon.withdraw();
        self.life.send_replace(life);
    }

    /// The answer to a request that the session's state rules out.
    pub fn refusal(&self) -> Failure {
        self.life.borrow().refusal(self.id)
    }

    /// What runs end with, once nothing may run any more.
    pub fn ending(&self) -> Option<Reason> {
        self.life.borrow().ends_runs_with()
    }

    /// The storage, which stays the session's for as long as the guard is held.
    pub fn storage(&self, _guard: &impl Steady) -> Storage {
        self.storage.borrow().clone()
    }

    /// A look at the storage as it is now, which the next `await` may outdate.
    pub fn peek<T>(&self, look: impl FnOnce(&Storage) -> T) -> T {
        look(&self.storage.borrow())
    }

    /// The status, but for whether it is stale, which takes a look at the disk.
    pub fn status(&self) -> Status {
        let shape = &self.plan.spec.shape;
        let looked_up = self.plan.shell.as_ref().filter(|_| shape.own_groups || shape.user.is_some());
        let mut spec = self.plan.spec.clone();
        if let Some(live) = &self.live {
            spec.shape.allow = live.network.allowed();
        }
        Status {
            id: self.id,
            spec,
            supervisor_pid: std::process::id(),
            created_at: self.created_at,
            last_run_at: self.activity.last_run_at(),
            idle_since: self.activity.idle_since(),
            stale: false,
            death: self.life.borrow().death().cloned(),
            own_gid: looked_up.map(|shell| shell.rights.gid),
            own_uid: looked_up.filter(|_| shape.user.is_some()).map(|shell| shell.rights.uid),
            env_removed: self.plan.shell.as_ref().map(|shell| shell.env_removed.clone()).unwrap_or_default(),
            provenance: self.provenance.clone(),
            kept_alive_at: self.activity.kept_alive_at(),
            socket_time: None,
            commits_dir: None,
        }
    }

    /// Takes on and records storage whose mounts are the present ones, or that the session is not shown.
    pub fn replace_storage(&self, _guard: &impl Exclusive, storage: Storage) -> Result<()> {
        self.activity.beacon.withdraw();
        let recorded = self.record(&storage);
        self.storage.replace(storage);
        recorded
    }

    fn record(&self, storage: &Storage) -> Result<()> {
        self.recorder.iter().try_for_each(|recorder| recorder.update(storage))
    }

    /// Mounts and records `storage`: the last step of a switch that may fail and leave the session as it was.
    pub fn prepare_switch(&self, still: &Still<'_>, storage: Storage) -> Result<Switch> {
        let storage = storage.mounted()?;
        let shown = still.live.shown.borrow();
        let change = shown.view.change_to(shown.layout.view(&storage))?;
        self.record(&storage).map(|()| Switch { storage, change })
    }

    /// Shows the session other storage, and returns what it had. That must be kept until the shell has left it:
    /// whoever lets go of an overlay last pays for its teardown.
    pub async fn switch(&self, still: &Still<'_>, Switch { storage, change }: Switch) -> Result<Storage> {
        self.activity.beacon.withdraw();
        let old = self.storage.replace(storage);
        match change.apply(still.live.sandbox()).await {
            Ok(view) => {
                still.live.shown.borrow_mut().view = view;
                still.live.shown_at.set(old.store.file_time().unwrap_or_default());
                Ok(old)
            }
            Err(failure) => {
                // With a mount missing, the session might see what should be hidden.
                self.die(DeathReason::SandboxLost, failure.message.clone()).await;
                still.live.sandbox().destroy();
                Err(failure)
            }
        }
    }

    /// Kills every process, and ends the runs with `reason`. Those that wait their turn go only if the session does.
    pub async fn kill_all(&self, live: &Live, reason: Reason) -> Result<()> {
        for run in self.runs.borrow().unfinished() {
            if self.ending().is_some() || run.status().state != RunState::Queued {
                run.stop(libc::SIGKILL, reason);
            }
        }
        live.sandbox().call_unless_lost(Call::KillAll).await
    }

    /// Enters a state in which nothing runs, and returns once the processes are gone.
    async fn halt(&self, life: Life) {
        let is_restorable = life.is_restorable();
        self.enter(life);
        if let Some((live, reason)) = self.live.as_ref().zip(self.ending()) {
            let killed = self.kill_all(live, reason).await;
            live.network.close().await;
            if !is_restorable || killed.is_err() {
                live.sandbox().destroy();
            }
            killed.or_log("kill the session's processes");
        }
    }

    /// Kills an active session, which keeps its uppers until it is deleted.
    pub async fn die(&self, reason: DeathReason, detail: String) {
        if self.live().is_ok() {
            log::event(format!("died: {detail}"));
            self.halt(Life::Dead(Death { reason, detail })).await;
        }
    }

    pub async fn note_sandbox_lost(&self) {
        self.die(DeathReason::SandboxLost, "its init process was killed".into()).await;
    }

    /// Deletes the session. When this returns, its processes are gone and what is persisted is on record.
    pub async fn delete(&self, purge: bool) -> Result<()> {
        self.gate.shut().await;
        if matches!(*self.life.borrow(), Life::Closing | Life::Closed) {
            self.closed().await;
            return Ok(());
        }
        self.halt(Life::Closing).await;
        if self.recorder.is_some() && self.live.is_some() && !purge {
            self.take_notes().await;
        }
        self.stop_reading();
        let mut recorded = Ok(());
        match &self.recorder {
            Some(recorder) if purge => recorded = recorder.purge(),
            Some(recorder) => recorder.close(),
            None => {}
        }
        if self.live.is_some() {
            let socket = self.host.runtime_dir.socket(self.id);
            tree::if_present(std::fs::remove_file(&socket)).or_log(format_args!("remove {socket:?}"));
        }
        self.enter(Life::Closed);
        recorded
    }

    /// Lets go of what other sessions' commits have kept for this one.
    fn stop_reading(&self) {
        let storage = self.storage.borrow();
        let mut has_undos = false;
        for (volume, base) in storage.workspaces().filter_map(|volume| Some((volume, volume.base.as_ref()?)))
        {
            base.read_since(None);
            volume.undone.layers.iter().for_each(|undo| undo.leave());
            has_undos |= stamps::read(&storage.store.commits, &base.path).within >= volume.ledger.began;
        }
        if has_undos {
            let commits = storage.store.commits.clone();
            threads::later(move || undo::collect(&commits).or_log("remove old undo layers"));
        }
    }

    /// Resolves once the session has been deleted.
    pub async fn closed(&self) {
        self.life.subscribe().wait_for(|life| *life == Life::Closed).await.expect("the sender is here");
    }
}

/// Storage that is ready to be shown to the session.
pub struct Switch {
    storage: Storage,
    change: Change,
}

/// A guard under which nothing else uses the session's storage.
pub trait Exclusive: Steady {}

impl Exclusive for Alone<'_> {}
impl Exclusive for Still<'_> {}
impl Steady for Still<'_> {}
