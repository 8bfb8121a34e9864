//! Messages about what a session changed.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{BytePath, FileKind, Time};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ArtifactRequest {
    Changes,
    Diff,
    Apply,
    Commit(Commit),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// Relative to the workspace.
    pub path: BytePath,
    pub change: ChangeKind,
    #[serde(rename = "type")]
    pub kind: FileKind,
    pub size: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub strategy: Strategy,
    /// Only these and what lies beneath them; `None` is everything.
    pub paths: Option<Vec<BytePath>>,
    pub reset: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    #[default]
    Overwrite,
    SkipExisting,
    FailOnConflict,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    pub committed: u64,
    pub skipped: Vec<BytePath>,
}

/// How many of a commit's changes are staged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

/// What a session's own commits did to its workspace, so that changes can still be told against the original.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// When the session first saw the workspace, on the clock that stamps files.
    pub began: Time,
    /// When its commits started and ended. A change stamped within one is its own.
    pub commits: Vec<(Time, Time)>,
    /// Whether another session committed before one of its own commits did.
    pub stale: bool,
    /// Paths that the original lacked. What lies beneath one is not listed.
    pub added: BTreeSet<BytePath>,
    /// Paths of the original that were removed or replaced whole.
    pub removed: BTreeSet<(BytePath, FileKind)>,
}

impl Ledger {
    /// The same history for an upper that starts anew, against the workspace as it is now.
    pub fn for_empty_upper(&self) -> Self {
        Self { began: self.began, commits: self.commits.clone(), stale: self.stale, ..Self::default() }
    }
}
