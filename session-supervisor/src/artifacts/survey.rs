//! Telling what a session found at a path that has no note yet.
//!
//! An overlay may show what it has cached, so the session is known to have found an entry only if that is as it was when
//! the session began, or is just what the session has now. An old entry can arrive inside a directory that is moved, so
//! its directory must be known too.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::{FileKind, Time};

use super::Overlay;
use super::notes::{Access, Directory, File, Found, Notes, modified};
use crate::layers::{has_user_xattrs, stack_of};
use crate::storage::Beneath;
use crate::tree::stack::{self, Dir, ORIGIN, Part, Stack};
use crate::tree::{self, Attributes, Digest, Meta};

/// A file up to this size has its content noted even if the session's has another size, in case that is changed back.
const ALWAYS_DIGESTED_BYTES: u64 = 1 << 20;

pub struct Survey<'a> {
    pub overlay: &'a Overlay,
    /// The session's layers.
    pub stack: Stack,
    pub beneath: Beneath,
    pub began: Time,
    /// If the layers cannot hold `user.*` attributes, those are no part of any comparison.
    pub has_user_xattrs: bool,
    unnoted_until: Time,
}

/// A path at which the layers or what lies beneath them have a directory.
pub struct Site {
    pub path: PathBuf,
    pub view: Dir,
    pub below: Dir,
    /// Whether the view takes in `below`, as it does unless this or a parent was made anew, renamed or deleted.
    pub is_merged: bool,
    /// Whether the session found nothing under the names that have no note.
    pub is_listed: bool,
    /// Whether `below` is the directory that the session found.
    is_known: bool,
    /// Whether it is surely another.
    pub is_displaced: bool,
    /// Whether `below` has the names that it had when the session began.
    pub is_quiet: bool,
}

impl<'a> Survey<'a> {
    pub fn new(overlay: &'a Overlay, notes: &Notes) -> io::Result<Self> {
        let volume = &overlay.volume;
        Ok(Self {
            overlay,
            stack: stack_of(&volume.layers())?,
            beneath: Beneath::of(volume, &overlay.base)?,
            began: volume.ledger.began,
            has_user_xattrs: has_user_xattrs(&*volume.top.directory()?),
            unnoted_until: notes.unnoted_until,
        })
    }

    pub fn root(&self) -> io::Result<Site> {
        let path = PathBuf::new();
        let below = self.beneath.stack.find(&path)?;
        let is_quiet = self.beneath.is_quiet(&below, self.began)?;
        let view = self.stack.find(&path)?;
        Ok(Site {
            path,
            view,
            below,
            is_merged: true,
            is_listed: false,
            is_known: true,
            is_displaced: false,
            is_quiet,
        })
    }

    /// The site `name` in `parent`, where the session found `found`.
    pub fn enter(&self, parent: &Site, name: &OsStr, found: &Found) -> io::Result<Site> {
        let path = parent.path.join(name);
        let view = self.stack.enter(&parent.view, name)?;
        let below = self.beneath.stack.enter(&parent.below, name)?;
        let is_merged = parent.is_merged && view.origin.as_ref() == Some(&path);
        let noted = found.directory().and_then(|directory| directory.inode);
        let present = self.beneath.base_part(&below).map(|part| Meta::of(&part.directory)).transpose()?;
        let is_other = |(inode, meta): (u64, Meta)| inode != meta.inode.1 && meta.changed >= self.began;
        let is_displaced = parent.is_displaced || noted.zip(present).is_some_and(is_other);
        Ok(Site {
            is_listed: !is_merged && found.directory().is_none_or(|directory| directory.is_listed),
            is_known: parent.is_known && noted.is_some() && !is_displaced,
            is_quiet: self.beneath.is_quiet(&below, self.began)?,
            path,
            view,
            below,
            is_merged,
            is_displaced,
        })
    }

    pub fn find(&self, path: &Path, notes: &Notes) -> io::Result<Site> {
        path.iter().try_fold(self.root()?, |parent, name| {
            let found = match notes.get(&parent.path.join(name)) {
                Some(found) => found,
                None => self.observe(&parent, name)?,
            };
            self.enter(&parent, name, &found)
        })
    }

