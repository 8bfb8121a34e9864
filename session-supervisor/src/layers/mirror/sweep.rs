//! Sharing among threads the one `stat` that each file of a mirror needs, which is most of what a small copy costs.
//!
//! A sweep only ever vouches for a file. Whatever it fails to reach or finds changed, the search looks at itself.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rustix::fs::OFlags;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity, sched_yield};

use super::{Directory, Entry, Identity, Mirror, identity};
use crate::tree::{self, Meta};

/// Fewer files than this take less time than a thread saves.
const FILES_PER_THREAD: usize = 256;
const MAX_THREADS: usize = 4;
/// A directory with more names is shared among the threads too.
const BATCH_NAMES: usize = 256;

/// For each directory of a mirror, which of its entries are files that the top still has just as they were.
#[derive(Default)]
pub struct Untouched(HashMap<Identity, Vec<bool>>);

/// Some neighbouring entries of one directory.
struct Batch<'a> {
    identity: Identity,
    directory: &'a Directory,
    range: Range<usize>,
}

impl Untouched {
    /// Nothing may write beneath `root` until the answer has been used.
    pub fn find(mirror: &Mirror, root: &OwnedFd) -> Self {
        let mut batches = Vec::new();
        let mut files = 0;
        for (&identity, directory) in &mirror.directories {
            for (index, entries) in directory.entries.chunks(BATCH_NAMES).enumerate() {
                let count = entries.iter().filter(|entry| entry.goes_by_stamp()).count();
                let range = index * BATCH_NAMES..index * BATCH_NAMES + entries.len();
                batches.extend((count > 0).then_some(Batch { identity, directory, range }));
                files += count;
            }
        }
        let threads = match (files / FILES_PER_THREAD).min(MAX_THREADS) {
            0 | 1 => 1,
            wanted => thread::available_parallelism().map_or(1, |cores| wanted.min(cores.get())),
        };
        if threads == 1 { Self::default() } else { Self::sweep(&batches, root, threads) }
    }

    fn sweep(batches: &[Batch<'_>], root: &OwnedFd, threads: usize) -> Self {
        let next = AtomicUsize::new(0);
        let work = || -> Vec<_> {
            let taken = std::iter::from_fn(|| batches.get(next.fetch_add(1, Ordering::Relaxed)));
            taken.filter_map(|batch| Some((batch, batch.check(root)?))).collect()
        };
        let home = sched_getcpu();
        let help = || {
            // A thread that cannot move works where it is.
            leave_cpu(home).unwrap_or_default();
            work()
        };
        let checked = thread::scope(|scope| {
            // The share of a thread that cannot be started falls to the others.
            let helpers: Vec<_> =
                (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, help).ok()).collect();
            // A new thread is often queued behind this one, and would wait milliseconds to be moved to an idle CPU.
            sched_yield();
            let mut checked = work();
            checked.extend(helpers.into_iter().flat_map(|helper| helper.join().unwrap_or_default()));
            checked
        });
        let mut untouched = Self::default();
        for (batch, answers) in checked {
            let all = untouched.0.entry(batch.identity).or_default();
            all.resize(batch.directory.entries.len(), false);
            all[batch.range.clone()].copy_from_slice(&answers);
        }
        untouched
    }

    /// One answer for each entry that the mirror has of `directory`, or none at all.
    pub fn take(&mut self, directory: Identity) -> Vec<bool> {
        self.0.remove(&directory).unwrap_or_default()
    }
}

/// Moves this thread off `cpu`, and leaves it free to return.
fn leave_cpu(cpu: usize) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut others = allowed;
    if cpu < CpuSet::MAX_CPU {
        others.unset(cpu);
    }
    sched_setaffinity(None, &others)?;
    sched_setaffinity(None, &allowed)
}

impl Batch<'_> {
    /// Whether each entry is untouched. `None` if the directory is no longer at its path.
    fn check(&self, root: &OwnedFd) -> Option<Vec<bool>> {
        let Directory { path, names, entries, .. } = self.directory;
        let directory = tree::open(root, path, OFlags::PATH | OFlags::DIRECTORY).ok()?;
        if identity(&Meta::of(&directory).ok()?) != self.identity {
            return None;
        }
        let is_untouched = |index: usize| {
            entries[index].goes_by_stamp()
                && Meta::at(&directory, &names[index])
                    .is_ok_and(|meta| !meta.is_dir() && Entry::of(&meta, None) == entries[index])
        };
        Some(self.range.clone().map(is_untouched).collect())
    }
}
