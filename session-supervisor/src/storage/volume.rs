//! A volume: a directory whose writes are private to a session, as a chain of layers over an optional base.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use isoexec_protocol::{Ledger, Time};
use rustix::fs::{AtFlags, FileType, Gid, OFlags, Uid};

use super::mount::Mount;
use super::{Base, Beneath, Chain, Undone, skeleton};
use crate::id_map::IdMap;
use crate::layers::merge;
use crate::layers::mirror::Mirror;
use crate::layers::usage::Gauge;
use crate::layers::{Layer, LayerStore, has_user_xattrs, stack_of};
use crate::plan::{Role, VolumePlan};
use crate::threads::locked;
use crate::tree::{self, Attributes, Meta};

/// Every lookup that misses asks every layer, so chains are kept far shorter than the kernel's limit of 500.
const MAX_SEALED: usize = 24;
/// How many of the oldest layers a merge leaves alone while it can. They tend to hold the prepared task.
const SETTLED: usize = MAX_SEALED / 2;

/// One state of a volume. A checkpoint or rollback makes a new value, and leaves this one whole.
#[derive(Debug, Clone)]
pub struct Volume {
    pub plan: Arc<VolumePlan>,
    pub base: Option<Arc<Base>>,
    /// Those of its root directory before anything was written.
    pub initial: Arc<Attributes>,
    /// Immutable, and oldest first.
    pub sealed: Vec<Arc<Layer>>,
    /// Takes the writes.
    pub top: Arc<Layer>,
    /// For a workspace, when the session found it and when it committed to it.
    pub ledger: Arc<Ledger>,
    pub undone: Undone,
    pub(super) copies: Arc<Mutex<Copies>>,
    /// Shared by all its states.
    pub gauge: Arc<Gauge>,
    pub(super) mount: Option<Mount>,
}

/// The last copy of a top.
#[derive(Debug, Default)]
pub(super) struct Copies {
    mirror: Mirror,
    /// The chain that shows it. Only checkpoints keep that alive.
    chain: Vec<Weak<Layer>>,
}

impl Volume {
    /// A volume with `sealed` beneath a new, empty top.
    pub(super) fn start(
        store: &LayerStore,
        plan: VolumePlan,
        base: Option<Base>,
        sealed: Vec<Arc<Layer>>,
    ) -> io::Result<Self> {
        let top = store.new_layer(plan.pool)?;
        Self::of_layers(plan, base, sealed, top)?.with_top_prepared()
    }

    /// A volume of layers that exist.
    pub(super) fn of_layers(
        plan: VolumePlan,
        base: Option<Base>,
        sealed: Vec<Arc<Layer>>,
        top: Arc<Layer>,
    ) -> io::Result<Self> {
        let daemon = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let initial = match (&base, &plan.role) {
            (Some(base), Role::Workspace { .. } | Role::Root { .. }) => {
                root_attributes(base, plan.owners(), &top)?
            }
            // Its top may be in a tmpfs, which may have no extended attributes.
            (Some(base), Role::Private { .. }) => {
                Attributes { xattrs: Vec::new(), ..Attributes::of_dir(base.topmost())? }
            }
            (None, Role::Private { mode, owner, .. }) => Attributes::plain(*mode, owner.unwrap_or(daemon)),
            (None, _) => return Err(io::Error::other("the volume has no base")),
        };
        Ok(Self {
            plan: Arc::new(plan),
            base: base.map(Arc::new),
            initial: Arc::new(initial),
            sealed,
            top,
            ledger: Arc::default(),
            undone: Undone::default(),
            copies: Arc::default(),
            gauge: Arc::default(),
            mount: None,
        })
    }

    /// The same directory with `sealed` beneath a new, empty top. It is yet to be mounted.
    pub fn restarted(&self, store: &LayerStore, sealed: Vec<Arc<Layer>>) -> io::Result<Self> {
        let top = store.new_layer(self.plan.pool)?;
        Self { sealed, top, copies: Arc::default(), mount: None, ..self.clone() }.with_top_prepared()
    }

