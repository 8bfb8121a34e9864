//! Taking note of what lay beneath the session's latest writes, before anyone else can change it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use isoexec_protocol::Time;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Overlay;
use super::notes::{Directory, Found, Notes};
use super::survey::{Site, Survey};
use crate::layers::{Layer, LayerStore};
use crate::storage::Volume;
use crate::tree::space::Space;
use crate::tree::{self, Meta};

/// Watches one top. A first write to a path puts its name in a directory there, which stamps that directory.
#[derive(Default)]
pub struct Witness {
    top: Weak<Layer>,
    /// Loaded when they are first needed.
    notes: Option<Notes>,
    /// The directories of the top whose names have notes, with the change times that they had then.
    watched: BTreeMap<PathBuf, Time>,
}

impl Witness {
    /// Whether [`Witness::look`] has anything to do. This takes one `stat` for each watched directory.
    pub fn has_news(&mut self, volume: &Volume, store: &LayerStore) -> io::Result<bool> {
        self.follow(volume);
        if self.watched.is_empty() {
            let root = steady_time(&volume.top.entry("upper")?, store.file_time()?);
            let is_written = volume.is_written(&[])?;
            self.watched.extend(root.filter(|_| !is_written).map(|time| (PathBuf::new(), time)));
            return Ok(is_written);
        }
        Ok(self.watched.iter().any(|(path, time)| changed(volume, path) != Some(*time)))
    }

    fn follow(&mut self, volume: &Volume) {
        if self.top.as_ptr() != Arc::as_ptr(&volume.top) {
            *self = Self { top: Arc::downgrade(&volume.top), ..Self::default() };
        }
    }

    /// Brings the notes up to date. They are yet to be saved.
    pub(super) fn look(&mut self, overlay: &Overlay) -> io::Result<()> {
        let volume = &overlay.volume;
        self.follow(volume);
        let mut notes = self.notes.take().map_or_else(|| Notes::load(&volume.layers()), Ok)?;
        let looked = self.note_news(overlay, &mut notes);
        if looked.is_err() {
            self.watched.clear();
        }
        self.notes = Some(notes);
        looked
    }

    /// The notes as of the last [`Witness::look`], which must have succeeded.
    pub(super) fn notes(&mut self) -> &mut Notes {
        self.notes.as_mut().expect("a look has loaded them")
    }

    /// Puts the notes in the top's journal. `has_commit` says whether they tell of anything newly committed.
    pub(super) fn save(&mut self, volume: &Volume, has_commit: bool) -> io::Result<()> {
        // Other notes can be taken again, and would make an empty top worth a layer in the next checkpoint.
        if has_commit || volume.is_written(&[])? { self.notes().save(&volume.top) } else { Ok(()) }
    }

    /// Brings the notes up to date, and saves them.
    pub fn record(&mut self, overlay: &Overlay) -> io::Result<()> {
        self.look(overlay)?;
        // Long paths make notes far larger than the files that they are about.
        if self.notes().unsaved_bytes() > Space::of(overlay.volume.top.directory()?)?.bytes.room() {
            return Err(Errno::NOSPC.into());
        }
        self.save(&overlay.volume, false)
    }

    fn note_news(&mut self, overlay: &Overlay, notes: &mut Notes) -> io::Result<()> {
        let volume = &overlay.volume;
        let is_first = notes.root.found.is_none();
        if let Some(&(_, ended)) =
            volume.ledger.commits.last().filter(|_| is_first && notes.unnoted_until.0 == 0)
        {
            notes.set_unnoted_until(ended);
        }
        let survey = Survey::new(overlay, notes)?;
        let now = overlay.store.file_time()?;
        if is_first {
            notes.set(Path::new(""), survey.observe_root(&survey.root()?)?);
            self.watched.clear();
        }
        let mut pending: BTreeSet<_> = self
            .watched
            .iter()
            .filter(|(path, time)| changed(volume, path) != Some(**time))
            .map(|(path, _)| path.clone())
            .collect();
        pending.extend(self.watched.is_empty().then(PathBuf::new));
        self.watched.retain(|path, _| !pending.contains(path));
        let mut look = Look { survey: &survey, notes, watched: &mut self.watched, now, is_first };
        for path in pending {
            if !look.watched.contains_key(&path) {
                let site = survey.find(&path, look.notes)?;
                look.directory(&site)?;
            }
        }
        Ok(())
    }
}

fn changed(volume: &Volume, path: &Path) -> Option<Time> {
    let (layer, inside) = (volume.top.directory().ok()?, Path::new("upper").join(path));
    // A `stat` follows links before the last name, and the session can put one anywhere but at `upper`.
    let meta = match path.iter().nth(1) {
        None => Meta::at(layer, inside),
        Some(_) => tree::open(layer, inside, OFlags::PATH).and_then(Meta::of),
    };
    Some(meta.ok()?.changed)
}

/// A change time, if it is too old for a later change to leave it the same.
fn steady_time(meta: &Meta, now: Time) -> Option<Time> {
    (meta.changed < now).then_some(meta.changed)
}

struct Look<'a> {
    survey: &'a Survey<'a>,
    notes: &'a mut Notes,
    watched: &'a mut BTreeMap<PathBuf, Time>,
    now: Time,
    /// Whether the sealed layers have no notes either.
    is_first: bool,
}

impl Look<'_> {
    fn directory(&mut self, site: &Site) -> io::Result<()> {
        let top = site.view.parts.first().filter(|part| part.layer == 0);
        let mut names = if self.is_first { site.view.names()? } else { BTreeSet::new() };
        if let Some(top) = top {
            let time = steady_time(&Meta::of(&top.directory)?, self.now);
            self.watched.insert(site.path.clone(), time.unwrap_or_default());
            names.extend(
                tree::if_present(tree::entries(&top.directory))?.into_iter().flatten().map(|(name, _)| name),
            );
        } else if !self.is_first {
            return Ok(());
        }
        // What a replaced directory had is deleted, whatever becomes of it in the workspace.
        let is_replaced = !site.is_merged && !site.is_listed;
        if is_replaced {
            names.extend(site.below.names()?);
        }
        for name in names {
            let path = site.path.join(&name);
            if path.as_os_str().len() >= tree::MAX_PATH_BYTES - "upper/".len() {
                continue;
            }
            let found = match self.notes.get(&path) {
                Some(found) => found,
                None if site.is_listed => continue,
                None => {
                    // A process may have removed it since it was listed.
                    let Some(found) = tree::if_present(self.survey.observe(site, &name))? else { continue };
                    self.notes.set(&path, found);
                    found
                }
            };
            if found.directory().is_some() && !self.watched.contains_key(&path) {
                let child = self.survey.enter(site, &name, &found)?;
                if !child.view.parts.is_empty() {
                    self.directory(&child)?;
                }
            }
        }
        if let Some(found) =
            self.notes.get(&site.path).and_then(|found| found.directory()).filter(|_| is_replaced)
        {
            self.notes.set(&site.path, Found::Directory(Directory { is_listed: true, ..found }));
        }
        Ok(())
    }
}
