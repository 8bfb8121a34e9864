//! Committing: choosing what to write, writing it, and keeping the ledger.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use isoexec_protocol::{
    BytePath, Channel, Commit, Committed, Context, Failure, Kind, Ledger, Progress, Reply, Result, Strategy,
};

use super::Overlay;
use super::changes::{Action, Change, Changes};
use super::conflicts::{is_conflict, is_in_place};
use super::install::{Installer, was_interrupted};
use super::plain::make_plain;
use super::stamps::Turn;
use crate::layers::LayerStore;
use crate::storage::Volume;
use crate::tree::{self, Meta};

/// The oldest of more commits than this count as someone else's, which errs toward reporting a conflict.
const MAX_COMMITS_KEPT: usize = 1024;
const MAX_CONFLICTS_NAMED: usize = 1000;

/// A commit in progress. Nothing else may write to the overlay meanwhile.
pub struct Committing<'a> {
    pub overlay: Overlay,
    pub request: &'a Commit,
    pub store: &'a LayerStore,
    pub client: &'a Channel,
    /// What the size limit leaves.
    pub room: u64,
    /// Puts the ledger on disk, if the session is persisted.
    pub save: &'a dyn Fn(&Ledger) -> Result<()>,
    pub written: Written,
}

/// What a commit did, even one that then failed.
#[derive(Default)]
pub struct Written {
    /// Whether directories of the session were made anew, so that a shell in one must enter it again.
    pub rebuilt: bool,
    /// Whether the workspace was changed.
    pub touched: bool,
    /// With `reset`, the volume to go on with.
    pub successor: Option<Volume>,
}

/// The changes, sorted by what becomes of them.
#[derive(Default)]
struct Choice<'a> {
    steps: Vec<&'a Change>,
    /// Directories among the steps that are there only to hold others.
    holders: HashSet<&'a Path>,
    /// How many steps make a difference.
    count: u64,
    skipped: Vec<&'a Change>,
    /// Not asked for, or skipped.
    left: Vec<&'a Change>,
    conflicts: Vec<BytePath>,
}

