//! Which changes git would see, and the directory that a patch names them from.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, FileKind, Kind, Result};
use rustix::fs::FileType;

use super::blob::ObjectFormat;
use super::ignore::Rules;
use super::trees::{Surroundings, Trees};
use crate::artifacts::Overlay;
use crate::artifacts::changes::Change;
use crate::artifacts::merged::Merged;
use crate::artifacts::since::Earlier;
use crate::tree;

/// For matching all the changes against the patterns, which the session chose.
const MATCH_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Visibility {
    workspace: PathBuf,
    /// Relative to the workspace.
    root: PathBuf,
    old: Rules,
    new: Rules,
    /// The workspace as the session found it.
    original: Merged,
}

impl Visibility {
    /// `paths` are those that were asked for, relative to the workspace.
    pub fn of(
        overlay: &Overlay,
        earlier: Option<&Earlier>,
        surroundings: &Surroundings,
        paths: Option<&HashSet<PathBuf>>,
    ) -> Result<Self> {
        let workspace = overlay.volume.plan.dest.0.clone();
        if let Some(path) = paths.into_iter().flatten().filter(|path| overlay.is_covered(path)).min() {
            return Err(Kind::Invalid.because(format!(
                "path: {:?} is hidden or lies in another mount, so {workspace:?} has no changes there",
                workspace.join(path)
            )));
        }
        let deadline = Instant::now() + MATCH_TIMEOUT;
        let mut states = [
            Trees::of(surroundings, |overlay| overlay.before(earlier))?,
            Trees::of(surroundings, Overlay::present)?,
        ];
        let root = match paths {
            Some(paths) => root_of(&mut states, &workspace, paths)?,
            None => workspace.clone(),
        };
        let [old, new] = states.map(|trees| Rules::new(trees, &workspace, &root, deadline));
        let root = root.strip_prefix(&workspace).unwrap_or(Path::new("")).into();
        Ok(Self { root, old: old?, new: new?, original: overlay.before(None)?, workspace })
    }

    /// What the patch's paths start from, relative to the workspace.
    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn object_format(&mut self) -> Result<ObjectFormat> {
        Ok(self.old.object_format()?.or(self.new.object_format()?).unwrap_or_default())
    }

    /// Whether either version of `change` is one that git tracks, or would add.
    ///
    /// Each version is judged by its own state, so that deleting an ignored directory along with its `.gitignore` shows
    /// nothing, and a new pattern hides no edit to an older file.
    pub fn includes(&mut self, change: &Change) -> Result<bool> {
        let path = tree::join(&self.workspace, &change.path);
        // Of a directory only an obstacle counts. Git sees the files in it one by one.
        let counts =
            |kind: &FileKind| matches!(kind, FileKind::File | FileKind::Symlink) || change.obstacle.is_some();
        let ours = change.source().map(|source| source.meta.file_kind());
        for (rules, kind) in [(&mut self.new, ours), (&mut self.old, change.found.kind())] {
            if let Some(kind) = kind.filter(counts)
                && !rules.is_ignored(&path, kind == FileKind::Directory)?
            {
                return Ok(true);
            }
        }
        match self.old.is_tracked(&path)? {
            Some(true) => Ok(true),
            _ if self.new.is_tracked(&path)? == Some(true) => Ok(true),
            Some(false) => Ok(false),
            // With no index to ask, whatever came with the workspace may be tracked.
            None if change.obstacle.is_some() => Ok(false),
            None => {
                let original = self.original.look_up(&change.path).cannot(format_args!("find {path:?}"))?;
                Ok(original.is_some_and(|source| !source.meta.is_dir()))
            }
        }
    }
}

/// A lone directory is the root itself. Other `paths` start from the work tree that holds them all, or else from the
/// workspace, so that a file has the same name whatever else is asked for.
fn root_of(states: &mut [Trees; 2], workspace: &Path, paths: &HashSet<PathBuf>) -> Result<PathBuf> {
    let mut kinds = Vec::new();
    let paths: Vec<_> = paths.iter().map(|path| tree::join(workspace, path)).collect();
    for path in &paths {
        for trees in &mut *states {
            let entry = trees.entry(path).cannot(format_args!("find {path:?}"))?;
            kinds.extend(entry.map(|entry| entry.meta.kind));
        }
    }
    let Some(first) = paths.iter().min() else { return Ok(workspace.into()) };
    // An empty patch would pass for an attempt that changed nothing.
    if kinds.is_empty() {
        return Err(
            Kind::Invalid.because(format!("path: {first:?} names no file or directory, now or before"))
        );
    }
    if paths.len() == 1 && kinds.iter().all(|kind| *kind == FileType::Directory) {
        return Ok(first.clone());
    }
    let holds_all = |directory: &&Path| paths.iter().all(|path| path.starts_with(directory));
    for directory in first.ancestors().filter(holds_all).take_while(|directory| *directory != workspace) {
        for trees in &mut *states {
            let dot_git = directory.join(".git");
            if trees.entry(&dot_git).cannot(format_args!("find {dot_git:?}"))?.is_some() {
                return Ok(directory.into());
            }
        }
    }
    Ok(workspace.into())
}
