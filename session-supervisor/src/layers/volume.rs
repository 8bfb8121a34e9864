//! A volume: a directory whose writes are private to a session, as a chain of layers over an optional base.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Ledger, Time};
use rustix::fs::{FileType, OFlags};
use rustix::mount::MountFlags;

use super::merge::{self, Files};
use super::{Layer, Pool, Stage};
use crate::mounts;
use crate::threads;
use crate::tree::{self, Attributes};
use crate::view::sources::open_link_free;

/// Every lookup that misses asks every layer, so chains are kept far shorter than the kernel's limit of 500.
const MAX_SEALED: usize = 24;
/// How many of the oldest layers a merge leaves alone while it can. They tend to hold the prepared task.
const SETTLED: usize = MAX_SEALED / 2;

/// The container's directory beneath a volume.
#[derive(Debug)]
pub struct Base {
    pub directory: OwnedFd,
    /// A mount of it with other owners, to be the lower in its place.
    pub id_mapped: Option<OwnedFd>,
}

/// One state of a volume. A checkpoint or rollback makes a new value, and leaves this one whole.
#[derive(Debug, Clone)]
pub struct Volume {
    pub dest: PathBuf,
    pub base: Option<Arc<Base>>,
    pub pool: Pool,
    /// Whether `fsync` must reach the disk. If not, neither it nor unmounting waits for one.
    pub is_durable: bool,
    /// Those of its root directory before anything was written.
    pub initial: Arc<Attributes>,
    /// Immutable, and oldest first.
    pub sealed: Vec<Arc<Layer>>,
    /// For a workspace, what the session's commits of these layers did.
    pub ledger: Arc<Ledger>,
    /// Takes the writes.
    pub top: Arc<Layer>,
    /// Its root as mounted on the stage, with nothing mounted beneath. `None` until [`Volume::mounted`].
    mount: Option<(Arc<OwnedFd>, Option<Arc<Overlay>>)>,
}

/// Unmounts in the background: an overlay that has seen many files takes milliseconds to go.
#[derive(Debug)]
struct Overlay {
    mount_point: PathBuf,
    layers: Vec<Arc<Layer>>,
}

impl Drop for Overlay {
    fn drop(&mut self) {
        let (mount_point, layers) = (std::mem::take(&mut self.mount_point), std::mem::take(&mut self.layers));
        if !threads::is_exiting() {
            threads::later(move || {
                let _ = mounts::detach(&mount_point).and_then(|()| std::fs::remove_dir(&mount_point));
                drop(layers);
            });
        }
    }
}

impl Volume {
    /// A volume of the given layers, not yet mounted.
    pub fn new(dest: PathBuf, base: Option<Base>, initial: Attributes, pool: Pool, top: Arc<Layer>) -> Self {
        let (base, initial) = (base.map(Arc::new), Arc::new(initial));
        Self {
            dest,
            base,
            pool,
            is_durable: false,
            initial,
            sealed: Vec::new(),
            ledger: Arc::default(),
            top,
            mount: None,
        }
    }

    /// Mounts it with `sealed` beneath a top that is still empty.
    pub fn started(mut self, stage: &Stage, sealed: Vec<Arc<Layer>>) -> io::Result<Self> {
        self.sealed = sealed;
        // An overlay's root has the attributes of its upper directory.
        self.attributes_beneath()?.give_at(self.top.directory(), "upper", FileType::Directory)?;
        self.mounted(stage)
    }

    /// The same directory with `sealed` beneath a new, empty top.
    pub fn restarted(&self, stage: &Stage, sealed: Vec<Arc<Layer>>) -> io::Result<Self> {
        Self { top: stage.new_layer(self.pool)?, mount: None, ..self.clone() }.started(stage, sealed)
    }

    /// Mounts it as it is.
    pub fn mounted(mut self, stage: &Stage) -> io::Result<Self> {
        let upper = self.top.upper()?;
        let sealed: Vec<_> =
            self.sealed.iter().rev().map(|layer| layer.upper()).collect::<io::Result<_>>()?;
        let base = self.base.as_deref().map(|base| base.id_mapped.as_ref().unwrap_or(&base.directory));
        let lower: Vec<_> = sealed.iter().chain(base).map(tree::path_of).collect();
        if lower.is_empty() {
            self.mount = Some((Arc::new(upper), None));
            return Ok(self);
        }
        tree::ensure_dir(self.top.directory(), "work", 0o700)?;
        let work = tree::open(self.top.directory(), "work", OFlags::PATH)?;
        // Without `redirect_dir`, renaming a lower directory fails. The others are pinned because a kernel's
        // defaults could leave a file's data outside the layer that lists it.
        let options = format!(
            "lowerdir={},upperdir={},workdir={},redirect_dir=on,index=off,metacopy=off{}",
            lower.join(":"),
            tree::path_of(&upper),
            tree::path_of(&work),
            if self.is_durable { "" } else { ",volatile" },
        );
        let overlay = Overlay { mount_point: stage.new_mount_point()?, layers: self.layers() };
        mounts::mount("overlay", &overlay.mount_point, MountFlags::NODEV, &options)?;
        let root = tree::open_trusted_dir(&overlay.mount_point)?;
        // With no room for its work directory, overlayfs does not fail but mounts read-only.
        if rustix::fs::fstatvfs(&root)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        self.mount = Some((Arc::new(root), Some(Arc::new(overlay))));
        Ok(self)
    }

