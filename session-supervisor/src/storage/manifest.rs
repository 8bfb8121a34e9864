//! A saved state of a session.

use std::sync::Arc;

use isoexec_protocol::{Ledger, ShellState};
use serde::{Deserialize, Serialize};

use crate::layers::Layer;
use crate::plan::{Plan, VolumeId};

/// What a checkpoint is, what a fork starts from, and what a record holds. In memory it keeps its layers alive; on
/// disk `L` is their names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest<L = Arc<Layer>> {
    pub plan: Arc<Plan>,
    pub chains: Vec<Chain<L>>,
    pub shell: Arc<ShellState>,
}

/// The layers of one volume.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Chain<L = Arc<Layer>> {
    pub volume: VolumeId,
    /// Oldest first.
    pub layers: Vec<L>,
    /// For a workspace, when the session found it and when it committed to it.
    pub ledger: Arc<Ledger>,
}

impl<L> Manifest<L> {
    /// The layers of a volume; none if it has no chain.
    pub fn layers(&self, volume: VolumeId) -> &[L] {
        self.chains.iter().find(|chain| chain.volume == volume).map_or(&[], |chain| &chain.layers)
    }

    pub fn chain_mut(&mut self, volume: VolumeId) -> Option<&mut Chain<L>> {
        self.chains.iter_mut().find(|chain| chain.volume == volume)
    }
}

impl Chain {
    pub fn by_name(&self) -> Chain<String> {
        let layers = self.layers.iter().map(|layer| layer.name()).collect();
        Chain { volume: self.volume, layers, ledger: self.ledger.clone() }
    }
}
