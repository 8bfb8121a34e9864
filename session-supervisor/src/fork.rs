//! Children that are copies of this process, for the few things that `std::process` cannot do.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};

use crate::log::OrLog;

/// What a call that forks has returned: the child, or `None` in the child.
pub fn outcome(forked: libc::c_long) -> io::Result<Option<Pid>> {
    match i32::try_from(forked) {
        Ok(pid @ 0..) => Ok(Pid::from_raw(pid)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A copy of this process, with the pid `wanted` if that is free. `None` in the copy.
///
/// # Safety
/// The process must have one thread. The copy must end in `exec` or `_exit`, and use nothing of libc that
/// knows the thread's id.
pub unsafe fn fork_as(wanted: Option<libc::pid_t>) -> io::Result<Option<Pid>> {
    let mut forked = -1;
    if let Some(wanted) = &wanted {
        // `struct clone_args`: flags, pidfd, two tids, exit_signal, stack and its size, tls, set_tid and its size.
        let arguments: [u64; 10] =
            [0, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, std::ptr::from_ref(wanted) as u64, 1];
        // SAFETY: with no flags this is `fork`, whose conditions the caller meets. `wanted` outlives the call.
        forked = unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments)) };
    }
    if forked < 0 {
        // SAFETY: the caller meets the conditions.
        forked = unsafe { libc::fork() }.into();
    }
    outcome(forked)
}

/// As [`fork_as`], with the copy born in `cgroup`. Moving it there afterwards would wait for every CPU.
///
/// # Safety
/// As for [`fork_as`].
pub unsafe fn fork_into(cgroup: BorrowedFd<'_>, wanted: Option<libc::pid_t>) -> io::Result<Option<Pid>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let (tids, count) = wanted.as_ref().map_or((0, 0), |wanted| (std::ptr::from_ref(wanted) as u64, 1));
    let cgroup = cgroup.as_raw_fd().unsigned_abs().into();
    let arguments: [u64; 11] =
        [CLONE_INTO_CGROUP, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, tids, count, cgroup];
    // SAFETY: nothing is shared, so this is `fork`, whose conditions the caller meets. `wanted` outlives the call.
    let forked = unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments)) };
    outcome(forked)
}

/// A child that does nothing but hold new namespaces, for as long as it takes to open them.
pub struct Holder(Pid);

impl Holder {
    /// Starts one in the namespaces that the `CLONE_NEW*` `flags` name.
    pub fn new(flags: libc::c_int) -> io::Result<Self> {
        let parent = process::getpid();
        // With copies of our descriptors, it would keep layers locked after we had let go of them.
        let flags = flags | libc::CLONE_FILES | libc::SIGCHLD;
        // SAFETY: with no stack and no shared memory this is `fork`. The child makes only the raw calls below, which
        // use no descriptor and take no lock that another thread could have held.
        let forked = unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) };
        if let Some(child) = outcome(forked)? {
            let holder = Self(child);
            return Ok(process::waitpid(Some(child), WaitOptions::UNTRACED).map(|_| holder)?);
        }
        // These calls fail only for a number that has no meaning.
        let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
        // A process is undumpable once any thread has changed its uid, and the namespaces of such a one cannot be opened.
        let _ = process::set_dumpable_behavior(DumpableBehavior::Dumpable);
        // The parent may have been killed before that. Otherwise stopping tells it to go on.
        while process::getppid() == Some(parent) {
            let _ = process::kill_process(process::getpid(), Signal::STOP);
        }
        // SAFETY: ends the copy without running anything that belongs to the original.
        unsafe { libc::_exit(0) }
    }

    /// The path of one of its files under `/proc`.
    pub fn file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0.as_raw_nonzero())
    }

    /// Opens one of its namespaces, which then lasts without it.
    pub fn namespace(&self, kind: &str) -> io::Result<OwnedFd> {
        Ok(std::fs::File::open(self.file(&format!("ns/{kind}")))?.into())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let ended = process::kill_process(self.0, Signal::KILL)
            .and_then(|()| process::waitpid(Some(self.0), WaitOptions::empty()));
        ended.or_log("end the process that held a namespace");
    }
}
