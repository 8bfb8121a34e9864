//! What the sessions on one workspace learn of each other's commits. It all goes through files and locks, so it
//! needs no gateway and no crash can leave it wrong.

pub mod stamps;
pub mod undo;

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sha2::{Digest, Sha256};

/// Stands for a workspace's path in a file's name.
fn key(workspace: &Path) -> String {
    format!("{:.32x}", Sha256::digest(workspace.as_os_str().as_bytes()))
}

/// Removes what no session can need any more.
pub fn collect(commits: &Path) -> io::Result<()> {
    undo::collect(commits).and_then(|()| stamps::collect(commits))
}
