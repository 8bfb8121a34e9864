//! The list of changes, from which `changes`, `diff` and `commit` all work.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::{self as protocol, ChangeKind, Failure, FileKind, Kind, Result, Time};
use rustix::fs::FileType;

use super::notes::{File, Found, Note, Notes, modified};
use super::survey::{Site, Survey};
use super::{Overlay, Witness};
use crate::tree::stack::Part;
use crate::tree::{self, Attributes, Digest, Meta};

/// Where the session's version of an entry lies.
#[derive(Debug, Clone)]
pub struct Source {
    /// Among the session's layers, topmost first, and then those beneath them.
    pub root: usize,
    pub path: PathBuf,
    pub meta: Meta,
}

#[derive(Debug, Clone)]
pub enum Action {
    /// It is new, or differs from what was found. For a directory, its entries are changes of their own.
    Write(Source),
    /// It is as it was found, and is listed for the changes inside it or to another of its names.
    Keep(Source),
    Delete,
}

#[derive(Debug, Clone)]
pub struct Change {
    /// Relative to the workspace.
    pub path: PathBuf,
    /// The index of the entry that holds it. The root holds itself.
    pub parent: usize,
    pub action: Action,
    pub found: Found,
    /// What the workspace has there now.
    pub present: Option<Meta>,
    /// Whether its mode, owner or extended attributes are not those found.
    pub has_new_access: bool,
    /// Why it cannot be written, if it cannot.
    pub obstacle: Option<Box<Failure>>,
}

impl Change {
    /// What each change starts as, until the session's version is compared.
    pub fn deletion(path: PathBuf, parent: usize, found: Found, present: Option<Meta>) -> Self {
        Self { path, parent, action: Action::Delete, found, present, has_new_access: false, obstacle: None }
    }

    /// The obstacle that it has if the kernel would refuse its path.
    pub fn length_obstacle(&self) -> Option<Box<Failure>> {
        let paths = [Some(&self.path), self.source().map(|source| &source.path)];
        paths.into_iter().flatten().any(|path| path.as_os_str().len() >= tree::MAX_PATH_BYTES).then(|| {
            let message =
                format!("{}; shorten it, or leave it out with paths or exclude", tree::too_long(&self.path));
            Box::new(Failure { paths: vec![self.name()], ..Kind::Conflict.because(message) })
        })
    }

    pub fn source(&self) -> Option<&Source> {
        match &self.action {
            Action::Write(source) | Action::Keep(source) => Some(source),
            Action::Delete => None,
        }
    }

    pub fn is_dir(&self) -> bool {
        self.source().is_some_and(|source| source.meta.is_dir())
    }

    /// Its path as users are told it.
    pub fn name(&self) -> protocol::BytePath {
        if self.path.as_os_str().is_empty() { ".".into() } else { (&self.path).into() }
    }
}

pub struct Changes<'a> {
    /// Parents before children, in name order. The first is the workspace itself, with an empty path. Beneath what
    /// takes a directory's place, all that the workspace has is listed as deleted, even what the session never found.
    pub list: Vec<Change>,
    /// The outermost directories that were renamed, and still draw on their old places.
    pub renamed: Vec<PathBuf>,
    pub survey: Survey<'a>,
    /// The workspace.
    pub base: OwnedFd,
}

impl<'a> Changes<'a> {
    /// Nothing may write to the overlay meanwhile.
    pub fn of(overlay: &'a Overlay, witness: &mut Witness) -> Result<Self> {
        let mut list = || {
            witness.look(overlay)?;
            let notes = &*witness.notes();
            let survey = Survey::new(overlay, notes)?;
            let base = overlay.base()?;
            let is_behind = overlay.volume.is_behind(&overlay.store.commits);
            let mut walk = Walk {
                survey: &survey,
                notes,
                is_behind,
                now: Time::now(),
                list: Vec::new(),
                renamed: Vec::new(),
            };
            walk.root(&base)?;
            let Walk { mut list, renamed, .. } = walk;
            join_links(&mut list);
            Ok(Self { list, renamed, survey, base })
        };
        overlay.cannot("list the changes to", list())
    }

