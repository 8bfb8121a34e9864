//! A session as it was asked for, with every default filled in and every check done that needs no file system.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Allowed, NetworkMode};

/// What a session is created with. All but its shape's `allow` is fixed from then on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    /// What a spare can have ready beforehand.
    pub shape: Shape,
    /// At least one.
    pub workspaces: Vec<Workspace>,
    /// Mounted writable in place.
    pub extra_writable: Vec<PathBuf>,
    /// Mounted elsewhere, or read-only.
    pub binds: Vec<Bind>,
    /// Masked.
    pub hide: Vec<PathBuf>,
    /// Device nodes to show.
    pub devices: Vec<PathBuf>,
    /// Zero is never.
    pub idle_timeout_seconds: u64,
    /// For runs that name no timeout. Zero is none.
    pub run_timeout_seconds: u64,
    /// Whether the network's mode was asked for, and so holds for forks too.
    #[serde(default, with = "crate::appended::names_network")]
    pub names_network: bool,
    /// Whether the idle time goes on during runs too, so that only a client that still lives can keep the session.
    #[serde(default, with = "crate::appended::needs_keepalive")]
    pub needs_keepalive: bool,
}

/// The part of a spec that says who the shell is and what surrounds it, whatever it works on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Shape {
    pub profile: Profile,
    pub share_net: bool,
    pub env: EnvPolicy,
    pub uid: u32,
    pub gid: u32,
    pub uid_mode: UidMode,
    pub limits: Limits,
    /// Whether a user that the root knows has its own groups, so that `gid` serves only one that it does not know.
    #[serde(default, with = "crate::appended::own_groups")]
    pub own_groups: bool,
    /// `None` is the container's root, read-only.
    #[serde(default, with = "crate::appended::root")]
    pub root: Option<WritableRoot>,
    /// A name or `uid[:gid]` of the root, which takes the place of the three fields about ids.
    #[serde(default, with = "crate::appended::session_user")]
    pub user: Option<String>,
    /// Where the shell and relative paths start, if not in the first workspace.
    #[serde(default, with = "crate::appended::session_cwd")]
    pub cwd: Option<PathBuf>,
    /// Set over the variables that `env` passes. Sorted by name.
    #[serde(default, with = "crate::appended::session_envs")]
    pub envs: Vec<(String, String)>,
    /// Whether a session that does not share the Pod's network has a way out of its own.
    #[serde(default, with = "crate::appended::is_relayed")]
    pub is_relayed: bool,
    /// All that a private session may reach. `None` is the same as `*`.
    #[serde(default, with = "crate::appended::allow")]
    pub allow: Option<Vec<Allowed>>,
}

impl Shape {
    /// What `share_net` and `is_relayed` say together.
    pub fn network(&self) -> NetworkMode {
        match (self.share_net, self.is_relayed) {
            (true, _) => NetworkMode::Shared,
            (false, true) => NetworkMode::Private,
            (false, false) => NetworkMode::None,
        }
    }

    /// Sets both.
    pub fn set_network(&mut self, mode: NetworkMode) {
        (self.share_net, self.is_relayed) = (mode == NetworkMode::Shared, mode == NetworkMode::Private);
    }

    /// The image that it runs on, if any.
    pub fn image(&self) -> Option<&ImageRef> {
        self.root.as_ref()?.image.as_ref()
    }

    /// Its mounts, if it is that of a step of a build.
    pub fn step(&self) -> Option<&[StepMount]> {
        self.root.as_ref()?.step.as_deref()
    }

    /// What it uses of the image store: its image, or a snapshot over the container's root.
    pub fn stored(&self) -> Option<&ImageRef> {
        self.image().or(self.root.as_ref()?.snapshot.as_ref())
    }
}

/// A root that is copy-on-write. The spec lists it among its workspaces too, as `/`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WritableRoot {
    /// `None` is the container's own.
    pub image: Option<ImageRef>,
    /// Where its writes are kept.
    pub upper: Upper,
    /// How much of them; zero is no limit.
    pub max_size_bytes: u64,
    /// With no `image`, a snapshot that lies over the container's root.
    #[serde(default, with = "crate::appended::root_snapshot")]
    pub snapshot: Option<ImageRef>,
    /// Given if the shell is to start in the state that either of the two holds.
    #[serde(default, with = "crate::appended::resume")]
    pub resume: Option<Resume>,
    /// Given for a step of a build, which has no shell and these mounts. No create can ask for that.
    #[serde(default, with = "crate::appended::step")]
    pub step: Option<Vec<StepMount>>,
}

