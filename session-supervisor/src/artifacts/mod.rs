//! What a session changed in an overlay workspace, and the ways to bring it out and in.
//!
//! Changes are read from the layers, so their cost follows what was written and not the size of the workspace.
//! A commit leaves the layers as they are; the [`Ledger`] remembers enough of what it did to go on telling
//! changes against the original.

pub mod apply;
mod changes;
mod commit;
mod conflicts;
pub mod diff;
mod install;
mod members;
mod plain;
pub mod stamps;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use isoexec_protocol::{Channel, Context, Kind, Ledger, Reply, Result, Time};

use self::changes::Changes;
pub use self::commit::{Committing, Written};
use crate::id_map::IdMap;
use crate::storage::{Base, Volume};
use crate::transfer::Batches;
use crate::tree;

/// An overlay workspace at one moment, for a thread to work on.
pub struct Overlay {
    pub volume: Volume,
    base: Arc<Base>,
    pub ledger: Ledger,
    /// From the owners in its layers to those that the workspace should get.
    pub owners: IdMap,
    /// The places in it where something else is mounted, relative to it.
    pub mount_points: Vec<PathBuf>,
    /// Where commits leave their stamps.
    pub stamps: PathBuf,
}

impl Overlay {
    pub fn new(volume: Volume, mount_points: Vec<PathBuf>, stamps: PathBuf) -> Result<Self> {
        let base = volume.base.clone().ok_or_else(|| Kind::Internal.because("a workspace has no base"))?;
        Ok(Self {
            ledger: (*volume.ledger).clone(),
            owners: volume.plan.owners(),
            base,
            volume,
            mount_points,
            stamps,
        })
    }

    fn base(&self) -> io::Result<std::os::fd::OwnedFd> {
        tree::open_dir(&self.base.directory, "")
    }

    /// Whether another session has committed to the workspace since this one began.
    pub fn is_stale(&self) -> bool {
        stamps::is_stale(&self.stamps, &self.base.path, &self.ledger)
    }

    pub fn send_changes(&self, client: &Channel) -> Result<Reply> {
        let mut batches = Batches::new(client, Reply::Changes);
        Changes::of(self)?
            .list
            .iter()
            .filter_map(changes::Change::summary)
            .try_for_each(|change| batches.push(change))?;
        batches.finish().map(|_| Reply::Stale(self.is_stale()))
    }

    fn cannot<T>(&self, verb: &str, result: io::Result<T>) -> Result<T> {
        result.cannot(format_args!("{verb} {:?}", self.base.path))
    }
}

/// Whether something stamped `time` was done to the workspace by someone else, after the session began.
fn is_foreign(ledger: &Ledger, time: Time) -> bool {
    time >= ledger.began && !is_ours(ledger, time)
}

/// Whether one of the session's commits did it.
fn is_ours(ledger: &Ledger, time: Time) -> bool {
    ledger.commits.iter().any(|&(start, end)| (start..=end).contains(&time))
}
