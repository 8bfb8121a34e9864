//! Requests and replies. Each request says what answers it; any may be answered by [`Reply::Failed`] instead.
#![allow(missing_docs)]

mod artifacts;
mod checkpoints;
mod files;
mod runs;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use artifacts::*;
pub use checkpoints::*;
pub use files::*;
pub use runs::*;

use crate::{Failure, Host, Mode, Shape, Spec, Time, Workspace};

/// The first message to a new supervisor, on the socket that is its standard input. Under the `bwrap`
/// isolator the extracted executable comes with it. Answered by [`Reply::Done`]; requests follow.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Boot {
    pub host: Host,
    pub role: Role,
}

/// What a supervisor is started for. Until it has a session of its own, it ends with its first connection.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Make a namespace and what the guess allows, and wait for [`Request::Create`].
    Spare(Guess),
    /// Serve one request for a closed session, from its record.
    Retained,
    /// Remove the layers, stamps and cgroups that nothing uses.
    Collect,
}

/// What a spare is to expect. It serves any request, but this one soonest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Guess {
    /// With this it can start a shell.
    pub shape: Option<Shape>,
    /// With this it can mount the overlay.
    pub workspace: Option<Workspace>,
}

impl From<Shape> for Guess {
    fn from(shape: Shape) -> Self {
        Self { shape: Some(shape), workspace: None }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Created`].
    Create(Box<Create>),
    /// Answered by [`Reply::Status`].
    Status,
    /// Answered by [`Reply::Inspection`].
    Inspect,
    /// Answered by [`Reply::Done`] once the processes are gone.
    Delete {
        purge: bool,
    },
    Run(RunRequest),
    File(FileRequest),
    /// About the overlay at `workspace`, or the first.
    Artifact {
        workspace: Option<crate::BytePath>,
        request: ArtifactRequest,
    },
    Checkpoint(CheckpointRequest),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Create {
    pub spec: Spec,
    /// For a fork, the parent session and its checkpoint.
    pub parent: Option<(Uuid, Uuid)>,
    /// Whether the session ends with this connection.
    pub tethered: bool,
}

impl Create {
    /// Its workspace, if that could have been mounted beforehand: a lone overlay, which needs no parent's layers
    /// and no uid, and is quick to throw away.
    pub fn foreseeable(&self) -> Option<&Workspace> {
        let [workspace] = self.spec.workspaces.as_slice() else { return None };
        let is_plain =
            workspace.mode == Mode::Overlay && !workspace.own && workspace.upper.retention().is_none();
        (is_plain && self.parent.is_none()).then_some(workspace)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(Failure),
    Created {
        status: Box<Status>,
        warnings: Vec<String>,
        namespace_micros: u64,
    },
    Status(Box<Status>),
    Inspection(Box<Inspection>),
    Checkpoint(Checkpoint),
    Checkpoints(Vec<Checkpoint>),
    /// Comes with a mount of each layer that is in memory.
    LentVolume(LentVolume),
    LentShell(ShellState),
    Run(RunStatus),
    Runs(Vec<RunStatus>),
    Event(RunEvent),
    /// Followed by data, and then [`Reply::Done`].
    Log {
        next_cursor: u64,
        skipped: u64,
    },
    /// One batch; [`Reply::Done`] follows the last.
    Files(Vec<FileInfo>),
    /// Followed by data, and then [`Reply::Done`]. `range` is the first byte and the length, if they are known.
    Content {
        size: u64,
        range: Option<(u64, u64)>,
    },
    Replaced(Vec<u64>),
    /// One batch; [`Reply::Stale`] follows the last.
    Changes(Vec<Change>),
    Stale(bool),
    Committed(Committed),
    /// How many of a commit's changes are staged. Any number may come before its answer.
    Progress {
        done: u64,
        total: u64,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub id: Uuid,
    pub spec: Spec,
    pub supervisor_pid: u32,
    pub created_at: Time,
    pub last_run_at: Time,
    /// Since when nothing has run or streamed.
    pub idle_since: Option<Time>,
    /// Whether another session has committed to one of its workspaces.
    pub stale: bool,
    pub death: Option<Death>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Death {
    pub reason: DeathReason,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeathReason {
    UpperLimit,
    SupervisorLost,
    SandboxLost,
}

/// What an operator wants to know beyond the status.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub status: Status,
    pub processes: Vec<Process>,
    /// The runs that have not finished, oldest first.
    pub queue: Vec<RunStatus>,
    pub upper_bytes: u64,
    pub runs: u64,
    pub cpu_ms: u64,
    /// The latest events, oldest first.
    pub events: Vec<(Time, String)>,
}

/// A process, with ids as the session sees them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub state: char,
    pub resident_bytes: u64,
    pub command: String,
}
