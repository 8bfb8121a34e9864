//! A place in the tree that a layer in the making shows over those beneath it.
//!
//! A tar lists the members of a directory together, so the directories on the way to the last one are kept open.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use isoexec_tree::stack::{Dir, Stack};
use isoexec_tree::{self as tree, Meta};
use rustix::fs::{self, FileType, Timestamps};
use rustix::io::Errno;

/// The directories above the cursor keep about this many descriptors open. The rest are found again from the root.
const MAX_KEPT_DESCRIPTORS: usize = 128;

/// What a name shows.
pub struct Entry {
    pub meta: Meta,
    /// Its index in the stack.
    pub layer: usize,
    /// Which part of the cursor's directory has it.
    part: usize,
}

impl Entry {
    pub fn is_in_top_layer(&self) -> bool {
        self.layer == 0
    }
}

pub struct Cursor<'a> {
    stack: &'a Stack,
    /// Free of links.
    path: PathBuf,
    here: Dir,
    /// The nearest of the directories on the way here, outermost first.
    above: VecDeque<Dir>,
    /// Those that this directory had before its entries were changed.
    times: Option<Timestamps>,
}

impl<'a> Cursor<'a> {
    /// At the root. The top of `stack` is the layer in the making.
    pub fn new(stack: &'a Stack) -> io::Result<Self> {
        let here = stack.find(Path::new(""))?;
        Ok(Self { stack, path: PathBuf::new(), here, above: VecDeque::new(), times: None })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `None` if there is nothing, or a whiteout.
    pub fn entry(&self, name: &OsStr) -> io::Result<Option<Entry>> {
        let found = self.here.entry(name)?.filter(|(_, meta)| !meta.is_whiteout);
        Ok(found.map(|(part, meta)| Entry { meta, layer: self.here.parts[part].layer, part }))
    }

    /// The real directory in which `entry` lies.
    pub fn holder_of(&self, entry: &Entry) -> &OwnedFd {
        &self.here.parts[entry.part].directory
    }

    /// The topmost of the real directories that make up this one.
    pub fn topmost(&self) -> &OwnedFd {
        &self.here.parts[0].directory
    }

    pub fn is_in_top_layer(&self) -> bool {
        self.here.parts[0].layer == 0
    }

    /// Whether any layer beneath the top one adds to this directory.
    pub fn takes_in_lower_layers(&self) -> bool {
        self.here.parts.iter().any(|part| part.layer > 0)
    }

    /// Whether a directory at this path beneath the whole stack would add to this one.
    pub fn reaches_beneath_the_stack(&self) -> bool {
        self.here.origin.is_some()
    }

    /// Notes that this directory was made opaque.
    pub fn forget_lower_layers(&mut self) {
        self.here.parts.truncate(1);
        self.here.origin = None;
    }

    /// This directory, which must be in the top layer, for changing its entries. It keeps its times.
    pub fn edit(&mut self) -> io::Result<&OwnedFd> {
        assert!(self.is_in_top_layer(), "a finished layer never changes");
        if self.times.is_none() {
            let meta = Meta::of(self.topmost())?;
            self.times = Some(Timestamps { last_access: meta.accessed, last_modification: meta.modified });
        }
        Ok(self.topmost())
    }

    /// Gives this directory back the times that it had before [`Cursor::edit`].
    pub fn restore_times(&mut self) -> io::Result<()> {
        Ok(self.times.take().map_or(Ok(()), |times| fs::futimens(self.topmost(), &times))?)
    }

    /// Enters the directory `name`.
    pub fn descend(&mut self, name: &OsStr) -> io::Result<()> {
        if self.path.as_os_str().len() + name.len() >= tree::MAX_PATH_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        self.restore_times()?;
        let child = self.stack.enter(&self.here, name)?;
        if child.parts.is_empty() {
            return Err(Errno::NOTDIR.into());
        }
        self.above.push_back(std::mem::replace(&mut self.here, child));
        self.path.push(name);
        let kept = |above: &VecDeque<Dir>| above.iter().map(|directory| directory.parts.len()).sum::<usize>();
        while self.above.len() > 1 && kept(&self.above) > MAX_KEPT_DESCRIPTORS {
            self.above.pop_front();
        }
        Ok(())
    }

    /// Goes up until `depth` names are left of the path.
    pub fn ascend_to(&mut self, depth: usize) -> io::Result<()> {
        let steps = self.depth() - depth;
        if steps == 0 {
            return Ok(());
        }
        self.restore_times()?;
        let path: PathBuf = self.path.iter().take(depth).collect();
        match self.above.len().checked_sub(steps).and_then(|index| self.above.drain(index..).next()) {
            Some(directory) => {
                self.here = directory;
                self.path = path;
                Ok(())
            }
            None => {
                self.above.clear();
                *self = Self::new(self.stack)?;
                path.iter().try_for_each(|name| self.descend(name))
            }
        }
    }

    /// Goes up to a directory that is in the top layer, and returns the names that lead back down.
    pub fn ascend_to_top_layer(&mut self) -> io::Result<Vec<OsString>> {
        if self.is_in_top_layer() {
            return Ok(Vec::new());
        }
        let steps = self.above.iter().rev().position(|directory| directory.parts[0].layer == 0);
        let depth = steps.map_or(0, |steps| self.depth() - steps - 1);
        let way_back = self.path.iter().skip(depth).map(OsStr::to_owned).collect();
        self.ascend_to(depth).map(|()| way_back)
    }

    /// Goes as far towards the directory `path` as there are directories, and returns the names that are left.
    ///
    /// Links are followed as they would be in a session, but one that climbs out of the root is refused.
    pub fn seek(&mut self, path: &Path) -> io::Result<Vec<OsString>> {
        let shared = self.path.iter().zip(path).take_while(|(ours, theirs)| ours == theirs).count();
        self.ascend_to(shared)?;
        let mut ahead: Vec<_> = path.iter().skip(shared).map(OsStr::to_owned).collect();
        ahead.reverse();
        let mut missing = Vec::new();
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            match name.as_encoded_bytes() {
                b"." => {}
                b"/" => self.ascend_to(0)?,
                b".." if missing.pop().is_some() => {}
                b".." => {
                    self.ascend_to(self.depth().checked_sub(1).ok_or_else(|| LeavesRoot::error(path))?)?
                }
                _ if !missing.is_empty() => missing.push(name),
                _ => match self.entry(&name)? {
                    Some(entry) if entry.meta.is_dir() => self.descend(&name)?,
                    Some(entry) if entry.meta.kind == FileType::Symlink => {
                        links += 1;
                        if links > tree::MAX_LINKS {
                            return Err(Errno::LOOP.into());
                        }
                        let target = tree::read_link(self.holder_of(&entry), &name)?;
                        ahead.extend(target.iter().rev().map(OsStr::to_owned));
                    }
                    _ => missing.push(name),
                },
            }
        }
        Ok(missing)
    }

    fn depth(&self) -> usize {
        self.path.iter().count()
    }
}

/// The error for a path in which a link climbs above the root.
#[derive(Debug)]
pub struct LeavesRoot(PathBuf);

impl LeavesRoot {
    fn error(path: &Path) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidInput, Self(path.into()))
    }

    pub fn is_cause_of(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

impl fmt::Display for LeavesRoot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a link in the path {:?} leaves the root", self.0)
    }
}

impl std::error::Error for LeavesRoot {}
