//! Copies of a top that stays in use. Each is a layer with just what changed since the copy before.

mod sweep;

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::Time;
use rustix::fs::{self, FileType, XattrFlags};

use self::sweep::Untouched;
use super::Layer;
use crate::lease;
use crate::rights::as_owner;
use crate::tree::stack::{self, OPAQUE, REDIRECT};
use crate::tree::{self, Attributes, Digest, Linker, Meta};

/// What the copies so far hold of a top. The default is nothing.
#[derive(Debug, Default)]
pub struct Mirror {
    /// By identity, which a rename keeps.
    directories: HashMap<Identity, Directory>,
    journal_bytes: u64,
}

/// An inode's number and time of birth.
type Identity = (u64, Option<Time>);

#[derive(Debug)]
struct Directory {
    path: PathBuf,
    changed: Time,
    /// Sorted, and shared with the next mirror for as long as the directory stays the same.
    names: Arc<[OsString]>,
    /// One for each name.
    entries: Arc<[Entry]>,
}

fn sorted_names(directory: &OwnedFd) -> io::Result<Arc<[OsString]>> {
    let mut names: Vec<_> = tree::entries(directory)?.into_iter().map(|(name, _)| name).collect();
    names.sort_unstable();
    Ok(names.into())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Entry {
    Directory(Identity),
    Other {
        inode: u64,
        changed: Time,
        /// Kept for a file that can change and keep its time stamps.
        content: Option<Digest>,
    },
}

impl Entry {
    /// For anything but a directory.
    fn of(meta: &Meta, content: Option<Digest>) -> Self {
        Self::Other { inode: meta.inode.1, changed: meta.changed, content }
    }

    /// Whether it is a file that cannot change unless a `stat` shows it.
    fn goes_by_stamp(&self) -> bool {
        matches!(self, Self::Other { content: None, .. })
    }
}

/// What a new copy must hold.
pub struct Delta {
    /// Parents before children.
    steps: Vec<(PathBuf, Step)>,
    pub bytes: u64,
    journal: Vec<u8>,
    /// The mirror once the copy is made.
    next: Mirror,
}

enum Step {
    /// With the mark that tells overlayfs what it merges with.
    Directory(Option<(&'static str, OsString)>),
    Copy(Meta),
    Whiteout,
}

impl Mirror {
    /// What `top` has that the copies lack. `None` if no layer above them could say it, which is never so for an
    /// empty mirror. Nothing may write to `top` meanwhile.
    pub fn delta(&self, top: &Layer) -> io::Result<Option<Delta>> {
        let root = top.upper()?;
        let journal = top.read_journal(self.journal_bytes)?;
        let next = Self { journal_bytes: self.journal_bytes + journal.len() as u64, ..Self::default() };
        let mut search = Search {
            mirror: self,
            untouched: Untouched::find(self, &root),
            is_in_memory: fs::fstatfs(&root)?.f_type == libc::TMPFS_MAGIC,
            linker: Linker::default(),
            delta: Delta { steps: Vec::new(), bytes: 0, journal, next },
            is_lost: false,
        };
        search.directory(&root, &Meta::of(&root)?, Path::new(""), None, true)?;
        Ok((!search.is_lost).then_some(search.delta))
    }
}

struct Search<'a> {
    mirror: &'a Mirror,
    untouched: Untouched,
    is_in_memory: bool,
    linker: Linker,
    delta: Delta,
    is_lost: bool,
}

fn identity(meta: &Meta) -> Identity {
    (meta.inode.1, meta.born)
}

impl Search<'_> {
    /// `merges` says whether the directory takes in anything from beneath the top.
    fn directory(
        &mut self,
        directory: &OwnedFd,
        meta: &Meta,
        path: &Path,
        mark: Option<(&'static str, OsString)>,
        merges: bool,
    ) -> io::Result<()> {
        if path.as_os_str().len() >= tree::MAX_PATH_BYTES {
            return Err(tree::too_long(path));
        }
        let old = self.mirror.directories.get(&identity(meta));
        let unchanged = old.filter(|old| old.changed == meta.changed);
        let is_same = mark.is_none() && unchanged.is_some();
        self.delta.steps.push((path.to_owned(), Step::Directory(mark)));
        let steps_before = self.delta.steps.len();
        let names = unchanged.map_or_else(|| sorted_names(directory), |old| Ok(old.names.clone()))?;
        let mut entries = Vec::with_capacity(names.len());
        let untouched = self.untouched.take(identity(meta));
        for (index, name) in names.iter().enumerate() {
            let old_index = unchanged.map(|_| index).or_else(|| old?.names.binary_search(name).ok());
            let before = old.zip(old_index).map(|(old, index)| old.entries[index]);
            if old_index.is_some_and(|index| untouched.get(index) == Some(&true)) {
                entries.extend(before);
                continue;
            }
            let meta = Meta::at(directory, name)?;
            entries.push(match meta.is_dir() {
                true => {
                    self.child(&tree::open_dir(directory, name)?, &meta, &path.join(name), before, merges)?
                }
                false => self.other(directory, &meta, (path, name), before)?,
            });
        }
        let entries = old
            .filter(|old| *old.entries == entries)
            .map_or_else(|| entries.as_slice().into(), |old| old.entries.clone());
        let listed_before = old.filter(|_| unchanged.is_none()).into_iter().flat_map(|old| old.names.iter());
        let gone = listed_before.filter(|name| names.binary_search(name).is_err());
        self.delta.steps.extend(gone.map(|name| (path.join(name), Step::Whiteout)));
        if is_same && self.delta.steps.len() == steps_before {
            self.delta.steps.pop();
        }
        // Without a time of birth, a new directory could pass for an old one that had its number.
        self.is_lost |= old.is_some() && meta.born.is_none();
        let new = Directory { path: path.to_owned(), changed: meta.changed, names, entries };
        self.delta.next.directories.insert(identity(meta), new);
        Ok(())
    }

    fn child(
        &mut self,
        directory: &OwnedFd,
        meta: &Meta,
        path: &Path,
        before: Option<Entry>,
        parent_merges: bool,
    ) -> io::Result<Entry> {
        let entry = Entry::Directory(identity(meta));
        let redirect = stack::mark(directory, REDIRECT)?;
        let merges = (parent_merges || redirect.is_some()) && !stack::is_opaque(directory)?;
        let mark = match self.mirror.directories.get(&identity(meta)) {
            Some(_) if before == Some(entry) => None,
            Some(old) => Some((REDIRECT, Path::new("/").join(&old.path).into())),
            None if !merges => Some((OPAQUE, "y".into())),
            None => {
                // It takes in a directory from beneath the top, which the earlier copies may hide or add to.
                self.is_lost |= before.is_some() || redirect.is_some() && !self.mirror.directories.is_empty();
                redirect.map(|origin| (REDIRECT, origin))
            }
        };
        self.directory(directory, meta, path, mark, merges).map(|()| entry)
    }

    fn other(
        &mut self,
        directory: &OwnedFd,
        meta: &Meta,
        (parent, name): (&Path, &OsString),
        before: Option<Entry>,
    ) -> io::Result<Entry> {
        let with = |content| Entry::of(meta, content);
        if before == Some(with(None)) {
            return Ok(with(None));
        }
        let file = meta.is_file().then(|| tree::open_file(directory, name)).transpose()?;
        // A store to a shared mapping stamps the file only when it dirties a clean page, and in a tmpfs not even then.
        let is_volatile = file.as_ref().is_some_and(|file| self.is_in_memory || may_have_writer(file, meta));
        let was_volatile =
            matches!(before, Some(Entry::Other { content: Some(_), changed, .. }) if changed == meta.changed);
        let content = file
            .filter(|_| is_volatile || was_volatile)
            .map(|file| Digest::of_file(&file, meta))
            .transpose()?;
        if before != Some(with(content)) {
            let path = parent.join(name);
            if self.linker.earlier(meta, &path).is_none() {
                self.delta.bytes += meta.allocated;
            }
            self.delta.steps.push((path, if meta.is_whiteout { Step::Whiteout } else { Step::Copy(*meta) }));
        }
        Ok(with(content.filter(|_| is_volatile)))
    }
}

/// Whether some process may have `file` open or mapped for writing.
fn may_have_writer(file: &File, meta: &Meta) -> bool {
    as_owner(meta, || lease::for_reading(file)).is_err()
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.journal.is_empty()
    }

    /// Fills the empty layer `into`.
    pub fn copy(&self, top: &Layer, into: &Layer) -> io::Result<()> {
        let from = top.upper()?;
        let to = into.upper()?;
        let mut linker = Linker::default();
        for (path, step) in self.steps.iter().filter(|(path, _)| path.file_name().is_some()) {
            let (parent, name) = tree::open_parent(&to, path)?;
            match step {
                Step::Directory(mark) => {
                    tree::ensure_dir(&parent, name, 0o700)?;
                    if let Some((mark, value)) = mark {
                        fs::fsetxattr(
                            tree::open_dir(&parent, name)?,
                            *mark,
                            value.as_bytes(),
                            XattrFlags::empty(),
                        )?;
                    }
                }
                Step::Whiteout => stack::make_whiteout(&parent, name)?,
                Step::Copy(meta) if linker.link(meta, &to, path)? => {}
                Step::Copy(meta) => {
                    let (source, _) = tree::open_parent(&from, path)?;
                    let attributes = Attributes::read(&source, name, meta)?;
                    tree::copy_entry((source.as_fd(), name), (parent.as_fd(), name), meta, &attributes)?;
                }
            }
        }
        let directories = self.steps.iter().rev().filter(|(_, step)| matches!(step, Step::Directory(_)));
        // The root's attributes are the volume's, so even a layer with nothing else has them.
        for path in directories.map(|(path, _)| path.as_path()).chain([Path::new("")]) {
            Attributes::of_dir(tree::open_dir(&from, path)?)?.give_at(&to, path, FileType::Directory)?;
        }
        into.append_to_journal(&self.journal)
    }

    pub fn into_mirror(self) -> Mirror {
        self.next
    }
}