    /// The directory that holds `source`, and its name there. A root has the empty name.
    pub fn locate<'s>(&self, source: &'s Source) -> io::Result<(OwnedFd, &'s OsStr)> {
        let mut roots = self.survey.stack.0.iter().chain(&self.survey.beneath.stack.0);
        locate(roots.nth(source.root).expect("a source lies in some root"), &source.path)
    }

    /// Whether `source` lies where a write to the session or to the workspace could change it.
    pub fn is_mutable(&self, source: &Source) -> bool {
        source.root == 0 || !self.is_in_layers(source)
    }

    fn is_in_layers(&self, source: &Source) -> bool {
        source.root < self.survey.stack.0.len()
    }

    /// The owner that `source` has in the workspace or in a diff.
    fn owner(&self, source: &Source) -> (u32, u32) {
        let owner = (source.meta.uid, source.meta.gid);
        if self.is_in_layers(source) { self.survey.overlay.owners.apply(owner) } else { owner }
    }

    /// The attributes that the session's version of `change` has in the workspace or in a diff.
    pub fn attributes(&self, change: &Change, source: &Source) -> io::Result<Attributes> {
        let (directory, name) = self.locate(source)?;
        let mut attributes = Attributes {
            owner: Some(self.owner(source)),
            ..Attributes::read(directory, name, &source.meta)?
        };
        // What the layers could not hold, the session did not remove.
        if !self.survey.has_user_xattrs
            && self.is_in_layers(source)
            && let Some(mut theirs) = self
                .their_attributes(change)?
                .filter(|_| change.present.map(|meta| meta.kind) == Some(source.meta.kind))
        {
            attributes.xattrs.extend(theirs.take_user_xattrs());
            attributes.xattrs.sort();
        }
        Ok(attributes)
    }

    /// Those of what the workspace has at the place of `change`.
    pub fn their_attributes(&self, change: &Change) -> io::Result<Option<Attributes>> {
        let Some(present) = &change.present else { return Ok(None) };
        tree::if_present(
            locate(&self.base, &change.path)
                .and_then(|(parent, name)| Attributes::read(parent, name, present)),
        )
    }

    pub fn digest(&self, source: &Source) -> io::Result<Digest> {
        let (directory, name) = self.locate(source)?;
        Digest::of_entry(directory, name, &source.meta)
    }

    /// As `GET changes` tells it, if that does.
    pub fn summary(&self, change: &Change) -> Option<protocol::Change> {
        let (kind, of, size, access) = match (&change.action, change.found.kind()) {
            (Action::Keep(_), _) => return None,
            (Action::Delete, found) => (ChangeKind::Deleted, found?, 0, None),
            (Action::Write(source @ Source { meta, .. }), found) => {
                let (uid, gid) = self.owner(source);
                let access = change.has_new_access.then_some(protocol::Access { mode: meta.mode, uid, gid });
                let kind = if found.is_some() { ChangeKind::Modified } else { ChangeKind::Added };
                (kind, meta.file_kind(), if meta.is_dir() { 0 } else { meta.size }, access)
            }
        };
        Some(protocol::Change { path: change.name(), change: kind, kind: of, size, access })
    }

    /// The room that `among` would take in the top layer, counting only what renamed directories keep beneath it.
    pub fn renamed_bytes<'c>(&self, among: impl IntoIterator<Item = &'c Change>) -> u64 {
        let renamed: HashSet<_> = self.renamed.iter().map(PathBuf::as_path).collect();
        let inside =
            among.into_iter().filter(|change| change.path.ancestors().any(|path| renamed.contains(path)));
        inside
            .filter_map(Change::source)
            .filter(|source| source.root > 0)
            .map(|source| source.meta.allocated)
            .sum()
    }
}

/// Like [`tree::open_parent`], but the empty path is `root` with the empty name.
pub fn locate<'p>(root: &OwnedFd, path: &'p Path) -> io::Result<(OwnedFd, &'p OsStr)> {
    match path.file_name() {
        Some(_) => tree::open_parent(root, path),
        None => Ok((root.try_clone()?, OsStr::new(""))),
    }
}

/// The obstacle of a directory at `path` that was renamed from `origin`, once that has changed.
pub fn lost_origin(path: &Path, origin: &Path) -> Box<Failure> {
    Box::new(Kind::Stale.because(format!(
        "{path:?} was renamed from {origin:?}, which has since changed in the workspace, so its contents can no longer \
         be told; exclude it to get the other changes"
    )))
}

/// The names of one file are written together, or a new one would not be linked to the old.
pub fn join_links(list: &mut [Change]) {
    let linked =
        |source: &Source| (source.meta.links > 1 && !source.meta.is_dir()).then_some(source.meta.inode);
    let written = list
        .iter()
        .filter_map(|change| if let Action::Write(source) = &change.action { linked(source) } else { None });
    let written: HashSet<_> = written.collect();
    for change in list {
        if let Action::Keep(source) = &change.action
            && written.contains(&source.meta.inode)
        {
            change.action = Action::Write(source.clone());
        }
    }
}

