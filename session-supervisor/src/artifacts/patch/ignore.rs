//! What the repositories in one state of a session ignore, and what they track.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};
use isoexec_protocol::{Context, Kind, Result};

use super::blob::ObjectFormat;
use super::index::{Index, MAX_ENTRIES};
use super::repository::Repository;
use super::trees::Trees;
use crate::tree::MAX_PATH_BYTES;

/// Of the ignore files that apply to one path, together.
const MAX_RULES_BYTES: usize = 1 << 20;
/// Each `**/` in a pattern can double the time that a match takes.
const MAX_DEEP_WILDCARDS: usize = 8;

/// Answers quickly for paths that come in the order of a walk.
pub struct Rules {
    trees: Trees,
    /// Nothing above this directory applies.
    top: PathBuf,
    /// From `top` down to the directory that was last asked about.
    levels: Vec<Level>,
    deadline: Instant,
}

struct Level {
    path: PathBuf,
    is_ignored: bool,
    /// In rising precedence.
    patterns: Vec<Pattern>,
    /// The size of the files that these came from.
    bytes: usize,
    /// The one whose work tree starts here.
    repository: Option<Repository>,
}

impl Rules {
    /// For the paths beneath `root`, a directory in `workspace`.
    pub fn new(trees: Trees, workspace: &Path, root: &Path, deadline: Instant) -> Result<Self> {
        let mut rules = Self { trees, top: workspace.into(), levels: Vec::new(), deadline };
        let Some(top) = rules.work_tree_around(root)? else { return Ok(rules) };
        rules.top = top;
        // A workspace that lies in an ignored directory, such as a home's, is no part of that repository.
        if !rules.top.starts_with(workspace) && rules.is_ignored(workspace, true)? {
            rules.top = workspace.into();
            rules.levels.clear();
        }
        Ok(rules)
    }

    /// The top of the innermost work tree that `path` is or lies in.
    fn work_tree_around(&mut self, path: &Path) -> Result<Option<PathBuf>> {
        for directory in path.ancestors() {
            if self.repository_at(directory)?.is_some() {
                return Ok(Some(directory.into()));
            }
        }
        Ok(None)
    }

    /// That of the repository at the top, if there is one.
    pub fn object_format(&mut self) -> Result<Option<ObjectFormat>> {
        Ok(self.repository_at(&self.top.clone())?.map(|repository| repository.format))
    }

    /// Whether a pattern leaves out `path` or a parent.
    pub fn is_ignored(&mut self, path: &Path, is_dir: bool) -> Result<bool> {
        Ok(self.descend_to_parent(path)? && self.matches(path, is_dir)?)
    }

    /// `None` if no repository is around it, or its index cannot be read.
    pub fn is_tracked(&mut self, path: &Path) -> Result<Option<bool>> {
        if self.descend_to_parent(path)? { self.indexes_have(path) } else { Ok(None) }
    }

    /// Says whether `path` lies beneath the top.
    fn descend_to_parent(&mut self, path: &Path) -> Result<bool> {
        let Some(parent) = path.parent().filter(|parent| parent.starts_with(&self.top)) else {
            return Ok(false);
        };
        while self.levels.pop_if(|level| !parent.starts_with(&level.path)).is_some() {}
        let is_missing = |directory: &&Path| {
            self.levels.last().map_or(directory.starts_with(&self.top), |level| level.path != **directory)
        };
        let missing: Vec<_> = parent.ancestors().take_while(is_missing).collect();
        missing.into_iter().rev().try_for_each(|directory| self.enter(directory)).map(|()| true)
    }

    fn enter(&mut self, path: &Path) -> Result<()> {
        check_deadline(self.deadline, path)?;
        let is_ignored = self.matches(path, true)?;
        let mut level =
            Level { path: path.into(), is_ignored, patterns: Vec::new(), bytes: 0, repository: None };
        // A directory that is tracked itself is a submodule, to which the patterns above it do not apply.
        if !is_ignored || self.indexes_have(path)? == Some(true) {
            level.repository = self.repository_at(path)?;
            level.is_ignored &= level.repository.is_none();
        }
        if let Some((_, common)) = level.repository.as_ref().and_then(|it| it.directories.as_ref()) {
            self.add_patterns(&common.join("info/exclude"), &mut level)?;
        }
        if !level.is_ignored {
            self.add_patterns(&path.join(".gitignore"), &mut level)?;
        }
        self.levels.push(level);
        Ok(())
    }

