//! Writing what some overlay layers change as one OCI layer.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::Kind;
use rustix::fs::{FileType, Timespec, Timestamps};

use crate::archive::{Archive, Body, Entry, Padded, Ranges};
use crate::members::{OPAQUE_NAME, WHITEOUT_PREFIX};
use crate::stack::{Dir, Stack};
use crate::{Attributes, Linker, Meta};

/// Paths are relative to the layer's root. Of two members at one path the later counts.
pub struct LayerWriter<W: Write>(Archive<W>);

/// What becomes of a path of a stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Treatment {
    Keep,
    /// A file or a directory is written with no content.
    Empty,
    Omit,
}

/// Some layers to be written.
pub struct Source<'a> {
    /// Those layers, and then all that they lie over.
    pub stack: &'a Stack,
    /// How many they are. With `None`, all that the stack shows is written, in place of whatever was there.
    pub own: Option<usize>,
    /// Is asked about each path, relative to the stack's root.
    pub treat: &'a dyn Fn(&Path) -> Treatment,
}

impl<W: Write> LayerWriter<W> {
    pub fn new(to: W) -> Self {
        Self(Archive::new(to))
    }

    pub fn finish(self) -> io::Result<W> {
        self.0.finish()
    }

    /// Adds `source` with its root at `place`. A renamed directory is written whole, since a tar cannot point to it.
    pub fn add(&mut self, place: &Path, source: Source<'_>) -> io::Result<()> {
        let own = source.stack.0[..source.own.unwrap_or(0)].iter().map(OwnedFd::try_clone);
        let own = Stack(own.collect::<io::Result<_>>()?);
        let root = Path::new("");
        let mut walk = Walk { writer: self, place, source, own: &own, linker: Linker::default() };
        match walk.source.own {
            Some(0) => Ok(()),
            Some(_) => walk.add_changes(&own.find(root)?, root),
            None => walk.add_replacement(root),
        }
    }

    /// Adds a directory, which keeps what is in it.
    pub fn add_directory(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.add_plain(path, attributes, Body::Directory)
    }

    /// Adds a directory of root's that holds nothing, whatever was in it.
    pub fn add_empty_directory(&mut self, path: &Path) -> io::Result<()> {
        self.add_directory(path, undated(0o755))?;
        self.0.add_marker(&path.join(OPAQUE_NAME))
    }

    /// Adds a file of root's.
    pub fn add_file(&mut self, path: &Path, mode: u32, content: &[u8]) -> io::Result<()> {
        let size = content.len() as u64;
        let body = Body::whole_file(size);
        self.0.add(&Entry { path: path.into(), attributes: undated(mode), size, body }, content)
    }

    /// Adds any entry. `content` is a file's stored bytes.
    pub fn add_member(&mut self, entry: &Entry, content: impl Read) -> io::Result<()> {
        check_name(&entry.path).and_then(|()| self.0.add(entry, content))
    }

    /// Deletes `path`.
    pub fn add_whiteout(&mut self, path: &Path) -> io::Result<()> {
        let mut name = OsStr::new(WHITEOUT_PREFIX).to_owned();
        name.push(path.file_name().unwrap_or_default());
        self.0.add_marker(&path.with_file_name(name))
    }

