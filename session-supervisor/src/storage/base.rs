//! What a volume's layers lie over: a directory of the host, the host's root, or an image.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use isoexec_protocol::{Ledger, Time};
use rustix::fs::OFlags;

use super::skeleton;
use crate::commits::{stamps, undo};
use crate::image::MountedImage;
use crate::layers::LayerStore;
use crate::log::OrLog;
use crate::mounts::{self, Reach};
use crate::plan::{Sources, VolumePlan};
use crate::tree::{self, Meta, Root};

#[derive(Debug)]
pub struct Base {
    /// Where it was on the host when it was opened; `/` for an image.
    pub path: PathBuf,
    pub directory: Arc<OwnedFd>,
    /// If it is an image, `directory` is a mount of that.
    pub image: Option<Arc<MountedImage>>,
    /// If it is the container's root, the snapshot that lies over that.
    snapshot: Option<Arc<MountedImage>>,
    /// What a snapshot holds for the volume, as layers above the skeleton, topmost first.
    pub(super) resumed: Vec<OwnedFd>,
    /// Carries the lock by which commits know that this session reads it.
    reader: OwnedFd,
    /// A mount of it with other owners, made when it is first needed as a lower.
    pub(super) id_mapped: OnceLock<OwnedFd>,
    /// The volume's skeleton as a layer above it, so that a top which holds nothing else counts as empty.
    pub(super) skeleton: Option<OwnedFd>,
    pub host_root: Arc<Root>,
}

impl Base {
    /// That of `plan`, if it has one.
    pub(super) fn open(store: &LayerStore, sources: &Sources, plan: &VolumePlan) -> io::Result<Option<Self>> {
        let resumed = sources.stored().filter(|_| plan.is_resumed).map(|stored| stored.layers_at(&plan.dest));
        let resumed = resumed.transpose()?.unwrap_or_default();
        let mut base = match (&plan.base, &sources.image) {
            (Some(path), _) if plan.is_root() => Self {
                snapshot: sources.snapshot.clone(),
                ..Self::new(sources, path, container_root(store, sources)?)?
            },
            (Some(path), _) => Self::new(sources, path, sources.open(path)?)?,
            (None, Some(image)) if plan.is_root() => {
                let directory = image.root.as_fd().try_clone_to_owned()?;
                Self { image: Some(image.clone()), ..Self::new(sources, &plan.dest, directory)? }
            }
            (None, _) if resumed.is_empty() => return Ok(None),
            (None, _) => Self::new(sources, &plan.dest, tree::open_trusted_dir(&store.new_mount_point()?)?)?,
        };
        base.resumed = resumed;
        if !plan.skeleton().is_empty() {
            let layer = tree::open_trusted_dir(&store.new_mount_point()?)?;
            skeleton::lay_out(plan.skeleton(), &layer, Some(&base.directory))?;
            base.skeleton = Some(layer);
        }
        Ok(Some(base))
    }

    /// Changes are worth having even if their workspace is gone. A removed, empty directory stands in for it.
    pub(super) fn stand_in(store: &LayerStore, sources: &Sources, path: &Path) -> io::Result<Self> {
        let empty = store.new_mount_point()?;
        let directory = tree::open_trusted_dir(&empty)?;
        std::fs::remove_dir(empty)?;
        Self::new(sources, path, directory)
    }

    fn new(sources: &Sources, path: &Path, directory: impl Into<Arc<OwnedFd>>) -> io::Result<Self> {
        let directory = directory.into();
        Ok(Self {
            path: path.into(),
            reader: tree::open_dir(&directory, "")?,
            directory,
            image: None,
            snapshot: None,
            resumed: Vec::new(),
            id_mapped: OnceLock::new(),
            skeleton: None,
            host_root: sources.root.clone(),
        })
    }

    /// What it needs of the image store.
    pub fn stored(&self) -> Option<&Arc<MountedImage>> {
        self.image.as_ref().or(self.snapshot.as_ref())
    }

    /// The directory whose attributes its root shows.
    pub(super) fn topmost(&self) -> &OwnedFd {
        self.resumed.first().unwrap_or(&self.directory)
    }

    /// Begins a session's reading of it, between two commits.
    pub fn find(&self, store: &LayerStore) -> io::Result<Ledger> {
        // A commit that takes its turn after this sees the reader, and one that took it before is waited for.
        self.read_since(Some(store.file_time()?));
        stamps::await_commit(&store.commits, &self.path)?;
        store.next_file_time().map(Ledger::starting)
    }

    /// Has commits keep what they displace after `time`. Where that fails, a session is refused instead.
    pub fn read_since(&self, time: Option<Time>) {
        undo::set_reader(&self.reader, time).or_log(format_args!("lock {:?}", self.path));
    }

    /// Whether another session reads it as it was at `time` or earlier.
    pub fn has_other_reader(&self, time: Time) -> bool {
        undo::has_reader(&self.reader, time)
    }

    /// Whether it is still the directory at its path.
    pub fn is_in_place(&self) -> io::Result<bool> {
        let found = self.host_root.open_link_free(&self.path, OFlags::PATH).and_then(Meta::of);
        Ok(tree::if_present(found)?.map(|meta| meta.inode) == Some(Meta::of(&self.directory)?.inode))
    }

    /// Whether `path`, which may hold links, leads to it.
    pub fn is_reached_by(&self, path: &Path) -> io::Result<bool> {
        Ok(self.host_root.real(path).is_some_and(|real| real == self.path) && self.is_in_place()?)
    }
}

/// The container's root without the mounts on it, in a form that can lie beneath any layers.
///
/// Overlayfs refuses a layer that lies inside another, as the upper root's do if it is on this file system. It does
/// not see that through an overlay. But overlays stack only two deep, so a root that is one already is left as it is.
fn container_root(store: &LayerStore, sources: &Sources) -> io::Result<OwnedFd> {
    let root = tree::open_dir(&*sources.root, "")?;
    if rustix::fs::fstatfs(&root)?.f_type != libc::OVERLAYFS_SUPER_MAGIC {
        return tree::open_trusted_dir(&store.mount_read_only(vec![root])?);
    }
    let point = store.new_mount_point()?;
    mounts::attach(mounts::clone(root, Reach::One)?, tree::open_trusted_dir(&point)?)?;
    tree::open_trusted_dir(&point)
}