impl Committing<'_> {
    pub fn run(&mut self) -> Result<Committed> {
        let base = self.overlay.cannot("open", self.overlay.base())?;
        let workspace = self.overlay.base.path.clone();
        if !self.overlay.cannot("find", self.overlay.base.is_in_place())? {
            return Err(Kind::Stale.because(format!(
                "the workspace {workspace:?} was removed or moved; the diff still has the changes"
            )));
        }
        let turn = Turn::take(&self.overlay.stamps, &workspace)?;
        self.overlay.ledger.stale = self.overlay.is_stale();
        let mut changes = Changes::of(&self.overlay)?;
        if !changes.renamed.is_empty() {
            self.make_renamed_plain(changes, &base)?;
            changes = Changes::of(&self.overlay)?;
        }
        let selected = self.selected(&mut changes, &base)?;
        let choice = self.choice(&changes, &base, selected.as_deref())?;
        let committed = Committed {
            committed: choice.count,
            skipped: choice.skipped.iter().map(|change| (&change.path).into()).collect(),
            cleared: Vec::new(),
        };
        if choice.count > 0
            || was_interrupted(&base)
            || choice.steps.iter().any(|step| matches!(step.action, Action::Put(_)))
        {
            self.write(&changes, &choice, &base, &turn)?;
        }
        if self.request.reset {
            let left: Vec<_> = choice.left.into_iter().map(|change| change.path.clone()).collect();
            self.reset(changes, &left)?;
        }
        Ok(committed)
    }

    /// This copies their files into the upper, so a commit that is to be refused is refused first.
    fn make_renamed_plain(&mut self, mut changes: Changes, base: &OwnedFd) -> Result<()> {
        let selected = self.selected(&mut changes, base)?;
        let left = self.choice(&changes, base, selected.as_deref())?.left;
        let bytes = match self.request.reset {
            true => changes.renamed_bytes(left),
            false => changes.renamed_bytes(&changes.list),
        };
        if bytes > self.room {
            return Err(Kind::TooLarge.because(format!(
                "the session would need its own copy of the directories that it renamed, and their {bytes} bytes \
                 would take it over its size limit; commit them with reset_upper_after"
            )));
        }
        let volume = self.overlay.volume.clone().mounted(self.store)?;
        self.written.rebuilt = true;
        for (root, path) in std::iter::repeat(volume.root()).flatten().zip(&changes.renamed) {
            make_plain(root, path)
                .cannot(format_args!("copy the renamed directory {path:?}, so nothing was changed"))?;
        }
        Ok(())
    }

    /// The request's `paths`, relative to the workspace. One inside a deleted directory becomes a change of its own.
    fn selected(&self, changes: &mut Changes, base: &OwnedFd) -> Result<Option<Vec<PathBuf>>> {
        let Some(paths) = &self.request.paths else { return Ok(None) };
        let mut selected = Vec::new();
        for asked in paths {
            let inside = asked.strip_prefix(&*self.overlay.volume.plan.dest).unwrap_or(asked);
            let path: PathBuf = inside.iter().filter(|name| *name != ".").collect();
            if path.is_absolute() || path.iter().any(|name| name == "..") {
                return Err(Kind::Invalid.because(format!("paths: {asked:?} is outside the workspace")));
            }
            let present =
                tree::open_parent(base, &path).and_then(|(parent, name)| Meta::at(parent, name)).ok();
            let is_listed = changes.list.iter().any(|change| change.path == path);
            let is_gone = |change: &Change| {
                matches!(change.action, Action::Delete { .. }) && path.starts_with(&change.path)
            };
            match present {
                Some(meta) if !is_listed && changes.list.iter().any(is_gone) => {
                    let action = Action::Delete { kind: meta.file_kind(), is_implied: true };
                    changes.list.push(Change {
                        path: path.clone(),
                        action,
                        was_original: true,
                        present,
                        is_in_merged: false,
                    });
                }
                None if !is_listed => {
                    return Err(Kind::Invalid
                        .because(format!("paths: {asked:?} is neither a change nor in the workspace")));
                }
                _ => {}
            }
            selected.push(path);
        }
        Ok(Some(selected))
    }

    /// Fails if there are conflicts.
    fn choice<'c>(
        &self,
        changes: &'c Changes,
        base: &OwnedFd,
        selected: Option<&[PathBuf]>,
    ) -> Result<Choice<'c>> {
        let choice = self.overlay.cannot("compare the changes with", self.choose(changes, base, selected))?;
        if choice.conflicts.is_empty() { Ok(choice) } else { Err(conflict(choice.conflicts)) }
    }

    fn choose<'c>(
        &self,
        changes: &'c Changes,
        base: &OwnedFd,
        selected: Option<&[PathBuf]>,
    ) -> io::Result<Choice<'c>> {
        let mut choice = Choice::default();
        let strategy = self.request.strategy;
        for change in &changes.list {
            let is_dir = matches!(change.action, Action::Directory { .. });
            let stays_dir = is_dir && change.present.is_some_and(|present| present.is_dir());
            let is_asked =
                selected.is_none_or(|paths| paths.iter().any(|path| change.path.starts_with(path)));
            let holds_asked = is_dir
                && selected.is_some_and(|paths| paths.iter().any(|path| path.starts_with(&change.path)));
            let in_place = (is_asked || holds_asked) && is_in_place(changes, base, change)?;
            let is_blocked =
                choice.skipped.last().is_some_and(|skipped| change.path.starts_with(&skipped.path));
            let keeps_existing = strategy == Strategy::SkipExisting && change.present.is_some();
            // Names of one file are written together, or a new one would not be linked to the old.
            let is_linked = matches!(&change.action, Action::Put(source) if source.meta.links > 1);

            if !(is_asked || holds_asked) || is_blocked {
                choice.left.push(change);
            } else if stays_dir && (!is_asked || keeps_existing) {
                choice.holders.insert(&change.path);
                choice.steps.push(change);
                choice.left.extend((!in_place).then_some(change));
            } else if in_place && !is_dir && (!is_linked || keeps_existing) {
                // Nothing to do.
            } else if keeps_existing {
                choice.skipped.push(change);
                choice.left.push(change);
            } else if strategy == Strategy::FailOnConflict
                && !in_place
                && is_conflict(changes, base, &self.overlay.ledger, change)?
            {
                let is_root = change.path.as_os_str().is_empty();
                choice.conflicts.push(if is_root { ".".into() } else { (&change.path).into() });
            } else {
                choice.steps.push(change);
                choice.count += u64::from(!in_place);
            }
        }
        Ok(choice)
    }

    fn write(&mut self, changes: &Changes, choice: &Choice<'_>, base: &OwnedFd, turn: &Turn) -> Result<()> {
        let now = || self.store.file_time().cannot("read the clock");
        let started = now()?;
        let total = choice.steps.len() as u64;
        let progress = |done: usize| {
            if done.is_multiple_of(256) {
                // A commit that has begun goes on without its client.
                let _ = self.client.send(&Reply::Progress(Progress { done: done as u64, total }));
            }
        };
        let mut ledger = self.overlay.ledger.clone();
        if ledger.commits.len() == MAX_COMMITS_KEPT {
            ledger.commits.remove(0);
        }
        ledger.commits.push((started, started));
        let mut install = || {
            let installer = Installer::stage(changes, &choice.steps, base, progress)?;
            installer.sync_staged().cannot("sync the new files, so nothing was changed")?;
            choice.steps.iter().for_each(|step| enter(&mut ledger, step));
            (self.save)(&ledger)?;
            turn.stamp(started).cannot("stamp the workspace")?;
            self.written.touched = true;
            installer.place()?;
            installer.finish(|directory| !choice.holders.contains(directory.path.as_path()))?;
            installer.sync_placed().cannot("sync the workspace")
        };
        let installed = install();

        // Where stamps go by ticks, the next change must not share the tick of our last.
        let ended = now()?;
        while now()? <= ended {
            std::thread::sleep(Duration::from_micros(500));
        }
        if let Some(window) = ledger.commits.last_mut() {
            window.1 = ended;
        }
        if self.written.touched {
            turn.stamp(ended).cannot("stamp the workspace")?;
        }
        self.overlay.ledger = ledger;
        installed.and((self.save)(&self.overlay.ledger)).and(self.reread_root())
    }

    /// An empty upper must show the workspace's own directory as it is now.
    fn reread_root(&mut self) -> Result<()> {
        let overlay = &mut self.overlay;
        let attributes = overlay.base().and_then(|base| overlay.owners.attributes_of(&base));
        overlay.volume.initial = overlay.cannot("read", attributes)?.into();
        Ok(())
    }

    /// Makes an empty upper, and puts in it the changes at the paths that were `left` out of the commit.
    fn reset(&mut self, mut changes: Changes, left: &[PathBuf]) -> Result<()> {
        self.reread_root()?;
        let overlay = &self.overlay;
        let successor =
            overlay.cannot("make a new upper for", overlay.volume.restarted(self.store, Vec::new()))?;
        let mut successor = successor.mounted(self.store)?;
        let began = self.store.file_time().cannot("read the clock")?;

        let needed: HashSet<&Path> = left.iter().flat_map(|path| path.ancestors()).collect();
        changes.keep_owners();
        let steps: Vec<_> =
            changes.list.iter().filter(|change| needed.contains(change.path.as_path())).collect();
        if let Some(root) = successor.root().cloned().filter(|_| !steps.is_empty()) {
            let installer = Installer::stage(&changes, &steps, &root, |_| {})?;
            installer.place()?;
            installer.finish(|_| true)?;
            // What was left can still conflict with all that happened since the session began.
            successor.ledger = overlay.ledger.for_empty_upper().into();
        } else {
            successor.ledger = Ledger { began, ..Ledger::default() }.into();
        }
        self.written.successor = Some(successor);
        Ok(())
    }
}

