//! Messages about what a session changed.

use serde::{Deserialize, Serialize};

use crate::{BytePath, FileKind};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ArtifactRequest {
    /// Answered by `Reply::Changes`.
    Changes,
    /// Answered by `Reply::Content`, whose size is that of the files before compression.
    Diff,
    /// Followed by a byte stream. Answered by `Reply::Done`.
    Apply,
    /// Answered by `Reply::Committed`.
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
