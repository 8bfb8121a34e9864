//! Starting a shell: the one place where a session's processes lose the daemon's rights.

use std::convert::Infallible;
use std::ffi::CString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use isoexec_protocol::{Context, Kind, Result};
use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Resource, Rlimit};

use super::messages::Spawn;
use crate::fork::{fork_as, fork_into};
use crate::tag::Carrier;

/// Clients take `$$` of at most 2 as the sign of a PID namespace.
const MAIN_SHELL_PID: libc::pid_t = 2;

/// Returns the pid once the program is running.
pub fn spawn(request: &Spawn, mut fds: Vec<OwnedFd>) -> Result<u32> {
    let (mut complaints, mut complain) = io::pipe().cannot("make a pipe")?;
    let pid = (!request.is_job).then_some(MAIN_SHELL_PID);
    let cgroup = (request.in_cgroup && !fds.is_empty()).then(|| fds.remove(0));
    // SAFETY: `init` has one thread, and the copy goes on to `execve` or `_exit` just below.
    let born_inside = cgroup.as_ref().and_then(|cgroup| unsafe { fork_into(cgroup.as_fd(), pid) }.ok());
    // That fails if the pid is taken, if the session has no PID left, or if `clone3` is filtered out.
    let to_join = cgroup.filter(|_| born_inside.is_none());
    // SAFETY: as above.
    let forked = born_inside.map_or_else(|| unsafe { fork_as(pid) }, Ok);
    let Some(child) = forked.cannot("start a shell")? else {
        let Err(failure) = become_shell(request, to_join, fds);
        // If this fails too, the exit code below tells.
        let _ = complain.write_all(&isoexec_protocol::encode(&failure).unwrap_or_default());
        // SAFETY: ends the copy without running anything that belongs to the original.
        unsafe { libc::_exit(127) }
    };
    drop(complain);
    let mut complaint = Vec::new();
    complaints.read_to_end(&mut complaint).cannot("hear from the new shell")?;
    let mut decoder = isoexec_protocol::Decoder::default();
    decoder.extend(&complaint);
    match decoder.take()? {
        Some(isoexec_protocol::Frame::Message(failure)) => Err(failure),
        _ => Ok(child.as_raw_nonzero().get().unsigned_abs()),
    }
}

fn become_shell(request: &Spawn, to_join: Option<OwnedFd>, fds: Vec<OwnedFd>) -> Result<Infallible> {
    let mut fds = fds.into_iter();
    let mut next_fd =
        || fds.next().ok_or_else(|| Kind::Internal.because("a spawn came without a descriptor"));
    if let Some(cgroup) = to_join {
        rustix::fs::openat(cgroup, "cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
            .and_then(|members| rustix::io::write(members, b"0"))
            .cannot("join the session's cgroup")?;
    }
    if request.is_job {
        let input = next_fd()?;
        let output = next_fd()?;
        rustix::stdio::dup2_stdin(input)
            .and_then(|()| rustix::stdio::dup2_stdout(&output))
            .and_then(|()| rustix::stdio::dup2_stderr(&output))
            .cannot("connect the shell's input and output")?;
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
        .cannot(format_args!("set `ulimit -{}`, which must be unlimited", char::from(carrier.letter)))?;

    let install_filter = || isoexec_seccomp::install(&request.seccomp).cannot("install the seccomp filter");
    request.rights.assume_for_process(install_filter)?;

    let program = CString::new(request.program.as_bytes()).cannot("name the shell")?;
    let arguments = c_strings(&request.arguments)?;
    let environment = c_strings(&request.environment)?;
    nix::unistd::execve(&program, &arguments, &environment).cannot(format_args!("run {:?}", request.program))
}

fn c_strings(strings: &[impl AsRef<[u8]>]) -> Result<Vec<CString>> {
    strings.iter().map(|string| CString::new(string.as_ref()).cannot("pass a string with a NUL")).collect()
}
