//! Storage: a session's volumes, each a chain of layers over an optional base.
//!
//! A [`Storage`] is a value. A checkpoint or a rollback makes the next one and leaves this one whole, so a step that
//! fails changes nothing. All of that is work on directories; only [`Storage::mounted`] needs a mount namespace.

mod base;
mod beneath;
mod manifest;
mod mount;
mod skeleton;
#[cfg(test)]
mod tests;
mod volume;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use isoexec_protocol::{Context, Kind, Ledger, Result, Time};

pub use self::base::Base;
pub use self::beneath::{Beneath, Undone};
pub use self::manifest::{Chain, Manifest};
pub use self::volume::Volume;
use crate::layers::{LayerStore, Pool};
use crate::plan::{Sources, VolumeId, VolumePlan};
use crate::tree;

#[derive(Clone)]
pub struct Storage {
    pub store: Arc<LayerStore>,
    /// In the plan's order.
    volumes: Vec<Volume>,
}

/// A top to be sealed.
#[derive(Debug, Clone, Copy)]
pub struct Seal {
    pub volume: VolumeId,
    /// If given, all but this many of the oldest layers are merged, which frees the files that later layers hide.
    pub compact_above: Option<usize>,
}

impl Storage {
    pub fn empty(store: Arc<LayerStore>) -> Self {
        Self { store, volumes: Vec::new() }
    }

    /// Storage with just the volumes of `plans`, each over its chain among `inherited` if it has one. A volume that
    /// is here already is taken over, so this one must not have been written.
    pub fn provide(&self, plans: &[VolumePlan], sources: &Sources, inherited: &[Chain]) -> Result<Self> {
        self.make_memory_pool(plans).cannot("mount a tmpfs")?;
        let provide = |plan: &VolumePlan| {
            let chain = inherited.iter().find(|chain| chain.volume == plan.id);
            let sealed = chain.map(|chain| chain.layers.clone()).unwrap_or_default();
            let mut volume = match self.volumes.iter().find(|volume| *volume.plan == *plan) {
                Some(present) if sealed.is_empty() => present.clone(),
                Some(present) => present.restarted(&self.store, sealed)?,
                None => {
                    let base = Base::open(&self.store, sources, plan)?;
                    Volume::start(&self.store, plan.clone(), base, sealed)?
                }
            };
            match (volume.base.as_ref().filter(|_| plan.is_workspace()), chain) {
                (Some(base), Some(chain)) => {
                    base.read_since(Some(chain.ledger.began));
                    volume.ledger = chain.ledger.clone();
                }
                (Some(base), None) => volume.ledger = base.find(&self.store)?.into(),
                (None, Some(chain)) if plan.is_root() => volume.ledger = chain.ledger.clone(),
                (None, None) if plan.is_root() => {
                    volume.ledger = Ledger::starting(self.store.next_file_time()?).into()
                }
                (None, _) => {}
            }
            io::Result::Ok(volume)
        };
        let volumes =
            plans.iter().map(|plan| provide(plan).cannot(format_args!("make an upper for {:?}", plan.dest)));
        Ok(Self { store: self.store.clone(), volumes: volumes.collect::<Result<_>>()? })
    }

    fn make_memory_pool(&self, plans: &[VolumePlan]) -> io::Result<()> {
        /// Room to go over the limit, so that a session which does is told so, and not that the disk is full.
        const HEADROOM_BYTES: u64 = 64 << 20;
        let mut in_memory = plans.iter().filter(|plan| plan.pool == Pool::Memory).peekable();
        if in_memory.peek().is_none() {
            return Ok(());
        }
        let add = |size: u64, plan: &VolumePlan| Some(size.saturating_add(plan.limit()?.saturating_mul(2)));
        self.store
            .mount_memory_pool(in_memory.try_fold(HEADROOM_BYTES, add).map_or(0, |size| size.min(1 << 60)))
    }

