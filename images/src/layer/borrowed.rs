//! The entries that a layer in the making has only because they were copied up from beneath.
//!
//! A whiteout or an opaque marker hides what came from beneath and spares the layer's own members, wherever it stands
//! in the tar. A directory that was copied up to hold a whiteout, or a file to be linked to, still came from beneath.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use isoexec_protocol::Kind;

/// Layers as tools write them list every directory and link only to their own files, so they borrow nothing.
const MAX_MEMORY_BYTES: usize = 16 << 20;
/// About what a path takes in the set, besides its text.
const OVERHEAD_BYTES: usize = 64;

#[derive(Default)]
pub struct Borrowed {
    paths: BTreeSet<PathBuf>,
    memory_bytes: usize,
}

fn memory_for(path: &Path) -> usize {
    path.as_os_str().len() + OVERHEAD_BYTES
}

impl Borrowed {
    pub fn insert(&mut self, path: PathBuf) -> io::Result<()> {
        let bytes = memory_for(&path);
        self.memory_bytes += if self.paths.insert(path) { bytes } else { 0 };
        if self.memory_bytes > MAX_MEMORY_BYTES {
            let why = "it has too many hard links to lower layers, or whiteouts in directories that it does not list";
            return Err(io::Error::other(Kind::TooLarge.because(why)));
        }
        Ok(())
    }

    /// Says whether `path` was borrowed.
    pub fn remove(&mut self, path: &Path) -> bool {
        let was_there = self.paths.remove(path);
        self.memory_bytes -= if was_there { memory_for(path) } else { 0 };
        was_there
    }

    /// Notes that the layer has a member at `path`, which makes it and the directories above it the layer's own.
    pub fn adopt(&mut self, path: &Path) {
        for path in path.ancestors() {
            self.remove(path);
        }
    }

    /// Removes and returns one of the outermost entries beneath `directory`.
    pub fn pop_beneath(&mut self, directory: &Path) -> Option<PathBuf> {
        use std::ops::Bound::{Excluded, Unbounded};
        let next = self.paths.range::<Path, _>((Excluded(directory), Unbounded)).next();
        let path = next.filter(|path| path.starts_with(directory))?.clone();
        self.remove(&path);
        Some(path)
    }
}
