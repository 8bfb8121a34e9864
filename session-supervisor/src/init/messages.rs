//! What a supervisor asks of its `init`. Both are the same executable, so none of this is versioned.
//!
//! `init` opens with `Ok(0)` and four descriptors: the session's root, a writable `/dev`, its own pidfd and its
//! mount namespace. A fifth, if it could be had, is where the session's calls of `fallocate` wait.
//! It answers each [`Call`] with an [`Answer`], and exits when the socket closes.

use std::ops::RangeInclusive;

use isoexec_protocol::{BytePath, Result};
use serde::{Deserialize, Serialize};

use crate::network::Family;
use crate::plan::Access;
use crate::rights::Rights;

/// The number means what the call says, or nothing.
pub type Answer = Result<u64>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Comes with a mount for each step that needs one. A good answer comes with the root, which may be new.
    Mount(Vec<Step>),
    /// Comes with a network namespace, for every later process to start in.
    EnterNetwork,
    /// A good answer comes with a TCP socket of the session's network.
    Socket(Family),
    /// Leaves System V objects and message queues behind.
    RenewIpc,
    /// Comes with a socket for the [`Exit`], then the descriptors that [`Spawn`] announces. Gives the pid.
    Spawn(Spawn),
    /// Signals `shell` and the processes with these tags. For SIGKILL it waits for their end, and gives the
    /// milliseconds of CPU that all but `shell` had used.
    Signal { shell: u32, tags: RangeInclusive<u64>, signal: i32 },
    /// Kills every process and waits for its end.
    KillAll,
    /// Stops every process but the one with this pid.
    Freeze { except: Option<u32> },
    /// Lets go on what `Freeze` stopped.
    Thaw,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    Detach(BytePath),
    /// The same for a mount that the kernel has taken off already if the container removed its directory.
    Unpin(BytePath),
    /// Makes the mount point if there is none.
    Attach(BytePath, Access),
    /// Gives a read-only directory a listing that the container cannot change.
    Freeze(BytePath),
    /// Makes the mount the root of every process. Of the mounts on the old one only `/dev` and `/proc` stay.
    ReplaceRoot,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spawn {
    /// One with no slash is looked for along the `PATH` of `environment`.
    pub program: BytePath,
    pub arguments: Vec<String>,
    /// Each as `NAME=value`.
    pub environment: Vec<Vec<u8>>,
    pub rights: Rights,
    pub seccomp: Vec<u8>,
    pub open_files: u64,
    pub tag: u64,
    /// Whether the directory of the session's cgroup comes with the call.
    pub in_cgroup: bool,
    /// A job comes with its three standard streams. The main shell has none, and is PID 2 if it can be.
    pub job: Option<JobStart>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobStart {
    pub directory: BytePath,
    /// Whether the job starts in `directory` even if its user could not go there, as under Docker.
    pub enters_as_root: bool,
    /// Whether its standard input is a terminal, which is to be its controlling one.
    pub has_terminal: bool,
}

/// How a spawned process ended.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell would give it: 128 plus the number for a signal.
    pub code: u8,
    /// These two take in the children that it waited for.
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
    /// Whether `init` went first, so that the kernel killed it.
    pub with_init: bool,
}
