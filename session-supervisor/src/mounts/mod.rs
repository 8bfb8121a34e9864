//! The mount calls that the supervisor and `init` both use.

mod remount;

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use isoexec_protocol::{Context, Result};
use rustix::io::Errno;
use rustix::mount::{
    self, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

/// No session may gain rights through a file that it finds.
pub const HARMLESS: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;

/// Entries of `/proc` through which uid 0 could reconfigure or stop the machine with no capability at all.
pub const KERNEL_CONTROLS: [&str; 4] = ["sys", "sysrq-trigger", "irq", "bus"];

/// Where a root has the kernel's file systems.
pub const KERNEL_DIRECTORIES: [&str; 3] = ["/dev", "/proc", "/sys"];
/// The mounts that `init` makes, and carries from one root to the next with all that is in them.
pub const CARRIED: [&str; 2] = ["/dev", "/proc"];

/// Whether `place` lies in the mount at `dest`, or in one that would go with it.
pub fn lies_in(place: &Path, dest: &Path) -> bool {
    match dest.parent() {
        Some(_) => place.starts_with(dest),
        None => CARRIED.iter().all(|carried| !place.starts_with(carried)),
    }
}

/// Whether an operation takes in the mounts beneath its target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    One,
    Tree,
}

/// Gives the calling thread new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    assert!(!namespaces.contains(UnshareFlags::FILES));
    // SAFETY: only a split of the descriptor table is unsound, and that was ruled out above.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Gives the calling thread mounts of its own. Nothing that the container mounts later reaches it, or a session
/// that it starts, where that would be writable.
pub fn leave_container() -> Result<()> {
    // The manual tells a seccomp profile from an AppArmor profile by which of these two steps fails.
    unshare(UnshareFlags::NEWNS).cannot("make a mount namespace")?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .cannot("make mounts private")
}

/// Moves the calling thread into another mount namespace, but lets its paths mean what they did.
pub fn join(namespace: impl AsFd) -> io::Result<()> {
    let root = crate::tree::open_trusted_dir(Path::new("/"))?;
    unshare(UnshareFlags::FS)?;
    rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
    rustix::process::fchdir(root)?;
    Ok(rustix::process::chroot(".")?)
}

/// A detached bind mount of what `source` is open on.
pub fn clone(source: impl AsFd, reach: Reach) -> io::Result<OwnedFd> {
    let mut flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, reach == Reach::Tree);
    Ok(mount::open_tree(source, "", flags)?)
}

/// Puts a detached mount on what `target` is open on.
pub fn attach(detached: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(detached, "", target, "", flags)?)
}

/// Takes away the top mount at `path` and all beneath it. Whoever still uses them may go on.
pub fn detach(path: impl AsRef<Path>) -> io::Result<()> {
    Ok(mount::unmount(path.as_ref(), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?)
}

/// Removes a mount point of our own making, and whatever is mounted on it.
pub fn remove(point: &Path) -> io::Result<()> {
    match detach(point) {
        Err(error) if !crate::tree::has_errno(&error, &[Errno::INVAL, Errno::NOENT]) => Err(error),
        _ => crate::tree::if_present(std::fs::remove_dir(point)).map(drop),
    }
}

/// Mounts a new file system at `path`. `options` must hold nothing that a user wrote.
pub fn mount(kind: &str, path: impl AsRef<Path>, flags: MountFlags, options: &str) -> io::Result<()> {
    Ok(mount::mount(kind, path.as_ref(), kind, flags | MountFlags::NOSUID, &*CString::new(options)?)?)
}

/// Mounts an overlay of `lower`, topmost first. `options` must hold nothing that a user wrote.
pub fn overlay(lower: &[impl AsFd], path: &Path, flags: MountFlags, options: &str) -> io::Result<()> {
    // The options must fit in a page, with an image's 127 layers and a session's own.
    let lower: Vec<_> = lower.iter().map(crate::tree::path_of).collect();
    let options = CString::new(format!("lowerdir={},{options}", lower.join(":")))?;
    Ok(mount::mount("overlay", path, "overlay", flags | MountFlags::NODEV, &*options)?)
}

/// Like [`attach`], and adds restrictions to the mount and to all beneath it.
pub fn attach_restricted(detached: impl AsFd, target: impl AsFd, flags: MountAttrFlags) -> io::Result<()> {
    match set_attributes(&detached, Reach::Tree, flags.bits().into(), 0, 0) {
        Err(error) if is_missing(&error) => {
            attach(&detached, target).and_then(|()| remount::restrict(detached.as_fd(), flags, Reach::Tree))
        }
        restricted => restricted.and_then(|()| attach(detached, target)),
    }
}

/// Adds restrictions to a mount that is attached.
pub fn restrict(mount: impl AsFd, flags: MountAttrFlags, reach: Reach) -> io::Result<()> {
    match set_attributes(&mount, reach, flags.bits().into(), 0, 0) {
        Err(error) if is_missing(&error) => remount::restrict(mount.as_fd(), flags, reach),
        restricted => restricted,
    }
}

/// Takes a restriction off a mount that is attached.
pub fn relax(mount: impl AsFd, flags: MountAttrFlags) -> io::Result<()> {
    match set_attributes(&mount, Reach::One, 0, flags.bits().into(), 0) {
        Err(error) if is_missing(&error) => remount::change(mount.as_fd(), |present| present - flags),
        relaxed => relaxed,
    }
}

fn is_missing(error: &io::Error) -> bool {
    crate::tree::has_errno(error, &[Errno::NOSYS])
}

/// Makes a detached mount show owners as `user_namespace` maps them.
pub fn map_ids(detached: impl AsFd, user_namespace: impl AsFd) -> io::Result<()> {
    let namespace = user_namespace.as_fd().as_raw_fd().unsigned_abs().into();
    set_attributes(detached, Reach::One, libc::MOUNT_ATTR_IDMAP, 0, namespace)
}

fn set_attributes(
    mount: impl AsFd,
    reach: Reach,
    attr_set: u64,
    attr_clr: u64,
    userns_fd: u64,
) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr, propagation: 0, userns_fd };
    let flags = libc::AT_EMPTY_PATH | if reach == Reach::Tree { libc::AT_RECURSIVE } else { 0 };
    let mount = mount.as_fd().as_raw_fd();
    let size = size_of_val(&attributes);
    // SAFETY: the kernel only reads the empty path and `size` bytes of `attributes`, and both outlive the call.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), flags, &raw const attributes, size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
