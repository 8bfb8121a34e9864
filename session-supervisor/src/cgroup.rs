//! A session's limits, as a cgroup v2 directory. Only shells join it, so `init` and the supervisor outlive
//! whatever happens inside.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use isoexec_protocol::{Context, Kind, Limits, Result, Uuid};
use rustix::io::Errno;

use crate::log::OrLog;
use crate::mount_table::MountTable;
use crate::tree::{has_errno, if_present};

const PREFIX: &str = "isoexec-session-";
const CPU_PERIOD_MICROS: u64 = 100_000;
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// Where the daemon's own processes go, since a cgroup that has limits beneath it may hold none itself.
const DAEMON: &str = "isoexec-daemon";

pub struct Cgroup {
    path: PathBuf,
    /// Its `cgroup.procs`, locked to show that the cgroup is in use.
    pub entrance: File,
}

impl Cgroup {
    pub fn create(parent: Option<&Path>, id: Uuid, limits: Limits) -> Result<Self> {
        let parent =
            parent.ok_or_else(|| Kind::Unsupported.because("limits: cgroup v2 is not writable here"))?;
        let path = parent.join(format!("{PREFIX}{id}"));
        let entrance = make(&path).cannot(format_args!("make the cgroup {path:?}"))?;
        let cgroup = Self { path, entrance };
        let quota = |millicpus: u64| format!("{} {CPU_PERIOD_MICROS}", millicpus * CPU_PERIOD_MICROS / 1000);
        let settings = [
            ("memory.max", limits.memory_bytes.map(|bytes| bytes.to_string())),
            ("cpu.max", limits.millicpus.map(quota)),
            ("pids.max", limits.pids.map(|pids| pids.to_string())),
        ];
        for (name, value) in settings {
            fs::write(cgroup.path.join(name), value.as_deref().unwrap_or("max"))
                .cannot(format_args!("set {name}"))?;
        }
        if limits.memory_bytes.is_some() {
            // The file is absent without swap accounting, and then there is nothing to switch off.
            let swap = File::options().write(true).open(cgroup.path.join("memory.swap.max"));
            if_present(swap.and_then(|mut swap| swap.write_all(b"0"))).cannot("set memory.swap.max")?;
        }
        Ok(cgroup)
    }

    /// How many processes the kernel has killed for want of memory.
    pub fn oom_kills(&self) -> u64 {
        let events = fs::read_to_string(self.path.join("memory.events")).unwrap_or_default();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }
}

/// Makes the cgroup, and returns its entrance.
fn make(path: &Path) -> io::Result<File> {
    /// Each try can lose only to a collector that came between `mkdir` and `flock`.
    const TRIES: usize = 8;
    const PAUSE: Duration = Duration::from_millis(10);
    let attempt = || {
        let entrance = fs::create_dir_all(path).and_then(|()| open_entrance(path))?;
        fs::metadata(path).map(|_| entrance)
    };
    for _ in 1..TRIES {
        match attempt() {
            Err(error) if has_errno(&error, &[Errno::NOENT, Errno::NODEV, Errno::AGAIN]) => sleep(PAUSE),
            made => return made,
        }
    }
    attempt()
}

fn open_entrance(cgroup: &Path) -> io::Result<File> {
    let entrance = File::options().write(true).open(cgroup.join("cgroup.procs"))?;
    rustix::fs::flock(&entrance, rustix::fs::FlockOperation::NonBlockingLockExclusive)?;
    Ok(entrance)
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if_present(fs::remove_dir(&self.path)).or_log(format_args!("remove the cgroup {:?}", self.path));
    }
}

/// Removes the cgroups that no supervisor has locked. Fails if one's processes are still on their way out.
pub fn collect(parent: &Path) -> io::Result<()> {
    let mut result = Ok(());
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && let Ok(_lock) = open_entrance(&entry.path())
        {
            result = result.and(if_present(fs::remove_dir(entry.path())).map(drop));
        }
    }
    result
}

/// Makes room for sessions' cgroups beneath this process's own, and returns where. Changes nothing unless all
/// the controllers are there.
pub fn claim() -> Result<PathBuf, String> {
    let own = own_cgroup().ok_or("no cgroup v2 hierarchy is mounted")?;
    let parent = if own.ends_with(DAEMON) { own.parent().unwrap_or(&own) } else { &own };
    let available = fs::read_to_string(parent.join("cgroup.controllers")).unwrap_or_default();
    if let Some(missing) =
        CONTROLLERS.iter().find(|&name| available.split_whitespace().all(|have| have != *name))
    {
        return Err(format!("the cgroup {parent:?} has no {missing} controller"));
    }
    let enable = || {
        fs::write(parent.join("cgroup.subtree_control"), CONTROLLERS.map(|name| format!("+{name}")).join(" "))
    };
    let vacate = || {
        let members = fs::read_to_string(parent.join("cgroup.procs"))?;
        // As a container's PID 1 we have all of it. Elsewhere, other programs' processes are not ours to move.
        let ours = [std::process::id(), std::os::unix::process::parent_id()].map(|pid| pid.to_string());
        if ours[1] != "1" && members.lines().any(|pid| pid != ours[0]) {
            return Err(io::Error::other("other processes share it"));
        }
        fs::create_dir_all(parent.join(DAEMON))?;
        members.lines().try_for_each(|pid| fs::write(parent.join(DAEMON).join("cgroup.procs"), pid))
    };
    match enable() {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => vacate().and_then(|()| enable()),
        enabled => enabled,
    }
    .map_err(|error| format!("cannot use the cgroup {parent:?}: {error}"))?;
    Ok(parent.to_owned())
}

fn own_cgroup() -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new(membership.lines().find_map(|line| line.strip_prefix("0::"))?);
    MountTable::read().ok()?.locate("cgroup2", own)
}
