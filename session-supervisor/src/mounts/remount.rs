//! Changing a mount's restrictions with `mount`, for gVisor, which has no `mount_setattr`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, OFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountAttrFlags, MountFlags};

use super::Reach;
use crate::mount_table::MountTable;
use crate::tree;

/// Each restriction, as the three calls spell it.
const RESTRICTIONS: [(MountAttrFlags, StatVfsMountFlags, MountFlags); 4] = [
    (MountAttrFlags::MOUNT_ATTR_RDONLY, StatVfsMountFlags::RDONLY, MountFlags::RDONLY),
    (MountAttrFlags::MOUNT_ATTR_NOSUID, StatVfsMountFlags::NOSUID, MountFlags::NOSUID),
    (MountAttrFlags::MOUNT_ATTR_NODEV, StatVfsMountFlags::NODEV, MountFlags::NODEV),
    (MountAttrFlags::MOUNT_ATTR_NOEXEC, StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC),
];

pub fn restrict(mount: BorrowedFd<'_>, flags: MountAttrFlags, reach: Reach) -> io::Result<()> {
    change(mount, |present| present | flags)?;
    if reach == Reach::One {
        return Ok(());
    }
    let top = std::fs::read_link(tree::path_of(&mount))?;
    for point in MountTable::read()?.points().into_iter().filter(|point| *point != top) {
        let Ok(inside) = point.strip_prefix(&top) else { continue };
        let Some(beneath) = tree::if_present(tree::open(mount, inside, OFlags::PATH))? else { continue };
        match change(beneath.as_fd(), |present| present | flags) {
            // The table also lists mounts that a later one has covered, which no path reaches.
            Err(error) if tree::has_errno(&error, &[Errno::INVAL]) => {}
            changed => changed?,
        }
    }
    Ok(())
}

pub fn change(mount: BorrowedFd<'_>, new: impl Fn(MountAttrFlags) -> MountAttrFlags) -> io::Result<()> {
    let reported = fs::fstatvfs(mount)?.f_flag;
    let present = RESTRICTIONS.iter().filter(|(_, flag, _)| reported.contains(*flag)).map(|(flag, ..)| *flag);
    let wanted = new(present.collect());
    let flags = RESTRICTIONS.iter().filter(|(flag, ..)| wanted.contains(*flag)).map(|(.., flag)| *flag);
    Ok(mount::mount_remount(tree::path_of(&mount), flags.collect::<MountFlags>() | MountFlags::BIND, "")?)
}
