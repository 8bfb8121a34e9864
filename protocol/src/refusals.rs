//! How often private sessions have been refused. Supervisors count in a shared file, so no gateway has to be up.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::RuntimeDir;

/// What a session was refused. Each has its place in the file, so a new one goes last.
#[derive(Debug, Clone, Copy)]
pub enum Refused {
    /// A connection to an address.
    Connection,
    /// The look-up of a name.
    Name,
}

impl RuntimeDir {
    /// Counts one refusal.
    pub fn count(&self, what: Refused) -> io::Result<()> {
        self.add(what, 1).map(drop)
    }

    /// How many there have been since this directory was made.
    pub fn counted(&self, what: Refused) -> io::Result<u64> {
        self.add(what, 0)
    }

    /// Takes no lock, so a supervisor that is stopped holds up no other.
    fn add(&self, what: Refused, amount: u64) -> io::Result<u64> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = fs::open(self.0.join("refusals"), flags, Mode::RUSR | Mode::WUSR)?;
        let length = (what as usize + 1) * size_of::<u64>();
        // On a full disk, a write to a mapped hole would be a SIGBUS.
        fs::fallocate(&file, FallocateFlags::empty(), 0, length as u64)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, aligned, within a file that never shrinks, and only ever used atomically.
        unsafe {
            let counters = mm::mmap(ptr::null_mut(), length, access, MapFlags::SHARED, &file, 0)?;
            let counter = AtomicU64::from_ptr(counters.cast::<u64>().add(what as usize));
            let before = counter.fetch_add(amount, Ordering::Relaxed);
            mm::munmap(counters, length)?;
            Ok(before)
        }
    }
}
