//! The supervisor's handle on its namespaces and the `init` in them.

use std::cell::RefCell;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use isoexec_bwrap::BaseMounts;
use isoexec_protocol::{AsyncChannel, Channel, ChannelError, Context, Kind, Result, Watched, is_pending};
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, pidfd_send_signal, waitpid};
use tokio::io::Interest;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::init::messages::{Answer, Call, Exit, Spawn, Step};
use crate::isolator::Isolator;
use crate::log::OrLog;
use crate::procfs::Procfs;
use crate::tree::Root;

/// Longer than `init` itself waits for anything.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// Fewer than the kernel passes in one message.
const MOUNTS_PER_CALL: usize = 128;

pub struct Sandbox {
    isolator: Pid,
    init: Watched,
    line: Mutex<Line>,
    root: RefCell<Arc<OwnedFd>>,
    /// The session's `/dev`, writable.
    pub dev: OwnedFd,
    pub procfs: Procfs,
    pub mount_namespace: Arc<OwnedFd>,
    /// Where calls of `fallocate` wait, until that is taken by whoever answers them.
    pub allocations: Option<OwnedFd>,
}

struct Line {
    channel: AsyncChannel,
    /// Whether an answer is due to a caller that has stopped waiting.
    is_behind: bool,
    /// Whether the last call was one whose answer brings the root.
    expects_root: bool,
}

/// A process that `init` started.
pub struct Spawned {
    pub pid: u32,
    exit: AsyncChannel,
}

impl Spawned {
    /// Waits for its end.
    pub async fn ended(&mut self) -> Exit {
        let killed = Exit {
            code: isoexec_protocol::Outcome::KILLED,
            cpu_ms: 0,
            peak_memory_bytes: 0,
            with_init: true,
        };
        self.exit.receive().await.unwrap_or(killed)
    }
}

fn socket_pair() -> Result<(AsyncChannel, OwnedFd)> {
    let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
    Ok((AsyncChannel::new(Channel::new(ours))?, theirs.into()))
}

/// What is in a pipe now. A process that the isolator left behind may still hold the other end.
fn read_waiting(mut pipe: &io::PipeReader) -> String {
    let mut bytes = [0; 4096];
    let length = if is_pending(pipe, PollFlags::IN) { pipe.read(&mut bytes).unwrap_or(0) } else { 0 };
    String::from_utf8_lossy(&bytes[..length]).into_owned()
}

impl Sandbox {
    pub async fn start(isolator: &dyn Isolator, root: &Root) -> Result<Self> {
        let (mut channel, socket) = socket_pair()?;
        let (complaints, complain) = io::pipe().cannot("make a pipe")?;
        let base = BaseMounts::covering(|path| root.follow(path, OFlags::PATH | OFlags::DIRECTORY).is_ok());
        let isolator = isolator.start(&base, socket, complain.into()).cannot("start the isolator")?;
        let greeting = async { channel.receive::<Answer>().await? };
        let greeting = timeout(ANSWER_TIMEOUT, greeting).await;
        if let Err(failure) = greeting.unwrap_or_else(|_| Err(ChannelError::TimedOut.into())) {
            kill_process(isolator, Signal::KILL).or_log("kill the isolator");
            waitpid(Some(isolator), WaitOptions::empty()).or_log("wait for the isolator");
            // An isolator that has no complaint did its part, and the fault is at this end.
            let complaint = read_waiting(&complaints);
            let cause = if complaint.is_empty() { &failure.message } else { complaint.trim() };
            return Err(Kind::Unavailable.because(format!("cannot make the namespaces: {cause}")));
        }
        let root = channel.take_fd()?;
        let dev = channel.take_fd()?;
        let init = channel.take_fd()?;
        Ok(Self {
            isolator,
            mount_namespace: Arc::new(channel.take_fd()?),
            allocations: channel.take_fd().ok(),
            init: Watched::new(init, Interest::READABLE).cannot("watch init")?,
            line: Mutex::new(Line { channel, is_behind: false, expects_root: false }),
            procfs: Procfs::under(&root).cannot("open the session's /proc")?,
            root: RefCell::new(Arc::new(root)),
            dev,
        })
    }

