//! How much the file routes may still write to a mount.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::io::Errno;

use super::usage::Gauge;
use crate::tree::space::Space;
use crate::tree::{self, Meta};

/// What a file's size is rounded up to, and what a directory takes or grows by.
const BLOCK_BYTES: u64 = 4096;

#[derive(Debug, Clone)]
pub struct Allowance {
    /// Zero is no limit.
    pub limit: u64,
    /// For a volume, what counts against the limit already. Elsewhere it bounds each file alone.
    pub used: Option<Used>,
}

#[derive(Debug, Clone)]
pub struct Used {
    pub gauge: Arc<Gauge>,
    /// Those of all the volumes that share the limit, this one included.
    pub sharing: Vec<Arc<Gauge>>,
    /// The root of the files in the volume's top.
    pub top: Arc<OwnedFd>,
    pub is_on_disk: bool,
    /// What the session has taken from beneath the disk's floor already.
    pub taken: u64,
}

/// The room that one unfinished file has taken. It is given back unless the file is kept.
pub struct Claim<'a> {
    allowance: &'a Allowance,
    written: u64,
    /// For the directories on the way, which may be new to the top.
    overhead: u64,
    /// What comes free when the file is in place.
    freed: u64,
}

impl Allowance {
    /// Begins a file that is to take the place of `path`, which is relative to the mount.
    pub fn claim(&self, path: &Path) -> Claim<'_> {
        // A file of the base or of a sealed layer stays where it is, and so does one that has another name.
        let in_top = self.used.as_ref().and_then(|used| {
            tree::open_parent(&used.top, path).and_then(|(parent, name)| Meta::at(parent, name)).ok()
        });
        let freed = in_top.filter(|old| old.is_file() && old.links == 1).map_or(0, |old| old.allocated);
        Claim { allowance: self, written: 0, overhead: path.iter().count() as u64 * BLOCK_BYTES, freed }
    }
}

impl Claim<'_> {
    /// Fails unless `bytes` more fit.
    pub fn extend(&mut self, bytes: u64) -> io::Result<()> {
        let Allowance { limit, used } = self.allowance;
        self.written += bytes;
        let mut needed = self.written;
        if let Some(used) = used {
            used.gauge.pending.fetch_add(bytes, Ordering::Relaxed);
            let held = used.sharing.iter().map(|gauge| gauge.bytes() + gauge.pending.load(Ordering::Relaxed));
            needed = (held.sum::<u64>() + self.cost() - self.written).saturating_sub(self.freed);
        }
        if *limit != 0 && needed > *limit {
            return Err(io::Error::new(
                io::ErrorKind::FileTooLarge,
                format!("over the limit of {limit} bytes"),
            ));
        }
        if let Some(used) = used.as_ref().filter(|used| used.is_on_disk) {
            let mut supply = Space::of(&used.top)?.bytes;
            supply.free = supply.free.saturating_sub(bytes);
            if supply.is_overdrawn_by(
                used.taken + used.gauge.pending.load(Ordering::Relaxed) + self.overhead + BLOCK_BYTES,
            ) {
                return Err(Errno::NOSPC.into());
            }
        }
        Ok(())
    }

    /// Whether `bytes` would fit for a moment beside this file, and beside the one that it replaces.
    pub fn leaves_room_for(&self, bytes: u64) -> bool {
        Self { allowance: self.allowance, written: 0, overhead: self.overhead, freed: 0 }
            .extend(bytes)
            .is_ok()
    }

    fn cost(&self) -> u64 {
        self.written.next_multiple_of(BLOCK_BYTES) + self.overhead
    }

    /// The file is in place.
    pub fn keep(self) {
        if let Some(used) = &self.allowance.used {
            used.gauge.adjust(self.cost(), self.freed);
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Some(used) = &self.allowance.used {
            used.gauge.pending.fetch_sub(self.written, Ordering::Relaxed);
        }
    }
}
