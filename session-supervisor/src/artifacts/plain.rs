//! Making a renamed directory plain.
//!
//! Overlayfs renames a lower directory by pointing at its old place, which a commit is about to remove. So the
//! directory is first built again, of hard links, which copies its files up. Doing that through the mount keeps
//! the kernel's view right, and one exchange makes it all happen or not at all.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, RenameFlags};

use crate::tree::{self, Attributes, Linker, Meta};

/// `root` is the mounted overlay, to which nothing else writes meanwhile.
pub fn make_plain(root: &OwnedFd, path: &Path) -> io::Result<()> {
    let (parent, name) = tree::open_parent(root, path)?;
    let times = Attributes::of_dir(&parent)?.times;
    let spare = tree::temporary_name();
    let rebuild = || {
        tree::ensure_dir(&parent, &spare, 0o700)?;
        let top = tree::open_dir(&parent, &spare)?;
        mirror(&tree::open_dir(&parent, name)?, &top, &top, Path::new(""), &mut Linker::default())?;
        io::Result::Ok(fs::renameat_with(&parent, name, &parent, &spare, RenameFlags::EXCHANGE)?)
    };
    rebuild().and(tree::remove_all(&parent, &spare))?;
    Ok(fs::futimens(tree::open_dir(&parent, "")?, &times)?)
}

fn mirror(from: &OwnedFd, to: &OwnedFd, top: &OwnedFd, path: &Path, linker: &mut Linker) -> io::Result<()> {
    let attributes = Attributes::of_dir(from)?;
    for (name, kind) in tree::entries(from)? {
        let path = path.join(&name);
        if kind == FileType::Directory {
            tree::ensure_dir(to, &name, 0o700)?;
            mirror(&tree::open_dir(from, &name)?, &tree::open_dir(to, &name)?, top, &path, linker)?;
        } else if !linker.link(&Meta::at(from, &name)?, top, &path)? {
            fs::linkat(from, &name, to, &name, AtFlags::empty())?;
        }
    }
    attributes.give_at(to, "", FileType::Directory)
}
