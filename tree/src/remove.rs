//! `rm -rf` for trees of any depth.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType};
use rustix::io::Errno;

/// Deeper directories are moved to the top and removed from there, which bounds stack and descriptors.
const DEEPEST: usize = 64;

/// Removes the entry `name` and all beneath it. It is no error if there is none.
pub fn remove_all(directory: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<()> {
    let directory = directory.as_fd();
    let name = name.as_ref();
    match fs::unlinkat(directory, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        other => return gone(other),
    }
    if fs::unlinkat(directory, name, AtFlags::REMOVEDIR).is_ok() {
        return Ok(());
    }
    let top = super::open_dir(directory, name)?;
    while empty(&top, &top, 0)? {}
    gone(fs::unlinkat(directory, name, AtFlags::REMOVEDIR))
}

/// Empties `directory`, and says whether that moved anything into `top`.
fn empty(top: &OwnedFd, directory: &OwnedFd, depth: usize) -> io::Result<bool> {
    let mut moved = false;
    let emptied = super::try_scan(directory, |name, kind| {
        if kind != FileType::Directory {
            gone(fs::unlinkat(directory, name, AtFlags::empty()))?;
        } else if depth == DEEPEST {
            fs::renameat(directory, name, top, super::temporary_name())?;
            moved = true;
        } else if let Some(child) = super::if_present(super::open_dir(directory, name))? {
            moved |= empty(top, &child, depth + 1)?;
            gone(fs::unlinkat(directory, name, AtFlags::REMOVEDIR))?;
        }
        Ok(())
    });
    // Someone else may remove the directory meanwhile.
    super::if_present(emptied).map(|_| moved)
}

fn gone(removed: rustix::io::Result<()>) -> io::Result<()> {
    match removed {
        Err(Errno::NOENT) => Ok(()),
        other => Ok(other?),
    }
}

#[cfg(test)]
mod tests {
    use super::super::*;

    #[test]
    fn a_tree_deeper_than_any_path_goes_and_a_links_target_stays() {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::write(scratch.path().join("kept"), "").unwrap();
        let root = open_trusted_dir(scratch.path()).unwrap();
        let mut directory = root.try_clone().unwrap();
        for _ in 0..3000 {
            ensure_dir(&directory, "d", 0o755).unwrap();
            directory = open_dir(&directory, "d").unwrap();
        }
        fs::symlinkat(scratch.path(), &directory, "link").unwrap();
        remove_all(&root, "d").unwrap();
        assert_eq!(entries(&root).unwrap(), [("kept".into(), FileType::RegularFile)]);
    }
}