    /// The storage that a record names. The last layer of each chain is its top.
    pub fn reopen(store: Arc<LayerStore>, sources: &Sources, manifest: &Manifest<String>) -> Result<Self> {
        let mut volumes = Vec::new();
        for chain in &manifest.chains {
            let open = |name: &String| store.open_layer(name).cannot(format_args!("open the layer {name}"));
            let mut sealed = chain.layers.iter().map(open).collect::<Result<Vec<_>>>()?;
            let plan = manifest.plan.volumes.iter().find(|plan| plan.id == chain.volume);
            let (Some(plan), Some(top)) = (plan, sealed.pop()) else {
                return Err(Kind::Internal.because("the session's record is damaged"));
            };
            let path = plan.base.as_ref().unwrap_or(&plan.dest);
            let reopen = || {
                let base = match tree::if_present(Base::open(&store, sources, plan))? {
                    Some(base) => base,
                    None => Some(Base::stand_in(&store, sources, path)?),
                };
                Volume::of_layers(plan.clone(), base, sealed, top)
            };
            let mut volume = reopen().cannot(format_args!("open {path:?}"))?;
            volume.ledger = chain.ledger.clone();
            volumes.push(volume);
        }
        Ok(Self { store, volumes })
    }

    pub fn volumes(&self) -> &[Volume] {
        &self.volumes
    }

    pub fn workspaces(&self) -> impl Iterator<Item = &Volume> {
        self.volumes.iter().filter(|volume| volume.plan.is_workspace())
    }

    /// `id` must be of this storage's plan.
    pub fn volume(&self, id: VolumeId) -> &Volume {
        self.volumes.iter().find(|volume| volume.plan.id == id).expect("every planned volume is provided")
    }

    /// The same with `volume` in the place of the one with its id.
    pub fn with(mut self, volume: Volume) -> Self {
        if let Some(old) = self.volumes.iter_mut().find(|old| old.plan.id == volume.plan.id) {
            *old = volume;
        }
        self
    }

    /// Mounts each volume that is not mounted yet.
    pub fn mounted(self) -> Result<Self> {
        let volumes = self.volumes.into_iter().map(|volume| volume.mounted(&self.store));
        Ok(Self { volumes: volumes.collect::<Result<_>>()?, store: self.store })
    }

    /// What lies beneath the tops.
    pub fn sealed_chains(&self) -> Vec<Chain> {
        self.volumes.iter().map(|volume| volume.chain_of(volume.sealed.clone())).collect()
    }

    /// The volumes whose tops hold anything worth keeping. `mount_points` are made anew wherever they are needed.
    pub fn written(&self, mount_points: &[PathBuf]) -> Result<Vec<VolumeId>> {
        let mut written = Vec::new();
        for volume in &self.volumes {
            if volume.is_written(mount_points).cannot(format_args!("read {:?}", volume.plan.dest))? {
                written.push(volume.plan.id);
            }
        }
        Ok(written)
    }

    /// Whether [`Storage::sealed`] would have to go through files.
    pub fn would_merge(&self, seals: &[Seal]) -> bool {
        seals.iter().any(|seal| seal.compact_above.is_some() || self.volume(seal.volume).is_long())
    }

    /// The same files, with each of these tops sealed beneath a new one. Nothing may write to them again.
    pub fn sealed(&self, seals: &[Seal]) -> Result<Self> {
        seals.iter().try_fold(self.clone(), |storage, seal| {
            let volume = self.volume(seal.volume);
            let chain = match seal.compact_above {
                Some(keep) => volume.compacted_chain(&self.store, keep),
                None => volume.chain_with_top(&self.store),
            };
            let restarted = chain.and_then(|chain| volume.restarted(&self.store, chain));
            Ok(storage.with(restarted.cannot(format_args!("seal {:?}", volume.plan.dest))?))
        })
    }

