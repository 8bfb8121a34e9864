//! Directories of the daemon's own that several processes use, and the last removes. Each user holds a shared `flock`.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{FlockOperation, flock, fstat, stat};
use rustix::io::Errno;

use super::{if_present, open_trusted_dir};

/// Joins the users of a directory, until the descriptor is closed. Fails with `ENOENT` if it went away first.
pub fn join_users(path: &Path) -> io::Result<OwnedFd> {
    lock_dir(path, FlockOperation::LockShared)
}

/// Like [`join_users`], but fails with `EWOULDBLOCK` while the directory is claimed.
pub fn try_join_users(path: &Path) -> io::Result<OwnedFd> {
    lock_dir(path, FlockOperation::NonBlockingLockShared)
}

/// Like [`join_users`], with any kind of lock.
pub fn lock_dir(path: &Path, lock: FlockOperation) -> io::Result<OwnedFd> {
    let directory = open_trusted_dir(path)?;
    flock(&directory, lock)?;
    if is_still_at(&directory, path)? { Ok(directory) } else { Err(Errno::NOENT.into()) }
}

/// Takes a directory for removal: no one joins it until the descriptor is closed. `None` if it has a user or is gone.
pub fn claim_unused(path: &Path) -> io::Result<Option<OwnedFd>> {
    let Some(directory) = if_present(open_trusted_dir(path))? else { return Ok(None) };
    match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(is_still_at(&directory, path)?.then_some(directory)),
        Err(Errno::WOULDBLOCK) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Whoever held the lock before may have removed or moved the directory, and another may have its name by now.
fn is_still_at(directory: &OwnedFd, path: &Path) -> io::Result<bool> {
    let locked = fstat(directory)?;
    let named = if_present(stat(path).map_err(Into::into))?;
    Ok(named.is_some_and(|named| (named.st_dev, named.st_ino) == (locked.st_dev, locked.st_ino)))
}
