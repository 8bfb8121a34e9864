//! Isolation by direct system calls: the same plan as bubblewrap's, without its process or its two pivots.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use std::path::Path;

use isoexec_bwrap::{Plan, Segment};
use isoexec_protocol::{Context, Result};
use rustix::fs::{self, OFlags};
use rustix::mount::{MountAttrFlags, MountFlags};
use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::Isolator;
use crate::mounts::{self, HARMLESS, READ_ONLY, Reach};
use crate::tree;

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 6] = [
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("fd", "/proc/self/fd"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];

/// Makes `init` a copy of the supervisor, in a new PID namespace, which saves it an `exec`.
pub struct Native;

impl Isolator for Native {
    fn start(&self, plan: &Plan, socket: OwnedFd, complaints: OwnedFd) -> io::Result<Pid> {
        let own = File::open("/proc/self/ns/pid")?;
        mounts::unshare(UnshareFlags::NEWPID)?;
        // SAFETY: a supervisor has one thread until its sandbox stands, and the copy ends in `_exit` just below.
        let Some(child) = unsafe { crate::fork::fork_as(None) }.transpose() else {
            let prepare = || {
                rustix::stdio::dup2_stdin(socket)?;
                rustix::stdio::dup2_stderr(complaints)?;
                crate::process::retitle(b"isoexec\0init")
            };
            let code = crate::init::run(|| prepare().cannot("become init").and_then(|()| enter(plan)));
            // SAFETY: ends the copy without running anything that belongs to the original.
            unsafe { libc::_exit(code.into()) }
        };
        // Until then, this process could start no thread.
        move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::ProcessID))?;
        child
    }
}

/// Carries out the plan in the calling process, which is PID 1. Its parent's mounts are private already.
fn enter(plan: &Plan) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).cannot("follow the supervisor")?;
    mounts::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC)
        .cannot("make namespaces")?;
    rustix::system::sethostname(Plan::HOSTNAME.as_bytes()).cannot("set the host name")?;

    let container_dev = tree::open_trusted_dir(Path::new("/dev")).cannot("open /dev")?;
    for &segment in plan.segments() {
        let dest = Path::new(segment.dest());
        match segment {
            Segment::Root => tree::open_trusted_dir(dest)
                .and_then(|root| mounts::restrict(root, HARMLESS | READ_ONLY, Reach::Tree)),
            Segment::Tmp | Segment::Run => mount_tmpfs(dest),
            Segment::Dev => mount_dev(dest, &container_dev),
            Segment::Proc => mounts::mount("proc", dest, MountFlags::NODEV | MountFlags::NOEXEC, ""),
        }
        .cannot(format_args!("mount {dest:?}"))?;
    }
    Ok(())
}

fn mount_tmpfs(dest: &Path) -> io::Result<()> {
    mounts::mount("tmpfs", dest, MountFlags::NODEV, "mode=0755")
}

fn mount_dev(dest: &Path, container_dev: &OwnedFd) -> io::Result<()> {
    mount_tmpfs(dest)?;
    let dev = tree::open_trusted_dir(dest)?;
    for name in DEVICES {
        let device = mounts::clone(tree::open(container_dev, name, OFlags::PATH)?, Reach::One)?;
        mounts::relax(&device, MountAttrFlags::MOUNT_ATTR_NODEV)?;
        mounts::attach(device, tree::create_file(&dev, name, 0o444)?)?;
    }
    for (name, target) in DEVICE_LINKS {
        fs::symlinkat(target, &dev, name)?;
    }
    tree::ensure_dir(&dev, "shm", 0o755)?;
    tree::ensure_dir(&dev, "pts", 0o755)?;
    mounts::mount("devpts", dest.join("pts"), MountFlags::NOEXEC, "newinstance,ptmxmode=0666,mode=620")
}
