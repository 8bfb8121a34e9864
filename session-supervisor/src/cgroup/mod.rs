//! A session's share of memory, CPU and PIDs, as a cgroup v2 directory. Only shells join it, so `init` and the
//! supervisor outlive whatever happens inside.
//!
//! ```text
//! the container's cgroup
//!  ├ isoexec-daemon            the gateway, supervisors, and whatever else runs in the container
//!  └ isoexec-sessions          one bound for all, below the container's
//!     └ isoexec-session-<id>
//! ```

mod claim;
mod commons;
mod directory;
mod shortage;

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Host, Kind, Limits, Result, Uuid, Watched};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::sync::Notify;

pub use self::claim::claim;
use self::commons::{Commons, SESSIONS};
use self::directory::{Directory, field};
use crate::layers::MemoryPools;
use crate::log::OrLog;
use crate::tree::{has_errno, if_present};

const PREFIX: &str = "isoexec-session-";
const CPU_PERIOD_MICROS: u64 = 100_000;
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];

/// Who is about to write to a session's files in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Writer {
    Shell,
    /// What it writes is charged to the daemon, which the kernel does not slow down.
    Supervisor,
}

impl Writer {
    /// How long one look at the container's memory holds good.
    pub fn pause(self) -> Duration {
        Duration::from_millis(if self == Self::Shell { 100 } else { 20 })
    }
}

pub struct Cgroup {
    commons: Commons,
    name: String,
    directory: Directory,
    /// Shows a collector that the cgroup is in use.
    _lock: File,
    /// Its `memory.events`, to read and to wait on.
    events: File,
    changes: Watched,
    stirred: Notify,
    /// What was asked for, and what the cgroup has: that, or the default.
    memory_limit: Option<u64>,
    memory_max: u64,
    pools: Arc<MemoryPools>,
    fitted: Cell<Option<(Writer, Instant)>>,
    noted_files: Cell<u64>,
}

impl Cgroup {
    /// `None` if the host has no cgroup to give, and none is needed.
    pub fn create(host: &Host, id: Uuid, limits: Limits, pools: Arc<MemoryPools>) -> Result<Option<Self>> {
        let Some(path) = &host.cgroup else {
            let refusal = || Kind::Unsupported.because("limits: cgroup v2 is not writable here");
            return if limits.any() { Err(refusal()) } else { Ok(None) };
        };
        let name = format!("{PREFIX}{id}");
        let open = || {
            let commons = Commons::open(path)?;
            let (directory, _lock) = make(&commons.sessions, &name)?;
            let events = directory.reader("memory.events")?;
            io::Result::Ok(Self {
                changes: Watched::new(events.try_clone()?.into(), Interest::READABLE)?,
                memory_max: limits.memory_bytes.unwrap_or(commons.memory_limit()? / 5 * 4),
                events,
                commons,
                name: name.clone(),
                directory,
                _lock,
                stirred: Notify::new(),
                memory_limit: limits.memory_bytes,
                pools,
                fitted: Cell::new(None),
                noted_files: Cell::new(0),
            })
        };
        let cgroup = open().cannot(format_args!("make the cgroup {name} in {path:?}"))?;
        cgroup.set_limits(limits).map(|()| Some(cgroup))
    }

    /// A session with no limits of its own still cannot take all, so that its neighbours can start processes.
    fn set_limits(&self, limits: Limits) -> Result<()> {
        let set = |name, value: String| self.directory.write(name, value).cannot(format_args!("set {name}"));
        let pids = self.commons.pids_limit().cannot("read the container's PID limit")?;
        set("memory.max", self.memory_max.to_string())?;
        set("pids.max", limits.pids.map_or_else(|| (pids / 2).to_string(), |pids| pids.to_string()))?;
        if let Some(millicpus) = limits.millicpus {
            set("cpu.max", format!("{} {CPU_PERIOD_MICROS}", millicpus * CPU_PERIOD_MICROS / 1000))?;
        }
        if limits.memory_bytes.is_some() {
            // The file is absent without swap accounting, and then there is nothing to switch off.
            if_present(self.directory.write("memory.swap.max", 0)).cannot("set memory.swap.max")?;
        }
        Ok(())
    }