/// Notes in the ledger how `step` parts the workspace from the original.
fn enter(ledger: &mut Ledger, step: &Change) {
    let path = BytePath::from(&step.path);
    match (&step.action, step.present) {
        (Action::Delete { .. }, _) if !step.was_original => {
            ledger.added.remove(&path);
        }
        (Action::Directory { .. }, Some(present)) if present.is_dir() => {}
        (Action::Put(_), Some(present)) if !present.is_dir() => {}
        (_, Some(present)) if step.was_original => {
            let already = ledger.removed.range((path.clone(), isoexec_protocol::FileKind::File)..).next();
            if already.is_none_or(|(removed, _)| *removed != path) {
                ledger.removed.insert((path, present.file_kind()));
            }
        }
        _ if step.was_original || step.path.ancestors().any(|above| ledger.added.contains(&above.into())) => {
        }
        _ => {
            ledger.added.insert(path);
        }
    }
}

fn conflict(mut paths: Vec<BytePath>) -> Failure {
    let count = paths.len();
    let first = &paths[..paths.len().min(5)];
    let message = format!(
        "{count} path(s) changed in the workspace since the session began, so nothing was written: {first:?}"
    );
    paths.truncate(MAX_CONFLICTS_NAMED);
    Failure { kind: Kind::Conflict, message, paths }
}
