//! The changes since a saved state: two chains of layers compared, neither of which need be the other's ancestor.
//!
//! The chains have their oldest layers and the base in common. A name that only those have shows the same on both
//! sides, so the cost follows what the other layers hold, and what was renamed or deleted.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::{FileKind, Result, Time};

use super::Overlay;
use super::changes::{Action, Change, Changes, Source, is_carried, join_links, locate, lost_origin};
use super::merged::{Merged, MergedDir};
use super::notes::{Access, Directory, File, Found, Notes, modified};
use super::survey::Survey;
use crate::storage::Chain;
use crate::tree::stack::Part;
use crate::tree::{self, Digest, Meta};

/// A saved state to tell changes from.
pub struct Earlier {
    pub chains: Vec<Chain>,
    /// When it was saved, on the clock that stamps files.
    pub at: Time,
}

impl Overlay {
    /// The workspace as it is now.
    pub(super) fn present(&self) -> Result<Merged> {
        self.cannot("read", Merged::of(&self.volume, &self.base, &self.volume.layers()))
    }

    /// The workspace as it was in `earlier`, or with none as the session found it.
    pub(super) fn before(&self, earlier: Option<&Earlier>) -> Result<Merged> {
        let mut chains = earlier.iter().flat_map(|earlier| &earlier.chains);
        let Some(chain) = chains.find(|chain| chain.volume == self.volume.plan.id) else {
            return self.cannot("read", Merged::of(&self.volume, &self.base, &[]));
        };
        let mut volume = self.volume.clone().with_ledger(chain.ledger.clone());
        // A state that found the workspace at another time has other commits to undo.
        if chain.ledger.began != self.volume.ledger.began {
            volume.sealed.clone_from(&chain.layers);
            let hidden: Vec<_> = self.covered.iter().map(|place| volume.plan.dest.join(place)).collect();
            volume.undone = volume.undone_now(&self.store.commits, &hidden)?;
        }
        self.cannot("read", Merged::of(&volume, &self.base, &chain.layers))
    }
}

impl<'a> Changes<'a> {
    /// Each change's `found` is what `earlier` had. Nothing may write to the overlay meanwhile.
    pub fn since(overlay: &'a Overlay, earlier: &Earlier) -> Result<Self> {
        let old = overlay.before(Some(earlier))?;
        let new = overlay.present()?;
        let list = || {
            let survey = Survey::new(overlay, &Notes::default())?;
            let beginnings = earlier.chains.iter().filter(|chain| chain.volume == overlay.volume.plan.id);
            let began = beginnings.map(|chain| chain.ledger.began).next().unwrap_or(survey.began);
            let mut walk = Walk {
                survey: &survey,
                old: &old,
                new: &new,
                shared_roots: shared_roots(&old, &new)?,
                saved_at: earlier.at.max(began),
                began: began.min(survey.began),
                now: Time::now(),
                notes: None,
                list: Vec::new(),
            };
            walk.root()?;
            let mut list = walk.list;
            join_links(&mut list);
            let base = overlay.base()?;
            // Attributes that the layers cannot hold are taken from the workspace's own entry.
            for change in
                list.iter_mut().filter(|change| !survey.has_user_xattrs && change.obstacle.is_none())
            {
                let present = locate(&base, &change.path).and_then(|(parent, name)| Meta::at(parent, name));
                change.present = tree::if_present(present)?;
            }
            Ok(Self { list, renamed: Vec::new(), survey, base })
        };
        overlay.cannot("list the changes to", list())
    }
}

/// How many of their bottommost roots are the same directories.
fn shared_roots(old: &Merged, new: &Merged) -> io::Result<usize> {
    let mut count = 0;
    for (one, other) in old.roots().rev().zip(new.roots().rev()) {
        if Meta::of(one)?.inode != Meta::of(other)?.inode {
            break;
        }
        count += 1;
    }
    Ok(count)
}

struct Walk<'a> {
    survey: &'a Survey<'a>,
    old: &'a Merged,
    new: &'a Merged,
    shared_roots: usize,
    saved_at: Time,
    /// When the older of the two states found the workspace.
    began: Time,
    now: Time,
    /// Loaded only if the workspace has changed beneath the earlier state.
    notes: Option<Notes>,
    list: Vec<Change>,
}

/// A directory being walked, in both states.
struct Level {
    path: PathBuf,
    old: MergedDir,
    new: MergedDir,
    /// Its place in the list.
    index: usize,
}

/// An entry of one state, and the part that has it.
type Entry<'d> = (&'d Part, Source);

