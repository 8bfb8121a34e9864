//! Making one layer that does the work of several.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, XattrFlags};
use rustix::io::Errno;

use super::Layer;
use super::stack::{Dir, OPAQUE, REDIRECT, Stack};
use crate::tree::{self, Attributes, Linker, Meta};

/// Beside `upper` in a layer that was merged from sealed ones.
const MERGED: &str = "merged";

/// How files get into the new layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Files {
    /// As hard links where they can, which is safe only if nothing will write to them again.
    Link,
    Copy,
}

pub fn is_merged(layer: &Layer) -> bool {
    Meta::at(layer.directory(), MERGED).is_ok()
}

/// Fills the empty layer `into`, so that over `beneath` and `base` it shows what `chain` does.
pub fn merge(
    chain: &[Arc<Layer>],
    beneath: &[Arc<Layer>],
    base: Option<&OwnedFd>,
    into: &Layer,
    files: Files,
) -> io::Result<()> {
    let stack = Stack::of(chain)?;
    let mut beneath = Stack::of(beneath)?;
    let root = into.upper()?;
    beneath.0.extend(base.map(OwnedFd::try_clone).transpose()?);
    let mut merger = Merger { stack: &stack, beneath, root: &root, files, linker: Linker::default() };
    merger.fill(&stack.find(Path::new(""))?, Path::new(""), &root)?;
    if files == Files::Link {
        tree::create_file(into.directory(), MERGED, 0o600)?;
    }
    Ok(())
}

struct Merger<'a> {
    stack: &'a Stack,
    beneath: Stack,
    root: &'a OwnedFd,
    files: Files,
    linker: Linker,
}

impl Merger<'_> {
    fn fill(&mut self, from: &Dir, path: &Path, to: &OwnedFd) -> io::Result<()> {
        if path.iter().count() > tree::MAX_DEPTH {
            return Err(Errno::NAMETOOLONG.into());
        }
        let mut beneath = None;
        for (name, (part, meta)) in from.entries()? {
            if meta.is_dir() {
                self.fill_child(from, &name, &path.join(&name), to)?;
            } else if !meta.is_whiteout {
                self.add_file(&from.parts[part].directory, &name, &meta, &path.join(&name), to)?;
            } else if let Some(origin) = &from.origin {
                // In a directory that merges with nothing, overlayfs would list a whiteout as an entry.
                let beneath = match &beneath {
                    Some(found) => found,
                    None => beneath.insert(self.beneath.find(origin)?),
                };
                // A deletion is still a change after someone else has made it too.
                let was_beneath = !beneath.parts.is_empty() && from.hides_original(part, &name);
                if was_beneath || beneath.shows(&name)? {
                    fs::mknodat(to, &name, FileType::CharacterDevice, Mode::empty(), 0)?;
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
        from: &OwnedFd,
        name: &OsStr,
        meta: &Meta,
        path: &Path,
        to: &OwnedFd,
    ) -> io::Result<()> {
        if self.linker.link(meta, self.root, path)? {
            return Ok(());
        }
        // A borrowed layer lies in another tmpfs, and a file has only so many names.
        if self.files == Files::Link && fs::linkat(from, name, to, name, AtFlags::empty()).is_ok() {
            return Ok(());
        }
        tree::copy_entry((from.as_fd(), name), (to.as_fd(), name), meta, &Attributes::read(from, name, meta)?)
    }
}
