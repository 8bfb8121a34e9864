//! The memory and PIDs that all sessions share: what the container has, less what its other processes use and a
//! margin for them.

use std::io;
use std::path::Path;

use super::directory::{Directory, Memory};
use super::{Writer, enable_controllers};
use crate::tree::if_present;

pub const SESSIONS: &str = "isoexec-sessions";
/// Where the kernel cannot say how many PIDs there are.
const USUAL_PID_MAX: u64 = 32768;

pub struct Commons {
    pub container: Directory,
    /// The parent of every session's cgroup.
    pub sessions: Directory,
    /// The least that the machine and the cgroups in sight above the container allow.
    outer_memory: u64,
    outer_pids: u64,
}

/// The container's memory at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Survey {
    pub limit: u64,
    pub container: Memory,
    pub sessions: Memory,
}

impl Survey {
    /// The step between the container's limit and the sessions', and between that and their brake.
    fn margin(&self) -> u64 {
        self.limit / 16
    }

    /// Where the kernel slows the sessions down, which leaves the time to find the one to blame. It would itself
    /// kill the largest process, which is a neighbour's if the memory is in files or in many small processes.
    fn brake(&self) -> u64 {
        let others = self.container.held.saturating_sub(self.sessions.held);
        self.limit.saturating_sub(others + 2 * self.margin()).max(self.limit / 8)
    }

    /// What the sessions may still take. It ends short of the brake, where their programs would be paged out.
    fn room(&self) -> u64 {
        (self.brake() - self.limit / 64).saturating_sub(self.sessions.held)
    }

    pub fn is_short(&self) -> bool {
        self.room() == 0 || self.sessions.held + self.sessions.names > self.brake() + self.limit / 64
    }

    /// The bound on all files in memory. No kill frees those, so they must leave room for processes.
    pub fn files_bound(&self) -> u64 {
        self.limit / 2
    }

    /// What the files in memory of a session may hold, if they now hold `own`. It is a part of what the others have
    /// left, so that something is always left for the next.
    pub fn files_share(&self, own: u64, writer: Writer) -> u64 {
        let of_files = self.files_bound().saturating_sub(self.container.shared.saturating_sub(own)) / 3 * 2;
        let of_memory = (own + self.room()) / 4 * 3;
        of_files.min(match writer {
            // A hog takes all the room for a moment, and its neighbours' writes must not fail for that.
            Writer::Shell => of_memory.max(of_files / 4),
            // Nothing slows supervisors down, and several may be writing.
            Writer::Supervisor => of_memory.min(own + self.room() / 2),
        })
    }
}

impl Commons {
    /// Opens what is beneath the claimed cgroup at `path`, and makes it if it is not there.
    pub fn open(path: &Path) -> io::Result<Self> {
        let number = |path: &Path| std::fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
        let above = || path.ancestors().skip(1).take_while(|above| above.join("cgroup.type").exists());
        let least = |name| above().filter_map(|above| number(&above.join(name))).min().unwrap_or(u64::MAX);
        let machine = rustix::system::sysinfo();
        let [pid_max, threads_max] = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"]
            .map(|path| number(path.as_ref()).unwrap_or(USUAL_PID_MAX));

        let container = Directory::open(path)?.writable()?;
        let commons = Self {
            sessions: container.ensure_child(SESSIONS)?,
            container,
            outer_memory: least("memory.max").min(machine.totalram * u64::from(machine.mem_unit)),
            outer_pids: least("pids.max").min(pid_max).min(threads_max),
        };
        // The controllers come last, so that whoever finds them finds the bounds too.
        if commons.sessions.read("cgroup.subtree_control")?.trim().is_empty() {
            commons.set_bounds(&commons.survey()?)?;
            enable_controllers(&commons.sessions)?;
        }
        Ok(commons)
    }

    pub fn memory_limit(&self) -> io::Result<u64> {
        self.limit("memory.max", self.outer_memory)
    }

    pub fn pids_limit(&self) -> io::Result<u64> {
        self.limit("pids.max", self.outer_pids)
    }

    fn limit(&self, name: &str, outer: u64) -> io::Result<u64> {
        Ok(if_present(self.container.number(name))?.map_or(outer, |limit| limit.min(outer)))
    }

    pub fn survey(&self) -> io::Result<Survey> {
        let sessions = self.sessions.memory()?;
        Ok(Survey { limit: self.memory_limit()?, container: self.container.memory()?, sessions })
    }

    /// Moves the sessions' bounds to where the container's other processes now leave them.
    pub fn set_bounds(&self, survey: &Survey) -> io::Result<()> {
        let set = |name, value: u64, tolerance| match self.sessions.number(name)?.abs_diff(value) > tolerance
        {
            true => self.sessions.write(name, value),
            false => Ok(()),
        };
        // A limit below what is held would have the kernel choose a victim at once.
        let most = survey.brake().max(survey.sessions.held) + survey.margin();
        set("memory.max", most, survey.limit / 256)?;
        set("memory.high", survey.brake(), survey.limit / 256)?;

        let limit = self.pids_limit()?;
        let sessions = self.sessions.number("pids.current")?;
        let others = self.container.number("pids.current")?.saturating_sub(sessions);
        set("pids.max", limit.saturating_sub(others + limit / 8).max(limit / 8), limit / 64)
    }
}