impl Walk<'_> {
    fn root(&mut self) -> io::Result<()> {
        let level = Level { path: PathBuf::new(), old: self.old.top()?, new: self.new.top()?, index: 0 };
        let own_entry = |merged: &Merged, directory| {
            let (root, part) = merged.parts(directory)[0];
            io::Result::Ok((part, Source { root, path: PathBuf::new(), meta: Meta::of(&part.directory)? }))
        };
        let old = own_entry(self.old, &level.old)?;
        let new = own_entry(self.new, &level.new)?;
        let found = match self.is_lost(&old.1) {
            true => self.recall(Some(&level.path), Some(&old), Some(&new))?,
            false => self.describe(&old)?,
        };
        let mut change = Change::deletion(PathBuf::new(), 0, found, None);
        self.compare(&mut change, Some(&old), new, &level.new)?;
        self.list.push(change);
        self.directory(&level)
    }

    fn directory(&mut self, level: &Level) -> io::Result<()> {
        let is_quiet =
            level.old.upper.origin.is_none() || self.old.beneath.is_quiet(&level.old.below, self.saved_at)?;
        self.names_to_compare(level)?.iter().try_for_each(|name| self.entry(level, name, is_quiet))
    }

    /// The names in the parts that only one side has.
    fn names_to_compare(&self, level: &Level) -> io::Result<BTreeSet<OsString>> {
        let shared_place = |merged: &Merged, (root, part): &(usize, &Part)| {
            let height = merged.roots().count() - root;
            (height <= self.shared_roots).then(|| (height, part.path.clone()))
        };
        let mut old = self.old.parts(&level.old);
        let mut new = self.new.parts(&level.new);
        while let Some(place) = old.last().and_then(|part| shared_place(self.old, part))
            && new.last().and_then(|part| shared_place(self.new, part)) == Some(place)
        {
            old.pop();
            new.pop();
        }
        let mut names = BTreeSet::new();
        for (_, part) in old.into_iter().chain(new) {
            let entries = tree::if_present(tree::entries(&part.directory))?;
            names.extend(entries.into_iter().flatten().map(|(name, _)| name));
        }
        names.retain(|name| !name.as_bytes().starts_with(tree::TEMPORARY_PREFIX.as_bytes()));
        Ok(names)
    }

    /// `is_quiet` says whether the base still has the names here that it had for the earlier state.
    fn entry(&mut self, level: &Level, name: &OsStr, is_quiet: bool) -> io::Result<()> {
        let overlay = self.survey.overlay;
        let path = level.path.join(name);
        if overlay.covered.contains(&path) || overlay.volume.plan.network_files().any(|file| file == path) {
            return Ok(());
        }
        let shown = |merged: &Merged, directory| {
            let entry = merged.entry(directory, name)?;
            io::Result::Ok(entry.filter(|(_, source)| overlay.shows(merged, source)))
        };
        let old = shown(self.old, &level.old)?;
        let new = shown(self.new, &level.new)?;
        if let (Some((_, Source { meta: old, .. })), Some((_, Source { meta: new, .. }))) = (&old, &new)
            && !new.is_dir()
            && (old.inode, old.changed) == (new.inode, new.changed)
        {
            return Ok(());
        }
        let in_place = (level.old.upper.origin.as_ref() == Some(&level.path)).then_some(&*path);
        let found = match &old {
            Some(old) if !self.is_lost(&old.1) => self.describe(old)?,
            None if is_quiet || level.old.upper.entry(name)?.is_some() => Found::Nothing,
            _ => self.recall(in_place, old.as_ref(), new.as_ref())?,
        };
        let enter = |merged: &Merged, parent, is_dir| match is_dir {
            true => merged.enter(parent, name),
            false => Ok(MergedDir::default()),
        };
        let inner = Level {
            path: path.clone(),
            old: enter(self.old, &level.old, found.directory().is_some())?,
            new: enter(self.new, &level.new, new.as_ref().is_some_and(|(_, source)| source.meta.is_dir()))?,
            index: self.list.len(),
        };
        let mut change = Change::deletion(path, level.index, found, None);
        match new {
            Some(new) if is_carried(&new.1.meta) => {
                self.compare(&mut change, old.as_ref(), new, &inner.new)?
            }
            Some(_) if found.kind() == Some(FileKind::Other) => return Ok(()),
            _ if found == Found::Nothing => return Ok(()),
            _ => {}
        }
        self.add(change, &inner)
    }

    /// Lists `change` and what lies beneath it.
    fn add(&mut self, mut change: Change, inner: &Level) -> io::Result<()> {
        if let Action::Keep(Source { meta, .. }) = &change.action
            && !meta.is_dir()
        {
            self.list.extend((meta.links > 1).then_some(change));
            return Ok(());
        }
        change.obstacle = change.length_obstacle();
        let is_too_long = change.obstacle.is_some();
        if !is_too_long && inner.old.upper.origin != inner.new.upper.origin {
            for (merged, directory) in [(self.old, &inner.old), (self.new, &inner.new)] {
                if let Some(origin) = directory.upper.origin.as_ref().filter(|origin| **origin != inner.path)
                    && !merged.beneath.is_quiet(&directory.below, self.saved_at)?
                {
                    change.obstacle = Some(lost_origin(&inner.path, origin));
                }
            }
        }
        // The places where the session has other mounts were made for those, and so were their parents.
        let is_fixture = change.found == Found::Nothing
            && self.survey.overlay.covered.iter().any(|place| place.starts_with(&change.path));
        let is_only_a_holder =
            change.obstacle.is_none() && (is_fixture || matches!(change.action, Action::Keep(_)));
        self.list.push(change);
        if !is_too_long {
            self.directory(inner)?;
        }
        if is_only_a_holder && self.list.len() == inner.index + 1 {
            self.list.pop();
        }
        Ok(())
    }

    /// Whether the base's entry has changed since the earlier state showed it.
    fn is_lost(&self, old: &Source) -> bool {
        self.old.is_beneath(old) && !self.old.beneath.is_older(&old.meta, self.saved_at)
    }

    fn access(&self, merged: &Merged, (part, source): &Entry<'_>) -> io::Result<Access> {
        let name = source.path.file_name().unwrap_or_default();
        match merged.is_beneath(source) {
            true => self.survey.their_access(&part.directory, name, &source.meta),
            false => self.survey.our_access(&part.directory, name, &source.meta),
        }
    }

    fn describe(&self, old: &Entry<'_>) -> io::Result<Found> {
        let meta = &old.1.meta;
        let access = self.access(self.old, old)?;
        Ok(match meta.is_dir() {
            true => Found::Directory(directory(access, meta)),
            false => Found::File(File::of(meta, access, None)),
        })
    }

    /// What the earlier state had where the base has changed since, and now has `old`. If that state showed the base
    /// at its own `path` and the session has written there, a note tells.
    fn recall(
        &mut self,
        path: Option<&Path>,
        old: Option<&Entry<'_>>,
        new: Option<&Entry<'_>>,
    ) -> io::Result<Found> {
        let layers = || self.survey.overlay.volume.layers();
        let notes = self.notes.take().map_or_else(|| Notes::load(&layers()), Ok)?;
        let noted = path.and_then(|path| notes.get(path));
        self.notes = Some(notes);
        Ok(match (noted, old) {
            (Some(found), _) => found,
            (None, None) => Found::Nothing,
            // Whoever changed the directory moved its time, which is no change of the session's.
            (None, Some(old)) if old.1.meta.is_dir() => {
                Found::Directory(directory(self.access(self.old, old)?, &new.unwrap_or(old).1.meta))
            }
            (None, Some((_, source))) => Found::Unknown(source.meta.file_kind()),
        })
    }

    /// Makes `change` a write of `new`, unless that is what was found. If it is a directory, `inside` is that.
    fn compare(
        &self,
        change: &mut Change,
        old: Option<&Entry<'_>>,
        new: Entry<'_>,
        inside: &MergedDir,
    ) -> io::Result<()> {
        let ours = &new.1.meta;
        let (has_new_access, is_changed) = match change.found {
            Found::Directory(found) if ours.is_dir() => {
                // A rollback takes a directory's time back to the base's, which no one set on purpose.
                let original =
                    inside.below.parts.first().map(|part| Meta::of(&part.directory)).transpose()?;
                let is_dated = found.is_dated(ours, self.began, self.now)
                    && original.is_none_or(|original| original.modified != ours.modified);
                (Some(self.access(self.new, &new)?) != found.access, is_dated)
            }
            Found::File(found) if found.kind == ours.file_kind() => {
                match self.access(self.new, &new)? == found.access {
                    true => (false, is_rewritten(&found, old, &new)?),
                    false => (true, true),
                }
            }
            _ => (true, true),
        };
        change.has_new_access = has_new_access;
        change.action = if has_new_access || is_changed { Action::Write(new.1) } else { Action::Keep(new.1) };
        Ok(())
    }
}

fn directory(access: Access, meta: &Meta) -> Directory {
    Directory { access: Some(access), modified: modified(meta), inode: None, is_listed: false }
}

fn is_rewritten(found: &File, old: Option<&Entry<'_>>, new: &Entry<'_>) -> io::Result<bool> {
    let digest = |(part, source): &Entry<'_>| {
        Digest::of_entry(&part.directory, source.path.file_name().unwrap_or_default(), &source.meta)
    };
    if (found.size, found.modified) != (new.1.meta.size, modified(&new.1.meta)) {
        return Ok(true);
    }
    let content = match (found.content, old) {
        (Some(content), _) => content,
        (None, Some(old)) if found.is_still(&old.1.meta) => digest(old)?,
        (None, _) => return Ok(true),
    };
    Ok(digest(new)? != content)
}
