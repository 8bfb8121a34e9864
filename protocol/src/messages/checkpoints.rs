//! Messages about checkpoints, forks and snapshots.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{BytePath, FileKind, Time};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum CheckpointRequest {
    Take,
    Offer(Option<Uuid>),
    Borrow(Uuid),
    List,
    Delete(Uuid),
    Rollback(Option<Uuid>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub id: Uuid,
    pub created_at: Time,
}

/// A state to be saved in the image store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SaveAs {
    pub name: String,
    /// `None` is the session as it is now, or as it ended.
    pub checkpoint: Option<Uuid>,
    /// The bounds on the store and on one layer; zero is none.
    pub store_bytes: u64,
    pub layer_bytes: u64,
}

/// The root of a step of a build, to be saved in the image store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SaveStep {
    /// Its line in the image's history.
    pub created_by: String,
    /// As for a snapshot.
    pub store_bytes: u64,
    pub layer_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewImage {
    pub digest: String,
    /// The names that went to make room for it.
    pub evicted: Vec<String>,
    pub warnings: Vec<String>,
}

/// A part of a parent's manifest on its way to a fork. The shell's state comes last.
#[derive(Debug)]
pub enum Lent {
    /// The plan, as the JSON that a record holds.
    Plan(String),
    Chain(LentChain),
}

/// The chain of one volume. It comes with a mount of each layer that is in memory.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LentChain {
    pub dest: BytePath,
    /// Names, oldest first.
    pub layers: Vec<String>,
    pub on_disk: bool,
    pub ledger: Ledger,
}

/// When a session found its workspace, and when it has committed to it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// Whatever was done to the workspace after the session first saw it has a time stamp of at least this.
    pub began: Time,
    /// When its commits started and ended.
    pub commits: Vec<(Time, Time)>,
    /// Whether another session committed before one of its own commits did.
    pub stale: bool,
    /// This and `removed` hold their places in the released message. Nothing reads them.
    added: Vec<BytePath>,
    removed: Vec<(BytePath, FileKind)>,
}

impl Ledger {
    /// For a session that finds its workspace at `began`.
    pub fn starting(began: Time) -> Self {
        Self { began, ..Self::default() }
    }

    /// Whether `time` falls within one of the session's own commits.
    pub fn is_own(&self, time: Time) -> bool {
        self.commits.iter().any(|&(start, end)| (start..=end).contains(&time))
    }
}
