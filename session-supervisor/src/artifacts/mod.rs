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
mod merged;
mod notes;
pub mod patch;
mod plain;
mod reset;
mod selection;
mod since;
mod survey;
mod witness;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{BytePath, Change, Context, Kind, Result};

use self::changes::{Changes, Source};
pub use self::commit::{Committing, Written};
use self::merged::Merged;
use self::selection::{Fate, Selection};
pub use self::since::Earlier;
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
    /// The same, with the masks and mounts that no request named, once [`Overlay::covered_at`] has added those.
    covered: Vec<PathBuf>,
    /// The daemon's own files in its base, relative to that.
    private: Vec<PathBuf>,
    /// How the spec spelt its path.
    spelt: Option<PathBuf>,
}

/// Which changes a list, a diff or a patch is to hold.
pub struct Scope {
    pub paths: Option<Vec<BytePath>>,
    pub exclude: Vec<String>,
    /// With none, they are told from what the session found or last committed.
    pub earlier: Option<Earlier>,
}

impl Overlay {
    pub fn new(
        volume: Volume,
        store: Arc<LayerStore>,
        spelt: Option<PathBuf>,
        mount_points: Vec<PathBuf>,
    ) -> Result<Self> {
        let base = volume.base.clone().ok_or_else(|| Kind::Internal.because("a workspace has no base"))?;
        let covered = mount_points.iter().filter(|place| place.file_name().is_some()).cloned().collect();
        let owners = volume.plan.owners();
        Ok(Self { owners, base, volume, store, mount_points, covered, private: Vec::new(), spelt })
    }

    /// The same, knowing all the session's `mount_points`, and the `private` paths of the container.
    pub fn covered_at<'p>(
        mut self,
        mount_points: &[PathBuf],
        private: impl Iterator<Item = &'p PathBuf>,
    ) -> Self {
        let plan = &self.volume.plan;
        let inside = |path: &Path, top: &Path| {
            path.strip_prefix(top).ok().filter(|rest| rest.file_name().is_some()).map(PathBuf::from)
        };
        self.covered.extend(mount_points.iter().filter_map(|point| inside(point, &plan.dest)));
        self.private = private.filter_map(|path| inside(path, plan.base.as_ref()?)).collect();
        self
    }

    /// Whether the session sees something else at `path`, or at a parent.
    fn is_covered(&self, path: &Path) -> bool {
        self.covered.iter().any(|place| path.starts_with(place))
    }

    /// Whether the session could see `source` of `merged`, wherever a renamed directory puts it.
    fn shows(&self, merged: &Merged, source: &Source) -> bool {
        let is_private = || {
            source.root + 1 == merged.roots().count()
                && self.private.iter().any(|place| source.path.starts_with(place))
        };
        !(merged.is_beneath(source)
            && (source.meta.is_mount || self.is_covered(&source.path) || is_private()))
    }

    fn changes(&self, witness: &mut Witness, scope: &Scope) -> Result<Changes<'_>> {
        match &scope.earlier {
            Some(earlier) => Changes::since(self, earlier),
            None => Changes::of(self, witness),
        }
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

    /// The changes in `scope`, as `GET changes` tells them.
    pub fn list(&self, witness: &mut Witness, scope: &Scope) -> Result<Vec<Change>> {
        let changes = self.changes(witness, scope)?;
        let fates = Selection::of_scope(self, scope, &changes)?.fates(&changes, |_| false);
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
