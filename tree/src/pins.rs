//! What keeps a session's layer on disk once no process [uses](crate::join_users) it.
//!
//! A *pin* is an entry of the layer's directory whose name starts with `keep.`. A file stands for the persisted session
//! whose id follows, and a link for whatever it leads to, for as long as that exists. The file `keep.locked` stands for
//! a process that holds an exclusive `flock` on it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::Uuid;
use rustix::fs::{self, AtFlags, FileType, FlockOperation, OFlags};
use rustix::io::Errno;

/// In a layer's directory, the root of its files.
pub const FILES: &str = "upper";
const PREFIX: &str = "keep.";
const LOCKED: &str = "keep.locked";

/// Where the layers of sessions lie.
pub fn pool(upper_root: &Path) -> PathBuf {
    upper_root.join("layers")
}

/// Keeps `layer` for as long as `session` has a record.
pub fn pin(layer: &OwnedFd, session: Uuid) -> io::Result<()> {
    crate::create(layer, format!("{PREFIX}{session}"), OFlags::WRONLY | OFlags::CREATE, 0o600).map(drop)
}

pub fn unpin(layer: &OwnedFd, session: Uuid) -> io::Result<()> {
    crate::remove_all(layer, format!("{PREFIX}{session}"))
}

/// Keeps `layer` for as long as there is something at `keeper`, which need not be there until its last user has gone.
pub fn pin_to(layer: &OwnedFd, name: &str, keeper: &Path) -> io::Result<()> {
    Ok(fs::symlinkat(keeper, layer, format!("{PREFIX}{name}"))?)
}

/// Keeps `layer` for as long as the result is open.
pub fn pin_locked(layer: &OwnedFd) -> io::Result<File> {
    let pin = crate::create_file(layer, LOCKED, 0o600)?;
    Ok(fs::flock(&pin, FlockOperation::LockExclusive).map(|()| pin)?)
}

/// Keeps one more layer by a `pin` of [`pin_locked`], which must still have a name on the same file system.
pub fn share_locked(layer: &OwnedFd, pin: &File) -> io::Result<()> {
    Ok(fs::linkat(fs::CWD, crate::path_of(pin), layer, LOCKED, AtFlags::SYMLINK_FOLLOW)?)
}

pub fn unpin_locked(layer: &OwnedFd) -> io::Result<()> {
    crate::remove_all(layer, LOCKED)
}

fn has_locked_pin(layer: &OwnedFd) -> io::Result<bool> {
    let Some(pin) = crate::if_present(crate::open_file(layer, LOCKED))? else { return Ok(false) };
    match fs::flock(&pin, FlockOperation::NonBlockingLockShared) {
        Err(Errno::WOULDBLOCK) => Ok(true),
        locked => Ok(locked.map(|()| false)?),
    }
}

/// Whether anything has [pinned](pin_to) `layer` to itself, as an image does.
pub fn has_keeper(layer: &OwnedFd) -> io::Result<bool> {
    let is_link_pin = |(name, kind): &(OsString, FileType)| {
        *kind == FileType::Symlink && name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
    };
    Ok(crate::entries(layer)?.iter().any(is_link_pin))
}

/// Removes the layer at `path` unless it has a user or a pin. That of a session counts if it `has_record`.
pub fn remove_if_unused(path: &Path, has_record: impl Fn(Uuid) -> bool) -> io::Result<()> {
    let Some(directory) = crate::claim_unused(path)? else { return Ok(()) };
    let Some(entries) = crate::if_present(crate::entries(&directory))? else { return Ok(()) };
    let is_pinned =
        entries.iter().any(|(name, kind)| match name.to_str().and_then(|it| it.strip_prefix(PREFIX)) {
            Some(_) if *kind == FileType::Symlink => {
                !matches!(fs::statat(&directory, name, AtFlags::empty()), Err(Errno::NOENT))
            }
            Some(session) => session.parse().is_ok_and(&has_record),
            None => false,
        });
    if is_pinned || has_locked_pin(&directory)? {
        return Ok(());
    }
    entries.iter().try_for_each(|(name, _)| crate::remove_all(&directory, name))?;
    crate::if_present(std::fs::remove_dir(path)).map(drop)
}
