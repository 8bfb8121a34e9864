//! The list of changes, from which diff and commit both work.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::{self as protocol, BytePath, ChangeKind, FileKind, Kind, Ledger, Result};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::{Overlay, is_foreign, is_ours};
use crate::id_map::IdMap;
use crate::layers::stack::{Dir, Part, Stack};
use crate::tree::{self, Attributes, Meta};

/// Where the session's version of an entry lies.
#[derive(Debug, Clone)]
pub struct Source {
    /// Among [`Changes::roots`].
    root: usize,
    path: PathBuf,
    pub meta: Meta,
}

#[derive(Debug, Clone)]
pub enum Action {
    /// Anything but a directory.
    Put(Source),
    Directory {
        source: Source,
        /// False if it is listed only for what changed inside.
        is_changed: bool,
        /// Whether it took the place of an original directory, whose entries are gone.
        is_opaque: bool,
    },
    Delete {
        kind: FileKind,
        /// Whether an opaque directory above says so already.
        is_implied: bool,
    },
}

#[derive(Debug, Clone)]
pub struct Change {
    /// Relative to the workspace.
    pub path: PathBuf,
    pub action: Action,
    /// Whether the workspace had this path before any commit of ours.
    pub was_original: bool,
    /// What the workspace has there now.
    pub present: Option<Meta>,
    /// Whether its directory is still the workspace's own, and not a new or renamed one.
    pub is_in_merged: bool,
}

impl Change {
    pub fn source(&self) -> Option<&Source> {
        match &self.action {
            Action::Put(source) | Action::Directory { source, .. } => Some(source),
            Action::Delete { .. } => None,
        }
    }

    /// As `GET changes` tells it, if that does.
    pub fn summary(&self) -> Option<protocol::Change> {
        let written = if self.was_original { ChangeKind::Modified } else { ChangeKind::Added };
        let (change, kind, size) = match &self.action {
            Action::Put(Source { meta, .. }) => (written, meta.file_kind(), meta.size),
            Action::Directory { is_changed, .. } => {
                is_changed.then_some((written, FileKind::Directory, 0))?
            }
            Action::Delete { kind, .. } => self.was_original.then_some((ChangeKind::Deleted, *kind, 0))?,
        };
        Some(protocol::Change { path: (&self.path).into(), change, kind, size, access: None })
    }
}

pub struct Changes {
    /// Parents before children, in name order. The first is the workspace itself, with an empty path.
    pub list: Vec<Change>,
    /// The outermost directories that were renamed, and still draw on their old places.
    pub renamed: Vec<PathBuf>,
    /// The layers, topmost first, and last the workspace.
    roots: Vec<OwnedFd>,
    owners: IdMap,
}

impl Changes {
    pub fn of(overlay: &Overlay) -> Result<Self> {
        let (stack, base) = overlay.cannot(
            "open",
            Stack::of(&overlay.volume.layers()).and_then(|stack| Ok((stack, overlay.base()?))),
        )?;
        let mut walk =
            Walk { overlay, stack: &stack, base: &base, list: Vec::new(), renamed: Vec::new(), lost: None };
        overlay.cannot("list the changes to", walk.top())?;
        let Walk { mut list, renamed, lost, .. } = walk;
        drop_mount_points(&mut list, &overlay.mount_points);
        if let Some((new, old)) = lost {
            return Err(Kind::Stale.because(format!(
                "{new:?} was renamed from {old:?}, which has since changed in the workspace; its contents can no longer be told"
            )));
        }
        let mut roots = stack.0;
        roots.push(base);
        Ok(Self { list, renamed, roots, owners: overlay.owners })
    }

    /// The directory that holds `source`, and its name there. A root has the empty name.
    pub fn locate<'a>(&self, source: &'a Source) -> io::Result<(OwnedFd, &'a OsStr)> {
        match source.path.as_os_str().is_empty() {
            true => Ok((self.roots[source.root].try_clone()?, OsStr::new(""))),
            false => tree::open_parent(&self.roots[source.root], &source.path),
        }
    }

    /// The attributes that `source` has in the workspace or in a diff.
    pub fn attributes(&self, source: &Source) -> io::Result<Attributes> {
        let (directory, name) = self.locate(source)?;
        let mut attributes = Attributes::read(directory, name, &source.meta)?;
        if source.root + 1 < self.roots.len() {
            attributes.owner = attributes.owner.map(|owner| self.owners.apply(owner));
        }
        Ok(attributes)
    }

    /// The room that `among` would take in the top layer, counting only what renamed directories keep beneath it.
    pub fn renamed_bytes<'a>(&self, among: impl IntoIterator<Item = &'a Change>) -> u64 {
        let bytes = |change: &Change| {
            let is_inside = self.renamed.iter().any(|renamed| change.path.starts_with(renamed));
            change
                .source()
                .filter(|source| is_inside && source.root > 0)
                .map_or(0, |source| source.meta.allocated)
        };
        among.into_iter().map(bytes).sum()
    }

    /// From here on, owners stay as the session sees them.
    pub fn keep_owners(&mut self) {
        self.owners = IdMap::default();
    }
}

