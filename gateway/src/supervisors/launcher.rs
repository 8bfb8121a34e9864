//! Starting supervisors, and seeing each to its end.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use isoexec_protocol::{
    AsyncChannel, Boot, Channel, Context, Create, Created, Failure, Host, IsolatorKind, Kind, Preparation,
    Result, Role, RuntimeDir, Uuid, call, new_id,
};
use isoexec_supervisor::probe::extract_bwrap;
use tokio::sync::{Notify, SetOnce};
use tokio::time::timeout;

use super::link::Link;
use super::peer::Peer;
use super::process::Process;
use super::starter::Starter;
use crate::lock;

/// The id of the supervisor that collects, which has no session.
const COLLECTOR: Uuid = Uuid::nil();
/// For a supervisor to make its namespaces and shell. It has no socket yet, by which a hang would be noticed.
const BOOT_TIMEOUT: Duration = Duration::from_secs(120);
/// For a supervisor that has no session to clear up and end by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

/// The usual reason for a create that never ends.
pub(super) const HUNG_MOUNT: &str = "check that every mount in the workspace and the binds answers";

pub struct Launcher {
    pub host: Host,
    pub runtime_dir: Arc<RuntimeDir>,
    /// What sessions' variables are chosen from.
    environment: Vec<(OsString, OsString)>,
    starter: Starter,
    /// The extracted bubblewrap, which every supervisor shares.
    bwrap: OnceLock<OwnedFd>,
    /// The supervisors of sessions and spares that are being watched.
    watched: Mutex<HashSet<Uuid>>,
    /// Told when a supervisor may have left something behind.
    pub litter: Notify,
}

/// A supervisor that is being watched.
pub struct Supervisor {
    pub process: Process,
    /// Set once it has ended and been reaped: to why, if that was a crash.
    crash: SetOnce<Option<String>>,
}

impl Supervisor {
    /// Waits until it has ended and been reaped, and says why if it crashed.
    pub async fn ended(&self) -> Option<&str> {
        self.crash.wait().await.as_deref()
    }
}

/// A supervisor that has been sent its [`Boot`]. Unless it is told to keep a session, dropping this ends it.
pub struct Launched {
    pub id: Uuid,
    pub link: Link,
    pub supervisor: Arc<Supervisor>,
    has_booted: bool,
    minder: Minder,
}

/// Sees to it that a spare ends unless it makes a session. One that waits for a hung mount would not notice that its
/// connection has closed.
struct Minder(Option<(Arc<Launcher>, Uuid, Arc<Supervisor>)>);

impl Minder {
    fn end(&mut self, grace: Duration) -> Option<impl Future<Output = ()> + use<>> {
        let (launcher, id, supervisor) = self.0.take()?;
        Some(async move {
            if timeout(grace, supervisor.ended()).await.is_err() {
                supervisor.process.kill();
                if timeout(KILL_TIMEOUT, supervisor.ended()).await.is_err() {
                    // A file system that has taken a request holds even a killed process until it answers.
                    let _ = std::fs::remove_file(launcher.runtime_dir.socket(id));
                    tracing::warn!(
                        supervisor_pid = supervisor.process.pid,
                        "a killed supervisor does not end"
                    );
                }
            }
        })
    }
}

impl Drop for Minder {
    fn drop(&mut self) {
        if let (Some(end), Ok(runtime)) = (self.end(EXIT_TIMEOUT), tokio::runtime::Handle::try_current()) {
            runtime.spawn(end);
        }
    }
}

impl Launcher {
    pub fn new(host: Host, environment: Vec<(OsString, OsString)>, starter: Starter) -> Arc<Self> {
        Arc::new(Self {
            starter,
            runtime_dir: Arc::new(host.runtime_dir.clone()),
            host,
            environment,
            bwrap: OnceLock::new(),
            watched: Mutex::default(),
            litter: Notify::new(),
        })
    }

    /// Starts a supervisor for a new session, and does not wait for it.
    pub fn spare(self: &Arc<Self>, preparation: Preparation) -> Result<Launched> {
        self.launch(new_id(), Role::Spare(preparation))
    }

    /// A connection, good for one request, to a supervisor that serves a closed session from its record.
    pub async fn retained(self: &Arc<Self>, id: Uuid) -> Result<Link> {
        let mut launched = self.launch(id, Role::Retained)?;
        launched.link.reply().await.map(|()| launched.link)
    }

    /// Removes what crashed supervisors left.
    pub async fn collect(self: &Arc<Self>) -> Result<()> {
        self.launch(COLLECTOR, Role::Collect)?.link.reply().await
    }

    /// Collects if a supervisor may have left something, for a command that has no later time to do it.
    pub async fn collect_if_littered(self: &Arc<Self>) -> Result<()> {
        if self.litter.notified().now_or_never().is_some() { self.collect().await } else { Ok(()) }
    }

