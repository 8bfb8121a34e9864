//! The plan: all that a session is, resolved once from its spec into a value.
//!
//! Resolving reads the pristine root through a descriptor, and the daemon's environment from an argument. Whatever
//! comes later reads the plan, and never this process's surroundings. A plan has two parts, since a spare can act on
//! the first before it has a request: the [`ShellPlan`] follows from the spec's shape alone, and the rest from its paths.

mod account;
mod credentials;
mod environment;
mod git;
mod hidden;
mod hosts;
mod mounts;
mod private;
mod root;
mod secrets;
mod shell;
mod sources;
mod step;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{BytePath, Spec};
use serde::{Deserialize, Serialize};

pub use self::environment::Environment;
pub use self::hosts::{HOST_ADDRESS, HOSTNAME, HOSTS};
pub use self::mounts::Resolved;
pub use self::private::{RESOLV_CONF, RUN, shared_memory, temporary_volumes};
pub use self::root::{is_kernels, is_root};
pub use self::shell::{Dialect, ShellPlan};
pub use self::sources::Sources;
use crate::id_map::IdMap;
use crate::layers::Pool;

/// Its paths are free of links, but for `hidden`. It is stored and sent as JSON, so a new field needs a default.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// What was asked for.
    pub spec: Spec,
    /// `None` in a record, which is served without a shell and must not hold the daemon's variables.
    pub shell: Option<Arc<ShellPlan>>,
    /// The overlay workspaces and a writable root in the spec's order, and then the private directories.
    pub volumes: Vec<VolumePlan>,
    /// Those that the spec asks for. The shell's plan has the rest.
    pub binds: Vec<BindPlan>,
    /// Each path of `hide` as it is spelt in the container, and as it resolves.
    pub hidden: Vec<BytePath>,
    /// What the file routes reach. The first is the first workspace.
    pub served: Vec<ServedMount>,
}

/// Names a volume, and is the same in a session, its checkpoints, its forks and its record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeId {
    /// By its place in the spec.
    Workspace(usize),
    Shm,
    Tmp,
    VarTmp,
    Run,
    Home,
    Root,
}

/// A directory whose writes are private to the session.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VolumePlan {
    pub id: VolumeId,
    /// Where the session sees it.
    pub dest: BytePath,
    /// The host's directory that shows through, if any.
    pub base: Option<BytePath>,
    pub pool: Pool,
    pub role: Role,
    /// Whether what the session's snapshot has at `dest` lies over its base and its skeleton.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_resumed: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Its changes can be listed, exported and committed to its base.
    Workspace {
        /// The most that its layers may hold; zero is no limit.
        limit: u64,
        /// Whether it outlives the session, so that `fsync` must reach the disk.
        is_durable: bool,
        owners: IdMap,
    },
    /// It ends with the session.
    Private {
        /// That of its root, unless it has a base.
        mode: u32,
        /// Likewise, if that is not the daemon's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        owner: Option<(u32, u32)>,
        /// What it holds when new.
        skeleton: Vec<SkeletonEntry>,
    },
    /// Its changes can be listed and exported. With no base it lies over the spec's image.
    Root {
        /// These two are as for a workspace.
        limit: u64,
        is_durable: bool,
        skeleton: Vec<SkeletonEntry>,
        /// The directories that its snapshot holds whole. They show even where another mount would cover them.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        saved_workspaces: Vec<BytePath>,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SkeletonEntry {
    Directory {
        path: BytePath,
        mode: u32,
        owner: (u32, u32),
        /// Whether it leaves out what the base has there.
        #[serde(default)]
        is_opaque: bool,
    },
    File {
        path: BytePath,
        text: String,
    },
    /// Leaves out what the base has there.
    Whiteout {
        path: BytePath,
    },
}

/// A file or directory that the session sees as it is, with no layers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BindPlan {
    pub dest: BytePath,
    pub source: BindSource,
    pub access: Access,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BindSource {
    Host(BytePath),
    /// A file made for this session.
    Text(String),
    /// A mask on a part of an image.
    Blank {
        is_dir: bool,
    },
    /// For a step of a build, a part of the image store, which the masks on the daemon's state leave alone.
    Stored(BytePath),
    /// A directory in memory, made for this session.
    Empty,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Writable,
    ReadOnly,
    /// The node works, but its mode and owner cannot be changed.
    Device,
}