/// Whether someone else put an entry there after a commit of ours. In a directory that is the session's own it
/// is not shown, and yet it was never deleted.
fn is_newcomer(ledger: &Ledger, meta: &Meta) -> bool {
    ledger.commits.first().is_some_and(|&(start, _)| meta.changed >= start)
        && is_foreign(ledger, meta.changed)
        && !meta.born.is_some_and(|born| is_ours(ledger, born))
}

/// Takes out the mount points that we made, and the parents that hold nothing else.
fn drop_mount_points(list: &mut Vec<Change>, mount_points: &[PathBuf]) {
    for path in mount_points.iter().flat_map(|point| point.ancestors()) {
        if let Ok(at) = list.binary_search_by(|change| change.path.as_path().cmp(path))
            && list[at].present.is_none()
            && !list.get(at + 1).is_some_and(|next| next.path.starts_with(path))
        {
            list.remove(at);
        }
    }
}

struct Walk<'a> {
    overlay: &'a Overlay,
    stack: &'a Stack,
    base: &'a OwnedFd,
    list: Vec<Change>,
    renamed: Vec<PathBuf>,
    /// A renamed directory, and the old place that no longer holds what it did.
    lost: Option<(PathBuf, PathBuf)>,
}

/// A directory being walked.
struct Level {
    path: PathBuf,
    view: Dir,
    /// The workspace's directory at the same path.
    present: Option<OwnedFd>,
    /// Whether the view takes that in, as it does unless this or a parent was made anew or renamed.
    is_merged: bool,
    /// Whether what the view lacks of it was deleted.
    replaces: bool,
    /// Whether our own commit added this directory or a parent.
    is_added: bool,
    /// Whether the workspace may no longer have all that the session found in it.
    is_outdated: bool,
}