    fn launch(self: &Arc<Self>, id: Uuid, role: Role) -> Result<Launched> {
        let is_spare = matches!(role, Role::Spare(_));
        let bwrap =
            (is_spare && self.host.isolator == IsolatorKind::Bwrap).then(|| self.bwrap()).transpose()?;
        let (process, socket) = self.starter.start(id)?;
        let supervisor = self.watch(id, process, is_spare);
        let channel = Channel::new(socket);
        let boot = Boot { host: self.host.clone(), environment: self.environment.clone(), role };
        channel.send_with(&boot, bwrap.map(AsFd::as_fd).as_slice())?;
        let link = Link::new(AsyncChannel::new(channel)?, Peer::unwatched(self.runtime_dir.clone(), id));
        let minder = Minder(is_spare.then(|| (self.clone(), id, supervisor.clone())));
        Ok(Launched { id, link, supervisor, has_booted: false, minder })
    }

    fn bwrap(&self) -> Result<&OwnedFd> {
        if let Some(extracted) = self.bwrap.get() {
            return Ok(extracted);
        }
        let extracted = extract_bwrap().cannot("extract bwrap")?;
        Ok(self.bwrap.get_or_init(|| extracted))
    }

    pub(super) fn is_watching(&self, id: Uuid) -> bool {
        lock(&self.watched).contains(&id)
    }

    pub(super) fn watch(self: &Arc<Self>, id: Uuid, process: Process, has_socket: bool) -> Arc<Supervisor> {
        let supervisor = Arc::new(Supervisor { process, crash: SetOnce::new() });
        if has_socket {
            lock(&self.watched).insert(id);
        }
        tokio::spawn(self.clone().see_out(id, supervisor.clone(), has_socket));
        supervisor
    }

    async fn see_out(self: Arc<Self>, id: Uuid, supervisor: Arc<Supervisor>, has_socket: bool) {
        supervisor.process.ended().await;
        let how = supervisor.process.reap();
        let has_crashed = has_socket && std::fs::remove_file(self.runtime_dir.socket(id)).is_ok();
        let mut crash = None;
        if has_crashed || how.is_some() {
            let how = self.take_last_words(id).or(how).unwrap_or("was killed".into());
            crash = has_crashed.then(|| format!("its supervisor {how}"));
            self.litter.notify_one();
        }
        self.relay_failures(id);
        if has_socket {
            lock(&self.watched).remove(&id);
        }
        supervisor.crash.set(crash).expect("a supervisor ends once");
    }

    pub(super) fn take_last_words(&self, id: Uuid) -> Option<String> {
        take_file(&self.runtime_dir.last_words(id))
    }

    /// Moves the failures that a supervisor has logged into this process's log. Any of them may have left a layer
    /// behind, and they are all that is known of how another process's child ended.
    pub(super) fn relay_failures(&self, id: Uuid) {
        for error in take_file(&self.runtime_dir.failure_log(id)).unwrap_or_default().lines() {
            tracing::warn!(session_id = %id, error, "a supervisor logged a failure");
            // A collector that cannot remove something would otherwise call for itself without end.
            if id != COLLECTOR {
                self.litter.notify_one();
            }
        }
    }
}

/// Reads and removes a file, so that of several readers only one gets it.
fn take_file(path: &Path) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    std::fs::remove_file(path).is_ok().then_some(text)
}

impl Launched {
    /// Waits until a spare is ready.
    pub(super) async fn booted(&mut self) -> Result<()> {
        if !self.has_booted {
            let Ok(reply) = timeout(BOOT_TIMEOUT, self.link.reply::<()>()).await else {
                self.supervisor.process.kill();
                return Err(Kind::Unavailable.because("a supervisor did not start in time"));
            };
            reply.map_err(|failure| if_gone(failure, "a supervisor ended as it started"))?;
            self.has_booted = true;
        }
        Ok(())
    }

    /// Gives a spare its session.
    pub async fn create(&mut self, create: Create) -> Result<Created> {
        self.booted().await?;
        let created =
            self.link.call(call::create(create)).await.map_err(|failure| match self.link.has_hung {
                true => Kind::Unavailable
                    .because(format!("the session's supervisor stopped answering; {HUNG_MOUNT}")),
                false => if_gone(failure, "a supervisor ended while it was making the session"),
            })?;
        self.minder.0 = None;
        Ok(created)
    }

    /// Lets the session outlive this process, and returns the connection to it.
    pub fn keep(self) -> Option<AsyncChannel> {
        self.link.keep_session()
    }

    /// Ends the supervisor and whatever session it has, and waits until it has cleared up.
    pub fn end(mut self) -> impl Future<Output = ()> {
        let forced = self.minder.end(if self.link.has_hung { Duration::ZERO } else { EXIT_TIMEOUT });
        drop(self.link);
        async move {
            match forced {
                Some(end) => end.await,
                None => drop(self.supervisor.ended().await),
            }
        }
    }
}

/// The loss of a supervisor that no client knows of is no missing session, but a reason to try again.
fn if_gone(failure: Failure, what: &str) -> Failure {
    if failure.kind == Kind::NoSession { Kind::Unavailable.because(what) } else { failure }
}