struct Walk<'a> {
    survey: &'a Survey<'a>,
    notes: &'a Notes,
    /// Whether the workspace shows commits that the session has not been shielded from.
    is_behind: bool,
    now: Time,
    list: Vec<Change>,
    renamed: Vec<PathBuf>,
}

/// A directory being walked.
struct Level<'a> {
    site: Site,
    note: Option<&'a Note>,
    /// The workspace's directory at the same path.
    present: Option<OwnedFd>,
    /// Its place in the list.
    index: usize,
    /// Whether the session has no directory here.
    is_deleted: bool,
}

impl<'a> Walk<'a> {
    fn root(&mut self, base: &OwnedFd) -> io::Result<()> {
        let site = self.survey.root()?;
        let found = self.notes.root.found.map_or_else(|| self.survey.observe_root(&site), Ok)?;
        let source = Source { root: 0, path: PathBuf::new(), meta: Meta::of(&site.view.parts[0].directory)? };
        let mut change = Change::deletion(PathBuf::new(), 0, found, Some(Meta::of(base)?));
        self.compare(&site, &mut change, &site.view.parts[0], source)?;
        self.list.push(change);
        let present = Some(base.try_clone()?);
        self.directory(&Level { site, note: Some(&self.notes.root), present, index: 0, is_deleted: false })
    }

    fn directory(&mut self, level: &Level<'a>) -> io::Result<()> {
        let site = &level.site;
        let mut shown: BTreeMap<OsString, (&Part, usize, Meta)> = BTreeMap::new();
        let origin = self.renamed_from(level)?;
        let views = origin.iter().map(|origin| (&origin.below, self.survey.stack.0.len()));
        for (view, first_root) in views.chain([(&site.view, 0)]) {
            let entries =
                view.entries()?.into_iter().map(|(name, (index, meta))| (name, (&view.parts[index], meta)));
            shown.extend(entries.map(|(name, (part, meta))| (name, (part, first_root + part.layer, meta))));
        }
        let mut names: BTreeSet<OsString> =
            shown.keys().chain(level.note.iter().flat_map(|note| note.children.keys())).cloned().collect();
        if !site.is_merged && !site.is_listed {
            names.extend(site.below.names()?);
        }
        if let Some(present) = level.present.as_ref().filter(|_| level.is_deleted) {
            names.extend(
                tree::if_present(tree::entries(present))?.into_iter().flatten().map(|(name, _)| name),
            );
        }
        names.retain(|name| {
            level.is_deleted || !name.as_bytes().starts_with(tree::TEMPORARY_PREFIX.as_bytes())
        });
        names.iter().try_for_each(|name| self.entry(level, name, shown.get(name).copied()))
    }

    /// A renamed directory is only a pointer to its old place, whose contents are now changes too.
    fn renamed_from(
        &mut self,
        Level { site, index, is_deleted, .. }: &Level<'a>,
    ) -> io::Result<Option<Site>> {
        let Some(old) = site.view.origin.as_ref().filter(|_| !site.is_merged && !is_deleted) else {
            return Ok(None);
        };
        let is_outermost = !self.renamed.last().is_some_and(|outer| site.path.starts_with(outer));
        self.renamed.extend(is_outermost.then(|| site.path.clone()));
        let origin = self.survey.find(old, self.notes)?;
        if origin.below.parts.is_empty() || origin.is_displaced || self.is_behind && !origin.is_quiet {
            self.list[*index].obstacle = Some(lost_origin(&site.path, old));
        }
        Ok(Some(origin))
    }

    fn entry(
        &mut self,
        level: &Level<'a>,
        name: &OsStr,
        shown: Option<(&Part, usize, Meta)>,
    ) -> io::Result<()> {
        let site = &level.site;
        if shown.is_none() && site.is_merged && self.survey.beneath.entry(&site.below, name)?.is_some() {
            return Ok(());
        }
        let path = site.path.join(name);
        if !level.is_deleted && self.survey.overlay.volume.plan.network_files().any(|file| file == path) {
            return Ok(());
        }
        let note = level.note.and_then(|note| note.child(name));
        let found = note.and_then(|note| note.found).map_or_else(|| self.survey.observe(site, name), Ok)?;
        let present =
            level.present.as_ref().map_or(Ok(None), |present| tree::if_present(Meta::at(present, name)))?;
        let mut change = Change::deletion(path, level.index, found, present);
        match shown.filter(|(.., meta)| !meta.is_whiteout) {
            Some((part, root, meta)) if is_carried(&meta) => {
                self.compare(site, &mut change, part, Source { root, path: part.path.join(name), meta })?;
            }
            Some(_) if found.kind() == Some(FileKind::Other) => return Ok(()),
            _ if found == Found::Nothing && !(level.is_deleted && present.is_some()) => return Ok(()),
            _ => {}
        }
        if let Action::Keep(Source { meta, .. }) = &change.action
            && !meta.is_dir()
        {
            let is_untouched =
                matches!((found, present), (Found::File(file), Some(meta)) if file.is_still(&meta));
            self.list.extend((meta.links > 1 && is_untouched).then_some(change));
            return Ok(());
        }
        self.add(level, name, note, change)
    }