impl Walk<'_> {
    fn top(&mut self) -> io::Result<()> {
        let path = PathBuf::new();
        let view = self.stack.find(Path::new(""))?;
        let source = Source { root: 0, path: path.clone(), meta: Meta::of(&view.parts[0].directory)? };
        let action = Action::Directory { source, is_changed: false, is_opaque: false };
        self.list.push(Change {
            path: path.clone(),
            action,
            was_original: true,
            present: Some(Meta::of(self.base)?),
            is_in_merged: true,
        });
        let present = Some(self.base.try_clone()?);
        let is_merged = true;
        let is_outdated = !self.is_intact(present.as_ref())?;
        self.directory(&Level {
            path,
            view,
            present,
            is_merged,
            replaces: false,
            is_added: false,
            is_outdated,
        })
    }

    fn directory(&mut self, level: &Level) -> io::Result<()> {
        if level.path.as_os_str().len() >= libc::PATH_MAX as usize {
            return Err(Errno::NAMETOOLONG.into());
        }
        let ledger = &self.overlay.ledger;
        let shown = level.view.entries()?;
        let removed = self.removed_from(&level.path);
        let mut names: Vec<OsString> = shown.keys().chain(removed.keys()).cloned().collect();
        if let Some(present) = level.present.as_ref().filter(|_| level.replaces) {
            names.extend(tree::entries(present)?.into_iter().map(|(name, _)| name));
        }
        names.sort();
        names.dedup();

        for name in
            names.into_iter().filter(|name| !name.as_bytes().starts_with(tree::TEMPORARY_PREFIX.as_bytes()))
        {
            let path = level.path.join(&name);
            let present = level
                .present
                .as_ref()
                .map(|present| tree::if_present(Meta::at(present, &name)))
                .transpose()?
                .flatten();
            let is_added = level.is_added || ledger.added.contains(&BytePath::from(&path));
            let was_original = removed.contains_key(&name) || (present.is_some() && !is_added);
            let change = |action| Change {
                path: path.clone(),
                action,
                was_original,
                present,
                is_in_merged: level.is_merged,
            };
            match shown.get(&name) {
                Some(&(part, meta)) if !meta.is_whiteout => {
                    let Part { layer, path: directory, .. } = &level.view.parts[part];
                    let source = Source { root: *layer, path: directory.join(&name), meta };
                    if meta.is_dir() {
                        self.child(level, &name, is_added, change(Action::Put(source)))?;
                    } else if matches!(meta.kind, FileType::RegularFile | FileType::Symlink | FileType::Fifo)
                    {
                        self.list.push(change(Action::Put(source)));
                    }
                }
                // The session deleted it, and so has someone else. What kind it was can no longer be told.
                Some(&(part, _)) if level.is_outdated && present.is_none() && !was_original && !is_added => {
                    let deletion = change(Action::Delete { kind: FileKind::File, is_implied: false });
                    self.list
                        .push(Change { was_original: level.view.hides_original(part, &name), ..deletion });
                }
                // We removed it, someone has put it back, and the session sees that.
                None if level.is_merged && present.is_some() => {}
                _ => {
                    let is_replaced = |meta: &Meta| level.replaces && !is_newcomer(ledger, meta);
                    let present = present.filter(|meta| level.is_merged || is_replaced(meta));
                    let kind = removed.get(&name).copied().or(present.map(|meta| meta.file_kind()));
                    self.list.extend(
                        kind.map(|kind| change(Action::Delete { kind, is_implied: !level.is_merged })),
                    );
                }
            }
        }
        Ok(())
    }

    /// Lists a directory, which comes as a `Put`, and goes into it.
    fn child(&mut self, parent: &Level, name: &OsStr, is_added: bool, mut change: Change) -> io::Result<()> {
        let Action::Put(source) = change.action else { return Ok(()) };
        let path = change.path.clone();
        let mut view = self.stack.enter(&parent.view, name)?;
        let is_merged = parent.is_merged && view.origin.as_ref() == Some(&path);
        if !is_merged {
            self.take_in_origin(&path, &mut view)?;
        }
        let present = parent
            .present
            .as_ref()
            .map(|parent| tree::if_present(tree::open_dir(parent, name)))
            .transpose()?
            .flatten();
        // Overlayfs marks a new directory as it does a replaced one. If someone else has meanwhile made one of
        // the same name, their files are not ours to delete.
        let born = change.present.and_then(|meta| meta.born);
        let is_theirs = !is_added && born.is_some_and(|born| is_foreign(&self.overlay.ledger, born));
        let replaces = !is_merged && !is_theirs;

        let is_changed = match (&present, view.parts.first()) {
            (Some(present), Some(top)) if is_merged => {
                !self.overlay.owners.attributes_of(&top.directory)?.same_access(&Attributes::of_dir(present)?)
            }
            _ => true,
        };
        // A marker on a directory that was new after all deletes nothing from the original.
        let may_be_original = change.was_original || (parent.is_outdated && !is_added);
        let is_opaque = parent.is_merged && replaces && may_be_original;
        let is_outdated = is_merged && !is_added && !self.is_intact(present.as_ref())?;
        change.action = Action::Directory { source, is_changed, is_opaque };
        self.list.push(change);
        self.directory(&Level { path, view, present, is_merged, replaces, is_added, is_outdated })
    }

    /// Whether a directory of the workspace is still there, and untouched by other sessions' commits.
    fn is_intact(&self, directory: Option<&OwnedFd>) -> io::Result<bool> {
        let meta = directory.map(Meta::of).transpose()?.filter(|meta| meta.links > 0);
        Ok(meta
            .is_some_and(|meta| !is_foreign(&self.overlay.ledger, meta.changed) || !self.overlay.is_stale()))
    }

    /// A renamed directory is only a pointer to its old place, whose contents are now changes too.
    fn take_in_origin(&mut self, path: &Path, view: &mut Dir) -> io::Result<()> {
        let Some(origin) = view.origin.clone() else { return Ok(()) };
        let is_outermost = !self.renamed.last().is_some_and(|outer| path.starts_with(outer));
        self.renamed.extend(is_outermost.then(|| path.to_owned()));
        let directory = tree::if_present(tree::open_dir(self.base, &origin))?;
        if !self.is_intact(directory.as_ref())? {
            self.lost.get_or_insert((path.to_owned(), origin.clone()));
        }
        view.parts.extend(directory.map(|directory| Part {
            layer: self.stack.0.len(),
            path: origin,
            directory,
        }));
        Ok(())
    }

    /// What our own commits removed from the original's `directory`.
    fn removed_from(&self, directory: &Path) -> BTreeMap<OsString, FileKind> {
        let from_here = self.overlay.ledger.removed.range((directory.into(), FileKind::File)..);
        let beneath = from_here.take_while(|(path, _)| path.starts_with(directory));
        let children = beneath.filter(|(path, _)| path.parent() == Some(directory));
        children.filter_map(|(path, kind)| Some((path.file_name()?.to_owned(), *kind))).collect()
    }
}
