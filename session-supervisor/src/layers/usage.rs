//! How much a volume's layers hold.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::ops::Add;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use isoexec_protocol::Time;
use rustix::fs::{FlockOperation, OFlags, flock};
use serde::{Deserialize, Serialize};

use super::{Layer, merge};
use crate::threads::locked;
use crate::tree::space::Amount;
use crate::tree::{self, Meta};

/// The file in a sealed layer that spares its other users the walk.
const TOTAL: &str = "total";
/// A layer with fewer entries is walked in about the time that writing that file takes.
const WORTH_SHARING: u64 = 256;

/// What some files take.
#[derive(Debug, Clone, Copy, Default)]
pub struct Held {
    pub all: Amount,
    /// No less than the part that was written since the time that was asked about.
    pub recent: Amount,
}

impl Held {
    pub fn new(all: Amount, is_recent: bool) -> Self {
        Self { all, recent: if is_recent { all } else { Amount::default() } }
    }
}

impl Add for Held {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { all: self.all + other.all, recent: self.recent + other.recent }
    }
}

/// What sealed layers hold, and when the last of it was written.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Total(Amount, Time);

impl Total {
    fn of(layers: &[&Layer]) -> io::Result<Self> {
        let mut total = Self::default();
        each_file(layers, |amount, changed| total = total.and(Self(amount, changed)))?;
        Ok(total)
    }

    fn and(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1.max(other.1))
    }
}

impl Layer {
    /// For a sealed layer. Of all the forks that share it, only the first to ask walks it.
    fn total(&self) -> io::Result<Total> {
        if let Some(total) = self.total.get() {
            return Ok(*total);
        }
        // On a full disk there may be no such file, or half of one. Then each user walks.
        let shared = tree::create(self.directory()?, TOTAL, OFlags::RDWR | OFlags::CREATE, 0o600).ok();
        let shared = shared.map(File::from).filter(|file| flock(file, FlockOperation::LockExclusive).is_ok());
        let text = shared.as_ref().and_then(|file| io::read_to_string(file).ok()).unwrap_or_default();
        if let Ok(total) = serde_json::from_str(&text) {
            return Ok(*self.total.get_or_init(|| total));
        }
        let total = Total::of(&[self])?;
        if let Some(file) = shared.filter(|_| text.is_empty() && total.0.inodes >= WORTH_SHARING) {
            serde_json::to_writer(file, &total).unwrap_or_default();
        }
        Ok(*self.total.get_or_init(|| total))
    }
}

/// Remembers the last measurement of one volume.
#[derive(Debug, Default)]
pub struct Gauge {
    bytes: AtomicU64,
    top_bytes: AtomicU64,
    /// What unfinished uploads hold, which no walk finds.
    pub(super) pending: AtomicU64,
    /// Sealed layers never change, so these are added up again only when they are other ones.
    sealed: Mutex<(Vec<String>, Total)>,
}

impl Gauge {
    /// The last measurement, with what was uploaded since.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// What the top held at the last measurement.
    pub fn top_bytes(&self) -> u64 {
        self.top_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn adjust(&self, added: u64, freed: u64) {
        let adjusted = |bytes: u64| Some(bytes.saturating_add(added).saturating_sub(freed));
        self.bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, adjusted).unwrap_or_default();
    }

    /// Walks the layers, and adds the top's `nameless` files. `sealed` must name each layer once.
    pub fn measure(
        &self,
        sealed: &[Arc<Layer>],
        top: &Layer,
        nameless: Held,
        since: Time,
    ) -> io::Result<Held> {
        let names: Vec<_> = sealed.iter().map(|layer| layer.name()).collect();
        let mut known = locked(&self.sealed);
        if known.0 != names {
            *known = (names, sealed_total(sealed)?);
        }
        let mut in_top = nameless;
        each_file(&[top], |amount, changed| in_top = in_top + Held::new(amount, changed >= since))?;
        let Total(amount, changed) = known.1;
        let held = in_top + Held::new(amount, changed >= since);
        self.top_bytes.store(in_top.all.bytes, Ordering::Relaxed);
        self.bytes.store(held.all.bytes, Ordering::Relaxed);
        Ok(held)
    }
}

fn sealed_total(layers: &[Arc<Layer>]) -> io::Result<Total> {
    // Only a merged layer shares files with others.
    if layers.len() > 1 && layers.iter().any(|layer| merge::is_merged(layer)) {
        return Total::of(&layers.iter().map(Arc::as_ref).collect::<Vec<_>>());
    }
    layers.iter().try_fold(Total::default(), |sum, layer| Ok(sum.and(layer.total()?)))
}

/// Tells what each file takes and when it changed. One with several names, in one layer or in several, comes once.
fn each_file(layers: &[&Layer], mut visit: impl FnMut(Amount, Time)) -> io::Result<()> {
    let mut seen = HashSet::new();
    for layer in layers {
        tree::walk(&layer.upper()?, &mut |meta: &Meta| {
            if meta.is_dir() || meta.links < 2 || seen.insert(meta.inode) {
                visit(Amount { bytes: meta.allocated, inodes: 1 }, meta.changed);
            }
        })?;
    }
    Ok(())
}
