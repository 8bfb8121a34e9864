//! Starting a process: the one place where a session's processes lose the daemon's rights.
//!
//! The session can stop a new process, or make its `execve` wait. So `init` does not wait for a job at all: one that
//! cannot start says why on its own stderr and exits. It waits only for the main shell, and not for long.

use std::convert::Infallible;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Decoder, Frame, Kind, Result, wait_for};
use rustix::event::PollFlags;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};

use super::exec::{Refusal, execute};
use super::messages::{JobStart, Spawn};
use crate::fork::{fork_as, fork_into};
use crate::tag::Carrier;

/// Clients take `$$` of at most 2 as the sign of a PID namespace.
const MAIN_SHELL_PID: libc::pid_t = 2;
/// For the main shell to reach its program. The supervisor waits twice as long before it gives `init` up.
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the pid: a job's at once, and the main shell's once its program is running.
pub fn spawn(request: &Spawn, mut fds: Vec<OwnedFd>) -> Result<u32> {
    let cgroup = (request.in_cgroup && !fds.is_empty()).then(|| fds.remove(0));
    let child = match &request.job {
        Some(job) => {
            let stdio = fds.try_into().map_err(|_| Kind::Internal.because("a job came without its pipes"))?;
            start(cgroup, None, |to_join| {
                let Err(Refusal { exit_code, failure }) = become_job(request, job, to_join, stdio);
                // If this fails too, the exit code tells.
                let _ = io::stderr().write_all(format!("isoexec: {failure}\n").as_bytes());
                exit_code
            })?
        }
        None => {
            let (complaints, mut complain) = io::pipe().cannot("make a pipe")?;
            let child = start(cgroup, Some(MAIN_SHELL_PID), move |to_join| {
                let Err(Refusal { exit_code, failure }) = become_shell(request, to_join, &complain);
                let _ = complain.write_all(&isoexec_protocol::encode(&failure).unwrap_or_default());
                exit_code
            })?;
            await_program(child, complaints)?;
            child
        }
    };
    Ok(child.as_raw_nonzero().get().unsigned_abs())
}

/// Uses up the main shell's pid, so that no job gets it in turn and a later shell can ask for it.
pub fn reserve_shell_pid() -> Result<()> {
    let child = start(None, None, |_| 0)?;
    process::waitpid(Some(child), WaitOptions::empty()).map(drop).cannot("reserve the shell's pid")
}

/// Forks. The copy calls `work`, with the cgroup if it has yet to join that, and exits with the code that comes back.
fn start(
    cgroup: Option<OwnedFd>,
    pid: Option<libc::pid_t>,
    work: impl FnOnce(Option<OwnedFd>) -> u8,
) -> Result<Pid> {
    // SAFETY: `init` has one thread, and the copy goes on to `execve` or `_exit` just below.
    let born_inside = cgroup.as_ref().and_then(|cgroup| unsafe { fork_into(cgroup.as_fd(), pid) }.ok());
    // That fails if the pid is taken, if the session has no PID left, or if `clone3` is filtered out.
    let to_join = cgroup.filter(|_| born_inside.is_none());
    // SAFETY: as above.
    let forked = born_inside.map_or_else(|| unsafe { fork_as(pid) }, Ok);
    let Some(child) = forked.cannot("start a process")? else {
        let exit_code = work(to_join);
        // SAFETY: ends the copy without running anything that belongs to the original.
        unsafe { libc::_exit(exit_code.into()) }
    };
    Ok(child)
}

/// Waits until `execve` has closed the other end of `complaints`, or `child` has said why it failed.
fn await_program(child: Pid, mut complaints: PipeReader) -> Result<()> {
    let closed = wait_for(&complaints, PollFlags::HUP, Some(Instant::now() + START_TIMEOUT));
    if closed.cannot("wait for the new shell")?.is_empty() {
        process::kill_process(child, Signal::KILL).cannot("kill the new shell")?;
        return Err(Kind::Unavailable.because("the new shell does not start"));
    }
    let mut complaint = Vec::new();
    complaints.read_to_end(&mut complaint).cannot("hear from the new shell")?;
    let mut decoder = Decoder::default();
    decoder.extend(&complaint);
    match decoder.take()? {
        Some(Frame::Message(failure)) => Err(failure),
        _ => Ok(()),
    }
}

fn become_shell(
    request: &Spawn,
    to_join: Option<OwnedFd>,
    complain: &impl AsRawFd,
) -> Result<Infallible, Refusal> {
    leave_init(request, to_join)?;
    let kept = complain.as_raw_fd().unsigned_abs();
    close_descriptors(3, kept - 1)?;
    close_descriptors(kept + 1, u32::MAX)?;
    confine(request)?;
    execute(request)
}

fn become_job(
    request: &Spawn,
    job: &JobStart,
    to_join: Option<OwnedFd>,
    [input, output, errors]: [OwnedFd; 3],
) -> Result<Infallible, Refusal> {
    let connected = [
        rustix::stdio::dup2_stdin(input),
        rustix::stdio::dup2_stdout(output),
        rustix::stdio::dup2_stderr(errors),
    ];
    connected.into_iter().try_for_each(|result| result.cannot("connect the run's input and output"))?;
    leave_init(request, to_join)?;
    if job.has_terminal {
        process::ioctl_tiocsctty(rustix::stdio::stdin()).cannot("take the terminal")?;
    }
    close_descriptors(3, u32::MAX)?;
    let directory = &*job.directory;
    let enter_as_root = || {
        // A link in `/proc` could lead to what only `init` may see.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        fs::openat2(fs::CWD, directory, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
            .and_then(process::fchdir)
    };
    let has_entered = job.enters_as_root && enter_as_root().is_ok();
    confine(request)?;
    if !has_entered {
        process::chdir(directory).cannot(format_args!("enter the directory {directory:?}"))?;
    }
    execute(request)
}

/// Closing on `execve` is too late: until then a path under `/proc/self/fd` leads to what `init` has open.
fn close_descriptors(first: u32, last: u32) -> Result<()> {
    // SAFETY: this is a copy of `init` that ends in `execve` or `_exit`, so their owners never run again.
    if first <= last && unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
        return Err(io::Error::last_os_error()).cannot("close what init has open");
    }
    Ok(())
}

/// Takes on all that a process of the session has, but for its rights.
fn leave_init(request: &Spawn, to_join: Option<OwnedFd>) -> Result<()> {
    if let Some(cgroup) = to_join {
        fs::openat(cgroup, "cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
            .and_then(|members| rustix::io::write(members, b"0"))
            .cannot("join the session's cgroup")?;
    }
    process::setsid().cannot("start a process group")?;
    process::umask(Mode::from_raw_mode(0o022));
    nix::sys::signal::SigSet::empty().thread_set_mask().cannot("unblock signals")?;
    // When the Pod runs out of memory, the kernel must take a session's process before any of ours.
    std::fs::write("/proc/self/oom_score_adj", "1000").cannot("set oom_score_adj")?;
    let open_files = Rlimit { current: Some(request.open_files), ..process::getrlimit(Resource::Nofile) };
    process::setrlimit(Resource::Nofile, open_files).cannot("set the limit on open files")?;
    let carrier = Carrier::here();
    carrier
        .set(request.tag)
        .cannot(format_args!("set `ulimit -{}`, which must be unlimited", char::from(carrier.letter)))
}

fn confine(request: &Spawn) -> Result<()> {
    let install_filter = || isoexec_seccomp::install(&request.seccomp).cannot("install the seccomp filter");
    request.rights.assume_for_process(install_filter)
}