    /// Lists `change` and what lies beneath it.
    fn add(
        &mut self,
        parent: &Level<'a>,
        name: &OsStr,
        note: Option<&'a Note>,
        mut change: Change,
    ) -> io::Result<()> {
        change.obstacle = change.length_obstacle();
        if change.obstacle.is_some() {
            self.list.push(change);
            return Ok(());
        }
        let index = self.list.len();
        let is_deleted = !change.is_dir();
        let found = change.found;
        let has_entries =
            !is_deleted || found.directory().is_some() || change.present.is_some_and(|meta| meta.is_dir());
        self.list.push(change);
        if has_entries {
            let open = |present| tree::if_present(tree::open_dir(present, name));
            // What the skeleton covers is no part of a deletion.
            let plan = &self.survey.overlay.volume.plan;
            let is_covered =
                is_deleted && plan.left_out().any(|place| place == plan.dest.join(&self.list[index].path));
            let present = parent.present.as_ref().filter(|_| !is_covered).map_or(Ok(None), open)?;
            let site = self.survey.enter(&parent.site, name, &found)?;
            self.directory(&Level { site, note, present, index, is_deleted })?;
        }
        // The places where the session has other mounts were made for those, and so were their parents.
        let change = &self.list[index];
        let is_fixture = found == Found::Nothing
            && self.survey.overlay.mount_points.iter().any(|point| point.starts_with(&change.path));
        if self.list.len() == index + 1 && (is_fixture || matches!(change.action, Action::Keep(_))) {
            self.list.pop();
        }
        Ok(())
    }

    /// Makes `change` a write of `source`, which lies in `part`, unless that is what was found.
    fn compare(&self, site: &Site, change: &mut Change, part: &Part, source: Source) -> io::Result<()> {
        let name = change.path.file_name().unwrap_or_default();
        let ours = &source.meta;
        let access = || match source.root < self.survey.stack.0.len() {
            true => self.survey.our_access(&part.directory, name, ours),
            false => self.survey.their_access(&part.directory, name, ours),
        };
        let (has_new_access, is_changed) = match change.found {
            Found::Directory(found) if ours.is_dir() => {
                (Some(access()?) != found.access, found.is_dated(ours, self.survey.began, self.now))
            }
            Found::File(found) if found.kind == ours.file_kind() => match access()? == found.access {
                true => (false, self.is_rewritten(site, change, &found, part, ours)?),
                false => (true, true),
            },
            _ => (true, true),
        };
        change.has_new_access = has_new_access;
        change.action =
            if has_new_access || is_changed { Action::Write(source) } else { Action::Keep(source) };
        Ok(())
    }

    /// A new time alone counts only while the workspace has the file as found: it is not worth a conflict.
    fn is_rewritten(
        &self,
        site: &Site,
        change: &Change,
        found: &File,
        part: &Part,
        ours: &Meta,
    ) -> io::Result<bool> {
        let is_untouched = change.present.is_some_and(|meta| found.is_still(&meta));
        if ours.size != found.size || is_untouched && modified(ours) != found.modified {
            return Ok(true);
        }
        let name = change.path.file_name().unwrap_or_default();
        let content = match (found.content, self.survey.beneath.entry(&site.below, name)?) {
            (Some(content), _) => content,
            (None, Some((part, meta))) if found.is_still(&meta) => {
                Digest::of_entry(&part.directory, name, &meta)?
            }
            (None, _) => return Ok(true),
        };
        Ok(Digest::of_entry(&part.directory, name, ours)? != content)
    }
}

/// Sockets and devices stay in the session.
pub fn is_carried(meta: &Meta) -> bool {
    matches!(meta.kind, FileType::Directory | FileType::RegularFile | FileType::Symlink | FileType::Fifo)
}
