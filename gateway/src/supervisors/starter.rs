//! The two ways to a supervisor's process: `exec`, or a fork of the zygote.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use isoexec_protocol::{Channel, ChannelError, Context, Kind, Result, Uuid};
use isoexec_supervisor::zygote;
use rustix::process::Pid;

use crate::lock;

/// For the zygote to fork, which takes it a tenth of a millisecond.
const FORK_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Starter {
    /// For a process that starts few supervisors.
    Exec,
    /// The zygote is started when it is first needed, and again if it is lost.
    Zygote(Mutex<Option<Zygote>>),
}

pub struct Zygote {
    process: Child,
    channel: Channel,
    orders: u64,
}

impl Starter {
    /// Starts a child of this process as the supervisor of `id`, with `socket` as its standard input.
    ///
    /// Holds the thread for a fraction of a millisecond: less than handing the job to another, which could not be had
    /// when PIDs run out.
    pub fn start(&self, id: Uuid, socket: OwnedFd) -> Result<Pid> {
        let Self::Zygote(zygote) = self else {
            return exec(&["supervise", &id.to_string()], socket).map(|child| Pid::from_child(&child));
        };
        let mut zygote = lock(zygote);
        let mut fork = || {
            let mut serving = zygote.take().map_or_else(Zygote::start, Ok)?;
            let answer = serving.fork(id, &socket);
            // One that has not answered is ended.
            *zygote = answer.is_ok().then_some(serving);
            Result::<_>::Ok(answer)
        };
        let forked = match fork()? {
            Err(ChannelError::Closed) => fork()??,
            answer => answer?,
        };
        Pid::from_raw(forked?).ok_or_else(|| Kind::Internal.because("the zygote gave no pid"))
    }
}

impl Zygote {
    fn start() -> Result<Self> {
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        let mut channel = Channel::new(ours);
        channel.stall_timeout = Some(FORK_TIMEOUT);
        Ok(Self { process: exec(&zygote::ARGUMENTS, theirs.into())?, channel, orders: 0 })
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
}

impl Drop for Zygote {
    fn drop(&mut self) {
        // These fail only if it has been reaped already.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Starts this executable in another role.
fn exec(arguments: &[&str], socket: OwnedFd) -> Result<Child> {
    let executable = isoexec_supervisor::read_only_executable().cannot("open this executable")?;
    // Setting more than this, such as the directory, would make `spawn` copy the whole gateway with `fork`.
    let mut command = Command::new(executable);
    command
        .arg0("isoexec")
        .args(arguments)
        .env_remove("EXECD_ACCESS_TOKEN")
        .env_remove("ISOEXEC_METRICS_TOKEN");
    command.stdin(socket).stdout(Stdio::null()).spawn().cannot("start a supervisor")
}
