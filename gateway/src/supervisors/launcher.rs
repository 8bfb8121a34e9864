//! Starting supervisors, and seeing each to its end.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use isoexec_protocol::{
    AsyncChannel, Boot, Channel, Context, Create, Host, Kind, Reply, Request, Result, Role, RuntimeDir,
    Status, Uuid,
};
use rustix::process::Pid;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::link::Peer;
use super::{Link, Process, lock, unexpected};

/// For a supervisor to make its namespaces and shell. It has no socket yet, by which a hang would be noticed.
const BOOT_PATIENCE: Duration = Duration::from_secs(120);

pub struct Launcher {
    pub host: Host,
    pub(super) runtime_dir: Arc<RuntimeDir>,
    /// The extracted bubblewrap, which every supervisor shares.
    bwrap: Option<Arc<OwnedFd>>,
    /// The supervisors of sessions and spares that are being watched.
    watched: Mutex<HashSet<Uuid>>,
    /// Told when a supervisor may have left something behind.
    pub(super) litter: Notify,
}

/// A supervisor that is being watched.
pub struct Supervisor {
    pub process: Process,
    /// Why it ended, if that was a crash.
    crash: OnceLock<String>,
    settled: CancellationToken,
}

impl Supervisor {
    /// Waits until it has ended and been reaped, and says why if it crashed.
    pub async fn ended(&self) -> Option<&str> {
        self.settled.cancelled().await;
        self.crash.get().map(String::as_str)
    }
}

/// A supervisor that has been sent its [`Boot`]. Until it has a session, dropping this ends it.
pub struct Launched {
    pub id: Uuid,
    pub link: Link,
    pub supervisor: Arc<Supervisor>,
}

/// What a supervisor says of its new session.
pub struct Begun {
    pub status: Status,
    pub warnings: Vec<String>,
    pub namespace_time: Duration,
}

impl Launcher {
    pub fn new(host: Host, bwrap: Option<Arc<OwnedFd>>) -> Arc<Self> {
        let runtime_dir = Arc::new(host.runtime_dir.clone());
        Arc::new(Self { host, runtime_dir, bwrap, watched: Mutex::default(), litter: Notify::new() })
    }

    /// Starts a supervisor for `id`, and does not wait for it. Holds the thread until the child has run `exec`,
    /// a fraction of a millisecond: less than handing the job to another, which could not be had when PIDs run out.
    pub fn launch(self: &Arc<Self>, id: Uuid, role: Role) -> Result<Launched> {
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        // Setting more than this, such as the directory, would make `spawn` copy the whole gateway with `fork`.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("isoexec").arg("supervise").arg(id.to_string()).env_remove("EXECD_ACCESS_TOKEN");
        let mut child = command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .cannot("start a supervisor")?;
        let process =
            Process::open(Pid::from_child(&child)).cannot("watch a supervisor").inspect_err(|_| {
                let _ = child.kill().and_then(|()| child.wait());
            })?;
        let supervisor = self.watch(id, process, matches!(role, Role::Spare(_)));
        let channel = Channel::new(ours);
        let bwrap: Vec<_> = self.bwrap.iter().map(|executable| executable.as_fd()).collect();
        channel.send_with(&Boot { host: self.host.clone(), role }, &bwrap)?;
        let peer = Peer { runtime_dir: self.runtime_dir.clone(), id, entry: None };
        Ok(Launched { id, link: Link::new(AsyncChannel::new(channel)?, peer), supervisor })
    }

    /// Starts a supervisor for one job, and waits until it has done it or is ready for it.
    pub async fn helper(self: &Arc<Self>, id: Uuid, role: Role) -> Result<Link> {
        let mut launched = self.launch(id, role)?;
        launched.link.reply().await.map(|_| launched.link)
    }

    pub(super) fn is_watching(&self, id: Uuid) -> bool {
        lock(&self.watched).contains(&id)
    }

    pub(super) fn watch(self: &Arc<Self>, id: Uuid, process: Process, has_socket: bool) -> Arc<Supervisor> {
        let supervisor =
            Arc::new(Supervisor { process, crash: OnceLock::new(), settled: CancellationToken::new() });
        lock(&self.watched).extend(has_socket.then_some(id));
        let (launcher, watched) = (self.clone(), supervisor.clone());
        tokio::spawn(async move {
            watched.process.ended().await;
            let how = watched.process.reap();
            let has_crashed = has_socket && std::fs::remove_file(launcher.runtime_dir.socket(id)).is_ok();
            if has_crashed || how.is_some() {
                let how = launcher.take_last_words(id).or(how).unwrap_or("was killed".into());
                has_crashed.then(|| watched.crash.set(format!("its supervisor {how}")));
                launcher.litter.notify_one();
            }
            has_socket.then(|| lock(&launcher.watched).remove(&id));
            watched.settled.cancel();
        });
        supervisor
    }

    pub(super) fn take_last_words(&self, id: Uuid) -> Option<String> {
        let path = self.runtime_dir.last_words(id);
        std::fs::read_to_string(&path).ok().inspect(|_| drop(std::fs::remove_file(&path)))
    }
}

impl Launched {
    /// Waits until a spare is ready.
    pub async fn booted(&mut self) -> Result<()> {
        match tokio::time::timeout(BOOT_PATIENCE, self.link.reply()).await {
            Ok(Err(failure)) if failure.kind == Kind::NoSession => {
                Err(Kind::Unavailable.because("a supervisor ended as it started"))
            }
            Ok(reply) => reply.map(drop),
            Err(_) => {
                self.supervisor.process.kill();
                Err(Kind::Unavailable.because("a supervisor did not start in time"))
            }
        }
    }

    /// Gives a spare that is ready its session.
    pub async fn create(&mut self, create: Create) -> Result<Begun> {
        match self.link.call(&Request::Create(create.into())).await {
            Ok(Reply::Created { status, warnings, namespace_micros }) => Ok(Begun {
                status: *status,
                warnings,
                namespace_time: Duration::from_micros(namespace_micros),
            }),
            Ok(other) => Err(unexpected(&other)),
            Err(failure) if failure.kind == Kind::NoSession => {
                Err(Kind::Unavailable.because(failure.message))
            }
            Err(failure) => Err(failure),
        }
    }
}