    pub fn access(&self, mut attributes: Attributes) -> Access {
        if !self.has_user_xattrs {
            attributes.take_user_xattrs();
        }
        Access::of(&attributes)
    }

    /// Of an entry of the workspace, or of an undo layer.
    pub fn their_access(&self, directory: impl AsFd, name: &OsStr, meta: &Meta) -> io::Result<Access> {
        Attributes::read(directory, name, meta).map(|attributes| self.access(attributes))
    }

    /// Of an entry of the session's layers.
    pub fn our_access(&self, directory: impl AsFd, name: &OsStr, meta: &Meta) -> io::Result<Access> {
        Attributes::read(directory, name, meta).map(|attributes| self.as_theirs(attributes))
    }

    fn as_theirs(&self, attributes: Attributes) -> Access {
        self.access(Attributes {
            owner: attributes.owner.map(|owner| self.overlay.owners.apply(owner)),
            ..attributes
        })
    }

    /// What the session found as the workspace's own directory.
    pub fn observe_root(&self, site: &Site) -> io::Result<Found> {
        let volume = &self.overlay.volume;
        let ours = &site.view.parts[0].directory;
        let mut found = self.directory(site, Some(ours), None)?;
        if volume.sealed.is_empty() && volume.root().is_some() {
            let time = volume.initial.times.last_modification;
            found.access = Some(self.as_theirs((*volume.initial).clone()));
            found.modified = (time.tv_sec, time.tv_nsec);
        }
        Ok(Found::Directory(found))
    }

    /// What the session found under `name`, as far as that can be told now.
    pub fn observe(&self, site: &Site, name: &OsStr) -> io::Result<Found> {
        if site.is_listed {
            return Ok(Found::Nothing);
        }
        let ours = site.view.entry(name)?;
        let Some((part, theirs)) = self.beneath.entry(&site.below, name)? else {
            return ours
                .filter(|_| site.is_merged)
                .map_or(Ok(Found::Nothing), |ours| self.vanished(site, name, ours));
        };
        // A directory that the session made hides whatever is made under its name, or inside it, afterwards.
        let is_newer =
            |ours: &Meta| theirs.born.is_some_and(|born| born >= self.began && Some(born) > ours.born);
        if let (None, Some(top)) = (ours, site.view.parts.last().filter(|_| !site.is_merged))
            && is_newer(&Meta::of(&top.directory)?)
            && !self.is_original(&theirs)
        {
            return Ok(Found::Nothing);
        }
        let ours =
            ours.filter(|(_, meta)| !meta.is_whiteout).map(|(index, meta)| (&site.view.parts[index], meta));
        if !theirs.is_dir() {
            let found = tree::if_present(self.file(site, name, (part, theirs), ours))?.flatten();
            return Ok(found.map_or(Found::Unknown(theirs.file_kind()), Found::File));
        }
        let child = self.enter(site, name, &Found::Nothing)?;
        let is_ours_first =
            !child.is_merged && ours.is_some_and(|(_, ours)| ours.is_dir() && is_newer(&ours));
        if child.below.parts.is_empty() || is_ours_first && !self.is_original(&theirs) {
            return Ok(Found::Nothing);
        }
        self.directory(&child, child.view.parts.first().map(|part| &part.directory), Some(site))
            .map(Found::Directory)
    }

    fn is_original(&self, theirs: &Meta) -> bool {
        let ledger = &self.overlay.volume.ledger;
        self.beneath.is_older(theirs, self.began)
            || theirs.changed <= self.unnoted_until && ledger.is_own(theirs.changed)
    }

    /// For an entry of the layers with nothing beneath it. It is new, unless the original has been removed since.
    fn vanished(&self, site: &Site, name: &OsStr, (index, ours): (usize, Meta)) -> io::Result<Found> {
        let directory = &site.view.parts[index].directory;
        if ours.is_dir() && self.stack.enter(&site.view, name)?.origin == Some(site.path.join(name)) {
            let access = Some(self.our_access(directory, name, &ours)?);
            return Ok(Found::Directory(Directory {
                access,
                modified: modified(&ours),
                inode: None,
                is_listed: false,
            }));
        }
        if site.is_quiet || !site.view.hides_original(index, name) {
            return Ok(Found::Nothing);
        }
        let was_copied_up = || {
            let parent =
                self.beneath.base_part(&site.below).map(|part| Meta::of(&part.directory)).transpose()?;
            let has_changed_since = parent.is_none_or(|parent| Some(parent.changed) >= ours.born);
            io::Result::Ok(
                has_changed_since && stack::mark(tree::open_file(directory, name)?, ORIGIN)?.is_some(),
            )
        };
        let had_original = ours.is_whiteout || ours.is_file() && ours.links == 1 && was_copied_up()?;
        Ok(if had_original { Found::Unknown(FileKind::File) } else { Found::Nothing })
    }

