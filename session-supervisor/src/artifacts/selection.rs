//! Picking among the changes by `paths` and `exclude`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use isoexec_protocol::{BytePath, Context, FileKind, Kind, Result};
use rustix::fs::FileType;

use super::changes::{Action, Change, Changes};
use super::notes::{Found, Notes};
use super::{Overlay, Scope};
use crate::tree::{self, Meta};

/// What becomes of an entry in the list of changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Left,
    /// Left, though it was asked for.
    Skipped,
    Taken,
    /// A directory that is needed only for what is taken inside it.
    Holder,
    /// It goes with a directory that is deleted or replaced.
    Implied,
}

impl Fate {
    /// Whether the entry is one that a diff or a commit deals with by itself.
    pub fn is_step(self) -> bool {
        matches!(self, Self::Taken | Self::Holder)
    }
}

pub struct Selection {
    /// Relative to the workspace.
    paths: Option<HashSet<PathBuf>>,
    exclude: GlobSet,
    /// Another directory that the globs start from, besides the workspace.
    anchor: PathBuf,
    /// The directory that all the paths are or lie in, if no glob is to rule out that or one above it.
    spared: Option<PathBuf>,
    /// Whether what is left out keeps its directory from being replaced, as it does in a commit.
    protects: bool,
}

impl Selection {
    /// For a list, a diff or a patch of `changes`.
    pub fn of_scope(overlay: &Overlay, scope: &Scope, changes: &Changes<'_>) -> Result<Self> {
        let selection = Self::new(overlay, scope.paths.as_deref(), &scope.exclude)?;
        selection.check_links(overlay, changes)?;
        // `test*` is meant for what `/testbed` holds.
        let spared = selection.paths.iter().flatten().cloned().reduce(|common, path| {
            common.iter().zip(&path).take_while(|(one, other)| one == other).map(|(name, _)| name).collect()
        });
        Ok(Self { spared, protects: false, ..selection })
    }

    /// For a commit.
    pub fn new(overlay: &Overlay, paths: Option<&[BytePath]>, exclude: &[String]) -> Result<Self> {
        let spellings = [Some(&overlay.volume.plan.dest.0), overlay.spelt.as_ref()];
        let inside = |path: &Path| -> Option<PathBuf> {
            spellings.iter().flatten().find_map(|top| Some(path.strip_prefix(top).ok()?.into()))
        };
        let relative = |asked: &BytePath| {
            let path = inside(asked).unwrap_or_else(|| asked.0.clone());
            let path: PathBuf = path.iter().filter(|name| *name != ".").collect();
            if path.is_absolute() || path.iter().any(|name| name == "..") {
                return Err(Kind::Invalid.because(format!("paths: {asked:?} is outside the workspace")));
            }
            Ok(path)
        };
        let invalid = |error| Kind::Invalid.because(format!("exclude: {error}"));
        let mut globs = GlobSetBuilder::new();
        for pattern in exclude {
            // As in `.gitignore`, a pattern with no slash before its end matches a name at any depth.
            let pattern = pattern.trim_end_matches('/');
            let inside = inside(pattern.as_ref());
            let inside = inside.as_deref().and_then(Path::to_str).unwrap_or(pattern);
            let glob = match pattern.contains('/') {
                true => inside.trim_start_matches("./").trim_start_matches('/').to_owned(),
                false => format!("**/{pattern}"),
            };
            globs.add(GlobBuilder::new(&glob).literal_separator(true).build().map_err(invalid)?);
        }
        let paths = paths.map(|paths| paths.iter().map(relative).collect()).transpose()?;
        let exclude = globs.build().map_err(invalid)?;
        Ok(Self { paths, exclude, anchor: PathBuf::new(), spared: None, protects: true })
    }

    /// Fails for a path that could have changes only beyond a link. To show none would pass for an attempt that made none.
    fn check_links(&self, overlay: &Overlay, changes: &Changes<'_>) -> Result<()> {
        let Some(paths) = &self.paths else { return Ok(()) };
        let listed: HashSet<_> = changes.list.iter().map(|change| change.path.as_path()).collect();
        let mut present = overlay.present()?;
        for path in paths {
            // Among several paths, a link may be meant itself.
            let places = path.ancestors().skip(usize::from(paths.len() > 1));
            for place in places.take_while(|place| !listed.contains(place)) {
                let found = present.look_up(place).cannot(format_args!("find {path:?}"))?;
                if found.is_some_and(|source| source.meta.kind == FileType::Symlink) {
                    let why = format!("path: {path:?} needs the link {place:?}, and links are not followed");
                    return Err(Kind::Invalid.because(why));
                }
            }
        }
        Ok(())
    }

