//! How much a volume's layers hold.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::Layer;
use crate::threads::locked;
use crate::tree;

/// Remembers the last measurement of one volume.
#[derive(Debug, Default)]
pub struct Gauge {
    bytes: AtomicU64,
    top_bytes: AtomicU64,
    /// What the top's file system had free.
    free_bytes: AtomicU64,
    /// Sealed layers never change, so these are measured again only when they are other ones.
    sealed: Mutex<(Vec<String>, u64)>,
}

impl Gauge {
    /// The last measurement, with what was added since.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// What the top held at the last measurement.
    pub fn top_bytes(&self) -> u64 {
        self.top_bytes.load(Ordering::Relaxed)
    }

    /// Notes what the file system of `top` has free, as a measurement does.
    pub fn note_free_space(&self, top: &Layer) {
        self.free_bytes.store(free_bytes(top), Ordering::Relaxed);
    }

    /// The most that the volume can hold now, if nothing else has freed room on its file system.
    pub fn upper_bound(&self, top: &Layer) -> u64 {
        self.bytes() + self.free_bytes.load(Ordering::Relaxed).saturating_sub(free_bytes(top))
    }

    /// Walks the layers. `sealed` must name each once.
    pub fn measure(&self, sealed: &[Arc<Layer>], top: &Arc<Layer>) -> io::Result<u64> {
        self.note_free_space(top);
        let names: Vec<_> = sealed.iter().map(|layer| layer.name()).collect();
        let mut known = locked(&self.sealed);
        if known.0 != names {
            *known = (names, allocated(sealed)?);
        }
        let top_bytes = allocated(std::slice::from_ref(top))?;
        self.top_bytes.store(top_bytes, Ordering::Relaxed);
        self.bytes.store(known.1 + top_bytes, Ordering::Relaxed);
        Ok(known.1 + top_bytes)
    }
}

fn free_bytes(layer: &Layer) -> u64 {
    rustix::fs::fstatvfs(layer.directory()).map_or(0, |space| space.f_bfree.saturating_mul(space.f_frsize))
}

/// How much may still be written to a mount.
#[derive(Debug, Clone)]
pub struct Allowance {
    /// Zero is no limit.
    pub limit: u64,
    /// For an overlay, what counts against the limit already. Elsewhere it bounds each file alone.
    pub used: Option<Arc<Gauge>>,
}

impl Allowance {
    /// Fails unless `bytes` fit. `freed` may come free when they are in place.
    pub fn admit(&self, bytes: u64, freed: u64) -> io::Result<()> {
        let used = self.used.as_ref().map_or(0, |gauge| gauge.bytes());
        let fits = self.limit == 0 || used.saturating_sub(freed).saturating_add(bytes) <= self.limit;
        if !fits {
            return Err(io::Error::new(
                io::ErrorKind::FileTooLarge,
                format!("over the limit of {} bytes", self.limit),
            ));
        }
        Ok(())
    }

    pub fn spend(&self, bytes: u64) {
        if let Some(gauge) = &self.used {
            gauge.bytes.fetch_add(bytes, Ordering::Relaxed);
        }
    }
}

/// A file with several names, in one layer or in several, counts once.
fn allocated(layers: &[Arc<Layer>]) -> io::Result<u64> {
    let mut bytes = 0;
    let mut seen = HashSet::new();
    for layer in layers {
        tree::walk(&layer.upper()?, &mut |meta| {
            if meta.is_dir() || meta.links < 2 || seen.insert(meta.inode) {
                bytes += meta.allocated;
            }
        })?;
    }
    Ok(bytes)
}