    /// Chains that hold all that is there now, with a copy of each of these tops, which has the room that is given
    /// beside it. Nothing may write meanwhile.
    pub fn copied_chains(&self, copies: &[(Seal, u64)]) -> Result<Vec<Chain>> {
        let chain = |volume: &Volume| {
            let dest = &volume.plan.dest;
            let Some((seal, room)) = copies.iter().find(|(seal, _)| seal.volume == volume.plan.id) else {
                return Ok(volume.chain_of(volume.sealed.clone()));
            };
            match volume.chain_with_copy(&self.store, seal.compact_above, *room).cannot(format_args!("copy {dest:?}"))? {
                Some(layers) => Ok(volume.chain_of(layers)),
                None => Err(Kind::TooLarge.because(format!(
                    "while a process or an open file is left, a checkpoint copies the latest writes, and that \
                     would take {dest:?} over its size limit or fill the disk; end it first"
                ))),
            }
        };
        self.volumes.iter().map(chain).collect()
    }

    /// The storage that shows just `chains`. A volume that does so already, and has been left alone since it was
    /// shown to the session at `shown_at`, stays as it is.
    pub fn restored(&self, chains: &[Chain], mount_points: &[PathBuf], shown_at: Time) -> io::Result<Self> {
        chains.iter().try_fold(self.clone(), |storage, chain| {
            let present = self.volume(chain.volume);
            let is_same = present.sealed.iter().map(Arc::as_ptr).eq(chain.layers.iter().map(Arc::as_ptr))
                && present.ledger.began == chain.ledger.began;
            let volume = match is_same && present.is_untouched(mount_points, shown_at)? {
                true => present.clone(),
                false => {
                    let restarted = present.restarted(&self.store, chain.layers.clone())?;
                    restarted.make_mount_points(present, mount_points).map(|()| restarted)?
                }
            };
            Ok(storage.with(volume.with_ledger(chain.ledger.clone())))
        })
    }

    /// Storage of its own for reading just `chains`, which is yet to be mounted. `hidden` is as for
    /// [`Storage::caught_up`].
    pub fn showing(&self, chains: &[Chain], hidden: &[PathBuf]) -> Result<Self> {
        let show = |chain: &Chain| {
            let volume = self.volume(chain.volume).restarted(&self.store, chain.layers.clone());
            Ok(volume.cannot("make an upper")?.with_ledger(chain.ledger.clone()))
        };
        Self { store: self.store.clone(), volumes: chains.iter().map(show).collect::<Result<_>>()? }
            .caught_up(hidden)
    }

    /// Whether a commit has come to some workspace since it was last [`Storage::caught_up`].
    pub fn is_behind(&self) -> bool {
        self.workspaces().any(|volume| volume.is_behind(&self.store.commits))
    }

    /// The same files as before other sessions committed. A volume that needs other undo layers for that must be
    /// mounted anew, so nothing may write to its top again. `hidden` are the places that show something else.
    pub fn caught_up(&self, hidden: &[PathBuf]) -> Result<Self> {
        let mut behind = self.workspaces().filter(|volume| volume.is_behind(&self.store.commits));
        behind.try_fold(self.clone(), |storage, present| {
            let mut volume = present.clone();
            volume.undone = present.undone_now(&self.store.commits, hidden)?;
            if volume.root().is_some() && volume.undone.layers.len() != present.undone.layers.len() {
                let chain = match volume.is_written(&[]) {
                    Ok(false) => Ok(volume.sealed.clone()),
                    _ => volume.chain_with_top(&self.store),
                };
                let restarted = chain.and_then(|chain| volume.restarted(&self.store, chain));
                volume = restarted.cannot(format_args!("seal {:?}", volume.plan.dest))?;
            }
            Ok(storage.with(volume))
        })
    }

    /// Fails unless `chains`, which were saved at `time`, still show what they did then.
    pub fn check_unchanged(&self, chains: &[Chain], time: Time, hidden: &[PathBuf]) -> Result<()> {
        for chain in chains {
            let mut volume = self.volume(chain.volume).clone().with_ledger(chain.ledger.clone());
            if volume.is_behind(&self.store.commits) {
                volume.undone = volume.undone_now(&self.store.commits, hidden)?;
            }
            if let Some(path) = volume.first_change(&chain.layers, time, hidden)? {
                return Err(Kind::Stale.because(format!(
                    "{path:?} has been changed outside the session since that state was saved, so its files are no \
                     longer to be had; start a new session"
                )));
            }
        }
        Ok(())
    }
}