    /// Relative to the workspace.
    pub fn paths(&self) -> Option<&HashSet<PathBuf>> {
        self.paths.as_ref()
    }

    /// The same, with globs that also match paths relative to `anchor`.
    pub fn excluding_from(self, anchor: &Path) -> Self {
        Self { anchor: anchor.into(), ..self }
    }

    fn excludes(&self, change: &Change) -> bool {
        let path = &change.path;
        let is_dir = change.is_dir() || change.found.kind() == Some(FileKind::Directory);
        if is_dir && self.spared.as_ref().is_some_and(|spared| spared.starts_with(path)) {
            return false;
        }
        let anchored =
            path.strip_prefix(&self.anchor).ok().filter(|rest| rest != path && rest.file_name().is_some());
        self.exclude.is_match(path) || anchored.is_some_and(|rest| self.exclude.is_match(rest))
    }

    /// Fails for a path that names nothing, which is likely to be misspelt. A deletion that has been committed
    /// still has its note, so the same commit can be asked for again.
    pub fn check_paths(&self, changes: &Changes<'_>, notes: &Notes) -> Result<()> {
        let Some(paths) = &self.paths else { return Ok(()) };
        let listed: HashSet<_> = changes.list.iter().map(|change| change.path.as_path()).collect();
        let is_present = |path| {
            tree::open_parent(&changes.base, path).and_then(|(parent, name)| Meta::at(parent, name)).is_ok()
        };
        let unlisted = paths.iter().filter(|path| !listed.contains(path.as_path()));
        match unlisted.filter(|path| notes.get(path).is_none() && !is_present(*path)).min() {
            Some(path) => {
                Err(Kind::Invalid
                    .because(format!("paths: {path:?} is neither a change nor in the workspace")))
            }
            None => Ok(()),
        }
    }

    /// The fate of each entry of `changes`. One whose index `is_skipped` is left, with all beneath it.
    pub fn fates(&self, changes: &Changes<'_>, is_skipped: impl Fn(usize) -> bool) -> Vec<Fate> {
        let list = &changes.list;
        // Down the tree: what is asked for, and what is ruled out.
        let mut is_asked = vec![self.paths.is_none(); list.len()];
        let mut is_barred = vec![false; list.len()];
        let mut fates = vec![Fate::Left; list.len()];
        for (index, change) in list.iter().enumerate() {
            is_asked[index] = is_asked[change.parent]
                || self.paths.as_ref().is_some_and(|paths| paths.contains(&change.path));
            is_barred[index] = is_barred[change.parent] || index > 0 && self.excludes(change);
            if !is_barred[index] && is_skipped(index) {
                is_barred[index] = true;
                fates[index] = if is_asked[index] { Fate::Skipped } else { Fate::Left };
            }
        }
        // Up the tree: a directory goes only with all that is in it, and stays for anything that is written in it.
        let mut is_whole = vec![true; list.len()];
        let mut holds = vec![false; list.len()];
        for (index, change) in list.iter().enumerate().rev() {
            let is_wanted = is_asked[index] && !is_barred[index];
            fates[index] = match &change.action {
                Action::Keep(_) if is_wanted && change.obstacle.is_some() => Fate::Taken,
                Action::Write(_) if is_wanted && change.is_dir() => Fate::Taken,
                _ if change.is_dir() && holds[index] => Fate::Holder,
                Action::Write(_) | Action::Delete if is_wanted && is_whole[index] => Fate::Taken,
                Action::Write(_) if is_wanted && self.protects => Fate::Skipped,
                Action::Write(_) if is_wanted => Fate::Taken,
                _ => fates[index],
            };
            is_whole[change.parent] &= fates[index] == Fate::Taken;
            holds[change.parent] |= holds[index] || fates[index].is_step();
        }
        // Down again: what the session never found is deleted only with its directory.
        for (index, change) in list.iter().enumerate().skip(1) {
            if !list[change.parent].is_dir() && matches!(fates[change.parent], Fate::Taken | Fate::Implied) {
                fates[index] = Fate::Implied;
            } else if matches!(change.action, Action::Delete) && change.found == Found::Nothing {
                fates[index] = Fate::Left;
            }
        }
        fates
    }
}

/// Fails if something that is picked cannot be written.
pub fn check_obstacles(changes: &Changes<'_>, is_picked: impl Fn(usize) -> bool) -> Result<()> {
    let mut picked = changes.list.iter().enumerate().filter(|(index, _)| is_picked(*index));
    picked.find_map(|(_, change)| change.obstacle.as_deref()).map_or(Ok(()), |failure| Err(failure.clone()))
}
