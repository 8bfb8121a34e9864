//! The files of an image, read from its layers without a mount. A plain directory is a stack of one.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Result};
use isoexec_tree::archive::{Body, Entry, Padded, Ranges};
use isoexec_tree::stack::{Dir, Stack};
use isoexec_tree::{self as tree, Attributes, Linker, Meta};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::{Files, Node, Visit};
use crate::Held;

pub struct Layers {
    stack: Stack,
    /// The directory of the last look-up, which is mostly that of the next too.
    last: RefCell<Option<(PathBuf, Dir)>>,
}

impl Layers {
    /// `roots` are topmost first.
    pub fn new(roots: Vec<OwnedFd>) -> Self {
        Self { stack: Stack(roots), last: RefCell::default() }
    }

    pub fn of(image: &Held) -> Result<Self> {
        Ok(Self::new(image.open_layers().cannot("open the image's layers")?.into_iter().rev().collect()))
    }

    fn look_up(&self, parent: &Path, name: &OsStr) -> io::Result<Option<Node>> {
        let last = match self.last.take().filter(|(path, _)| path == parent) {
            Some(last) => last,
            None => (parent.into(), self.stack.find(parent)?),
        };
        let mut kept = self.last.borrow_mut();
        let (_, directory) = kept.insert(last);
        let Some((part, meta)) = directory.entry(name)?.filter(|(_, meta)| !meta.is_whiteout) else {
            return Ok(None);
        };
        Ok(Some(match meta.kind {
            FileType::Directory => Node::Directory,
            FileType::Symlink => Node::Symlink(tree::read_link(&directory.parts[part].directory, name)?),
            _ => Node::Other,
        }))
    }

    /// Like [`Files::walk`], but passes over what is not `wanted`, which is told whether a path is a directory.
    pub fn walk_where(
        &self,
        top: &Path,
        wanted: &dyn Fn(&Path, bool) -> bool,
        visit: Visit<'_>,
    ) -> Result<()> {
        let mut walk = Walk { stack: &self.stack, top, wanted, visit, linker: Linker::default() };
        let here = Path::new("");
        let directory = self.stack.find(top).cannot(walk.reading(here))?;
        if !directory.parts.is_empty() {
            return walk.directory(&directory, here);
        }
        let found = self.stack.look_up(top).and_then(|found| Ok(found.ok_or(Errno::NOENT)?));
        let (holder, meta) = found.cannot(walk.reading(here))?;
        walk.other((&holder, top.file_name().unwrap_or_default()), &meta, here)
    }
}

impl Files for Layers {
    fn node(&self, path: &Path) -> Result<Option<Node>> {
        match path.parent().zip(path.file_name()) {
            Some((parent, name)) => self.look_up(parent, name).cannot(format_args!("look for {path:?}")),
            None => Ok(Some(Node::Directory)),
        }
    }

    fn names(&self, directory: &Path) -> Result<Vec<OsString>> {
        let entries = self.stack.find(directory).and_then(|found| found.entries());
        let entries = entries.cannot(format_args!("list {directory:?}"))?;
        Ok(entries.into_iter().filter(|(_, (_, meta))| !meta.is_whiteout).map(|(name, _)| name).collect())
    }

    fn walk(&self, top: &Path, visit: Visit<'_>) -> Result<()> {
        self.walk_where(top, &|_, _| true, visit)
    }
}

struct Walk<'a, 'v> {
    stack: &'a Stack,
    top: &'a Path,
    wanted: &'a dyn Fn(&Path, bool) -> bool,
    visit: Visit<'v>,
    linker: Linker,
}

impl Walk<'_, '_> {
    fn reading(&self, path: &Path) -> String {
        format!("read {:?}", tree::join(self.top, path))
    }

    fn directory(&mut self, directory: &Dir, path: &Path) -> Result<()> {
        let read = || {
            if path.as_os_str().len() >= tree::MAX_PATH_BYTES {
                return Err(tree::too_long(path));
            }
            let topmost = directory.parts.first().ok_or(Errno::NOENT)?;
            Ok((Attributes::of_dir(&topmost.directory)?, directory.entries()?))
        };
        let (attributes, entries) = read().cannot(self.reading(path))?;
        (self.visit)(
            Entry { path: path.into(), attributes, size: 0, body: Body::Directory },
            &mut io::empty(),
        )?;
        for (name, (part, meta)) in entries {
            let inner = path.join(&name);
            match ((self.wanted)(&inner, meta.is_dir()), meta.is_dir()) {
                (false, _) => {}
                (true, true) => {
                    let child = self.stack.enter(directory, &name).cannot(self.reading(&inner))?;
                    self.directory(&child, &inner)?;
                }
                (true, false) => self.other((&directory.parts[part].directory, &name), &meta, &inner)?,
            }
        }
        Ok(())
    }

    fn other(&mut self, (holder, name): (&OwnedFd, &OsStr), meta: &Meta, path: &Path) -> Result<()> {
        let step = self.reading(path);
        let body = match meta.kind {
            FileType::Symlink => Some(Body::Symlink(tree::read_link(holder, name).cannot(&step)?)),
            FileType::Fifo => Some(Body::Fifo),
            FileType::RegularFile => {
                self.linker.earlier(meta, path).map(|first| Body::HardLink(first.into()))
            }
            // Whiteouts show nothing, and an image holds no socket and no device.
            _ => return Ok(()),
        };
        let attributes = Attributes::read(holder, name, meta).cannot(&step)?;
        if let Some(body) = body {
            return (self.visit)(Entry { path: path.into(), attributes, size: 0, body }, &mut io::empty());
        }
        let file = tree::open_file(holder, name).cannot(&step)?;
        let ranges = tree::data_ranges(&file, meta).cannot(&step)?;
        let entry =
            Entry { path: path.into(), attributes, size: meta.size, body: Body::File(ranges.clone()) };
        let mut content = Padded::new(Ranges::new(&file, &ranges));
        let stored = entry.stored_bytes();
        (self.visit)(entry, &mut io::Read::take(&mut content, stored))?;
        content.finish().cannot(step)
    }
}
