//! Copying entries, with their holes and hard links.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, SeekFrom};
use rustix::io::Errno;

use super::{Attributes, Meta};

/// The parts of the first `meta.size` bytes that are not holes.
pub fn data_ranges(file: &File, meta: &Meta) -> io::Result<Vec<Range<u64>>> {
    if meta.allocated >= meta.size {
        return Ok(std::iter::once(0..meta.size).collect());
    }
    let mut ranges: Vec<Range<u64>> = Vec::new();
    loop {
        match fs::seek(file, SeekFrom::Data(ranges.last().map_or(0, |last| last.end))) {
            Ok(start) if start < meta.size => {
                ranges.push(start..fs::seek(file, SeekFrom::Hole(start))?.min(meta.size))
            }
            Ok(_) | Err(Errno::NXIO) => return Ok(ranges),
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Copies an entry that is no directory to a new name, and gives that `attributes`.
pub fn copy_entry(
    (from, name): (BorrowedFd<'_>, &OsStr),
    (to, new_name): (BorrowedFd<'_>, &OsStr),
    meta: &Meta,
    attributes: &Attributes,
) -> io::Result<()> {
    match meta.kind {
        FileType::RegularFile => {
            let mut source = super::open_file(from, name)?;
            let mut copy = super::create_file(to, new_name, 0o600)?;
            for range in data_ranges(&source, meta)? {
                source.seek(io::SeekFrom::Start(range.start))?;
                copy.seek(io::SeekFrom::Start(range.start))?;
                io::copy(&mut (&source).take(range.end - range.start), &mut copy)?;
            }
            copy.set_len(meta.size)?;
            return attributes.give(&copy);
        }
        FileType::Symlink => fs::symlinkat(super::read_link(from, name)?, to, new_name)?,
        FileType::Fifo | FileType::Socket => fs::mknodat(to, new_name, meta.kind, Mode::empty(), 0)?,
        // Never a device.
        _ => return Err(Errno::PERM.into()),
    }
    attributes.give_at(to, new_name, meta.kind)
}

/// Keeps the names of one file together while a tree is copied.
#[derive(Default)]
pub struct Linker(HashMap<(u64, u64), PathBuf>);

impl Linker {
    /// The path under which this file came by before. If it has not, `path` is remembered as that.
    pub fn earlier(&mut self, meta: &Meta, path: &Path) -> Option<&Path> {
        if meta.links < 2 {
            return None;
        }
        match self.0.entry(meta.inode) {
            Entry::Occupied(first) => Some(first.into_mut()),
            Entry::Vacant(first) => {
                first.insert(path.to_owned());
                None
            }
        }
    }

    /// Makes `path` beneath `root` a link if the file came by before, and says whether it did.
    pub fn link(&mut self, meta: &Meta, root: impl AsFd, path: &Path) -> io::Result<bool> {
        let Some(first) = self.earlier(meta, path) else { return Ok(false) };
        let ((from, name), (to, new_name)) =
            (super::open_parent(&root, first)?, super::open_parent(&root, path)?);
        fs::linkat(from, name, to, new_name, AtFlags::empty())?;
        Ok(true)
    }
}
