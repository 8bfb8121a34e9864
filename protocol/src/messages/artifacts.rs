//! Messages about what a session changed.

use serde::{Deserialize, Serialize};

use crate::{BytePath, FileKind, Uuid, appended};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ArtifactRequest {
    Changes,
    Diff,
    Apply,
    Commit(Commit),
    Patch,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// Relative to the workspace.
    pub path: BytePath,
    pub change: ChangeKind,
    #[serde(rename = "type")]
    pub kind: FileKind,
    pub size: u64,
    /// If it is new, or any of these changed.
    #[serde(default, with = "appended::access")]
    pub access: Option<Access>,
}

/// An entry's mode, and its owner as the workspace will have it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// Which of the changes a list or a diff is to hold.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// Only these and what lies beneath them; `None` is everything.
    pub paths: Option<Vec<BytePath>>,
    /// Globs for what to leave out.
    pub exclude: Vec<String>,
    /// What they are told from; `None` is the workspace as the session found it, or last committed it.
    #[serde(default, with = "appended::since")]
    pub since: Option<Since>,
}

/// A saved state of a session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Since {
    /// The session as created, which for a fork is where it left its parent.
    Fork,
    Checkpoint(Uuid),
}

impl std::str::FromStr for Since {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "fork" { Ok(Self::Fork) } else { text.parse().map(Self::Checkpoint) }
    }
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
    /// Globs for what to leave out.
    #[serde(default, with = "appended::exclude")]
    pub exclude: Vec<String>,
    /// Whether files keep the setuid and setgid bits and the capabilities that the session gave them.
    #[serde(default, with = "appended::keep_special_bits")]
    pub keep_special_bits: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    Overwrite,
    SkipExisting,
    #[default]
    FailOnConflict,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    pub committed: u64,
    pub skipped: Vec<BytePath>,
    /// The files that were written without their special bits.
    #[serde(default, with = "appended::cleared")]
    pub cleared: Vec<BytePath>,
}

/// How many of a commit's changes are staged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}
