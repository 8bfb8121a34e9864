//! Finding the shell's directory again after it has been moved.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use rustix::fs::OFlags;

use super::launcher::NOWHERE;
use crate::sandbox::Sandbox;
use crate::tree::{self, Meta, Root};

/// A directory of the session, held open so that it can be found whoever moves it and whatever becomes of the shell.
pub struct HeldDirectory(OwnedFd);

impl HeldDirectory {
    pub fn open(sandbox: &Sandbox, path: &[u8]) -> Option<Self> {
        open(sandbox, path).map(Self)
    }

    /// The path that it has now, if `path` no longer leads to it and another does.
    pub fn moved_from(&self, sandbox: &Sandbox, path: &[u8]) -> Option<Vec<u8>> {
        let inode = |directory: &Self| Meta::of(&directory.0).ok().map(|meta| meta.inode);
        let own = inode(self)?;
        let leads_here = |path| Self::open(sandbox, path).as_ref().and_then(inode) == Some(own);
        if leads_here(path) {
            return None;
        }
        // The kernel also names a directory that was removed or unmounted, so its answer is checked.
        let root = Root::open(tree::path_of(&sandbox.root()).as_ref()).ok()?;
        let now = root.place_of(&self.0).ok()?.into_os_string().into_vec();
        leads_here(&now).then(|| now.clone())
    }
}

/// The directory that `path` names in the session.
pub fn open(sandbox: &Sandbox, path: &[u8]) -> Option<OwnedFd> {
    tree::follow_in(sandbox.root(), OsStr::from_bytes(path).as_ref(), OFlags::PATH | OFlags::DIRECTORY).ok()
}

/// Tells that a shell could not be put in `directory`.
pub fn lost_warning(directory: &[u8]) -> String {
    let name = if directory == NOWHERE.as_bytes() {
        String::new()
    } else {
        format!(" {:?}", OsStr::from_bytes(directory))
    };
    format!(
        "the shell's directory{name} is gone or cannot be entered, so the shell is in the empty {NOWHERE}; `cd` to an absolute path"
    )
}
