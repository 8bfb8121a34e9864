//! What lies beneath a workspace's layers: its base, with other sessions' later commits undone.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Kind, Ledger, Result, Time};

use super::{Base, Volume};
use crate::commits::stamps::{self, Turn};
use crate::commits::undo::{self, Undo};
use crate::layers::{Layer, stack_of};
use crate::tree::stack::{Dir, Part, Stack};
use crate::tree::{self, Meta};

/// The commits that a volume has taken account of.
#[derive(Debug, Clone, Default)]
pub struct Undone {
    /// Oldest first, which is topmost: the first commit displaced what the session found.
    pub layers: Vec<Arc<Undo>>,
    /// The stamp of the last.
    pub through: Time,
}

impl Volume {
    fn workspace(&self) -> Option<&Base> {
        self.base.as_deref().filter(|_| self.plan.is_workspace())
    }

    /// Whether `stamp` is of a commit that it has not taken account of.
    pub fn is_news(&self, stamp: Time) -> bool {
        stamp >= self.ledger.began && stamp > self.undone.through
    }

    /// Whether a commit has come that it has not taken account of.
    pub fn is_behind(&self, commits: &Path) -> bool {
        self.workspace().is_some_and(|base| self.is_news(stamps::read(commits, &base.path).latest()))
    }

    /// What it takes to go on showing the workspace as the session found it. Waits for a commit that is under way.
    pub fn undone_now(&self, commits: &Path, hidden: &[PathBuf]) -> Result<Undone> {
        let Some(base) = self.workspace() else { return Ok(Undone::default()) };
        let _turn = Turn::take(commits, &base.path)?;
        let stamps = stamps::read(commits, &base.path);
        let recorded = undo::list(commits, &base.path).cannot("list other sessions' commits")?;
        let mut is_whole = !self.is_news(stamps.above);
        let mut newer = Vec::new();
        let mut stamp = stamps.within;
        while self.is_news(stamp) {
            let Some(about) = recorded.iter().find(|about| about.spans(stamp)) else {
                // A commit of the session's own goes unrecorded only if no other came before it.
                is_whole &= self.ledger.is_own(stamp);
                break;
            };
            if !self.ledger.is_own(stamp) {
                let undo = Undo::join(commits, about).cannot("open an undo layer")?;
                is_whole &= undo.is_some();
                newer.extend(undo.map(Arc::new));
            }
            stamp = about.previous.min(Time(about.started.0 - 1));
        }
        let layers: Vec<_> = self.undone.layers.iter().cloned().chain(newer.into_iter().rev()).collect();
        let refusal = |why: String| {
            Kind::Stale.because(format!(
                "{:?} can no longer be shown as this session found it, since {why}; its changes can still be \
                 listed, downloaded and committed",
                base.path
            ))
        };
        if layers.len() > undo::MAX_KEPT {
            return Err(refusal(format!("other sessions have committed over {} times", undo::MAX_KEPT)));
        }
        let volume = Self { undone: Undone { layers, through: stamps.latest() }, ..self.clone() };
        match is_whole {
            true => Ok(volume.undone),
            false => match volume.first_change(&self.layers(), self.ledger.began, hidden)? {
                Some(path) => Err(refusal(format!("another session has committed and {path:?} has changed"))),
                None => Ok(volume.undone),
            },
        }
    }

    /// Some path that shows through `layers` and has changed since `time`, if any has. It takes a look at every entry
    /// of the base, but for the `hidden` places, where the session sees something else.
    pub(super) fn first_change(
        &self,
        layers: &[Arc<Layer>],
        time: Time,
        hidden: &[PathBuf],
    ) -> Result<Option<PathBuf>> {
        let Some(base) = self.workspace() else { return Ok(None) };
        let hidden = hidden.iter().filter_map(|path| path.strip_prefix(&*self.plan.dest).ok()).collect();
        let search = || {
            let beneath = Beneath::of(self, base)?;
            let root = beneath.stack.find(Path::new(""))?;
            Search { beneath, layers, time: time.max(self.ledger.began), hidden }
                .first_change(&root, Path::new(""))
        };
        let found = search().cannot(format_args!("look for changes to {:?}", base.path))?;
        Ok(found.map(|path| tree::join(&base.path, &path)))
    }
}

