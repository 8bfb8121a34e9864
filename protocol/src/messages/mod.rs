//! Requests and replies. [`crate::call`] says what each request does and what answers it.
#![allow(missing_docs)]

mod artifacts;
mod boot;
mod checkpoints;
mod files;
mod runs;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use artifacts::*;
pub use boot::*;
pub use checkpoints::*;
pub use files::*;
pub use runs::*;

use crate::{Allowed, BytePath, Failure, Provenance, Spec, Time, appended};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Create(Box<Create>),
    Status,
    Inspect,
    Delete {
        purge: bool,
    },
    Run(RunRequest),
    File(FileRequest),
    Artifact {
        workspace: Option<BytePath>,
        request: ArtifactRequest,
        #[serde(default, with = "appended::filter")]
        filter: Filter,
    },
    Checkpoint(CheckpointRequest),
    /// Lets a new session outlive the connection that created it. It has no answer.
    Keep,
    MaskPeers,
    /// A file request with the rights of a user of the session's root.
    FileAs {
        user: String,
        request: FileRequest,
    },
    Snapshot(Box<SaveAs>),
    SaveStep(SaveStep),
    Allow(Vec<Allowed>),
    Connect {
        port: u16,
    },
    KeepAlive,
}

impl Request {
    /// Whether a byte stream follows it.
    pub fn has_body(&self) -> bool {
        match self {
            Self::File(request) | Self::FileAs { request, .. } => request.has_body(),
            Self::Run(RunRequest::Input { .. }) | Self::Artifact { request: ArtifactRequest::Apply, .. } => {
                true
            }
            _ => false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// May take the place of any other reply, and ends the answer.
    Failed(Failure),
    Created(Box<Created>),
    Status(Box<Status>),
    Inspection(Box<Inspection>),
    Checkpoint(Checkpoint),
    Checkpoints(Vec<Checkpoint>),
    LentVolume(LentChain),
    LentShell(ShellState),
    Run(RunStatus),
    Runs(Vec<RunStatus>),
    Event(RunEvent),
    Log(LogSpan),
    Files(Vec<FileInfo>),
    Content(Content),
    Replaced(Vec<u64>),
    Changes(Vec<Change>),
    Stale(bool),
    Committed(Committed),
    Progress(Progress),
    LentPlan(String),
    NewImage(NewImage),
    Screen(Screen),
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
    /// The session's gid, if its spec left that to the root.
    #[serde(default, with = "appended::own_gid")]
    pub own_gid: Option<u32>,
    /// Likewise its uid.
    #[serde(default, with = "appended::own_uid")]
    pub own_uid: Option<u32>,
    /// The names of the daemon's variables that a `deny` policy removed.
    #[serde(default, with = "appended::env_removed")]
    pub env_removed: Vec<String>,
    #[serde(default, with = "appended::provenance")]
    pub provenance: Provenance,
    #[serde(default, with = "appended::kept_alive_at")]
    pub kept_alive_at: Option<Time>,
    /// The supervisor's socket has this as its time of modification for as long as all else here still holds. Only
    /// another session's commit changes anything without that.
    #[serde(default, with = "appended::socket_time")]
    pub socket_time: Option<Time>,
    /// Where such a commit leaves its stamp. `None` if the session has no workspace that one could be made to.
    #[serde(default, with = "appended::commits_dir")]
    pub commits_dir: Option<BytePath>,
}

impl Status {
    /// How long the session has until it is deleted for being idle, if it has such a timeout.
    pub fn idle_remaining(&self) -> Option<Duration> {
        let timeout =
            Some(Duration::from_secs(self.spec.idle_timeout_seconds)).filter(|time| !time.is_zero())?;
        let since = if self.spec.needs_keepalive { Some(self.last_run_at) } else { self.idle_since };
        let since = since.map(|since| since.max(self.kept_alive_at.unwrap_or(since)));
        Some(timeout.saturating_sub(since.map_or(Duration::ZERO, |since| Time::now().since(since))))
    }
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
    /// The latest failures that no request was told of, oldest first.
    #[serde(default, with = "appended::failures")]
    pub failures: Vec<(Time, String)>,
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
