//! One state of a session's files by absolute path, for reading a repository that may reach beyond one workspace.
//!
//! Masks do not apply here, so a hidden `.git` still tells what is tracked. Nothing that is read gets into a patch.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::Result;

use crate::artifacts::Overlay;
use crate::artifacts::merged::Merged;
use crate::tree::{self, Meta, Root};

/// What a session sees besides the workspace that a patch is of.
pub struct Surroundings {
    /// All its overlays.
    pub overlays: Vec<Overlay>,
    /// The container's root, unless the session is on an image.
    pub container: Option<Arc<Root>>,
}

pub struct Trees {
    /// Each with its place.
    overlays: Vec<(PathBuf, Merged)>,
    container: Option<Arc<Root>>,
}

/// What lies at a path.
pub struct Entry {
    pub meta: Meta,
    /// Whether the session made it.
    pub is_written: bool,
    directory: OwnedFd,
}

impl Trees {
    /// `state` gives each overlay's files.
    pub fn of(surroundings: &Surroundings, state: impl Fn(&Overlay) -> Result<Merged>) -> Result<Self> {
        let placed = |overlay: &Overlay| Ok((overlay.volume.plan.dest.0.clone(), state(overlay)?));
        let overlays = surroundings.overlays.iter().map(placed).collect::<Result<_>>()?;
        Ok(Self { overlays, container: surroundings.container.clone() })
    }

    pub fn is_in_overlay(&self, path: &Path) -> bool {
        self.overlays.iter().any(|(dest, _)| path.starts_with(dest))
    }

    /// No link is followed, so nothing lies beyond one.
    pub fn entry(&mut self, path: &Path) -> io::Result<Option<Entry>> {
        if path.as_os_str().len() >= tree::MAX_PATH_BYTES || path.iter().any(|name| name.len() > 255) {
            return Ok(None);
        }
        let around = self.overlays.iter_mut().filter(|(dest, _)| path.starts_with(dest));
        if let Some((dest, merged)) = around.max_by_key(|(dest, _)| dest.as_os_str().len()) {
            let Some(source) = merged.look_up(path.strip_prefix(dest).unwrap_or(path))? else {
                return Ok(None);
            };
            let directory = merged.locate(&source)?.0;
            return Ok(Some(Entry { meta: source.meta, is_written: !merged.is_beneath(&source), directory }));
        }
        let Some(container) = self.container.as_ref().filter(|_| path.parent().is_some()) else {
            return Ok(None);
        };
        tree::if_present(tree::open_parent(&**container, tree::relative(path)).and_then(
            |(directory, name)| Ok(Entry { meta: Meta::at(&directory, name)?, is_written: false, directory }),
        ))
    }

    /// Only a plain file is opened, since opening a device or a pipe has effects.
    pub fn open(&mut self, path: &Path) -> io::Result<Option<File>> {
        let Some(entry) = self.entry(path)?.filter(|entry| entry.meta.is_file()) else { return Ok(None) };
        tree::if_present(tree::open_file(entry.directory, path.file_name().unwrap_or_default()))
    }

    /// The start of a plain file, or nothing if there is none.
    pub fn read(&mut self, path: &Path, max_bytes: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(file) = self.open(path)? {
            file.take(max_bytes as u64).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }
}
