//! How a supervisor is started and given its session. These pass between two copies of one executable.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Status;
use crate::{Host, NetworkMode, Provenance, Shape, Spec};

/// The first message to a new supervisor, on the socket that is its standard input. Under the `bwrap`
/// isolator the extracted executable comes with it. Answered by `Reply::Done`; requests follow.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Boot {
    pub host: Host,
    /// The daemon's variables, from which a session's are chosen. They are never written to disk.
    pub environment: Vec<(OsString, OsString)>,
    pub role: Role,
}

/// What a supervisor is started for. Until it is told to keep a session, it ends with its first connection.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Get this far, and wait for `Request::Create`.
    Spare(Preparation),
    /// Serve one request for a closed session, from its record.
    Retained,
    /// Remove the layers, stamps and cgroups that nothing uses.
    Collect,
}

/// How far a spare gets before its request. Each step includes the ones before.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Preparation {
    /// For a supervisor whose request is waiting already.
    Nothing,
    Namespace(Groundwork),
    Shell(Box<Shape>),
    /// For a spec that [can be prepared](Spec::can_be_prepared).
    Session(Box<Spec>),
}

/// What sessions of many shapes have in common, whatever their user or their image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Groundwork {
    pub network: NetworkMode,
    /// Whether `/tmp` and its like are parts of a writable root, and not volumes of their own.
    pub has_writable_root: bool,
}

impl Groundwork {
    pub fn of(shape: &Shape) -> Self {
        Self { network: shape.network(), has_writable_root: shape.root.is_some() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Create {
    pub spec: Spec,
    /// For a fork, what it starts from.
    pub parent: Option<Offer>,
    /// Whether a workspace that the session cannot enter is a warning, and not a refusal.
    pub is_lenient: bool,
    pub provenance: Provenance,
}

impl Create {
    /// For a session that serves its creator alone, and goes with it.
    pub fn transient(spec: Spec) -> Self {
        Self { spec, parent: None, is_lenient: true, provenance: Provenance::default() }
    }
}

/// A state that a session keeps for forks to borrow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub session: Uuid,
    pub id: Uuid,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Created {
    pub status: Status,
    pub warnings: Vec<String>,
    /// From starting the isolator until `init` answered.
    pub namespace_micros: u64,
}
