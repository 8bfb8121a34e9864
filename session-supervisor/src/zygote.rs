//! `isoexec zygote`: the process that a gateway's supervisors are forked from.
//!
//! A gateway holds descriptors for each of its sessions, and a child of its own would copy and close them all. This
//! process has next to none open, and its copies need no `exec` and share the pages that libc has set up. They are the gateway's
//! children all the same, and owe this process nothing.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use isoexec_protocol::{Channel, ChannelError, Context, Result, Uuid};
use rustix::process::Pid;

use crate::process::{self, Title};

/// The arguments that start one. The second takes up the room that `supervise` and an id will need.
pub const ARGUMENTS: [&str; 2] = ["zygote", "                                       "];

/// A serial number, and a session's id. It comes with the socket that is to be the supervisor's standard input.
pub type Order = (u64, Uuid);
/// An order's number, and the supervisor's pid. It may come twice.
pub type Answer = (u64, Result<i32>);

/// Serves each [`Order`] on its standard input, until that closes.
///
/// # Safety
/// It closes every descriptor above 2, so it must be the first thing that `main` does.
pub unsafe fn main() -> ExitCode {
    // SAFETY: nothing has opened a descriptor yet.
    let cleaned = unsafe { process::start_clean(c"isoexec-zygote") }.cannot("drop what the zygote inherited");
    match cleaned.and_then(|()| serve()) {
        // SAFETY: `serve` has closed the descriptors that it opened.
        Ok(Some(id)) => unsafe { crate::server::main(id) },
        Ok(None) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("isoexec zygote: {failure}");
            ExitCode::FAILURE
        }
    }
}

/// Returns in each copy, with its session's id, and in the original once the gateway has gone.
fn serve() -> Result<Option<Uuid>> {
    let title = Title::arguments().cannot("find the zygote's arguments")?;
    let mut gateway = Channel::new(io::stdin().as_fd().try_clone_to_owned().cannot("take the socket")?);
    loop {
        let (number, id): Order = match gateway.receive() {
            Err(ChannelError::Closed) => return Ok(None),
            order => order?,
        };
        let socket = gateway.take_fd()?;
        // SAFETY: this process never starts a thread.
        let forked = unsafe { fork_sibling() }.cannot("start a supervisor");
        let is_copy = matches!(forked, Ok(None));
        let pid = forked.map(|child| child.unwrap_or_else(rustix::process::getpid).as_raw_nonzero().get());
        // Both answer, so that the gateway learns of its child even if one of them is killed just now.
        let answer: Answer = (number, pid);
        match gateway.send(&answer) {
            // The next read tells that the gateway has gone.
            Err(ChannelError::Closed) => {}
            sent => sent?,
        }
        if is_copy {
            return become_supervisor(id, &socket, title).cannot("become a supervisor").map(|()| Some(id));
        }
    }
}

fn become_supervisor(id: Uuid, socket: &OwnedFd, title: Title) -> io::Result<()> {
    rustix::stdio::dup2_stdin(socket)?;
    // SAFETY: the copy has one thread, and a supervisor does not read its arguments.
    unsafe { title.set(format!("isoexec\0supervise\0{id}").as_bytes()) }
}

/// A copy of this process that has the same parent. `None` in the copy.
///
/// # Safety
/// The process must have one thread. libc goes on taking the original's id for that of the copy's main thread, so the
/// copy may use nothing of libc that acts on another thread by its id, as `setuid` and `pthread_kill` do.
unsafe fn fork_sibling() -> io::Result<Option<Pid>> {
    // SAFETY: with no stack and nothing shared this is `fork`, whose conditions the caller meets.
    crate::fork::outcome(unsafe {
        libc::syscall(libc::SYS_clone, libc::CLONE_PARENT | libc::SIGCHLD, 0, 0, 0, 0)
    })
}
