//! Changing the top layer of a stack, as overlayfs does when it is mounted.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use isoexec_tree::space::Amount;
use isoexec_tree::stack::{self, Stack};
use isoexec_tree::{self as tree, Attributes};
use rustix::fs::{self, AtFlags, Mode, XattrFlags};
use rustix::io::Errno;

use super::borrowed::Borrowed;
use super::cursor::{Cursor, Entry, LeavesRoot};
use super::links::LinkIndex;
use super::{Charge, DISK_BLOCK_BYTES};

/// About what an inode and a name take.
pub const ENTRY_BYTES: u64 = 256;
/// An inode has room for this much of a link's target, or of extended attributes. More takes a block.
const INLINE_BYTES: usize = 59;

/// Every change is to an entry of the directory where the cursor is.
pub struct TopLayer<'a> {
    stack: &'a Stack,
    pub cursor: Cursor<'a>,
    borrowed: Borrowed,
    links: LinkIndex<'a>,
    charge: Charge<'a>,
    is_root_emptied: bool,
    /// Whether the stack will lie over files that are not known yet.
    is_open: bool,
}

/// The attributes of a directory that no layer has described.
pub fn default_directory() -> Attributes {
    Attributes::plain(0o755, (0, 0))
}

/// The room for `bytes` that an inode holds itself if they are few.
pub fn outside_inode(bytes: usize) -> u64 {
    if bytes <= INLINE_BYTES { 0 } else { (bytes as u64).next_multiple_of(DISK_BLOCK_BYTES) }
}

pub fn room_for_xattrs(attributes: &Attributes) -> u64 {
    outside_inode(attributes.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum())
}

impl<'a> TopLayer<'a> {
    pub fn new(stack: &'a Stack, is_open: bool, scratch: &'a Path, charge: Charge<'a>) -> io::Result<Self> {
        Ok(Self {
            stack,
            cursor: Cursor::new(stack)?,
            borrowed: Borrowed::default(),
            links: LinkIndex::new(stack, scratch),
            charge,
            is_root_emptied: false,
            is_open,
        })
    }

    pub fn charge(&mut self, bytes: u64, inodes: u64) -> io::Result<()> {
        (self.charge)(Amount { bytes, inodes }).map_err(io::Error::other)
    }