/// What a step of a build has mounted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct StepMount {
    pub dest: PathBuf,
    /// A file or directory in the image store. `None` is an empty directory in memory.
    pub source: Option<PathBuf>,
    pub is_writable: bool,
}

/// How a create wins over the shell's state that a snapshot holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resume {
    /// Whether the create left open where the shell starts.
    pub keeps_directory: bool,
    /// The variables that it has set.
    pub overridden: Vec<String>,
}

impl WritableRoot {
    /// What the workspace `/` asks for.
    pub fn over_container(workspace: &Workspace) -> Self {
        Self {
            image: None,
            upper: workspace.upper,
            max_size_bytes: workspace.max_size_bytes,
            snapshot: None,
            resume: None,
            step: None,
        }
    }
}

/// An image in the store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageRef {
    /// What it was asked for by. Another image may have that name by now.
    pub name: String,
    /// What it is found by.
    pub digest: String,
}

/// Decides `/tmp`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    /// A private one.
    Strict,
    /// The container's.
    Balanced,
}

/// Which of the daemon's variables a session gets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EnvPolicy {
    /// All.
    Everything,
    /// All but these and those that look like secrets.
    Deny(Vec<String>),
    /// Only these.
    Allow(Vec<String>),
}

/// How the uid and gid are taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UidMode {
    /// As real ids.
    Setpriv,
    /// Mapped onto the daemon's own, in a user namespace.
    Userns,
}

/// What a session's processes may use together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    pub millicpus: Option<u64>,
    pub pids: Option<u64>,
}

impl Limits {
    /// Whether any is set.
    pub fn any(&self) -> bool {
        *self != Self::default()
    }
}

/// A directory to work in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workspace {
    /// Absolute and normalised, though it may hold links.
    pub path: PathBuf,
    /// Where writes go.
    pub mode: Mode,
    /// Where an overlay keeps them.
    pub upper: Upper,
    /// How much an overlay may keep; zero is no limit.
    pub max_size_bytes: u64,
    /// Whether an overlay shows its owner's files as the session's.
    pub own: bool,
}

impl Workspace {
    /// Whether it stands for the session's root.
    pub fn is_root(&self) -> bool {
        self.path.parent().is_none()
    }
}

/// Where a workspace's writes go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Into the directory itself.
    Rw,
    /// Into an upper layer.
    Overlay,
    /// Nowhere.
    Ro,
}

/// Where an overlay's writes are kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Upper {
    /// In a tmpfs.
    Memory,
    /// Under the upper root if that can serve this workspace, else in a tmpfs.
    PreferDisk,
    /// Under the upper root, until the session ends.
    Disk,
    /// Under the upper root, until this many seconds after the session ends.
    Retained(u64),
}

impl Upper {
    /// For how many seconds it outlives the session, if at all.
    pub fn retention(self) -> Option<u64> {
        match self {
            Self::Retained(seconds) => Some(seconds),
            _ => None,
        }
    }
}

/// A file or directory of the container, shown at `dest`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Bind {
    pub source: PathBuf,
    pub dest: PathBuf,
    pub readonly: bool,
}

impl Spec {
    /// The longest that any upper outlives the session, in seconds.
    pub fn retention(&self) -> Option<u64> {
        self.workspaces.iter().filter_map(|workspace| workspace.upper.retention()).max()
    }

    /// Whether a spare can make such a session before it is asked for: one overlay, of a directory or an image, that
    /// is quick to throw away, and no other path that could come to mean something else meanwhile.
    pub fn can_be_prepared(&self) -> bool {
        let [workspace] = self.workspaces.as_slice() else { return false };
        workspace.mode == Mode::Overlay
            && (self.shape.root.is_none() || self.shape.image().is_some())
            && !workspace.own
            && workspace.upper.retention().is_none()
            && self.extra_writable.is_empty()
            && self.binds.is_empty()
            && self.hide.is_empty()
            && self.devices.is_empty()
    }
}
