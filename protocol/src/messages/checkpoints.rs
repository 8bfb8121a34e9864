//! Messages about checkpoints and forks.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{BytePath, Ledger, Time};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum CheckpointRequest {
    /// Answered by `Reply::Checkpoint`.
    Take,
    /// Keeps a checkpoint, or the present state, for forks to borrow while this connection lasts.
    /// Answered by `Reply::Checkpoint`.
    Offer(Option<Uuid>),
    /// From a fork to its parent. Answered by a `Reply::LentVolume` for each volume, then `Reply::LentShell`.
    /// The layers last until the connection closes.
    Borrow(Uuid),
    /// Answered by `Reply::Checkpoints`.
    List,
    /// Answered by `Reply::Done`.
    Delete(Uuid),
    /// To a checkpoint, or to the session as created. Answered by `Reply::Done`.
    Rollback(Option<Uuid>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub id: Uuid,
    pub created_at: Time,
}

/// What a fork needs to show one of its parent's private directories.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LentVolume {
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
