//! The states that a session can return to, or be forked from.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::{Arc, Weak};

use isoexec_protocol::{Checkpoint, Kind, Ledger, Result, ShellState, Since, Time, Uuid, new_id};

use super::packed::PackedState;
use crate::layers::{Anchor, Layer};
use crate::plan::VolumeId;
use crate::storage::Manifest;

const MAX_CHECKPOINTS: usize = 4096;
/// A checkpoint's layers are parked once so many later ones have been taken.
const KEPT_OPEN: usize = 16;

/// A state of the session.
#[derive(Clone)]
pub struct Saved {
    pub manifest: Manifest,
    /// When the workspaces showed through it as they should, on the clock that stamps files.
    pub at: Time,
}

/// A checkpoint, as it is kept.
struct Taken {
    checkpoint: Checkpoint,
    /// Without the shell's state, which is in `shell`.
    saved: Saved,
    shell: PackedState,
}

pub struct Checkpoints {
    /// Oldest first.
    taken: Vec<Taken>,
    /// The state that was packed last, for the next checkpoint to share.
    last_packed: (Weak<ShellState>, PackedState),
    /// For each volume, what holds the layers of older checkpoints.
    anchors: HashMap<VolumeId, Anchor>,
    /// The session as created.
    origin: Rc<Saved>,
    /// The workspaces that it has committed to, for which `origin` is no longer how it began.
    committed: Vec<VolumeId>,
    /// What forks may borrow.
    pub offers: HashMap<Uuid, Rc<Saved>>,
}

impl Checkpoints {
    pub fn new(origin: Saved) -> Self {
        Self {
            taken: Vec::new(),
            last_packed: Default::default(),
            anchors: HashMap::new(),
            origin: Rc::new(origin),
            committed: Vec::new(),
            offers: HashMap::new(),
        }
    }

    pub fn check_room(&self) -> Result<()> {
        if self.taken.len() >= MAX_CHECKPOINTS {
            return Err(Kind::TooMany
                .because(format!("a session may have {MAX_CHECKPOINTS} checkpoints; delete some")));
        }
        Ok(())
    }

    pub fn add(&mut self, mut saved: Saved) -> Result<Checkpoint> {
        let state = std::mem::take(&mut saved.manifest.shell);
        let (last_state, last) = &self.last_packed;
        if !last_state.ptr_eq(&Arc::downgrade(&state)) {
            self.last_packed = (Arc::downgrade(&state), PackedState::new(&state, last)?);
        }
        let checkpoint = Checkpoint { id: new_id(), created_at: Time::now() };
        self.taken.push(Taken { checkpoint, saved, shell: self.last_packed.1.clone() });
        if let Some(older) = self.taken.iter().rev().nth(KEPT_OPEN) {
            for chain in &older.saved.manifest.chains {
                let anchor = self.anchors.entry(chain.volume).or_default();
                // A layer that cannot be parked, as on a full disk, stays open.
                chain.layers.iter().for_each(|layer| layer.park(anchor).unwrap_or_default());
            }
        }
        Ok(checkpoint)
    }

    pub fn list(&self) -> Vec<Checkpoint> {
        self.taken.iter().map(|taken| taken.checkpoint).collect()
    }

    pub fn get(&self, id: Uuid) -> Result<Rc<Saved>> {
        let Taken { saved, shell, .. } = &self.taken[self.position(id)?];
        let mut saved = saved.clone();
        saved.manifest.shell = shell.unpack()?.into();
        Ok(saved.into())
    }

    pub fn origin(&self) -> Rc<Saved> {
        self.origin.clone()
    }

    /// The state that the changes to `volume` are to be told from.
    pub fn since(&self, since: Since, volume: VolumeId) -> Result<Rc<Saved>> {
        let is_kept = self.origin.manifest.chains.iter().any(|chain| chain.volume == volume);
        match since {
            Since::Checkpoint(id) => self.get(id),
            Since::Fork if is_kept && !self.committed.contains(&volume) => Ok(self.origin()),
            Since::Fork => Err(Kind::Conflict.because(
                "since: the state that this session began with is gone, because it has committed or its record is \
                 from an earlier release; without since you get all that is not committed",
            )),
        }
    }

    pub fn remove(&mut self, id: Uuid) -> Result<()> {
        self.taken.remove(self.position(id)?);
        Ok(())
    }

    fn position(&self, id: Uuid) -> Result<usize> {
        let position = self.taken.iter().position(|taken| taken.checkpoint.id == id);
        position.ok_or_else(|| Kind::NoCheckpoint.because(format!("no checkpoint {id} in this session")))
    }

    /// The layers that are kept for one volume.
    pub fn layers(&self, volume: VolumeId) -> Vec<Arc<Layer>> {
        let all = self.taken.iter().map(|taken| &taken.saved).chain([&*self.origin]);
        let mut seen = HashSet::new();
        let layers = all.flat_map(|saved| saved.manifest.layers(volume));
        layers.filter(|layer| seen.insert(Arc::as_ptr(layer))).cloned().collect()
    }

    /// If `chain` has a layer at which no checkpoint ends, how many of its layers the session began with.
    pub fn mergeable_above(&self, volume: VolumeId, chain: &[Arc<Layer>]) -> Option<usize> {
        let inherited = chain
            .iter()
            .zip(self.origin.manifest.layers(volume))
            .take_while(|(a, b)| Arc::ptr_eq(a, b))
            .count();
        let ends = self.taken.iter().filter_map(|taken| taken.saved.manifest.layers(volume).last());
        let is_loose = |layer| !ends.clone().any(|end| Arc::ptr_eq(end, layer));
        chain[inherited..].iter().any(is_loose).then_some(inherited)
    }

    /// A commit has changed what lies beneath `volume`, and so what every checkpoint would show. From now on "as
    /// created" is the workspace as committed, even for a fork.
    pub fn outdate(&mut self, volume: VolumeId, ledger: &Arc<Ledger>) {
        self.taken.clear();
        self.offers.clear();
        if !self.committed.contains(&volume) {
            self.committed.push(volume);
        }
        if let Some(chain) = Rc::make_mut(&mut self.origin).manifest.chain_mut(volume) {
            chain.layers.clear();
            chain.ledger = ledger.clone();
        }
    }

    /// A commit that failed before it changed any file has still left its stamps, which every state must know for its own.
    pub fn share_commits(&mut self, volume: VolumeId, ledger: &Ledger) {
        for saved in
            self.taken.iter_mut().map(|taken| &mut taken.saved).chain([Rc::make_mut(&mut self.origin)])
        {
            if let Some(chain) = saved.manifest.chain_mut(volume) {
                let own = Arc::make_mut(&mut chain.ledger);
                own.commits.clone_from(&ledger.commits);
            }
        }
    }
}
