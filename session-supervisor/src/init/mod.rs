//! `isoexec init`: PID 1 of a session.
//!
//! It exists because only a process inside the namespaces can mount there, start shells and reap orphans. It
//! keeps the daemon's capabilities, and that, with being undumpable, puts it beyond the reach of the session,
//! whose processes all start through [`spawn`]. It does what its supervisor asks over standard input, and exits
//! when that closes; the kernel then kills the rest. The isolator's process reaps it.

mod attach;
mod dev;
mod exec;
pub mod messages;
mod signal;
mod spawn;

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use isoexec_protocol::{Channel, ChannelError, Context, Kind, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, DumpableBehavior, PidfdFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use self::attach::Root;
use self::messages::{Answer, Call, Exit};
use crate::network::stream_socket;
use crate::procfs::Procfs;

/// Runs `init` in the namespaces that bwrap has made.
///
/// # Safety
/// It closes every descriptor above 2, so it must be the first thing that `main` does.
pub unsafe fn main() -> ExitCode {
    // SAFETY: nothing has opened a descriptor yet.
    unsafe { run(|| Ok(())) }.into()
}

/// Runs `init` once `enter` has made the base mounts, and returns its exit code.
///
/// # Safety
/// Once `enter` has returned, no code that will still run in this process may own a descriptor above 2.
pub unsafe fn run(enter: impl FnOnce() -> Result<()>) -> u8 {
    let start = || {
        // Everything below, and above all signalling every process, is safe only in a namespace of our own.
        if !process::getpid().is_init() {
            return Err(Kind::Internal.because("init must be PID 1 of a new namespace"));
        }
        enter()?;
        // SAFETY: the caller vouches for the descriptors.
        unsafe { crate::process::start_clean(c"isoexec-init") }.cannot("drop what init inherited")?;
        Init::start()
    };
    match start() {
        Ok(init) => {
            init.serve();
            0
        }
        Err(failure) => {
            eprintln!("{failure}");
            1
        }
    }
}

struct Init {
    supervisor: Channel,
    child_signals: SignalFd,
    root: Root,
    procfs: Procfs,
    /// Who waits for which process to end.
    waiting: HashMap<u32, Channel>,
    frozen: Vec<u32>,
    has_spawned: bool,
}

impl Init {
    fn start() -> Result<Self> {
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot("become undumpable")?;

        let supervisor =
            Channel::new(std::io::stdin().as_fd().try_clone_to_owned().cannot("take the socket")?);
        let root = Root::complete().cannot("mount /dev and /proc")?;
        let procfs = Procfs::under(&root.directory).cannot("open /proc")?;
        crate::process::reset_signals();
        let children = SigSet::from(Signal::SIGCHLD);
        children.thread_block().cannot("block SIGCHLD")?;
        let child_signals = SignalFd::with_flags(&children, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
            .cannot("watch children")?;
        let mounts = std::fs::File::open("/proc/self/ns/mnt").cannot("open the mount namespace")?;
        let own = process::pidfd_open(process::getpid(), PidfdFlags::empty()).cannot("open a pidfd")?;
        crate::process::silence_stdio().cannot("open /dev/null")?;
        // Where that cannot be had, the supervisor's watch on the disk is all that there is.
        let allocations = isoexec_seccomp::allocations::hold().ok();
        let mut fds = vec![root.directory.as_fd(), root.dev.as_fd(), own.as_fd(), mounts.as_fd()];
        fds.extend(allocations.as_ref().map(AsFd::as_fd));
        supervisor.send_with(&Answer::Ok(0), &fds)?;
        Ok(Self {
            supervisor,
            child_signals,
            root,
            procfs,
            waiting: HashMap::new(),
            frozen: Vec::new(),
            has_spawned: false,
        })
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "it watches two descriptors, and tries again after a signal"
    )]
    fn serve(mut self) {
        loop {
            let mut watched = [
                PollFd::new(&self.supervisor, PollFlags::IN),
                PollFd::new(&self.child_signals, PollFlags::IN),
            ];
            if poll(&mut watched, None).is_err() {
                continue;
            }
            let [called, child_ended] = watched.map(|source| !source.revents().is_empty());
            if child_ended {
                // Only the wake-up matters, since one signal may stand for many children.
                let _ = self.child_signals.read_signal();
                self.reap(libc::WNOHANG);
            }
            if called && self.answer().is_err() {
                return;
            }
        }
    }

    fn answer(&mut self) -> Result<(), ChannelError> {
        let call = self.supervisor.receive()?;
        let fds: Vec<_> = std::iter::from_fn(|| self.supervisor.take_fd().ok()).collect();
        let with_root = matches!(call, Call::Mount(_));
        let mut made = Vec::new();
        match self.perform(call, fds, &mut made) {
            answer @ Ok(_) if with_root => self.supervisor.send_with(&answer, &[self.root.directory.as_fd()]),
            answer => self.supervisor.send_with(&answer, &made.iter().map(AsFd::as_fd).collect::<Vec<_>>()),
        }
    }

    /// Puts what is to go with the answer in `made`.
    fn perform(&mut self, call: Call, fds: Vec<OwnedFd>, made: &mut Vec<OwnedFd>) -> Answer {
        match call {
            Call::Mount(steps) => self.root.change(&steps, fds, &self.procfs)?,
            Call::EnterNetwork => {
                let namespace = fds.first().ok_or_else(|| Kind::Internal.because("no network came"))?;
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                    .cannot("enter the network namespace")?;
            }
            Call::Socket(family) => made.push(stream_socket(family).cannot("make a socket")?),
            Call::RenewIpc => crate::mounts::unshare(UnshareFlags::NEWIPC).cannot("make an IPC namespace")?,
            Call::Spawn(request) => {
                let mut fds = fds.into_iter();
                let waiter =
                    fds.next().ok_or_else(|| Kind::Internal.because("a spawn came without its socket"))?;
                if !std::mem::replace(&mut self.has_spawned, true) && request.job.is_some() {
                    spawn::reserve_shell_pid()?;
                }
                let pid = spawn::spawn(&request, fds.collect())?;
                self.waiting.insert(pid, Channel::new(waiter));
                return Ok(pid.into());
            }
            Call::Signal { shell, tags, signal } => {
                let cpu_ms = signal::signal_run(&self.procfs, shell, &tags, signal);
                self.reap(libc::WNOHANG);
                return cpu_ms;
            }
            Call::KillAll => {
                // `run` made sure that this is PID 1, so "all" is the session. It fails only if none is left.
                let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(-1), Signal::SIGKILL);
                self.frozen.clear();
                self.reap(0);
            }
            Call::Freeze { except } => signal::freeze(&self.procfs, except, &mut self.frozen)?,
            Call::Thaw => signal::thaw(&mut self.frozen),
        }
        Ok(0)
    }

    /// Reaps until no child is left, or with `WNOHANG` until none is ready.
    fn reap(&mut self, flags: libc::c_int) {
        while let Some((pid, exit)) = wait(flags) {
            if let Some(waiter) = self.waiting.remove(&pid) {
                // The supervisor may have stopped waiting.
                let _ = waiter.send(&exit);
            }
        }
    }
}

fn wait(flags: libc::c_int) -> Option<(u32, Exit)> {
    let mut status = 0;
    // SAFETY: `rusage` is plain numbers, for which zero is a value.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live values of the types that the call fills in.
    let pid = unsafe { libc::wait4(-1, &raw mut status, flags | libc::__WALL, &raw mut usage) };
    let code = if libc::WIFEXITED(status) { libc::WEXITSTATUS(status) } else { 128 + libc::WTERMSIG(status) };
    let millis = |time: libc::timeval| (time.tv_sec * 1000 + time.tv_usec / 1000).unsigned_abs();
    let exit = Exit {
        code: code.to_le_bytes()[0],
        cpu_ms: millis(usage.ru_utime) + millis(usage.ru_stime),
        peak_memory_bytes: usage.ru_maxrss.unsigned_abs() * 1024,
        with_init: false,
    };
    (pid > 0).then_some((pid.unsigned_abs(), exit))
}
