//! Messages about checkpoints and forks.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{BytePath, Ledger, Time};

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

/// What a shell said of itself, mostly as text that a shell reads back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShellState {
    pub directory: Vec<u8>,
    pub umask: Vec<u8>,
    pub variables: Vec<u8>,
    pub functions: Vec<u8>,
    pub aliases: Vec<u8>,
    /// The names of the functions and aliases.
    pub commands: Vec<Vec<u8>>,
}
