//! The container's tree, as far as every layout over it must know.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Host, Time};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::secret::Secret;
use crate::layers::LayerStore;
use crate::mount_table::MountTable;
use crate::tree::{self, Meta, Root};

pub struct Container {
    pub(super) root: Arc<Root>,
    pub(super) table: MountTable,
    /// The daemon's own directories, which are masked in every session.
    pub(super) state: Vec<PathBuf>,
    /// The daemon's files, which others may replace.
    pub(super) private_files: Vec<Secret>,
    /// Where Kubernetes has mounted Secrets.
    pub(super) secret_volumes: Vec<PathBuf>,
    pub(super) blanks: Blanks,
}

/// What masks are made of.
#[derive(Clone)]
pub(super) struct Blanks {
    pub directory: Arc<OwnedFd>,
    pub file: Arc<OwnedFd>,
}

/// Tells a directory's listing from a later one.
pub(super) type Version = Option<((u64, u64), Time)>;

impl Container {
    pub fn new(host: &Host, root: Arc<Root>, table: MountTable, store: &LayerStore) -> io::Result<Self> {
        tree::ensure_dir(&store.directory, "blank", 0o555)?;
        let directory = Arc::new(tree::open_dir(&store.directory, "blank")?);
        let mut secret_volumes = table.secret_volumes(&root);
        secret_volumes.retain(|volume| !host.shown_secrets.iter().any(|shown| volume.starts_with(shown)));
        Ok(Self {
            private_files: host
                .private_files
                .iter()
                .map(|path| Secret::follow(&root, path))
                .collect::<Result<_, _>>()?,
            state: host.state.clone(),
            secret_volumes,
            blanks: Blanks { directory, file: Arc::new(store.new_file(b"")?) },
            root,
            table,
        })
    }

    /// Whether the daemon's files are still where they were.
    pub fn is_current(&self) -> bool {
        let is_same = |file: &Secret| Secret::follow(&self.root, &file.spelt).is_ok_and(|now| now == *file);
        self.private_files.iter().all(is_same)
    }

    /// `None` if nothing is there, as when a later mount has covered the place.
    pub(super) fn open(&self, path: &Path) -> io::Result<Option<OwnedFd>> {
        tree::if_present(self.root.open_link_free(path, OFlags::PATH))
    }

    /// Fails if a link has taken the place of part of `path`, since a mask would then miss.
    pub(super) fn is_dir(&self, path: &Path) -> io::Result<Option<bool>> {
        match self.root.open_link_free(path, OFlags::PATH).and_then(Meta::of) {
            Err(error) if tree::has_errno(&error, &[Errno::NOENT, Errno::NOTDIR]) => Ok(None),
            meta => Ok(Some(meta?.is_dir())),
        }
    }

    pub(super) fn version(&self, directory: &Path) -> Version {
        let meta = self.root.open_link_free(directory, OFlags::PATH).and_then(Meta::of).ok()?;
        Some((meta.inode, meta.changed))
    }

    pub(super) fn has_more_entries_than(&self, directory: &Path, most: usize) -> io::Result<bool> {
        let opened = self.root.open_link_free(directory, OFlags::RDONLY | OFlags::DIRECTORY);
        let Some(directory) = tree::if_present(opened)? else { return Ok(false) };
        let mut count = 0;
        tree::scan(directory, |_, _| {
            count += 1;
            count <= most
        })?;
        Ok(count > most)
    }
}
