//! Finding the cgroup that is the daemon's to arrange, and making room for sessions in it.

use std::io;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use rustix::io::Errno;

use super::commons::Commons;
use super::directory::Directory;
use super::{CONTROLLERS, enable_controllers};
use crate::mount_table::MountTable;
use crate::tree::has_errno;

/// Where every process but the sessions' goes, since a cgroup that has limits beneath it may hold none itself.
/// A runtime that then cannot add a process to the container's cgroup adds it to that of the container's PID 1.
const DAEMON: &str = "isoexec-daemon";
/// A try can lose to a process that forks or joins meanwhile, as a start-up probe does.
const TRIES: usize = 100;
const PAUSE: Duration = Duration::from_millis(10);

/// Arranges this process's cgroup, or adopts the arrangement that it finds, and returns the cgroup's path. Changes
/// nothing unless the cgroup is a container's or holds this process alone.
pub fn claim() -> Result<PathBuf, String> {
    let unmounted = "no cgroup v2 hierarchy is mounted";
    let name = membership("self").ok_or(unmounted)?;
    let path = MountTable::read().ok().and_then(|table| table.locate("cgroup2", &name)).ok_or(unmounted)?;
    arrange(&path, &name).map_err(|error| format!("cannot use the cgroup {path:?}: {error}"))?;
    Ok(path)
}

/// The cgroup that a process is in, or was in before it was moved to [`DAEMON`].
fn membership(process: &str) -> Option<PathBuf> {
    let text = std::fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?;
    let own = Path::new(text.lines().find_map(|line| line.strip_prefix("0::"))?);
    Some(own.parent().filter(|_| own.ends_with(DAEMON)).unwrap_or(own).into())
}

fn arrange(path: &Path, name: &Path) -> io::Result<()> {
    let has_namespace = name == Path::new("/");
    // A privileged container has no cgroup namespace. Where PID 1 is systemd, its cgroup is `init.scope`.
    let is_container =
        has_namespace || (membership("1").as_deref() == Some(name) && !name.ends_with("init.scope"));
    let cgroup = Directory::open(path)?;
    // Only the true root lacks this file. The root of a cgroup namespace has it.
    if cgroup.reader("cgroup.type").is_err() {
        return Err(io::Error::other("it is the whole machine's"));
    }
    let available = cgroup.read("cgroup.controllers")?;
    if let Some(missing) =
        CONTROLLERS.iter().find(|&name| available.split_whitespace().all(|has| has != *name))
    {
        return Err(io::Error::other(format!("it has no {missing} controller")));
    }
    if !is_container && cgroup.is_read_only()? {
        return Err(io::Error::other("it is read-only, and no container's"));
    }
    let cgroup = cgroup.writable()?;
    let mut vacated = vacate(&cgroup, is_container);
    for _ in 1..TRIES {
        if !is_container || !vacated.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
        {
            break;
        }
        sleep(PAUSE);
        vacated = vacate(&cgroup, is_container);
    }
    // The sessions' bound does not help when the Pod or the node runs out of memory. The kernel must then take one
    // process, which is a session's, and not all.
    if (has_namespace || vacated.is_ok()) && cgroup.number("memory.oom.group")? != 0 {
        cgroup.write("memory.oom.group", 0)?;
    }
    vacated.and_then(|()| Commons::open(path).map(drop))
}

/// Moves the cgroup's processes to [`DAEMON`], and gives its children the controllers.
fn vacate(cgroup: &Directory, is_container: bool) -> io::Result<()> {
    let members = cgroup.read("cgroup.procs")?;
    let own = std::process::id().to_string();
    // A process outside our PID namespace is listed as 0.
    if members.lines().any(|pid| pid == "0" || (!is_container && pid != own)) {
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, "other processes share it"));
    }
    let daemon = cgroup.ensure_child(DAEMON)?;
    for pid in members.lines() {
        match daemon.write("cgroup.procs", pid) {
            Err(error) if has_errno(&error, &[Errno::SRCH]) => {}
            moved => moved?,
        }
    }
    enable_controllers(cgroup)
}
