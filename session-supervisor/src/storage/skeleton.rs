//! Making the entries that a volume holds when it is new.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, Timespec, Timestamps, XattrFlags};

use crate::layers::has_user_xattrs;
use crate::plan::SkeletonEntry;
use crate::tree::stack::OPAQUE;
use crate::tree::{self, Attributes};

/// Every supervisor makes a base's skeleton anew, and a fork must find the times that its parent did. This is the
/// start of 2000, since a zip file can hold no time before 1980.
const MADE_AT: Timespec = Timespec { tv_sec: 946_684_800, tv_nsec: 0 };

/// Makes `entries` in the empty directory `layer`. Of two at one path the first counts. A parent that is not among
/// them gets the attributes that it has in `base`, so that the session sees no difference.
pub fn lay_out(entries: &[SkeletonEntry], layer: &OwnedFd, base: Option<&OwnedFd>) -> io::Result<()> {
    let paths: BTreeSet<&Path> = entries.iter().flat_map(|entry| entry.path().ancestors()).collect();
    let mut parents = vec![Path::new("")];
    for &path in paths.iter().filter(|path| path.file_name().is_some()) {
        let (parent, name) = tree::open_parent(layer, path)?;
        match entries.iter().find(|entry| **entry.path() == *path) {
            Some(entry) => make(entry, &parent, name.as_ref())?,
            None => tree::ensure_dir(parent, name, 0o755).map(|_| parents.push(path))?,
        }
    }
    let Some(base) = base else { return Ok(()) };
    let times = Timestamps { last_access: MADE_AT, last_modification: MADE_AT };
    for path in paths.into_iter().filter(|path| path.file_name().is_some()) {
        let (parent, name) = tree::open_parent(layer, path)?;
        fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    }
    for path in parents {
        if let Some(original) = tree::if_present(tree::open_dir(base, path))? {
            let mut attributes = Attributes::of_dir(original)?;
            if !attributes.xattrs.is_empty() && !has_user_xattrs(layer) {
                attributes.take_user_xattrs();
            }
            attributes.give_at(layer, path, FileType::Directory)?;
        }
    }
    Ok(())
}

fn make(entry: &SkeletonEntry, parent: &OwnedFd, name: &Path) -> io::Result<()> {
    match entry {
        SkeletonEntry::Directory { mode, owner, is_opaque, .. } => {
            tree::ensure_dir(parent, name, *mode)?;
            let directory = tree::open_file(parent, name)?;
            if *is_opaque {
                fs::fsetxattr(&directory, OPAQUE, b"y", XattrFlags::empty())?;
            }
            Attributes::plain(*mode, *owner).give(&directory)
        }
        SkeletonEntry::File { text, .. } => {
            tree::create_file(parent, name, 0o644)?.write_all(text.as_bytes())
        }
        SkeletonEntry::Whiteout { .. } => {
            Ok(fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)?)
        }
    }
}
