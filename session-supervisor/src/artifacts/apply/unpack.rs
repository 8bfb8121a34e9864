//! Carrying out a plan. No link is followed here, so nothing that the session does meanwhile leads out of the directory.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::Result;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::plan::{Plan, Step};
use super::{Destination, Spooled};
use crate::files::{About, Draft, made_parent};
use crate::tree::members::{EntryKind, Member};
use crate::tree::{self, Attributes, Meta};

pub fn carry_out(destination: &Destination<'_>, archive: &Spooled, plan: Plan) -> Result<()> {
    let mut unpacker = Unpacker { destination, directories: BTreeMap::new() };
    let holders: HashSet<_> = plan.deletions.iter().filter_map(|step| step.path.parent()).collect();
    for Step { path, .. } in plan.writes.iter().flatten().filter(|step| holders.contains(&*step.path)) {
        if let Ok((parent, name)) = tree::open_parent(&destination.directory, path) {
            unlock(&parent, name);
        }
    }
    plan.deletions.iter().try_for_each(|step| unpacker.delete(step))?;
    let mut writes = plan.writes.into_iter();
    archive.for_each(|member| match writes.next().flatten() {
        Some(Step { path, kind, .. }) => unpacker.unpack(&path, kind, member).about("unpack", &path),
        None => Ok(()),
    })?;
    unpacker.finish()
}

struct Unpacker<'a> {
    destination: &'a Destination<'a>,
    /// These get their attributes last, or a read-only one could not be filled.
    directories: BTreeMap<PathBuf, Attributes>,
}

impl Unpacker<'_> {
    fn delete(&self, Step { path, kind, .. }: &Step) -> Result<()> {
        let top = &self.destination.directory;
        let delete = || {
            if *kind == EntryKind::Whiteout {
                return tree::open_parent(top, path).and_then(|(parent, name)| remove_own(&parent, name));
            }
            let directory = tree::open_dir(top, path)?;
            tree::entries(&directory)?.iter().try_for_each(|(name, _)| remove_own(&directory, name))
        };
        tree::if_present(delete()).map(drop).about("delete", path)
    }

    fn unpack(&mut self, path: &Path, kind: EntryKind, mut member: Member<'_>) -> io::Result<()> {
        let top = &self.destination.directory;
        let attributes = self.destination.attributes_for(&member);
        if kind == EntryKind::Directory {
            if !path.as_os_str().is_empty() {
                made_parent(top, path).and_then(|(parent, name)| make_directory(&parent, name))?;
            }
            self.directories.insert(path.to_owned(), attributes);
            return Ok(());
        }
        let (parent, name) = made_parent(top, path)?;
        match kind {
            EntryKind::File => {
                let draft = Draft::new(&parent)?;
                member.write_to(&draft.file)?;
                attributes.give(&draft.file)?;
                if tree::if_present(Meta::at(&parent, name))?.is_some_and(|old| old.is_dir()) {
                    self.clear(&parent, name)?;
                }
                draft.publish(name)
            }
            EntryKind::HardLink(target) => {
                let (from, old_name) = tree::open_parent(top, &target)?;
                self.clear(&parent, name)?;
                Ok(fs::linkat(from, old_name, &parent, name, AtFlags::empty())?)
            }
            EntryKind::Symlink(target) => {
                self.clear(&parent, name)?;
                fs::symlinkat(target, &parent, name)?;
                attributes.give_at(&parent, name, FileType::Symlink)
            }
            _ => {
                self.clear(&parent, name)?;
                fs::mknodat(&parent, name, FileType::Fifo, Mode::empty(), 0)?;
                attributes.give_at(&parent, name, FileType::Fifo)
            }
        }
    }

    /// Makes way for something that is not a directory.
    fn clear(&self, parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
        if !self.destination.merges() {
            return remove_own(parent, name);
        }
        tree::if_present(fs::unlinkat(parent, name, AtFlags::empty()).map_err(Into::into)).map(drop)
    }

    fn finish(self) -> Result<()> {
        for (path, mut attributes) in self.directories.into_iter().rev() {
            let mut give = || {
                let directory = tree::open_dir(&self.destination.directory, &path)?;
                if self.destination.merges() {
                    let mut kept = Attributes::of_dir(&directory)?.xattrs;
                    kept.retain(|(name, _)| attributes.xattrs.iter().all(|(given, _)| given != name));
                    attributes.xattrs.extend(kept);
                }
                attributes.give(&directory.into())
            };
            match tree::if_present(give()) {
                // A session may write in a directory that is not its own to change.
                Err(error) if tree::has_errno(&error, &[Errno::PERM, Errno::ACCESS, Errno::ROFS]) => {}
                given => given.map(drop).about("set the attributes of", &path)?,
            }
        }
        Ok(())
    }
}

/// Leaves a directory that its owner can fill.
fn make_directory(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match tree::if_present(Meta::at(parent, name))? {
        Some(old) if old.is_dir() && old.mode & 0o700 == 0o700 => Ok(()),
        Some(old) if old.is_dir() => {
            unlock(parent, name);
            Ok(())
        }
        _ => tree::remove_all(parent, name).and_then(|()| tree::ensure_dir(parent, name, 0o700)).map(drop),
    }
}

/// Gives a directory's owner all rights to it. If it is not the session's to change, writing in it will say so.
fn unlock(parent: &OwnedFd, name: &OsStr) {
    if let Ok(directory) = tree::open(parent, name, OFlags::PATH | OFlags::DIRECTORY)
        && let Ok(meta) = Meta::of(&directory)
        && meta.mode & 0o700 != 0o700
    {
        let _ = fs::chmod(tree::path_of(&directory), Mode::from_raw_mode(meta.mode | 0o700));
    }
}

/// Removes a tree, also one whose directories are read-only, as those of Go's modules are.
fn remove_own(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match tree::remove_all(parent, name) {
        Err(error) if tree::has_errno(&error, &[Errno::ACCESS]) => {
            unlock(parent, name);
            tree::walk_named(&tree::open_dir(parent, name)?, &mut |holder, name, meta| {
                if meta.is_dir() {
                    unlock(holder, name);
                }
            })?;
            tree::remove_all(parent, name)
        }
        removed => removed,
    }
}
