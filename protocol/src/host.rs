//! What a supervisor is told about the machine, and where supervisors are found.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The operator's settings and the probes' findings. The same for every session of a gateway.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// Sockets, and other state that ends with the container.
    pub runtime_dir: RuntimeDir,
    /// Layers and records; `None` if it cannot hold an overlay's upper.
    pub upper_root: Option<PathBuf>,
    /// What makes the namespaces.
    pub isolator: IsolatorKind,
    /// The compiled system call filter.
    pub seccomp: Vec<u8>,
    /// Whether overlays can be mounted.
    pub overlay: bool,
    /// Why no session can have a private network, if none can.
    #[serde(default)]
    pub no_private_network: Option<String>,
    /// Workspaces must lie under one of these, if there are any.
    pub allowed_workspaces: Vec<PathBuf>,
    /// Binds and writable paths must lie under one of these.
    pub allowed_writable: Vec<PathBuf>,
    /// Devices must be, or lie under, one of these.
    pub allowed_devices: Vec<PathBuf>,
    /// The daemon's own state, which no session may see. Free of links.
    pub state: Vec<PathBuf>,
    /// The daemon's settings and log, as they were spelt, since a link on the way may come to lead elsewhere.
    #[serde(default)]
    pub private_files: Vec<PathBuf>,
    /// The mounted Secrets and the credentials in a home that sessions may read all the same.
    #[serde(default)]
    pub shown_secrets: Vec<PathBuf>,
    /// Where the container's gateways list their state.
    #[serde(default)]
    pub peers: Option<Peers>,
    /// The most that a session's private directories may hold; zero is no limit.
    pub upper_max_bytes: u64,
    /// The most that a diff may hold; zero is no limit.
    pub diff_max_bytes: u64,
    /// The cgroup under which sessions get theirs.
    pub cgroup: Option<PathBuf>,
    /// The soft limit on descriptors before the daemon raised its own; shells get it back.
    pub open_files: u64,
}

impl Host {
    /// Where commits leave their stamps.
    pub fn commits_dir(&self) -> PathBuf {
        self.upper_root.as_deref().unwrap_or(&self.runtime_dir.0).join("commits")
    }
}

/// A directory with a link to each runtime directory, upper root, settings file and log in the container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peers(pub PathBuf);

impl Peers {
    /// Each link and where it leads. A missing directory has none.
    pub fn links(&self) -> io::Result<Vec<(PathBuf, PathBuf)>> {
        let links = ids_in(&self.0, "")?.into_iter().map(|id| self.0.join(id.to_string()));
        Ok(links.filter_map(|link| link.read_link().ok().map(|target| (link, target))).collect())
    }

    /// The paths that are listed.
    pub fn paths(&self) -> io::Result<Vec<PathBuf>> {
        Ok(self.links()?.into_iter().map(|(_, target)| target).collect())
    }
}

/// The ways to make a session's namespaces.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IsolatorKind {
    /// The embedded bubblewrap.
    Bwrap,
    /// Direct system calls.
    Native,
}

/// The directory of supervisors' sockets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuntimeDir(pub PathBuf);

impl RuntimeDir {
    /// Holds the sockets.
    pub fn sessions(&self) -> PathBuf {
        self.0.join("sessions")
    }

    /// An empty directory, on which each supervisor mounts its tmpfs in a namespace of its own.
    pub fn store(&self) -> PathBuf {
        self.0.join("stage")
    }

    /// A supervisor removes its socket when it ends well, so one that refuses connections marks a crash.
    pub fn socket(&self, id: Uuid) -> PathBuf {
        self.sessions().join(format!("{id}.sock"))
    }

    /// Where a supervisor that panics leaves the message.
    pub fn last_words(&self, id: Uuid) -> PathBuf {
        self.sessions().join(format!("{id}.panic"))
    }

    /// Where a supervisor leaves the failures that it had no one to tell.
    pub fn failure_log(&self, id: Uuid) -> PathBuf {
        self.sessions().join(format!("{id}.log"))
    }

    /// The ids of all sockets.
    pub fn ids(&self) -> io::Result<Vec<Uuid>> {
        ids_in(&self.sessions(), ".sock")
    }

    /// Listens as the supervisor of `id`.
    pub fn listen(&self, id: Uuid) -> io::Result<OwnedFd> {
        let socket = self.with_address(id, |socket, address| net::bind(socket, address))?;
        net::listen(&socket, 1024)?;
        Ok(socket)
    }

    /// Connects to the supervisor of `id`, without waiting for it.
    pub fn connect(&self, id: Uuid) -> io::Result<OwnedFd> {
        self.with_address(id, |socket, address| net::connect(socket, address))
    }

    /// Goes through the open directory, since its path may be too long for a socket address.
    fn with_address(
        &self,
        id: Uuid,
        action: impl FnOnce(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
    ) -> io::Result<OwnedFd> {
        let directory = rustix::fs::open(self.sessions(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let address = SocketAddrUnix::new(format!("/proc/self/fd/{}/{id}.sock", directory.as_raw_fd()))?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        action(&socket, &address)?;
        Ok(socket)
    }
}

/// The ids of the entries named `<id><suffix>`. A missing directory has none.
pub fn ids_in(directory: &Path, suffix: &str) -> io::Result<Vec<Uuid>> {
    let entries = match std::fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    Ok(entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.strip_suffix(suffix)?.parse().ok())
        .collect())
}
