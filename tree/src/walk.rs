//! Visiting every entry of a tree of any depth, with few descriptors.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, Mode, OFlags};

use super::{Meta, entries, if_present, open_dir};

/// Below this many levels, a directory is closed while its children are visited, and found again through `..`.
const LEVELS_KEPT_OPEN: usize = 64;

struct Level {
    directory: Option<OwnedFd>,
    inode: (u64, u64),
    unvisited: Vec<OsString>,
}

/// Calls `visit` with everything beneath a directory. What vanishes or moves meanwhile is passed over.
pub fn walk(directory: &OwnedFd, visit: &mut impl FnMut(&Meta)) -> io::Result<()> {
    walk_named(directory, &mut |_, _, meta| visit(meta))
}

/// Like [`walk`], with each entry's directory and name.
pub fn walk_named(directory: &OwnedFd, visit: &mut impl FnMut(&OwnedFd, &OsStr, &Meta)) -> io::Result<()> {
    let mut levels = vec![list(open_dir(directory, "")?, visit)?];
    while let Some(mut level) = levels.pop() {
        let Some(directory) = &level.directory else { continue };
        if let Some(name) = level.unvisited.pop() {
            let child = if_present(open_dir(directory, name))?;
            level.directory.take_if(|_| child.is_some() && levels.len() >= LEVELS_KEPT_OPEN);
            levels.push(level);
            levels.extend(child.map(|child| list(child, visit)).transpose()?);
        } else if let Some(parent) = levels.last_mut().filter(|parent| parent.directory.is_none()) {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let above = if_present(fs::openat(directory, "..", flags, Mode::empty()).map_err(Into::into))?;
            parent.directory =
                above.filter(|above| Meta::of(above).is_ok_and(|meta| meta.inode == parent.inode));
        }
    }
    Ok(())
}

fn list(directory: OwnedFd, visit: &mut impl FnMut(&OwnedFd, &OsStr, &Meta)) -> io::Result<Level> {
    let mut unvisited = Vec::new();
    for (name, _) in if_present(entries(&directory))?.unwrap_or_default() {
        if let Some(meta) = if_present(Meta::at(&directory, &name))? {
            visit(&directory, &name, &meta);
            unvisited.extend(meta.is_dir().then_some(name));
        }
    }
    Ok(Level { inode: Meta::of(&directory)?.inode, directory: Some(directory), unvisited })
}

#[cfg(test)]
mod tests {
    use super::super::*;

    #[test]
    fn every_branch_of_a_tree_deeper_than_any_path_is_visited() {
        let scratch = tempfile::tempdir().unwrap();
        let root = open_trusted_dir(scratch.path()).unwrap();
        let mut directory = root.try_clone().unwrap();
        for _ in 0..3000 {
            ["a", "d", "z"].iter().for_each(|name| assert!(ensure_dir(&directory, name, 0o755).unwrap()));
            directory = open_dir(&directory, "d").unwrap();
        }
        let mut count = 0;
        walk(&root, &mut |_| count += 1).unwrap();
        remove_all(&root, "d").unwrap();
        assert_eq!(count, 9000);
    }
}
