//! The two ways to a supervisor's process: `exec`, or a fork of the zygote.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use isoexec_protocol::{Channel, ChannelError, Context, Kind, Result, Uuid};
use isoexec_supervisor::zygote;
use rustix::process::Pid;

use super::process::Process;
use crate::lock;

/// For the zygote to fork, which takes it a tenth of a millisecond. The event loop stands still meanwhile.
const FORK_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Starter {
    /// For a process that starts few supervisors.
    Exec,
    /// The zygote is started when it is first needed, and again if it is lost.
    Zygote(Mutex<Option<Zygote>>),
}

pub struct Zygote {
    process: Process,
    channel: Channel,
    orders: u64,
}

impl Starter {
    /// Starts a child of this process as the supervisor of `id`, and returns the other end of its standard input too.
    ///
    /// Holds the thread for a fraction of a millisecond: less than handing the job to another, which could not be had
    /// when PIDs run out.
    pub fn start(&self, id: Uuid) -> Result<(Process, UnixStream)> {
        let Self::Zygote(zygote) = self else { return exec(&["supervise", &id.to_string()]) };
        let mut zygote = lock(zygote);
        let mut fork = || {
            // Each try has a socket of its own, so that a copy which comes too late finds its own closed.
            let (ours, theirs) = socket_pair()?;
            let mut serving = zygote.take().map_or_else(Zygote::start, Ok)?;
            let answer = serving.fork(id, &theirs);
            match answer {
                Ok(_) => *zygote = Some(serving),
                Err(_) => serving.end(),
            }
            Result::<_>::Ok(answer.map(|pid| (pid, ours)))
        };
        let (pid, socket) = match fork()? {
            Err(ChannelError::Closed | ChannelError::TimedOut) => fork()??,
            answer => answer?,
        };
        let pid = Pid::from_raw(pid?).ok_or_else(|| Kind::Internal.because("the zygote gave no pid"))?;
        Ok((Process::of_child(pid).cannot("watch a supervisor")?, socket))
    }
}

impl Zygote {
    fn start() -> Result<Self> {
        let (process, socket) = exec(&zygote::ARGUMENTS)?;
        let mut channel = Channel::new(socket);
        channel.stall_timeout = Some(FORK_TIMEOUT);
        Ok(Self { process, channel, orders: 0 })
    }

    /// Fails if the zygote is of no more use, and otherwise gives its answer.
    fn fork(&mut self, id: Uuid, socket: &OwnedFd) -> Result<Result<i32>, ChannelError> {
        self.orders += 1;
        let order: zygote::Order = (self.orders, id);
        self.channel.send_with(&order, &[socket.as_fd()])?;
        loop {
            let (number, pid): zygote::Answer = self.channel.receive()?;
            if number == self.orders {
                return Ok(pid);
            }
        }
    }

    /// Does not wait, since what has held the zygote up may hold up its end too.
    fn end(self) {
        let Self { process, .. } = self;
        process.kill();
        tokio::spawn(async move {
            process.ended().await;
            process.reap();
        });
    }
}

fn socket_pair() -> Result<(UnixStream, OwnedFd)> {
    UnixStream::pair().map(|(ours, theirs)| (ours, theirs.into())).cannot("make a socket pair")
}

/// Starts this executable in another role.
fn exec(arguments: &[&str]) -> Result<(Process, UnixStream)> {
    let (ours, theirs) = socket_pair()?;
    let executable = isoexec_supervisor::read_only_executable().cannot("open this executable")?;
    // Setting more than this, such as the directory, would make `spawn` copy the whole gateway with `fork`.
    let mut command = Command::new(executable);
    command
        .arg0("isoexec")
        .args(arguments)
        .env_remove("EXECD_ACCESS_TOKEN")
        .env_remove("ISOEXEC_METRICS_TOKEN");
    let child = command.stdin(theirs).stdout(Stdio::null()).spawn().cannot("start a supervisor")?;
    Ok((Process::of_child(Pid::from_child(&child)).cannot("watch a supervisor")?, ours))
}