    fn add_patterns(&mut self, file: &Path, level: &mut Level) -> Result<()> {
        let text = self.trees.read(file, MAX_RULES_BYTES + 1).cannot(format_args!("read {file:?}"))?;
        let refusal = |why: String| Kind::TooLarge.because(format!("{file:?} {why}; take the diff as a tar"));
        level.bytes += text.len();
        if self.levels.iter().map(|level| level.bytes).sum::<usize>() + level.bytes > MAX_RULES_BYTES {
            return Err(refusal(format!("takes the ignore files over {MAX_RULES_BYTES} bytes")));
        }
        for (pattern, line, _) in gix_ignore::parse(&text, false) {
            let deep_wildcards = memchr::memmem::find_iter(&pattern.text, b"**/").count()
                + memchr::memmem::find_iter(&pattern.text, b"**\\/").count();
            if deep_wildcards > MAX_DEEP_WILDCARDS || pattern.text.len() > MAX_PATH_BYTES {
                return Err(refusal(format!(
                    "has a pattern on line {line} that would take too long to match"
                )));
            }
            level.patterns.push(pattern);
        }
        Ok(())
    }

    /// Whether the levels ignore `path`, which lies in the last.
    fn matches(&self, path: &Path, is_dir: bool) -> Result<bool> {
        if self.levels.last().is_some_and(|level| level.is_ignored) {
            return Ok(true);
        }
        for level in self.levels.iter().rev() {
            if let Some(pattern) = self.last_match(level, path, is_dir)? {
                return Ok(!pattern.is_negative());
            } else if level.repository.is_some() {
                break;
            }
        }
        Ok(false)
    }

    fn last_match<'l>(&self, level: &'l Level, path: &Path, is_dir: bool) -> Result<Option<&'l Pattern>> {
        if level.patterns.is_empty() {
            return Ok(None);
        }
        let inside = path.strip_prefix(&level.path).unwrap_or(path).as_os_str().as_bytes();
        let name_start = memchr::memrchr(b'/', inside).map(|slash| slash + 1);
        for pattern in level.patterns.iter().rev() {
            check_deadline(self.deadline, path)?;
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            if pattern.matches_repo_relative_path(
                inside.into(),
                name_start,
                Some(is_dir),
                Case::Sensitive,
                mode,
            ) {
                return Ok(Some(pattern));
            }
        }
        Ok(None)
    }

    /// Whether any repository among the levels tracks `path`. If none does, the innermost must be able to tell.
    fn indexes_have(&mut self, path: &Path) -> Result<Option<bool>> {
        let mut answer = None;
        let mut room = MAX_ENTRIES;
        for Level { path: top, repository, .. } in &mut self.levels {
            let Some(repository) = repository else { continue };
            let index =
                repository.index(&mut self.trees, room).cannot(format_args!("read the index of {top:?}"))?;
            check_deadline(self.deadline, path)?;
            room = room.saturating_sub(index.map_or(0, Index::len));
            answer = index.map(|index| index.contains(path.strip_prefix(top).unwrap_or(path)));
            if answer == Some(true) {
                break;
            }
        }
        Ok(answer)
    }

    fn repository_at(&mut self, directory: &Path) -> Result<Option<Repository>> {
        Repository::at(&mut self.trees, directory)
            .cannot(format_args!("read the repository at {directory:?}"))
    }
}

fn check_deadline(deadline: Instant, path: &Path) -> Result<()> {
    if Instant::now() < deadline {
        return Ok(());
    }
    Err(Kind::TooLarge.because(format!(
        "telling what git ignores takes too long, and has come to {path:?}; narrow the patch with path or exclude"
    )))
}
