//! Directories of the daemon's own that several processes use, and the last removes. Each user holds a shared `flock`.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::{Meta, if_present, open_trusted_dir};

/// Joins the users of a directory, until the descriptor is closed. Fails with `ENOENT` if it was removed first.
pub fn join_users(path: &Path) -> io::Result<OwnedFd> {
    let directory = open_trusted_dir(path)?;
    flock(&directory, FlockOperation::LockShared)?;
    if Meta::of(&directory)?.links == 0 { Err(Errno::NOENT.into()) } else { Ok(directory) }
}

/// Takes a directory for removal: no one joins it until the descriptor is closed. `None` if it has a user or is gone.
pub fn claim_unused(path: &Path) -> io::Result<Option<OwnedFd>> {
    let Some(directory) = if_present(open_trusted_dir(path))? else { return Ok(None) };
    match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Ok(None),
        locked => Ok(locked.map(|()| Some(directory))?),
    }
}
