//! Committing: choosing what to write, writing it, and noting it as what the session has last committed.

use std::io;
use std::sync::Arc;

use isoexec_protocol::{
    BytePath, Channel, Commit, Committed, Context, Kind, Ledger, Progress, Reply, Result, Strategy, Time,
};

use super::changes::{Action, Change, Changes, locate};
use super::conflicts::{self, Standing, Version, standing};
use super::install::{Fingerprint, Installer, Step, was_interrupted};
use super::notes::{Directory, File, Found, Notes, modified};
use super::plain::make_plain;
use super::selection::{Fate, Selection, check_obstacles};
use super::{Overlay, Witness, displaced, reset};
use crate::commits::stamps::{self, Turn};
use crate::commits::undo::{self, About, Draft};
use crate::log::OrLog;
use crate::storage::Volume;
use crate::tree::{self, Meta};

/// The oldest of more commits than this count as someone else's, which errs toward reporting a conflict.
const MAX_COMMITS_KEPT: usize = 1024;

/// A commit in progress. Nothing else may write to the overlay meanwhile.
pub struct Committing<'a> {
    pub overlay: &'a Overlay,
    pub witness: &'a mut Witness,
    pub request: &'a Commit,
    pub client: &'a Channel,
    /// What the size limit leaves.
    pub room: u64,
    pub written: Written,
}

/// What a commit did, even one that then failed.
pub struct Written {
    /// The volume, with the commit in its ledger.
    pub volume: Volume,
    /// Whether directories of the session were made anew, so that a shell in one must enter it again.
    pub rebuilt: bool,
    /// If the workspace's files were changed, the ledger for an upper that starts from them.
    pub fresh_ledger: Option<Arc<Ledger>>,
    /// With `reset`, the volume to go on with.
    pub successor: Option<Volume>,
}

impl Written {
    pub fn nothing(volume: Volume) -> Self {
        Self { volume, rebuilt: false, fresh_ledger: None, successor: None }
    }
}

/// What a commit is to do.
struct Choice<'a> {
    fates: Vec<Fate>,
    steps: Vec<Step<'a>>,
    /// The changes that the workspace has already.
    in_place: Vec<&'a Change>,
    /// For each change, whether a step is at it or beneath it, or removes it.
    is_touched: Vec<bool>,
    /// For each change, whether a reset must carry it over.
    is_left: Vec<bool>,
}