    /// How often the session has run out of memory: the kernel killed a process, or files used up their share.
    pub fn shortages(&self) -> u64 {
        let mut bytes = [0; 512];
        let length = self.events.read_at(&mut bytes, 0).unwrap_or(0);
        field(&String::from_utf8_lossy(&bytes[..length]), "oom_kill") + self.pools.times_filled()
    }

    /// Gets ready for a request that may take memory.
    pub fn expect(&self, writer: Writer) {
        self.fit_files(writer);
        self.stirred.notify_one();
    }

    /// Resolves after such a request, or when the session has met its memory limit.
    pub async fn stirred(&self) {
        tokio::select! {
            () = self.stirred.notified() => {}
            Ok(mut ready) = self.changes.readable() => ready.clear_ready(),
        }
    }

    /// Sizes the session's tmpfs mounts to its share of the bound for all, unless that has just been done.
    pub fn fit_files(&self, writer: Writer) {
        if self.fitted.get().is_some_and(|(last, at)| last == writer && at.elapsed() < writer.pause()) {
            return;
        }
        self.fitted.set(Some((writer, Instant::now())));
        let fit = || {
            let survey = self.commons.survey()?;
            let own = self.pools.used()?;
            if self.noted_files.replace(own) != own {
                self.directory.set_note(shortage::FILES, own)?;
            }
            // Files that took all of the session's own limit would leave no room for the shell that removes them.
            let most = self.memory_limit.map_or(u64::MAX, |limit| limit / 4 * 3);
            let share = survey.files_share(own, writer).min(most);
            self.pools.fit(share, self.memory_limit.unwrap_or(u64::MAX).min(survey.limit))
        };
        fit().or_log("fit the files in memory to their share");
    }

    /// Takes this supervisor's turn at keeping all sessions within their bound.
    pub async fn relieve(&self) {
        shortage::relieve(&self.commons, &self.directory, self.memory_max)
            .await
            .or_log("keep the sessions within their memory");
    }

    /// Whether the session must end, since it holds memory that others need and that no kill frees.
    pub fn is_evicted(&self) -> bool {
        self.directory.note(shortage::EVICTED) != 0
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.commons
            .sessions
            .remove_child(&self.name)
            .or_log(format_args!("remove the cgroup {}", self.name));
    }
}

fn enable_controllers(cgroup: &Directory) -> io::Result<()> {
    cgroup.write("cgroup.subtree_control", CONTROLLERS.map(|name| format!("+{name}")).join(" "))
}

/// Makes a session's cgroup, and locks it.
fn make(parent: &Directory, name: &str) -> io::Result<(Directory, File)> {
    /// Each try can lose only to a collector that came between `mkdir` and `flock`.
    const TRIES: usize = 8;
    const PAUSE: Duration = Duration::from_millis(10);
    let attempt = || {
        let cgroup = parent.ensure_child(name)?;
        let lock = cgroup.lock("cgroup.procs")?;
        parent.child(name).map(|_| (cgroup, lock))
    };
    for _ in 1..TRIES {
        match attempt() {
            Err(error) if has_errno(&error, &[Errno::NOENT, Errno::NODEV, Errno::AGAIN]) => sleep(PAUSE),
            made => return made,
        }
    }
    attempt()
}

/// Removes the cgroups that no supervisor has locked. Fails if one's processes are still on their way out.
pub fn collect(path: &Path) -> io::Result<()> {
    let container = Directory::open(path)?.writable()?;
    let sessions = if_present(container.child(SESSIONS))?;
    let mut result = Ok(());
    // The first release kept sessions directly in the container's cgroup.
    for parent in sessions.iter().chain([&container]) {
        for name in parent.children(PREFIX)? {
            if let Ok(_lock) = parent.child(&name).and_then(|cgroup| cgroup.lock("cgroup.procs")) {
                result = result.and(parent.remove_child(&name));
            }
        }
    }
    result
}