    pub fn with_ledger(self, ledger: Ledger) -> Self {
        Self { ledger: ledger.into(), ..self }
    }

    /// Its root on the stage, if it is mounted.
    pub fn root(&self) -> Option<&Arc<OwnedFd>> {
        self.mount.as_ref().map(|(root, _)| root)
    }

    /// Whether its base is still the directory at its place in the container.
    pub fn is_in_place(&self) -> io::Result<bool> {
        let Some(base) = &self.base else { return Ok(true) };
        let found = tree::if_present(open_link_free(&self.dest, OFlags::PATH).and_then(tree::Meta::of))?;
        Ok(found.map(|meta| meta.inode) == Some(tree::Meta::of(&base.directory)?.inode))
    }

    /// What the file system of its top has free.
    pub fn free_bytes(&self) -> u64 {
        rustix::fs::fstatvfs(self.top.directory())
            .map_or(0, |space| space.f_bfree.saturating_mul(space.f_frsize))
    }

    /// All its layers, oldest first.
    pub fn layers(&self) -> Vec<Arc<Layer>> {
        self.sealed.iter().chain([&self.top]).cloned().collect()
    }

    fn attributes_beneath(&self) -> io::Result<Attributes> {
        match self.sealed.last() {
            Some(layer) => Attributes::of_dir(layer.upper()?),
            None => Ok((*self.initial).clone()),
        }
    }

    /// Whether the top holds anything worth keeping. In a volume that has nothing else, the `fixtures` (mount
    /// points and the like, by absolute path) and their parents do not count: they are made anew wherever needed.
    pub fn is_written(&self, fixtures: &[PathBuf]) -> io::Result<bool> {
        let upper = self.top.upper()?;
        let fixtures = if self.base.is_none() && self.sealed.is_empty() { fixtures } else { &[] };
        Ok(holds_more_than(&upper, &self.dest, fixtures)?
            || !Attributes::of_dir(&upper)?.same_access(&self.attributes_beneath()?))
    }

    /// For a volume that is not written: whether its fixtures are as they were at `time`.
    pub fn has_intact_fixtures(&self, time: Time) -> io::Result<bool> {
        if self.base.is_some() || !self.sealed.is_empty() {
            return Ok(true);
        }
        let upper = self.top.upper()?;
        let mut latest = tree::Meta::of(&upper)?.changed;
        tree::walk(&upper, &mut |meta| latest = latest.max(meta.changed))?;
        Ok(latest < time)
    }

    /// The chain that holds all that is there now, if nothing will write to the top again.
    pub fn chain_with_top(&self, stage: &Stage) -> io::Result<Vec<Arc<Layer>>> {
        self.shortened(stage, self.layers())
    }

    /// The same without the files that later layers hide, for all but the oldest `keep` layers.
    pub fn compacted_chain(&self, stage: &Stage, keep: usize) -> io::Result<Vec<Arc<Layer>>> {
        self.merged_above(stage, self.layers(), keep.min(MAX_SEALED - 1))
    }

    /// The chain for a top that stays in use. Nothing may write while it is copied.
    pub fn chain_with_copy(&self, stage: &Stage) -> io::Result<Vec<Arc<Layer>>> {
        let copy = self.merged(stage, &self.layers(), self.sealed.len(), Files::Copy)?;
        self.shortened(stage, self.sealed.iter().cloned().chain([copy]).collect())
    }

    /// Whether [`Volume::chain_with_top`] has files to go through.
    pub fn is_long(&self) -> bool {
        self.sealed.len() >= MAX_SEALED
    }

    fn shortened(&self, stage: &Stage, chain: Vec<Arc<Layer>>) -> io::Result<Vec<Arc<Layer>>> {
        if chain.len() <= MAX_SEALED {
            return Ok(chain);
        }
        // Merged layers gather at the bottom, one a merge, until they are merged in turn.
        let merged_before =
            chain.iter().rposition(|layer| merge::is_merged(layer)).map_or(1, |last| last + 1);
        self.merged_above(stage, chain, if merged_before < SETTLED { merged_before } else { 1 })
    }

    fn merged_above(
        &self,
        stage: &Stage,
        mut chain: Vec<Arc<Layer>>,
        keep: usize,
    ) -> io::Result<Vec<Arc<Layer>>> {
        let merged = self.merged(stage, &chain, keep, Files::Link)?;
        chain.truncate(keep);
        chain.push(merged);
        Ok(chain)
    }

    /// One new layer that does the work of `chain[from..]`.
    fn merged(
        &self,
        stage: &Stage,
        chain: &[Arc<Layer>],
        from: usize,
        files: Files,
    ) -> io::Result<Arc<Layer>> {
        let layer = stage.new_layer(self.pool)?;
        let base = self.base.as_deref().map(|base| &base.directory);
        merge::merge(&chain[from..], &chain[..from], base, &layer, files)?;
        Ok(layer)
    }
}

fn holds_more_than(directory: &OwnedFd, path: &Path, fixtures: &[PathBuf]) -> io::Result<bool> {
    let (mut found_other, mut parents) = (false, Vec::new());
    tree::scan(directory, |name, kind| {
        let path = path.join(name);
        found_other = !fixtures.iter().any(|fixture| fixture.starts_with(&path));
        parents.extend((kind == FileType::Directory).then(|| (name.to_owned(), path)));
        !found_other
    })?;
    for (name, path) in parents {
        found_other = found_other || holds_more_than(&tree::open_dir(directory, name)?, &path, fixtures)?;
    }
    Ok(found_other)
}
