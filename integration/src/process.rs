//! Processes as `/proc` shows them from outside the sessions.

use std::fs;
use std::path::Path;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use crate::host::entries;

fn all() -> impl Iterator<Item = u32> {
    entries("/proc").into_iter().filter_map(|name| name.parse().ok())
}

/// A field of `/proc/PID/status`, such as `VmRSS`; none if the process is gone.
pub fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// Whether the process exists and is no zombie.
pub fn is_alive(pid: u32) -> bool {
    status_field(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

/// The parent of a process.
pub fn parent(pid: u32) -> Option<u32> {
    status_field(pid, "PPid")?.parse().ok()
}

/// The arguments of a process, joined by spaces; empty if it is gone.
pub fn command_line(pid: u32) -> String {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).replace('\0', " ").trim_end().to_owned()
}

/// The live processes beneath `ancestor`, parents first.
pub fn descendants(ancestor: u32) -> Vec<u32> {
    let parents: Vec<_> = all().filter_map(|pid| Some((pid, parent(pid)?))).collect();
    let mut family = vec![ancestor];
    let mut next = 0;
    while let Some(&current) = family.get(next) {
        family.extend(parents.iter().filter(|(_, parent)| *parent == current).map(|(pid, _)| *pid));
        next += 1;
    }
    family.into_iter().skip(1).filter(|&pid| is_alive(pid)).collect()
}

fn is_zygote(pid: u32) -> bool {
    command_line(pid) == "isoexec zygote"
}

/// The process that `gateway` has its supervisors forked from, if it has one now.
pub fn zygote_of(gateway: u32) -> Option<u32> {
    all().find(|&pid| is_zygote(pid) && parent(pid) == Some(gateway))
}

/// Whether nothing lives beneath `gateway` but its zygote.
pub fn has_nothing_running(gateway: u32) -> bool {
    descendants(gateway).into_iter().all(is_zygote)
}

/// The session that a process supervises, if it is a supervisor.
pub fn supervised_session(pid: u32) -> Option<String> {
    let line = command_line(pid);
    let mut words = line.split(' ').skip(1);
    if words.next()? == "supervise" { words.next().map(str::to_owned) } else { None }
}

/// The live supervisors of a runtime directory, spares included.
///
/// One whose socket is gone still counts while it holds or names the directory, so that a leak shows.
pub fn supervisors(runtime_dir: &Path) -> Vec<u32> {
    let belongs = |pid: u32, id: String| {
        runtime_dir.join(format!("sessions/{id}.sock")).exists() || refers_to(pid, runtime_dir)
    };
    all().filter(|&pid| supervised_session(pid).is_some_and(|id| belongs(pid, id)) && is_alive(pid)).collect()
}

fn refers_to(pid: u32, directory: &Path) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let names = command_line(pid) + &String::from_utf8_lossy(&environment);
    let descriptors = entries(format!("/proc/{pid}/fd")).into_iter().map(|fd| format!("fd/{fd}"));
    let mut held =
        descriptors.chain(["cwd".into()]).flat_map(|link| fs::read_link(format!("/proc/{pid}/{link}")));
    names.contains(&*directory.to_string_lossy()) || held.any(|path| path.starts_with(directory))
}

/// Signals one process; false if it was already gone.
pub fn signal(pid: u32, signal: Signal) -> bool {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).expect("the id of one process");
    kill_process(pid, signal).is_ok()
}
