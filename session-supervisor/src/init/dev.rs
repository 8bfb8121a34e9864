//! The session's `/dev`: the harmless devices, and terminals of its own.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::mount::{MountAttrFlags, MountFlags};

use crate::mounts::{self, READ_ONLY, Reach};
use crate::tree;

/// Each with its major and minor number.
const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const LINKS: [(&str, &str); 6] = [
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("fd", "/proc/self/fd"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];

/// Covers the container's `/dev` under `root`, and returns the only way to write in the new one. The session sees
/// it read-only, which still lets it read and write a device, but not change the mode of the container's own.
pub fn mount(root: &OwnedFd) -> io::Result<OwnedFd> {
    let container = tree::open_dir(root, "dev")?;
    mounts::mount("tmpfs", "/dev", MountFlags::empty(), "mode=0755")?;
    let dev = tree::open_dir(root, "dev")?;
    // New nodes are cheaper than mounts, but a container may forbid making them, or using them.
    if make_nodes(&dev).is_err() {
        bind_nodes(&container, &dev)?;
    }
    for (name, target) in LINKS {
        fs::symlinkat(target, &dev, name)?;
    }
    for name in ["shm", "pts"] {
        tree::ensure_dir(&dev, name, 0o755)?;
    }
    let writable = mounts::clone(&dev, Reach::One)?;
    mounts::restrict(&dev, READ_ONLY, Reach::Tree)?;
    mounts::mount("devpts", "/dev/pts", MountFlags::NOEXEC, "newinstance,ptmxmode=0666,mode=620")?;
    Ok(writable)
}

fn make_nodes(dev: &OwnedFd) -> io::Result<()> {
    for (name, major, minor) in DEVICES {
        let number = fs::makedev(major, minor);
        fs::mknodat(dev, name, FileType::CharacterDevice, Mode::from_raw_mode(0o666), number)?;
    }
    tree::open(dev, "null", OFlags::RDWR).map(drop)
}

fn bind_nodes(container: &OwnedFd, dev: &OwnedFd) -> io::Result<()> {
    for (name, ..) in DEVICES {
        let device = mounts::clone(tree::open(container, name, OFlags::PATH)?, Reach::One)?;
        tree::remove_all(dev, name)?;
        mounts::attach(&device, tree::create_file(dev, name, 0o444)?)?;
        mounts::relax(device, MountAttrFlags::MOUNT_ATTR_NODEV)?;
    }
    Ok(())
}