    /// Deletes the sockets that `stack` shows, as far as a member can name them.
    pub fn delete_sockets(&mut self, stack: &Stack) -> io::Result<()> {
        let mut directories = vec![PathBuf::new()];
        while let Some(directory) = directories.pop() {
            for (name, (_, meta)) in stack.find(&directory)?.entries()? {
                let path = directory.join(name);
                match meta.kind {
                    FileType::Directory if check_name(&path).is_ok() => directories.push(path),
                    FileType::Socket if check_name(&path).is_ok() => self.add_whiteout(&path)?,
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Puts back at `path` the entry that `stack` has there, without what is in it, or deletes `path` if it has none.
    pub fn add_as_in(&mut self, stack: &Stack, path: &Path) -> io::Result<()> {
        match stack.look_up(path)? {
            Some((holder, meta)) => {
                let name = path.file_name().unwrap_or_default();
                self.add_entry(path, (&holder, name), &meta, &mut Linker::default())
            }
            None => self.add_whiteout(path),
        }
    }

    fn add_plain(&mut self, path: &Path, attributes: Attributes, body: Body) -> io::Result<()> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        self.0.add(&Entry { path: path.into(), attributes, size: 0, body }, io::empty())
    }

    fn add_entry(
        &mut self,
        path: &Path,
        (holder, name): (&OwnedFd, &OsStr),
        meta: &Meta,
        linker: &mut Linker,
    ) -> io::Result<()> {
        let body = match meta.kind {
            FileType::Directory => Some(Body::Directory),
            FileType::Symlink | FileType::Fifo | FileType::RegularFile
                if let Some(first) = linker.earlier(meta, path) =>
            {
                Some(Body::HardLink(first.into()))
            }
            FileType::Symlink => Some(Body::Symlink(crate::read_link(holder, name)?)),
            FileType::Fifo => Some(Body::Fifo),
            FileType::RegularFile => None,
            // A tar cannot hold a socket, and no session could use a device. Either may have replaced something.
            _ => return self.add_whiteout(path),
        };
        let attributes = Attributes::read(holder, name, meta)?;
        if let Some(body) = body {
            return self.add_plain(path, attributes, body);
        }
        let file = crate::open_file(holder, name)?;
        let ranges = crate::data_ranges(&file, meta)?;
        let entry =
            Entry { path: path.into(), attributes, size: meta.size, body: Body::File(ranges.clone()) };
        let mut content = Padded::new(Ranges::new(&file, &ranges));
        self.0.add(&entry, (&mut content).take(entry.stored_bytes()))?;
        content.finish()
    }
}

/// For something of our own making, so that it is the same whenever it is made.
fn undated(mode: u32) -> Attributes {
    let start = Timespec { tv_sec: 0, tv_nsec: 0 };
    let times = Timestamps { last_access: start, last_modification: start };
    Attributes { times, ..Attributes::plain(mode, (0, 0)) }
}

struct Walk<'a, W: Write> {
    writer: &'a mut LayerWriter<W>,
    place: &'a Path,
    source: Source<'a>,
    own: &'a Stack,
    linker: Linker,
}

impl<W: Write> Walk<'_, W> {
    /// For a `directory` of the own layers that adds to the one at the same path beneath them.
    fn add_changes(&mut self, directory: &Dir, path: &Path) -> io::Result<()> {
        self.add_entries(directory, path, true, |walk, name, inner| {
            let child = walk.own.enter(directory, name)?;
            match child.origin.as_deref() == Some(inner) {
                true => walk.add_changes(&child, inner),
                false => walk.add_replacement(inner),
            }
        })
    }

    /// For a directory that takes the place of whatever lies beneath.
    fn add_replacement(&mut self, path: &Path) -> io::Result<()> {
        self.add_whole(&self.source.stack.find(path)?, path, true)
    }

    fn add_whole(&mut self, directory: &Dir, path: &Path, is_outermost: bool) -> io::Result<()> {
        if is_outermost {
            self.add_directory(directory, path)?;
            self.writer.0.add_marker(&crate::join(self.place, path).join(OPAQUE_NAME))?;
        }
        self.add_entries(directory, path, false, |walk, name, inner| {
            let child = walk.source.stack.enter(directory, name)?;
            walk.add_directory(&child, inner)?;
            walk.add_whole(&child, inner, false)
        })
    }

    fn add_directory(&mut self, directory: &Dir, path: &Path) -> io::Result<()> {
        let topmost = directory.parts.first().ok_or(rustix::io::Errno::NOENT)?;
        self.writer.add_directory(&crate::join(self.place, path), Attributes::of_dir(&topmost.directory)?)
    }

    /// `enter` adds a directory. With `are_changes`, this directory itself and its whiteouts are added too.
    fn add_entries(
        &mut self,
        directory: &Dir,
        path: &Path,
        are_changes: bool,
        mut enter: impl FnMut(&mut Self, &OsStr, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        if are_changes {
            self.add_directory(directory, path)?;
        }
        for (name, (part, meta)) in directory.entries()? {
            let inner = path.join(&name);
            let member = self.place.join(&inner);
            let entry = (&directory.parts[part].directory, &*name);
            let treatment = match (self.source.treat)(&inner) {
                Treatment::Keep if meta.is_mount => Treatment::Empty,
                treatment => treatment,
            };
            match treatment {
                Treatment::Omit => continue,
                _ if meta.is_whiteout && !are_changes => continue,
                _ => check_name(&member)?,
            }
            match treatment {
                Treatment::Keep if meta.is_dir() => enter(self, &name, &inner)?,
                Treatment::Empty if meta.is_dir() => self.writer.add_empty_directory(&member)?,
                Treatment::Empty if meta.is_file() => self.writer.add_file(&member, 0o644, b"")?,
                _ => self.writer.add_entry(&member, entry, &meta, &mut self.linker).map_err(|error| {
                    match error.kind() {
                        io::ErrorKind::BrokenPipe => error,
                        kind => io::Error::new(kind, format!("{:?}: {error}", Path::new("/").join(&member))),
                    }
                })?,
            }
        }
        Ok(())
    }
}

fn check_name(member: &Path) -> io::Result<()> {
    let why =
        if member.file_name().is_some_and(|name| name.as_bytes().starts_with(WHITEOUT_PREFIX.as_bytes())) {
            "in an image such a name means a deletion"
        } else if member.as_os_str().len() + OPAQUE_NAME.len() + 1 >= crate::MAX_PATH_BYTES {
            "its path is too long"
        } else {
            return Ok(());
        };
    let shown = format!("{:?}", Path::new("/").join(member));
    Err(io::Error::other(Kind::Conflict.because(format!("an image cannot hold {shown:.500}: {why}"))))
}
