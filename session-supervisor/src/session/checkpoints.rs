//! The states that a session can return to, or be forked from.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use isoexec_protocol::{Checkpoint, Kind, Ledger, Result, Time, Uuid, new_id};

use crate::layers::Layer;
use crate::plan::VolumeId;
use crate::storage::Manifest;

const MAX_CHECKPOINTS: usize = 4096;

pub struct Checkpoints {
    /// Oldest first.
    taken: Vec<(Checkpoint, Rc<Manifest>)>,
    /// The session as created.
    origin: Rc<Manifest>,
    /// What forks may borrow.
    pub offers: HashMap<Uuid, Rc<Manifest>>,
}

impl Checkpoints {
    pub fn new(origin: Manifest) -> Self {
        Self { taken: Vec::new(), origin: Rc::new(origin), offers: HashMap::new() }
    }

    pub fn check_room(&self) -> Result<()> {
        if self.taken.len() >= MAX_CHECKPOINTS {
            return Err(Kind::TooMany
                .because(format!("a session may have {MAX_CHECKPOINTS} checkpoints; delete some")));
        }
        Ok(())
    }

    pub fn add(&mut self, manifest: Manifest) -> Checkpoint {
        let checkpoint = Checkpoint { id: new_id(), created_at: Time::now() };
        self.taken.push((checkpoint, Rc::new(manifest)));
        checkpoint
    }

    pub fn list(&self) -> Vec<Checkpoint> {
        self.taken.iter().map(|(checkpoint, _)| *checkpoint).collect()
    }

    pub fn get(&self, id: Uuid) -> Result<Rc<Manifest>> {
        self.position(id).map(|position| self.taken[position].1.clone())
    }

    pub fn origin(&self) -> Rc<Manifest> {
        self.origin.clone()
    }

    pub fn remove(&mut self, id: Uuid) -> Result<()> {
        self.taken.remove(self.position(id)?);
        Ok(())
    }

    fn position(&self, id: Uuid) -> Result<usize> {
        let position = self.taken.iter().position(|(checkpoint, _)| checkpoint.id == id);
        position.ok_or_else(|| Kind::NoCheckpoint.because(format!("no checkpoint {id} in this session")))
    }

    /// The layers that are kept for one volume, some more than once.
    pub fn layers(&self, volume: VolumeId) -> Vec<Arc<Layer>> {
        let manifests = self.taken.iter().map(|(_, manifest)| manifest).chain([&self.origin]);
        manifests.flat_map(|manifest| manifest.layers(volume)).cloned().collect()
    }

    /// If `chain` has a layer at which no checkpoint ends, how many of its layers the session began with.
    pub fn mergeable_above(&self, volume: VolumeId, chain: &[Arc<Layer>]) -> Option<usize> {
        let inherited =
            chain.iter().zip(self.origin.layers(volume)).take_while(|(a, b)| Arc::ptr_eq(a, b)).count();
        let ends = self.taken.iter().filter_map(|(_, manifest)| manifest.layers(volume).last());
        let is_loose = |layer| !ends.clone().any(|end| Arc::ptr_eq(end, layer));
        chain[inherited..].iter().any(is_loose).then_some(inherited)
    }

    /// A commit has changed what lies beneath `volume`, and so what every checkpoint would show. From now on "as
    /// created" is the workspace as committed, even for a fork.
    pub fn outdate(&mut self, volume: VolumeId, ledger: &Ledger) {
        self.taken.clear();
        self.offers.clear();
        if let Some(chain) = Rc::make_mut(&mut self.origin).chain_mut(volume) {
            chain.layers.clear();
            chain.ledger = ledger.for_empty_upper().into();
        }
    }
}
