//! Isolation by direct system calls: the same plan as bubblewrap's, without its process or its two pivots.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use isoexec_bwrap::{Plan, Segment};
use isoexec_protocol::{Context, Result};
use rustix::fs::{self, OFlags};
use rustix::mount::{MountAttrFlags, MountFlags};
use rustix::process::{Signal, set_parent_process_death_signal};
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

/// Starts `init` in a new PID namespace, and lets it do the rest with [`enter`].
pub struct Native;

impl Isolator for Native {
    fn start(&self, _: &Plan, socket: OwnedFd, complaints: OwnedFd) -> io::Result<Child> {
        let own = File::open("/proc/self/ns/pid")?;
        mounts::unshare(UnshareFlags::NEWPID)?;
        let mut init = Command::new("/proc/self/exe");
        let child = init
            .arg0("isoexec")
            .args(["init", "native"])
            .env_clear()
            .stdin(socket)
            .stderr(complaints)
            .spawn();
        // Until then, this process could start no thread.
        move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::ProcessID))?;
        child
    }
}

/// Carries out the plan in the calling process, which is PID 1. Its parent's mounts are private already.
pub fn enter() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).cannot("follow the supervisor")?;
    mounts::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC)
        .cannot("make namespaces")?;
    rustix::system::sethostname(Plan::HOSTNAME.as_bytes()).cannot("set the host name")?;
    rustix::process::chdir("/").cannot("enter /")?;
    let container_dev = tree::open_trusted_dir(Path::new("/dev")).cannot("open /dev")?;
    for &segment in Plan::for_image(Path::new("/")).segments() {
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