    /// Takes the base's root directory, as it is now, for what an empty top shows.
    pub fn reread_root(&mut self) -> io::Result<()> {
        if let Some(base) = &self.base {
            self.initial = root_attributes(base, self.plan.owners(), &self.top)?.into();
        }
        Ok(())
    }

    fn with_top_prepared(self) -> io::Result<Self> {
        // An overlay's root has the attributes of its upper directory.
        self.attributes_beneath()?.give_at(self.top.directory()?, "upper", FileType::Directory)?;
        if self.is_only_a_top() && !self.plan.skeleton().is_empty() {
            skeleton::lay_out(self.plan.skeleton(), &self.top.upper()?, None)?;
        }
        Ok(self)
    }

    /// Gives a new, empty volume those of the `mount_points` that `shown` has. `init` would make them too, but only
    /// once the old mounts are gone, when a full disk would cost the session its life.
    pub(super) fn make_mount_points(&self, shown: &Self, mount_points: &[PathBuf]) -> io::Result<()> {
        let Some(old_root) = shown.root().filter(|_| self.is_only_a_top()) else { return Ok(()) };
        let upper = self.top.upper()?;
        let inside = mount_points.iter().filter_map(|point| point.strip_prefix(&*self.plan.dest).ok());
        let paths: BTreeSet<_> =
            inside.flat_map(Path::ancestors).filter(|path| *path != Path::new("")).collect();
        for path in paths {
            let old = tree::if_present(tree::open(old_root, path, OFlags::PATH).and_then(Meta::of))?;
            let (Some(old), Some((parent, name))) = (old, tree::if_present(tree::open_parent(&upper, path))?)
            else {
                continue;
            };
            if tree::if_present(Meta::at(&parent, name))?.is_some() {
                continue;
            }
            match old.is_dir() {
                true => drop(tree::ensure_dir(&parent, name, 0o755)?),
                false => drop(tree::create_file(&parent, name, 0o644)?),
            }
            let Meta { uid, gid, .. } = Meta::of(&parent)?;
            let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
            rustix::fs::chownat(&parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }

    fn is_only_a_top(&self) -> bool {
        self.base.is_none() && self.sealed.is_empty()
    }

    /// Undo layers lead back to the time that a ledger began, so they do not serve one that began at another.
    pub fn with_ledger(self, ledger: Arc<Ledger>) -> Self {
        let undone = if ledger.began == self.ledger.began { self.undone } else { Undone::default() };
        Self { ledger, undone, ..self }
    }

    /// `layers` as a chain of this volume.
    pub fn chain_of(&self, layers: Vec<Arc<Layer>>) -> Chain {
        Chain { volume: self.plan.id, layers, ledger: self.ledger.clone() }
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

    /// Whether the top holds anything worth keeping. In a volume that has nothing else, the skeleton, the
    /// `mount_points` and their parents do not count: they are made anew wherever they are needed.
    pub fn is_written(&self, mount_points: &[PathBuf]) -> io::Result<bool> {
        let mut fixtures = Vec::new();
        if self.is_only_a_top() {
            let inside = mount_points.iter().filter_map(|point| point.strip_prefix(&*self.plan.dest).ok());
            fixtures.extend(inside.chain(self.plan.skeleton().iter().map(|entry| &**entry.path())));
        }
        let upper = self.top.upper()?;
        Ok(holds_more_than(&upper, Path::new(""), &fixtures)?
            || self.top.journal_bytes() > 0
            || !Attributes::of_dir(&upper)?.same_access(&self.attributes_beneath()?))
    }

    /// Whether it is not written, and nothing that [`Volume::is_written`] overlooks has changed since `time`.
    pub(super) fn is_untouched(&self, mount_points: &[PathBuf], time: Time) -> io::Result<bool> {
        if self.is_written(mount_points)? {
            return Ok(false);
        } else if !self.is_only_a_top() {
            return Ok(true);
        }
        let upper = self.top.upper()?;
        let mut latest = Meta::of(&upper)?.changed;
        tree::walk(&upper, &mut |meta| latest = latest.max(meta.changed))?;
        Ok(latest < time)
    }

    /// The chain that holds all that is there now, if nothing will write to the top again.
    pub(super) fn chain_with_top(&self, store: &LayerStore) -> io::Result<Vec<Arc<Layer>>> {
        self.shortened(store, self.layers())
    }

    /// The same without the files that later layers hide, for all but the oldest `keep` layers.
    pub(super) fn compacted_chain(&self, store: &LayerStore, keep: usize) -> io::Result<Vec<Arc<Layer>>> {
        self.merged_above(store, self.layers(), keep.min(MAX_SEALED - 1))
    }

    /// The chain that the last copy of the top left, if it is still there.
    pub fn copied_chain(&self) -> Option<Vec<Arc<Layer>>> {
        let chain: Option<Vec<_>> = locked(&self.copies).chain.iter().map(Weak::upgrade).collect();
        chain.filter(|chain| !chain.is_empty())
    }

    /// The chain for a top that stays in use, to which nothing may write meanwhile. `None` if what must be copied
    /// is more than `room`.
    pub(super) fn chain_with_copy(
        &self,
        store: &LayerStore,
        compact_above: Option<usize>,
        room: u64,
    ) -> io::Result<Option<Vec<Arc<Layer>>>> {
        let earlier = self.copied_chain();
        let mut copies = locked(&self.copies);
        let delta = earlier.as_ref().map(|_| copies.mirror.delta(&self.top)).transpose()?.flatten();
        let (mut chain, delta) = match earlier.zip(delta) {
            Some(incremental) => incremental,
            None => (
                self.sealed.clone(),
                Mirror::default().delta(&self.top)?.expect("a whole copy needs no earlier one"),
            ),
        };
        if delta.bytes > room {
            return Ok(None);
        }
        if !delta.is_empty() {
            let copy = store.new_layer(self.plan.pool)?;
            delta.copy(&self.top, &copy)?;
            chain.push(copy);
        }
        let chain = match compact_above.map(|keep| keep.max(self.sealed.len())) {
            Some(keep) if keep + 1 < chain.len() && keep < MAX_SEALED => {
                self.merged_above(store, chain, keep)?
            }
            _ => self.shortened(store, chain)?,
        };
        // The next copy goes by time stamps, so no later write may share one with an earlier.
        store.tick()?;
        *copies = Copies { mirror: delta.into_mirror(), chain: chain.iter().map(Arc::downgrade).collect() };
        Ok(Some(chain))
    }

    /// Whether [`Volume::chain_with_top`] has files to go through.
    pub(super) fn is_long(&self) -> bool {
        self.sealed.len() >= MAX_SEALED
    }

    fn shortened(&self, store: &LayerStore, chain: Vec<Arc<Layer>>) -> io::Result<Vec<Arc<Layer>>> {
        if chain.len() <= MAX_SEALED {
            return Ok(chain);
        }
        // Merged layers gather at the bottom, one a merge, until they are merged in turn.
        let merged_before =
            chain.iter().rposition(|layer| merge::is_merged(layer)).map_or(1, |last| last + 1);
        self.merged_above(store, chain, if merged_before < SETTLED { merged_before } else { 1 })
    }

    fn merged_above(
        &self,
        store: &LayerStore,
        mut chain: Vec<Arc<Layer>>,
        keep: usize,
    ) -> io::Result<Vec<Arc<Layer>>> {
        let merged = store.new_layer(self.plan.pool)?;
        let mut beneath = stack_of(&chain[..keep])?;
        if let Some(base) = &self.base {
            beneath.0.extend(Beneath::of(self, base)?.stack.0);
        }
        merge::merge(&chain[keep..], beneath, &merged)?;
        chain.truncate(keep);
        chain.push(merged);
        Ok(chain)
    }
}

/// Those of a workspace's own directory, as far as `top` can hold them.
fn root_attributes(base: &Base, owners: IdMap, top: &Layer) -> io::Result<Attributes> {
    let mut attributes = owners.attributes_of(base.topmost())?;
    if !attributes.xattrs.is_empty() && !has_user_xattrs(&*top.directory()?) {
        attributes.take_user_xattrs();
    }
    Ok(attributes)
}

fn holds_more_than(directory: &OwnedFd, path: &Path, fixtures: &[&Path]) -> io::Result<bool> {
    let mut found_other = false;
    let mut parents = Vec::new();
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