    /// The root of the tree that the session sees.
    pub fn root(&self) -> Arc<OwnedFd> {
        self.root.borrow().clone()
    }

    /// Resolves when `init` has gone, and every process with it.
    pub async fn lost(&self) {
        self.init.readable().await.or_log("watch init");
    }

    pub fn is_lost(&self) -> bool {
        is_pending(self.init.get_ref(), PollFlags::IN)
    }

    /// Ends `init` without asking it.
    pub fn destroy(&self) {
        match pidfd_send_signal(self.init.get_ref(), Signal::KILL) {
            Err(Errno::SRCH) => {}
            sent => sent.or_log("kill init"),
        }
    }

    pub async fn call(&self, call: Call) -> Answer {
        Ok(self.call_with(call, &[]).await?.0)
    }

    pub async fn call_for_fds(&self, call: Call) -> Result<Vec<OwnedFd>> {
        Ok(self.call_with(call, &[]).await?.1)
    }

    pub async fn enter_network(&self, namespace: impl AsFd) -> Result<()> {
        self.call_with(Call::EnterNetwork, &[namespace.as_fd()]).await.map(drop)
    }

    /// For a call that has nothing left to do if `init` has gone, and every process with it.
    pub async fn call_unless_lost(&self, call: Call) -> Result<()> {
        match self.call(call).await {
            Err(_) if is_pending(&self.line.lock().await.channel, PollFlags::HUP) || self.is_lost() => Ok(()),
            answer => answer.map(drop),
        }
    }

    pub async fn spawn(&self, request: Spawn, fds: &[BorrowedFd<'_>]) -> Result<Spawned> {
        let (exit, waiter) = socket_pair()?;
        let (pid, _) = self.call_with(Call::Spawn(request), &[&[waiter.as_fd()], fds].concat()).await?;
        Ok(Spawned { pid: pid.try_into().unwrap_or(u32::MAX), exit })
    }

    /// Takes each step in turn; one that needs a mount has it beside it.
    pub async fn mount(&self, mut steps: Vec<(Step, Option<OwnedFd>)>) -> Result<()> {
        while !steps.is_empty() {
            let (batch, mounts): (_, Vec<_>) = steps.drain(..steps.len().min(MOUNTS_PER_CALL)).unzip();
            let mounts: Vec<_> = mounts.iter().flatten().map(AsFd::as_fd).collect();
            self.call_with(Call::Mount(batch), &mounts).await?;
        }
        Ok(())
    }

    async fn call_with(&self, call: Call, fds: &[BorrowedFd<'_>]) -> Result<(u64, Vec<OwnedFd>)> {
        let mut line = self.line.lock().await;
        let exchange = async {
            if line.is_behind {
                self.next_answer(&mut line).await?.ok();
            }
            line.channel.send_with(&call, fds).await?;
            (line.is_behind, line.expects_root) = (true, matches!(call, Call::Mount(_)));
            self.next_answer(&mut line).await?
        };
        timeout(ANSWER_TIMEOUT, exchange).await.unwrap_or_else(|_| {
            self.destroy();
            Err(Kind::Unavailable.because("the session's init does not answer"))
        })
    }

    async fn next_answer(&self, line: &mut Line) -> Result<Result<(u64, Vec<OwnedFd>)>> {
        let answer: Answer = line.channel.receive().await?;
        line.is_behind = false;
        let mut fds: Vec<_> = std::iter::from_fn(|| line.channel.take_fd().ok()).collect();
        if let Some(root) = fds.pop_if(|_| line.expects_root) {
            self.root.replace(Arc::new(root));
        }
        Ok(answer.map(|number| (number, fds)))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.destroy();
        waitpid(Some(self.isolator), WaitOptions::empty()).or_log("wait for the isolator");
    }
}
