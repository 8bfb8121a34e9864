//! The tag that tells which run a process belongs to.
//!
//! It is a hard limit that the kernel does not use, that every child inherits and that no process of a session can
//! raise.

use std::io;
use std::sync::LazyLock;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit that holds the tag.
pub struct Carrier {
    resource: Resource,
    /// How its line in `/proc/PID/limits` starts.
    pub label: &'static str,
    /// Its option of `ulimit`.
    pub letter: u8,
    /// What `ulimit` multiplies its argument by.
    unit: u64,
}

impl Carrier {
    pub const LOCKS: Self =
        Self { resource: Resource::Locks, label: "Max file locks", letter: b'x', unit: 1 };
    /// Scripts do sometimes set this one, so it serves only under gVisor, which cannot set the other.
    const RESIDENT: Self =
        Self { resource: Resource::Rss, label: "Max resident set", letter: b'm', unit: 1024 };

    pub fn here() -> &'static Self {
        static CARRIER: LazyLock<Carrier> =
            LazyLock::new(|| match setrlimit(Resource::Locks, getrlimit(Resource::Locks)) {
                Err(Errno::INVAL | Errno::NOSYS) => Carrier::RESIDENT,
                _ => Carrier::LOCKS,
            });
        &CARRIER
    }

    /// Tags the calling process.
    pub fn set(&self, tag: u64) -> io::Result<()> {
        let limit = Some(tag * self.unit);
        Ok(setrlimit(self.resource, Rlimit { current: limit, maximum: limit })?)
    }

    /// The tag in the text of a process's `limits`.
    pub fn read(&self, limits: &str) -> Option<u64> {
        let values = limits.lines().find_map(|line| line.strip_prefix(self.label))?;
        Some(values.split_whitespace().nth(1)?.parse::<u64>().ok()? / self.unit)
    }
}