/// A mount that the file routes serve.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ServedMount {
    pub dest: BytePath,
    /// How the spec spelt that.
    pub spelt: BytePath,
    pub is_writable: bool,
    /// Whether it is the root or a private directory, which may surround the others as `/tmp` does a workspace in it. A path that
    /// starts in one of those may not climb out into it.
    pub is_surrounding: bool,
    /// For an overlay the most that it may hold, and otherwise the largest upload. Zero is no limit.
    pub limit: u64,
}

impl Plan {
    /// What a record keeps: the spec but for its variables, and the volumes that outlive the session.
    pub fn for_record(mut spec: Spec, volumes: impl IntoIterator<Item = VolumePlan>) -> Self {
        spec.shape.envs.clear();
        let volumes = volumes.into_iter().filter(VolumePlan::is_durable).collect();
        Self { spec, shell: None, volumes, binds: Vec::new(), hidden: Vec::new(), served: Vec::new() }
    }

    /// Where the shell starts.
    pub fn start(&self) -> &Path {
        // A record lists no mounts but its volumes.
        let first = || self.served.first().map_or(&*self.spec.workspaces[0].path, |mount| &mount.dest);
        self.spec.shape.cwd.as_deref().unwrap_or_else(first)
    }

    /// How the spec spelt the path of a workspace.
    pub fn spelt(&self, id: VolumeId) -> Option<&PathBuf> {
        let VolumeId::Workspace(index) = id else { return None };
        self.spec.workspaces.get(index).map(|workspace| &workspace.path)
    }
}

impl VolumePlan {
    pub fn is_workspace(&self) -> bool {
        matches!(self.role, Role::Workspace { .. })
    }

    pub fn is_root(&self) -> bool {
        matches!(self.role, Role::Root { .. })
    }

    /// Whether its changes can be listed and exported, and count toward a limit of its own.
    pub fn has_changes(&self) -> bool {
        self.is_workspace() || self.is_root()
    }

    pub fn is_durable(&self) -> bool {
        matches!(self.role, Role::Workspace { is_durable: true, .. } | Role::Root { is_durable: true, .. })
    }

    /// The most that its layers may hold, if it has a limit of its own.
    pub fn limit(&self) -> Option<u64> {
        match self.role {
            Role::Workspace { limit: limit @ 1.., .. } | Role::Root { limit: limit @ 1.., .. } => Some(limit),
            _ => None,
        }
    }

    /// Between the owners in its base and those in its layers.
    pub fn owners(&self) -> IdMap {
        match self.role {
            Role::Workspace { owners, .. } => owners,
            Role::Private { .. } | Role::Root { .. } => IdMap::default(),
        }
    }

    /// The places where the session sees nothing of the base, not even a copy.
    pub fn left_out(&self) -> impl Iterator<Item = PathBuf> {
        let covers = |entry: &&SkeletonEntry| {
            matches!(entry, SkeletonEntry::Directory { is_opaque: true, .. } | SkeletonEntry::Whiteout { .. })
        };
        self.skeleton().iter().filter(covers).map(|entry| self.dest.join(&**entry.path()))
    }

    /// Whether the skeleton has a file at `place`.
    pub fn has_own_file(&self, place: &Path) -> bool {
        let is_there = |entry: &SkeletonEntry| matches!(entry, SkeletonEntry::File { path, .. } if self.dest.join(&**path) == place);
        self.skeleton().iter().any(is_there)
    }

    pub fn saved_workspaces(&self) -> &[BytePath] {
        match &self.role {
            Role::Root { saved_workspaces, .. } => saved_workspaces,
            Role::Workspace { .. } | Role::Private { .. } => &[],
        }
    }

    pub fn skeleton(&self) -> &[SkeletonEntry] {
        match &self.role {
            Role::Private { skeleton, .. } | Role::Root { skeleton, .. } => skeleton,
            Role::Workspace { .. } => &[],
        }
    }
}

impl SkeletonEntry {
    /// Relative to its volume.
    pub fn path(&self) -> &BytePath {
        let (Self::Directory { path, .. } | Self::File { path, .. } | Self::Whiteout { path }) = self;
        path
    }

    /// The same in a volume that has this one's as its `directory`.
    fn moved_into(&self, directory: &Path) -> Self {
        let mut moved = self.clone();
        let (Self::Directory { path, .. } | Self::File { path, .. } | Self::Whiteout { path }) = &mut moved;
        *path = directory.join(&**path).into();
        moved
    }
}