    /// Goes to the directory of the member `path`, which is made if it is missing, and returns the last name.
    pub fn go_to_parent_of<'p>(&mut self, path: &'p Path) -> io::Result<&'p OsStr> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        for missing in self.cursor.seek(parent)? {
            if self.cursor.entry(&missing)?.is_some() {
                return Err(Errno::NOTDIR.into());
            }
            let above = tree::Meta::of(self.cursor.topmost())?;
            let attributes = match above.mode & Mode::SGID.bits() {
                0 => default_directory(),
                // As with `mkdir`, a setgid directory hands down its group and that bit.
                setgid => Attributes::plain(0o755 | setgid, (0, above.gid)),
            };
            self.make_directory(&missing, &attributes)?;
            self.cursor.descend(&missing)?;
        }
        self.copy_up_directory()?;
        self.borrowed.adopt(&self.cursor.path().join(name));
        Ok(name)
    }

    /// Goes to the directory of `path` if it exists, and returns the last name and what it shows.
    pub fn find<'p>(&mut self, path: &'p Path) -> io::Result<Option<(&'p OsStr, Entry)>> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
        if !self.cursor.seek(parent)?.is_empty() {
            return Ok(None);
        }
        Ok(self.cursor.entry(name)?.map(|entry| (name, entry)))
    }

    /// Has `make` create the entry `name`, in place of any that the top layer has.
    pub fn put<T>(&mut self, name: &OsStr, make: impl Fn(&OwnedFd) -> io::Result<T>) -> io::Result<T> {
        self.copy_up_directory()?;
        match make(self.cursor.edit()?) {
            Err(error) if tree::has_errno(&error, &[Errno::EXIST]) => {
                self.remove(name)?;
                make(self.cursor.edit()?)
            }
            made => made,
        }
    }

    /// Makes `name` a directory with these attributes. If it is one, it keeps what is in it.
    pub fn make_directory(&mut self, name: &OsStr, attributes: &Attributes) -> io::Result<()> {
        self.copy_up_directory()?;
        self.charge(DISK_BLOCK_BYTES + room_for_xattrs(attributes), 1)?;
        let make = |parent: &OwnedFd| fs::mkdirat(parent, name, Mode::RWXU);
        let replaces = match make(self.cursor.edit()?) {
            Err(Errno::EXIST) => !tree::Meta::at(self.cursor.topmost(), name)?.is_dir(),
            made => made.map(|()| false)?,
        };
        if replaces {
            self.remove(name)?;
            make(self.cursor.edit()?)?;
        }
        let directory = tree::open_dir(self.cursor.topmost(), name)?;
        // What the directory replaces was hiding whatever has that name beneath.
        if replaces && self.takes_in_anything() {
            make_opaque(&directory)?;
        }
        attributes.give(&directory.into())
    }

    /// Hides what `entry` has from the layers beneath.
    pub fn hide(&mut self, name: &OsStr, entry: &Entry) -> io::Result<()> {
        if !entry.is_in_top_layer() || self.borrowed.remove(&self.cursor.path().join(name)) {
            self.charge(ENTRY_BYTES, 1)?;
            self.put(name, |parent| stack::make_whiteout(parent, name))
        } else if entry.meta.is_dir() {
            self.cursor.descend(name)?;
            self.hide_contents()
        } else {
            Ok(())
        }
    }

    /// Hides `path`, which the stack does not have, if what it will lie over may.
    pub fn hide_unknown(&mut self, path: &Path) -> io::Result<()> {
        if self.is_open {
            let name = self.go_to_parent_of(path)?;
            if self.cursor.reaches_beneath_the_stack() {
                self.charge(ENTRY_BYTES, 1)?;
                self.put(name, |parent| stack::make_whiteout(parent, name))?;
            }
        }
        Ok(())
    }

    /// Whether anything beneath the top layer may add to this directory.
    fn takes_in_anything(&self) -> bool {
        self.cursor.takes_in_lower_layers() || self.is_open && self.cursor.reaches_beneath_the_stack()
    }

    /// Hides what this directory has from the layers beneath. The cursor may move.
    pub fn hide_contents(&mut self) -> io::Result<()> {
        if !self.takes_in_anything() {
            return Ok(());
        }
        if self.cursor.path().as_os_str().is_empty() {
            return self.hide_root_contents();
        }
        self.copy_up_directory()?;
        make_opaque(self.cursor.edit()?)?;
        self.cursor.forget_lower_layers();
        let directory = self.cursor.path().to_owned();
        while let Some(path) = self.borrowed.pop_beneath(&directory) {
            if let Some((name, _)) = self.find(&path)? {
                self.remove(name)?;
            }
        }
        Ok(())
    }

    /// Overlayfs takes no notice of an opaque mark on the root of a layer.
    fn hide_root_contents(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.is_root_emptied, true) {
            return Ok(());
        }
        self.stack.0[1..].iter().try_for_each(|root| {
            tree::try_scan(tree::open_dir(root, "")?, |name, _| match self.find(Path::new(name))? {
                Some((name, entry)) => self.hide(name, &entry),
                None => Ok(()),
            })
        })
    }

    /// Gives the top layer a copy of `entry`, which is no directory, under every name that shows it. The cursor may move.
    pub fn copy_up_file(&mut self, name: &OsStr, entry: &Entry) -> io::Result<()> {
        let Entry { meta, layer, .. } = entry;
        let from = self.cursor.holder_of(entry).try_clone()?;
        let attributes = Attributes::read(&from, name, meta)?;
        self.charge(ENTRY_BYTES + meta.allocated, 1)?;
        self.put(name, |to| tree::copy_entry((from.as_fd(), name), (to.as_fd(), name), meta, &attributes))?;
        self.borrowed.insert(self.cursor.path().join(name))?;
        if meta.links == 1 {
            return Ok(());
        }
        let holder = self.cursor.topmost().try_clone()?;
        for path in self.links.paths_of(*layer, meta, self.charge)? {
            let path = path?;
            let found = match self.find(&path) {
                // A later layer has put a link on the way that loops or leaves the root, and so hides this name.
                Err(error) if LeavesRoot::is_cause_of(&error) => None,
                Err(error) if tree::has_errno(&error, &[Errno::LOOP, Errno::NAMETOOLONG]) => None,
                found => found?,
            };
            if let Some((other, _)) = found.filter(|(_, entry)| entry.meta.inode == meta.inode) {
                self.charge(ENTRY_BYTES, 0)?;
                self.put(other, |to| Ok(fs::linkat(&holder, name, to, other, AtFlags::empty())?))?;
                self.borrowed.insert(self.cursor.path().join(other))?;
            }
        }
        Ok(())
    }

    /// Gives the top layer this directory and those above it, with the attributes that they have beneath.
    fn copy_up_directory(&mut self) -> io::Result<()> {
        for name in self.cursor.ascend_to_top_layer()? {
            let entry = self.cursor.entry(&name)?.ok_or(Errno::NOENT)?;
            if !entry.is_in_top_layer() {
                let attributes = Attributes::read(self.cursor.holder_of(&entry), &name, &entry.meta)?;
                self.make_directory(&name, &attributes)?;
                self.borrowed.insert(self.cursor.path().join(&name))?;
            }
            self.cursor.descend(&name)?;
        }
        Ok(())
    }

    /// Removes what the top layer has of `name`.
    fn remove(&mut self, name: &OsStr) -> io::Result<()> {
        let path = self.cursor.path().join(name);
        while self.borrowed.pop_beneath(&path).is_some() {}
        tree::remove_all(self.cursor.edit()?, name)
    }
}

fn make_opaque(directory: &OwnedFd) -> io::Result<()> {
    Ok(fs::fsetxattr(directory, stack::OPAQUE, b"y", XattrFlags::empty())?)
}