impl Committing<'_> {
    pub fn run(&mut self) -> Result<Committed> {
        let overlay = self.overlay;
        let workspace = &overlay.base.path;
        let selection = Selection::new(overlay, self.request.paths.as_deref(), &self.request.exclude)?;
        let turn = Turn::take(&overlay.store.commits, workspace)?;
        if !overlay.cannot("find", overlay.base.is_in_place())? {
            return Err(Kind::Stale.because(format!(
                "the workspace {workspace:?} was removed or moved; the diff still has the changes"
            )));
        }
        let mut changes = Changes::of(overlay, self.witness)?;
        selection.check_paths(&changes, self.witness.notes())?;
        if !changes.renamed.is_empty() {
            self.make_renamed_plain(&changes, &selection)?;
            changes = Changes::of(overlay, self.witness)?;
        }
        let choice = self.choose(&changes, &selection)?;
        let writes = !choice.steps.is_empty() || was_interrupted(&changes.base);
        if writes {
            self.write(&changes, &choice, &turn)?;
        }
        self.note(&changes, choice.in_place.iter().copied())?;
        if self.request.reset {
            // The successor starts from the workspace's own attributes, which `write` has read if it ran.
            if !writes {
                overlay.cannot("read", self.written.volume.reread_root())?;
            }
            let notes = self.witness.notes();
            let successor = reset::successor(&changes, &choice.is_left, &self.written.volume, notes)?;
            self.written.successor = Some(successor);
        }
        let skipped = changes.list.iter().zip(&choice.fates).filter(|(_, fate)| **fate == Fate::Skipped);
        let cleared =
            choice.steps.iter().filter(|step| step.version.as_ref().is_some_and(|it| it.is_cleared));
        Ok(Committed {
            committed: choice.steps.len() as u64,
            skipped: skipped.map(|(change, _)| change.name()).collect(),
            cleared: cleared.map(|step| step.change.name()).collect(),
        })
    }

    /// This copies their files into the upper, so a commit that is to be refused is refused first.
    fn make_renamed_plain(&mut self, changes: &Changes<'_>, selection: &Selection) -> Result<()> {
        let is_left = self.choose(changes, selection)?.is_left;
        let kept = changes.list.iter().zip(is_left).filter(|(_, is_left)| *is_left || !self.request.reset);
        let bytes = changes.renamed_bytes(kept.map(|(change, _)| change));
        if bytes > self.room {
            return Err(Kind::TooLarge.because(format!(
                "the session would need its own copy of the directories that it renamed, and their {bytes} bytes \
                 would take it over its size limit; commit them with reset_upper_after"
            )));
        }
        // A copy of a directory whose contents are lost would pass for a whole one.
        let obstructed: Vec<_> = changes.list.iter().filter(|change| change.obstacle.is_some()).collect();
        let is_whole =
            |path: &&std::path::PathBuf| !obstructed.iter().any(|change| change.path.starts_with(path));
        let volume = self.overlay.volume.clone().mounted(&self.overlay.store)?;
        self.written.rebuilt = true;
        for (root, path) in
            std::iter::repeat(volume.root()).flatten().zip(changes.renamed.iter().filter(is_whole))
        {
            make_plain(root, path)
                .cannot(format_args!("copy the renamed directory {path:?}, so nothing was changed"))?;
        }
        Ok(())
    }

    /// Fails if there are obstacles, or conflicts that the strategy does not settle.
    fn choose<'c>(&self, changes: &'c Changes<'_>, selection: &Selection) -> Result<Choice<'c>> {
        let fates = self.fates(changes, selection);
        let is_left = reset::left_over(changes, &fates);
        check_obstacles(changes, |index| {
            fates[index].is_step() || fates[index] == Fate::Implied || self.request.reset && is_left[index]
        })?;
        let (choice, conflicts) = self.plan_steps(changes, fates, is_left)?;
        match self.request.strategy == Strategy::FailOnConflict && !conflicts.is_empty() {
            true => Err(conflicts::failure(conflicts, "nothing was written")),
            false => Ok(choice),
        }
    }

    /// What would be written for `change`, and how that stands with the workspace.
    fn judge<'c>(
        &self,
        changes: &Changes<'_>,
        change: &'c Change,
        fate: Fate,
    ) -> io::Result<(Standing, Option<Version<'c>>)> {
        let version = Version::of(changes, change, self.request.keep_special_bits)?;
        Ok((standing(changes, change, version.as_ref(), fate == Fate::Holder)?, version))
    }

    /// What the selection and the strategy make of each change.
    fn fates(&self, changes: &Changes<'_>, selection: &Selection) -> Vec<Fate> {
        if self.request.strategy != Strategy::SkipExisting {
            return selection.fates(changes, |_| false);
        }
        let stays_dir = |change: &Change| change.is_dir() && change.present.is_some_and(|meta| meta.is_dir());
        let is_skipped = |index: usize| {
            let change = &changes.list[index];
            change.present.is_some()
                && !stays_dir(change)
                && !matches!(self.judge(changes, change, Fate::Taken), Ok((Standing::InPlace, _)))
        };
        let mut fates = selection.fates(changes, is_skipped);
        for (change, fate) in changes.list.iter().zip(&mut fates) {
            if *fate == Fate::Taken && stays_dir(change) {
                *fate = Fate::Holder;
            }
        }
        fates
    }

    /// The steps that carry out `fates`, and the paths at which they conflict.
    fn plan_steps<'c>(
        &self,
        changes: &'c Changes<'_>,
        fates: Vec<Fate>,
        is_left: Vec<bool>,
    ) -> Result<(Choice<'c>, Vec<BytePath>)> {
        let list = &changes.list;
        let mut choice = Choice {
            steps: Vec::new(),
            in_place: Vec::new(),
            is_touched: vec![false; list.len()],
            is_left,
            fates,
        };
        let mut beneath = vec![Fingerprint::default(); list.len()];
        let mut conflicts = Vec::new();
        for (index, change) in list.iter().enumerate().rev() {
            let fate = choice.fates[index];
            let is_needed = match fate {
                Fate::Taken | Fate::Implied => true,
                Fate::Holder => choice.is_touched[index],
                Fate::Left | Fate::Skipped => false,
            };
            let mut expected = beneath[index];
            expected.add(change.present.as_ref().map(Fingerprint::of).unwrap_or_default());
            beneath[change.parent].add(expected);
            if is_needed {
                let (standing, version) =
                    self.judge(changes, change, fate).cannot(format_args!("compare {:?}", change.name()))?;
                conflicts.extend((standing == Standing::Conflict).then(|| change.name()));
                choice.is_touched[index] |= standing != Standing::InPlace;
                match (fate, standing) {
                    (Fate::Taken, Standing::InPlace) => choice.in_place.push(change),
                    (Fate::Implied, _) | (_, Standing::InPlace) => {}
                    _ => choice.steps.push(Step {
                        change,
                        version,
                        expected: (self.request.strategy != Strategy::Overwrite).then_some(expected),
                    }),
                }
            }
            choice.is_touched[change.parent] |= choice.is_touched[index];
        }
        choice.steps.reverse();
        choice.in_place.reverse();
        conflicts.reverse();
        Ok((choice, conflicts))
    }

    /// Does the steps between two stamps, so that other sessions can tell all that they did from other changes.
    fn write(&mut self, changes: &Changes<'_>, choice: &Choice<'_>, turn: &Turn) -> Result<()> {
        let Overlay { store, base, volume, .. } = self.overlay;
        let before = stamps::read(&store.commits, &base.path);
        let was_behind = volume.is_news(before.latest());
        let started = store.tick().cannot("read the clock")?.max(Time(before.within.0 + 1));
        let mut ledger = Ledger::clone(&volume.ledger);
        ledger.stale = before.is_stale(&ledger);
        let about = About {
            workspace: (&base.path).into(),
            started,
            ended: started,
            previous: before.within,
            bytes: None,
        };
        let has_reader = base.has_other_reader(started);
        let draft = (has_reader || ledger.stale).then(|| Draft::begin(&store.commits, about));
        let mut draft = match draft.transpose() {
            // This session's next run must learn of the commits that this one's stamp is about to cover.
            Err(error) if was_behind => {
                return Err(error).cannot("put the commit on record, so nothing was changed");
            }
            draft => draft.unwrap_or_default(),
        };
        if let Some(draft) = draft.as_mut().filter(|_| has_reader) {
            displaced::keep(changes, |index| choice.is_touched[index], draft)
                .or_log("keep what a commit replaces for other sessions");
        }
        turn.stamp(started).cannot("stamp the workspace")?;

        let mut placed = 0;
        let installed = self.install(changes, &choice.steps, &mut placed);

        let fresh = store.tick().cannot("read the clock")?;
        let ended = Time(fresh.0 - 1).max(started);
        ledger.commits.drain(..(ledger.commits.len() + 1).saturating_sub(MAX_COMMITS_KEPT));
        ledger.commits.push((started, ended));
        self.written.volume.ledger = ledger.into();
        if !was_behind {
            self.written.volume.undone.through = ended;
        }
        self.written.fresh_ledger = (placed > 0).then(|| Ledger::starting(fresh).into());
        turn.stamp(ended).cannot("stamp the workspace")?;
        draft.map_or(Ok(()), |draft| draft.publish(ended)).or_log("put a commit on record");
        undo::collect(&store.commits).or_log("remove old undo layers");
        // A directory has its attributes only once all is in place.
        let done = choice.steps[..placed].iter().map(|step| step.change);
        let noted = self.note(
            changes,
            done.filter(|change| installed.is_ok() || !change.is_dir() || change.present.is_none()),
        );
        installed.and(noted).and(self.overlay.cannot("read", self.written.volume.reread_root()))
    }

    fn install(&mut self, changes: &Changes<'_>, steps: &[Step<'_>], placed: &mut usize) -> Result<()> {
        // If this is cut short, the next commit must not take what it has done for someone else's work.
        self.note(changes, [])?;
        let total = steps.len() as u64;
        let progress = |done: usize| {
            if done.is_multiple_of(256) {
                // A commit that has begun goes on without its client.
                let _ = self.client.send(&Reply::Progress(Progress { done: done as u64, total }));
            }
        };
        let mut installer = Installer::stage(changes, steps, &changes.base, progress)?;
        installer.sync_staged().cannot("sync the new files, so nothing was changed")?;
        installer.check()?;
        let result = installer.place();
        *placed = installer.placed;
        result?;
        installer.finish()?;
        installer.sync_placed().cannot("sync the workspace")
    }

    /// Notes the session's version of each of `done` as the last committed, and saves the notes.
    fn note<'c>(&mut self, changes: &Changes<'_>, done: impl IntoIterator<Item = &'c Change>) -> Result<()> {
        let Overlay { volume, .. } = self.overlay;
        let note = || {
            let mut has_commit = false;
            for change in done {
                note_committed(changes, change, self.witness.notes())?;
                has_commit = true;
            }
            self.witness.save(volume, has_commit)?;
            if volume.plan.is_durable() { volume.top.sync_journal() } else { Ok(()) }
        };
        self.overlay.cannot("note what is committed to", note())
    }
}

fn note_committed(changes: &Changes<'_>, change: &Change, notes: &mut Notes) -> io::Result<()> {
    let (Action::Write(source) | Action::Keep(source)) = &change.action else {
        notes.set(&change.path, Found::Nothing);
        return Ok(());
    };
    let ours = &source.meta;
    let access = changes.survey.access(changes.attributes(change, source)?);
    let theirs = tree::if_present(
        locate(&changes.base, &change.path).and_then(|(parent, name)| Meta::at(parent, name)),
    )?;
    let found = match ours.is_dir() {
        true => {
            let kept = change.found.directory().filter(|_| change.present.is_some_and(|meta| meta.is_dir()));
            Found::Directory(Directory {
                access: Some(access),
                modified: modified(ours),
                inode: kept.map_or(theirs.map(|meta| meta.inode.1), |found| found.inode),
                is_listed: kept.is_none_or(|found| found.is_listed),
            })
        }
        false => {
            let stamp = theirs.map(|meta| (meta.inode.1, meta.changed)).unwrap_or_default();
            Found::File(File { stamp, ..File::of(ours, access, Some(changes.digest(source)?)) })
        }
    };
    notes.set(&change.path, found);
    Ok(())
}
