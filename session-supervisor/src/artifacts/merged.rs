//! One state of a volume, read from its layers and what lies beneath them as its mount would show it.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::changes::{Source, locate};
use crate::layers::{Layer, stack_of};
use crate::storage::{Base, Beneath, Volume};
use crate::tree::Meta;
use crate::tree::stack::{Dir, Part, Stack};

pub struct Merged {
    pub layers: Stack,
    pub beneath: Beneath,
    /// The directory of the last [`Merged::look_up`], since the next is likely to be in it or beneath it.
    recent: Option<(PathBuf, MergedDir)>,
}

/// A directory of a [`Merged`]. The default is none.
#[derive(Default)]
pub struct MergedDir {
    pub upper: Dir,
    pub below: Dir,
}

impl Merged {
    /// `layers`, oldest first, over what lies beneath `volume`.
    pub fn of(volume: &Volume, base: &Base, layers: &[Arc<Layer>]) -> io::Result<Self> {
        Ok(Self { layers: stack_of(layers)?, beneath: Beneath::of(volume, base)?, recent: None })
    }

    /// Topmost first, as [`Source::root`] counts them.
    pub fn roots(&self) -> impl DoubleEndedIterator<Item = &OwnedFd> {
        self.layers.0.iter().chain(&self.beneath.stack.0)
    }

    pub fn is_beneath(&self, source: &Source) -> bool {
        source.root >= self.layers.0.len()
    }

    pub fn top(&self) -> io::Result<MergedDir> {
        let path = Path::new("");
        Ok(MergedDir { upper: self.layers.find(path)?, below: self.beneath.stack.find(path)? })
    }

    pub fn enter(&self, parent: &MergedDir, name: &OsStr) -> io::Result<MergedDir> {
        let upper = self.layers.enter(&parent.upper, name)?;
        let in_place = parent.upper.origin.as_ref().map(|origin| origin.join(name));
        let below = match &upper.origin {
            None => Dir::default(),
            origin if *origin == in_place => self.beneath.stack.enter(&parent.below, name)?,
            Some(origin) => self.beneath.stack.find(origin)?,
        };
        Ok(MergedDir { upper, below })
    }

    /// The real directories that make up `directory`, topmost first, each with the index of its root.
    pub fn parts<'d>(&self, directory: &'d MergedDir) -> Vec<(usize, &'d Part)> {
        let upper = directory.upper.parts.iter().map(|part| (part.layer, part));
        let below = directory.below.parts.iter().map(|part| (self.layers.0.len() + part.layer, part));
        upper.chain(below).collect()
    }

    /// What `directory` shows under `name`, and the part that has it.
    pub fn entry<'d>(
        &self,
        directory: &'d MergedDir,
        name: &OsStr,
    ) -> io::Result<Option<(&'d Part, Source)>> {
        let (first_root, entry) = match directory.upper.entry(name)? {
            Some((_, meta)) if meta.is_whiteout => return Ok(None),
            Some((index, meta)) => (0, Some((&directory.upper.parts[index], meta))),
            None => (self.layers.0.len(), self.beneath.entry(&directory.below, name)?),
        };
        Ok(entry.map(|(part, meta)| {
            (part, Source { root: first_root + part.layer, path: part.path.join(name), meta })
        }))
    }

    /// What it shows at `path`. No link is followed.
    pub fn look_up(&mut self, path: &Path) -> io::Result<Option<Source>> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            let meta = Meta::of(self.roots().next().expect("a volume has a base"))?;
            return Ok(Some(Source { root: 0, path: PathBuf::new(), meta }));
        };
        let (depth, start) = match self.recent.take().filter(|(recent, _)| parent.starts_with(recent)) {
            Some((recent, directory)) => (recent.iter().count(), directory),
            None => (0, self.top()?),
        };
        let directory = parent.iter().skip(depth).try_fold(start, |outer, name| self.enter(&outer, name))?;
        let source = self.entry(&directory, name)?.map(|(_, source)| source);
        self.recent = Some((parent.into(), directory));
        Ok(source)
    }

    /// The directory that holds `source`, and its name there.
    pub fn locate<'s>(&self, source: &'s Source) -> io::Result<(OwnedFd, &'s OsStr)> {
        locate(self.roots().nth(source.root).expect("a source lies in some root"), &source.path)
    }
}
