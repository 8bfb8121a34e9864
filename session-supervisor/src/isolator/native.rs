//! Isolation by direct system calls: the same mounts as bubblewrap's, without its process or its two pivots.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use isoexec_bwrap::{BaseMounts, Segment};
use isoexec_protocol::{Context, Result};
use rustix::mount::MountFlags;
use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::Isolator;
use crate::mounts::{self, HARMLESS, READ_ONLY, Reach};
use crate::process::Title;
use crate::tree;

/// Makes `init` a copy of the supervisor, in a new PID namespace, which saves it an `exec`.
pub struct Native;

impl Isolator for Native {
    fn start(&self, base: &BaseMounts, socket: OwnedFd, complaints: OwnedFd) -> io::Result<Pid> {
        if !crate::process::has_one_thread()? {
            return Err(io::Error::new(io::ErrorKind::WouldBlock, "the supervisor has started a thread"));
        }
        let own = File::open("/proc/self/ns/pid")?;
        mounts::unshare(UnshareFlags::NEWPID)?;
        // SAFETY: the process has one thread, as checked above, and the copy ends in `_exit` just below.
        let Some(child) = unsafe { crate::fork::fork_as(None) }.transpose() else {
            let prepare = || {
                rustix::stdio::dup2_stdin(socket)?;
                rustix::stdio::dup2_stderr(complaints)?;
                // SAFETY: the copy has one thread, and `init` reads neither its arguments nor its environment.
                unsafe { Title::arguments_and_environment()?.set(b"isoexec\0init") }
            };
            let become_init = || prepare().cannot("become init").and_then(|()| enter(base));
            // SAFETY: the copy never returns to the code that owns the supervisor's descriptors.
            let code = unsafe { crate::init::run(become_init) };
            // SAFETY: ends the copy without running anything that belongs to the original.
            unsafe { libc::_exit(code.into()) }
        };
        // Until then, this process could start no thread.
        move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::ProcessID))?;
        child
    }
}

/// Makes the namespaces and mounts in the calling process, which is PID 1. Its parent's mounts are private already.
fn enter(base: &BaseMounts) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).cannot("follow the supervisor")?;
    mounts::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC)
        .cannot("make namespaces")?;
    rustix::system::sethostname(BaseMounts::HOSTNAME.as_bytes()).cannot("set the host name")?;

    for &segment in base.segments() {
        let dest = Path::new(segment.dest());
        match segment {
            Segment::Root => tree::open_trusted_dir(dest)
                .and_then(|root| mounts::restrict(root, HARMLESS | READ_ONLY, Reach::Tree)),
            Segment::Tmp | Segment::Run => mounts::mount("tmpfs", dest, MountFlags::NODEV, "mode=0755"),
        }
        .cannot(format_args!("mount {dest:?}"))?;
    }
    Ok(())
}