    fn file(
        &self,
        site: &Site,
        name: &OsStr,
        (part, theirs): (&Part, Meta),
        ours: Option<(&Part, Meta)>,
    ) -> io::Result<Option<File>> {
        let ours = ours.filter(|(_, ours)| ours.kind == theirs.kind);
        let is_original = site.is_known && self.is_original(&theirs);
        let twin = ours.filter(|(_, ours)| ours.size == theirs.size);
        if !is_original && twin.is_none() {
            return Ok(None);
        }
        let wants_content = twin.is_some() || ours.is_some() && theirs.size <= ALWAYS_DIGESTED_BYTES;
        let content = wants_content.then(|| Digest::of_entry(&part.directory, name, &theirs)).transpose()?;
        let file = File::of(&theirs, self.their_access(&part.directory, name, &theirs)?, content);
        let is_same = |(part, ours): (&Part, Meta)| {
            io::Result::Ok(
                self.our_access(&part.directory, name, &ours)? == file.access
                    && Some(Digest::of_entry(&part.directory, name, &ours)?) == content,
            )
        };
        let is_found = is_original || twin.map_or(Ok(false), is_same)?;
        // What was read is theirs only if no one wrote to it meanwhile.
        let is_steady = self.beneath.entry(&site.below, name)?.is_some_and(|(_, now)| file.is_still(&now));
        Ok((is_found && is_steady).then_some(file))
    }

    /// `site.below` is there. The root has no `parent`.
    fn directory(
        &self,
        site: &Site,
        ours: Option<&std::os::fd::OwnedFd>,
        parent: Option<&Site>,
    ) -> io::Result<Directory> {
        let own = OsStr::new("");
        let shown = &site.below.parts[0].directory;
        let theirs = Meta::of(shown)?;
        let their_access = self.their_access(shown, own, &theirs)?;
        let present =
            self.beneath.base_part(&site.below).map(|part| Meta::of(&part.directory)).transpose()?;
        let inode = match present {
            Some(meta) => parent
                .map_or(Ok(true), |parent| self.has_stayed(site, &meta, parent))?
                .then_some(meta.inode.1),
            None => Some(theirs.inode.1),
        };
        let mut found =
            Directory { access: Some(their_access), modified: modified(&theirs), inode, is_listed: false };
        if let Some(ours) = ours.filter(|_| !site.is_quiet) {
            // Overlayfs copies a directory up with the attributes that it has at that moment.
            let meta = Meta::of(ours)?;
            let is_unchanged_since_copy =
                inode.is_some() && site.is_merged && Some(theirs.changed) < meta.born;
            if !is_unchanged_since_copy {
                found.access =
                    Some(self.our_access(ours, own, &meta)?).filter(|access| *access == their_access);
                found.modified = modified(&meta);
            }
        }
        Ok(found)
    }

    /// Whether the base's directory at `site`, which has `meta`, is the one that the session found there.
    fn has_stayed(&self, site: &Site, meta: &Meta, parent: &Site) -> io::Result<bool> {
        // A rename stamps both the directory and its new parent.
        if meta.is_mount || site.is_quiet || parent.is_quiet {
            return Ok(!meta.is_mount);
        }
        let Some(copy) = site.view.parts.last() else { return Ok(false) };
        let recorded = match site.below.parts.as_slice() {
            [original] if site.is_merged => stack::is_copy_of(&copy.directory, &original.directory)?,
            _ => None,
        };
        // A change to its names moves both of its times, and a rename only one.
        Ok(recorded.unwrap_or(meta.changed == meta.modified_at() || self.is_original(meta)))
    }
}
