//! Making one layer that does the work of several.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, OFlags, XattrFlags};

use super::{Layer, Place, stack_of};
use crate::tree::stack::{self, Dir, OPAQUE, Part, REDIRECT, Stack};
use crate::tree::{self, Attributes, Linker, Meta, pins};

/// Beside `upper` in a layer that was merged from sealed ones.
const MERGED: &str = "merged";
/// The same in a layer on disk that another was merged from.
const LINKED: &str = "linked";

pub fn is_merged(layer: &Layer) -> bool {
    layer.entry(MERGED).is_ok()
}

/// Whether a merge has given any file of this layer on disk a name in another layer that is still there.
pub fn shares_files(layer: &Layer) -> io::Result<bool> {
    if !is_merged(layer) && layer.entry(LINKED).is_err() {
        return Ok(false);
    }
    let mut names_unseen = HashMap::new();
    tree::walk(&layer.upper()?, &mut |meta| {
        if meta.is_file() && meta.links > 1 {
            *names_unseen.entry(meta.inode).or_insert(meta.links) -= 1;
        }
    })?;
    Ok(names_unseen.values().any(|&count| count > 0))
}

/// Fills the empty layer `into`, so that it shows what `chain` does. Files are linked, so nothing may write to them again.
/// `beneath` is all that lies beneath the chain.
pub fn merge(chain: &[Arc<Layer>], beneath: Stack, into: &Layer) -> io::Result<()> {
    for layer in chain.iter().filter(|layer| layer.place == Place::Disk) {
        tree::create(layer.directory()?, LINKED, OFlags::WRONLY | OFlags::CREATE, 0o600)?;
    }
    let stack = stack_of(chain)?;
    let root = into.upper()?;
    let in_images =
        chain.iter().rev().map(|layer| pins::has_keeper(&*layer.directory()?)).collect::<io::Result<_>>()?;
    let mut merger = Merger { stack: &stack, in_images, beneath, root: &root, linker: Linker::default() };
    merger.fill(&stack.find(Path::new(""))?, Path::new(""), &root)?;
    chain.iter().try_for_each(|layer| into.append_to_journal(&layer.read_journal(0)?))?;
    tree::create_file(into.directory()?, MERGED, 0o600).map(drop)
}

struct Merger<'a> {
    stack: &'a Stack,
    /// For each layer of the stack, whether an image has it. Its files are then copied, since a link would show there.
    in_images: Vec<bool>,
    beneath: Stack,
    root: &'a OwnedFd,
    linker: Linker,
}

impl Merger<'_> {
    fn fill(&mut self, from: &Dir, path: &Path, to: &OwnedFd) -> io::Result<()> {
        // A seal takes paths of any length, so a merge that refused long ones would fail every later checkpoint.
        if path.iter().count() > tree::MAX_DEPTH {
            return Err(tree::too_long(path));
        }
        let mut beneath = None;
        for (name, (part, meta)) in from.entries()? {
            if meta.is_dir() {
                self.fill_child(from, &name, &path.join(&name), to)?;
            } else if !meta.is_whiteout {
                self.add_file(&from.parts[part], &name, &meta, &path.join(&name), to)?;
            } else if let Some(origin) = &from.origin {
                let beneath = match &beneath {
                    Some(found) => found,
                    None => beneath.insert(self.beneath.find(origin)?),
                };
                // A whiteout is dropped only if all that it ever hid is in the chain.
                if from.hides_original(part, &name) || beneath.entry(&name)?.is_some() {
                    stack::make_whiteout(to, &name)?;
                }
            }
        }
        Attributes::of_dir(&from.parts[0].directory)?.give_at(to, "", FileType::Directory)
    }

    fn fill_child(&mut self, parent: &Dir, name: &OsStr, path: &Path, to: &OwnedFd) -> io::Result<()> {
        let child = self.stack.enter(parent, name)?;
        tree::ensure_dir(to, name, 0o700)?;
        let made = tree::open_dir(to, name)?;
        if child.origin != parent.origin.as_ref().map(|origin| origin.join(name)) {
            match &child.origin {
                None => fs::fsetxattr(&made, OPAQUE, b"y", XattrFlags::empty())?,
                Some(origin) => {
                    let from_root = Path::new("/").join(origin);
                    fs::fsetxattr(&made, REDIRECT, from_root.as_os_str().as_bytes(), XattrFlags::empty())?;
                }
            }
        }
        self.fill(&child, path, &made)
    }

    fn add_file(
        &mut self,
        Part { layer, directory: from, .. }: &Part,
        name: &OsStr,
        meta: &Meta,
        path: &Path,
        to: &OwnedFd,
    ) -> io::Result<()> {
        if self.linker.link(meta, self.root, path)? {
            return Ok(());
        }
        // A borrowed layer lies in another tmpfs, and a file has only so many names.
        if !self.in_images[*layer] && fs::linkat(from, name, to, name, AtFlags::empty()).is_ok() {
            return Ok(());
        }
        tree::copy_entry((from.as_fd(), name), (to.as_fd(), name), meta, &Attributes::read(from, name, meta)?)
    }
}
