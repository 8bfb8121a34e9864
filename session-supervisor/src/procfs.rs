//! The processes of a session, as its own `/proc` tells of them.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use isoexec_protocol::Process;

use crate::tag::Carrier;
use crate::tree;

/// `USER_HZ` is 100 wherever we run.
const MS_PER_TICK: u64 = 10;

pub struct Procfs(OwnedFd);

/// The fields of `/proc/PID/stat` that we use.
#[derive(Debug, PartialEq, Eq)]
pub struct Stat {
    pub state: char,
    pub parent: u32,
    /// Its own, and that of the children that it has waited for.
    pub cpu_ms: u64,
    pub resident_pages: u64,
}

impl Stat {
    /// Reads an open `stat` file afresh.
    pub fn read(file: &File) -> Option<Self> {
        let mut bytes = [0; 1024];
        let length = file.read_at(&mut bytes, 0).ok()?;
        Self::parse(&bytes[..length])
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        // The name may hold anything, parentheses too.
        let after_name = str::from_utf8(&bytes[memchr::memrchr(b')', bytes)? + 1..]).ok()?;
        let fields: Vec<_> = after_name.split_whitespace().take(22).collect();
        let ticks: Option<u64> = fields.get(11..15)?.iter().map(|field| field.parse::<u64>().ok()).sum();
        Some(Self {
            state: fields[0].chars().next()?,
            parent: fields[1].parse().ok()?,
            cpu_ms: ticks? * MS_PER_TICK,
            resident_pages: fields.get(21)?.parse().ok()?,
        })
    }
}

impl Procfs {
    /// The `proc` directory under a session's root.
    pub fn under(root: impl AsFd) -> io::Result<Self> {
        tree::open_dir(root, "proc").map(Self)
    }

    /// Every process but `init`.
    pub fn pids(&self) -> io::Result<Vec<u32>> {
        Ok(self.numbers("")?.into_iter().filter(|&pid| pid != 1).collect())
    }

    /// Sends SIGKILL to every process but `init`, without waiting for `init` to do so.
    pub fn kill_each(&self) {
        for pid in self.pids().unwrap_or_default() {
            if let Ok(process) = tree::open_dir(&self.0, pid.to_string()) {
                // It may have ended meanwhile.
                let _ = rustix::process::pidfd_send_signal(process, rustix::process::Signal::KILL);
            }
        }
    }

    pub fn open_stat(&self, pid: u32) -> io::Result<File> {
        tree::open_file(&self.0, format!("{pid}/stat"))
    }

    /// `None` if the process has gone.
    pub fn stat(&self, pid: u32) -> Option<Stat> {
        Stat::read(&self.open_stat(pid).ok()?)
    }

    /// The state of each of its threads.
    pub fn thread_states(&self, pid: u32) -> impl Iterator<Item = char> {
        let threads = self.numbers(&format!("{pid}/task")).unwrap_or_default();
        threads.into_iter().filter_map(|thread| Some(self.stat(thread)?.state))
    }

    /// The descriptors that it has open.
    pub fn descriptors(&self, pid: u32) -> io::Result<Vec<u32>> {
        self.numbers(&format!("{pid}/fd"))
    }

    /// Which run it belongs to.
    pub fn tag(&self, pid: u32) -> Option<u64> {
        Carrier::here().read(&self.text(pid, "limits")?)
    }

    /// Its limits as the kernel lists them, but for its tag.
    pub fn limits(&self, pid: u32) -> Option<String> {
        Some(
            self.text(pid, "limits")?
                .split_inclusive('\n')
                .filter(|line| !line.starts_with(Carrier::here().label))
                .collect(),
        )
    }

    /// The CPU time of every process, living or not. `init` has waited for those that no other has.
    pub fn cpu_ms(&self) -> u64 {
        let all = self.numbers("").unwrap_or_default();
        all.into_iter().filter_map(|pid| self.stat(pid)).map(|stat| stat.cpu_ms).sum()
    }

    /// Every process but `init`, for a person.
    pub fn describe(&self) -> io::Result<Vec<Process>> {
        let describe = |pid| {
            let Stat { state, parent, resident_pages, .. } = self.stat(pid)?;
            let command = self.text(pid, "cmdline")?.trim_end_matches('\0').replace('\0', " ");
            let resident_bytes = resident_pages * rustix::param::page_size() as u64;
            Some(Process { pid, parent, state, resident_bytes, command })
        };
        Ok(self.pids()?.into_iter().filter_map(describe).collect())
    }

    fn text(&self, pid: u32, name: &str) -> Option<String> {
        let mut bytes = Vec::with_capacity(2048);
        tree::open_file(&self.0, format!("{pid}/{name}")).ok()?.take(2048).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn numbers(&self, directory: &str) -> io::Result<Vec<u32>> {
        let mut numbers = Vec::new();
        tree::scan(tree::open_dir(&self.0, directory)?, |name, _| {
            numbers.extend(name.to_str().and_then(|name| name.parse::<u32>().ok()));
            true
        })?;
        Ok(numbers)
    }
}

#[cfg(test)]
mod tests {
    use super::Stat;

    #[test]
    fn a_name_cannot_pass_for_fields() {
        let stat = Stat::parse(b"7 (a) Z 9 \xff) S 2 7 7 0 -1 0 0 0 0 0 1 2 3 4 20 0 1 0 5 4096 33 0");
        assert_eq!(stat, Some(Stat { state: 'S', parent: 2, cpu_ms: 100, resident_pages: 33 }));
    }
}
