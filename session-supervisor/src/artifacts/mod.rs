//! What a session changed in an overlay workspace, and the ways to bring it out and in.
//!
//! A path has three versions: the one that the session *found*, or last committed; *ours*, which it has now; and
//! *theirs*, which the workspace has now. It is a change if ours is not the one found, and a conflict if theirs is
//! neither. Only paths in the layers can be changes, so the cost follows what was written and not the workspace's size.

pub mod apply;
mod changes;
mod commit;
mod conflicts;
pub mod diff;
mod displaced;
mod install;
mod notes;
mod plain;
mod reset;
mod selection;
mod survey;
mod witness;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use isoexec_protocol::{Change, Context, Filter, Kind, Result};

use self::changes::Changes;
pub use self::commit::{Committing, Written};
use self::selection::{Fate, Selection};
pub use self::witness::Witness;
use crate::commits::stamps;
use crate::id_map::IdMap;
use crate::layers::LayerStore;
use crate::storage::{Base, Volume};
use crate::tree;

/// An overlay workspace, for a thread to work on.
#[derive(Clone)]
pub struct Overlay {
    pub volume: Volume,
    base: Arc<Base>,
    store: Arc<LayerStore>,
    /// From the owners in its layers to those that the workspace should get.
    pub owners: IdMap,
    /// The places in it where something else is mounted, relative to it.
    mount_points: Vec<PathBuf>,
}

impl Overlay {
    pub fn new(volume: Volume, store: Arc<LayerStore>, mount_points: Vec<PathBuf>) -> Result<Self> {
        let base = volume.base.clone().ok_or_else(|| Kind::Internal.because("a workspace has no base"))?;
        Ok(Self { owners: volume.plan.owners(), base, volume, store, mount_points })
    }

    fn base(&self) -> io::Result<std::os::fd::OwnedFd> {
        tree::open_dir(&self.base.directory, "")
    }

    /// The same with other sessions' commits undone, for reading a session whose mount could not follow them. Changes
    /// can be told without that, unless they lean on what a commit has replaced. Then their error says so.
    pub fn with_commits_undone(mut self, hidden: &[PathBuf]) -> Self {
        if self.volume.is_behind(&self.store.commits)
            && let Ok(undone) = self.volume.undone_now(&self.store.commits, hidden)
        {
            self.volume.undone = undone;
        }
        self
    }

    /// Whether another session has committed to the workspace since this one began.
    pub fn is_stale(&self) -> bool {
        self.volume.plan.is_workspace()
            && stamps::read(&self.store.commits, &self.base.path).is_stale(&self.volume.ledger)
    }

    /// The changes that `filter` picks, as `GET changes` tells them.
    pub fn list(&self, witness: &mut Witness, filter: &Filter) -> Result<Vec<Change>> {
        let changes = Changes::of(self, witness)?;
        let fates =
            Selection::new(self, filter.paths.as_deref(), &filter.exclude)?.fates(&changes, |_| false);
        let listed = changes.list.iter().zip(fates).filter(|(_, fate)| *fate == Fate::Taken);
        let summary = |(change, _): (&changes::Change, _)| match change.obstacle.as_deref() {
            Some(failure) if failure.kind == Kind::Stale => Some(Err(failure.clone())),
            _ => changes.summary(change).map(Ok),
        };
        listed.filter_map(summary).collect()
    }

    fn cannot<T>(&self, verb: &str, result: io::Result<T>) -> Result<T> {
        result.cannot(format_args!("{verb} {:?}", self.base.path))
    }
}