/// Reads the base through the undo layers. Entries have the inode numbers and change times that they had in the base.
pub struct Beneath {
    /// The undo layers, a snapshot's, the skeleton, and last the base.
    pub stack: Stack,
    undos: Vec<Arc<Undo>>,
    ledger: Arc<Ledger>,
    /// Nothing is committed to a root, so whatever it has counts as what the session found.
    is_root: bool,
}

impl Beneath {
    pub fn of(volume: &Volume, base: &Base) -> io::Result<Self> {
        let undos = volume.undone.layers.clone();
        let roots = undos
            .iter()
            .map(|undo| &undo.root)
            .chain(&base.resumed)
            .chain(&base.skeleton)
            .chain([&*base.directory]);
        let stack = Stack(roots.map(|root| tree::open_dir(root, "")).collect::<io::Result<_>>()?);
        Ok(Self { stack, undos, ledger: volume.ledger.clone(), is_root: volume.plan.is_root() })
    }

    fn restamped(&self, part: &Part, name: &OsStr, meta: Meta) -> Meta {
        let stamp = |undo: &Arc<Undo>| undo.stamps.get(&tree::join(&part.path, name.as_ref())).copied();
        match self.undos.get(part.layer).and_then(stamp) {
            Some((inode, changed)) => Meta { inode: (meta.inode.0, inode), changed, born: None, ..meta },
            None => meta,
        }
    }

    /// What `directory` shows under `name`, and the part that has it.
    pub fn entry<'a>(&self, directory: &'a Dir, name: &OsStr) -> io::Result<Option<(&'a Part, Meta)>> {
        let entry = directory.entry(name)?.filter(|(_, meta)| !meta.is_whiteout);
        Ok(entry.map(|(index, meta)| {
            let part = &directory.parts[index];
            (part, self.restamped(part, name, meta))
        }))
    }

    /// The part of `directory` that is the base's own.
    pub fn base_part<'a>(&self, directory: &'a Dir) -> Option<&'a Part> {
        directory.parts.last().filter(|part| part.layer + 1 == self.stack.0.len())
    }

    /// Whether nothing but a commit that is accounted for has touched an entry since `time`. A commit stamps the
    /// directories that it writes in, and the other names of the files that it replaces.
    pub fn is_older(&self, meta: &Meta, time: Time) -> bool {
        let is_by_commit = || {
            self.ledger.is_own(meta.changed) || self.undos.iter().any(|undo| undo.about.spans(meta.changed))
        };
        self.is_root || meta.changed < time || (meta.is_dir() || meta.modified_at() < time) && is_by_commit()
    }

    /// Whether `directory` is there, and has kept its attributes and its names since `time`.
    pub fn is_quiet(&self, directory: &Dir, time: Time) -> io::Result<bool> {
        for part in &directory.parts {
            let meta = Meta::of(&part.directory)?;
            if meta.links == 0 || !self.is_older(&self.restamped(part, "".as_ref(), meta), time) {
                return Ok(false);
            }
        }
        Ok(!directory.parts.is_empty())
    }
}

struct Search<'a> {
    beneath: Beneath,
    layers: &'a [Arc<Layer>],
    time: Time,
    hidden: Vec<&'a Path>,
}

impl Search<'_> {
    fn first_change(&self, directory: &Dir, path: &Path) -> io::Result<Option<PathBuf>> {
        if path.as_os_str().len() >= tree::MAX_PATH_BYTES {
            return Err(tree::too_long(path));
        }
        for name in directory.names()? {
            // An overlay does not show what is mounted on its lower.
            let Some((_, meta)) = self.beneath.entry(directory, &name)?.filter(|(_, meta)| !meta.is_mount)
            else {
                continue;
            };
            if !meta.is_dir() && self.beneath.is_older(&meta, self.time) {
                continue;
            }
            let inner = path.join(&name);
            let found = match meta.is_dir() {
                _ if self.hidden.contains(&inner.as_path()) => None,
                true => self.first_change(&self.beneath.stack.enter(directory, &name)?, &inner)?,
                false => (!self.is_covered(path, &name)?).then_some(inner),
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok((!self.beneath.is_quiet(directory, self.time)?).then(|| path.to_owned()))
    }

    /// Whether the layers have their own version of a file, or have deleted it. One in a directory that they have
    /// deleted may show under a new name.
    fn is_covered(&self, directory: &Path, name: &OsStr) -> io::Result<bool> {
        let view = stack_of(self.layers)?.find(directory)?;
        Ok(view.origin.as_deref() == Some(directory) && view.entry(name)?.is_some())
    }
}
