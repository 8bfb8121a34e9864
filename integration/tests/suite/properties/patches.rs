//! Random edits in a repository with random ignore files, and git as the judge of each patch.

use std::path::{Path, PathBuf};

use isoexec_integration::{Gateway, Session, host};

use super::{Trial, for_each_seed};
use crate::trees::{Calls, Gate, copy_of, git};

const ROUNDS: usize = 10;
const PATTERNS: [&str; 14] =
    ["a", "b/", "/c", "c", "é", "a/b", "*/a", "**/b/c", "a/**", "!a", "!c", "!b/", "[ab]/c", "?/?/?"];

impl Trial {
    /// A script that changes what git ignores or tracks, or some lines of a text.
    fn git_edit(&mut self, plain: &Path) -> String {
        let mut directories = vec![".".to_owned()];
        directories
            .extend(["a", "b", "a/b"].map(String::from).into_iter().filter(|path| is_dir(plain, path)));
        let patterns: Vec<_> =
            (0..self.rng.usize(1..4)).map(|_| format!("'{}'", self.pick(&PATTERNS))).collect();
        let write = format!("printf '%s{}\\n' {}", self.pick(&["", "\\r"]), patterns.join(" "));
        match self.rng.u8(..8) {
            0 | 1 => format!("{write} > {}/.gitignore", self.pick(&directories)),
            2 => format!("mkdir -p .git/info; {write} > .git/info/exclude"),
            3 => format!("git add -A --force {}", self.pick(&directories)),
            4 => format!("git add -A; git update-index --index-version {}", self.rng.u8(2..=4)),
            _ => {
                let edits: Vec<_> = (0..self.rng.usize(1..5))
                    .map(|_| {
                        format!("{}{}", self.rng.u8(1..40), self.pick(&["d", "s/$/\\r/", "p", "s/.*//"]))
                    })
                    .collect();
                format!("sed -i '{}' text; truncate -s -{} text", edits.join(";"), self.rng.u8(..2))
            }
        }
    }
}

/// Whether `path` is a directory that no link leads to.
fn is_dir(top: &Path, path: &str) -> bool {
    Path::new(path).ancestors().all(|part| top.join(part).symlink_metadata().is_ok_and(|meta| meta.is_dir()))
}

fn assert_patches(
    gateway: &Gateway,
    trial: &mut Trial,
    session: &Session,
    state: &(String, PathBuf),
    now: &Path,
) {
    let (since, before) = state;
    let mut directories = host::entries(before);
    directories.retain(|path| path != ".git" && is_dir(before, path) && is_dir(now, path));
    for path in trial.rng.choice(&directories).into_iter().map(String::as_str).chain([""]) {
        trial.note(format!("patch since {since:?} in {path:?}"));
        let query = [("since", &**since), ("path", if path.is_empty() { "." } else { path })];
        git::assert_patch(gateway, &before.join(path), &now.join(path), &session.patch(&query));
    }
}

fn edit_and_patch(gateway: &Gateway, trial: &mut Trial) {
    let workspace = trial.random_workspace(gateway);
    git::run(&workspace, "seq 40 > text; git init -q");
    for _ in 0..3 {
        let script = trial.git_edit(&workspace);
        trial.note(format!("  {script}"));
        git::run(&workspace, &script);
    }
    let mut plain = copy_of(gateway, &workspace);
    let session = gateway.session_over(&workspace, trial.create_fields());
    let mut states = vec![(String::new(), workspace.clone()), ("fork".into(), workspace)];
    let mut _holder = None;

    for _ in 0..ROUNDS {
        for _ in 0..trial.rng.usize(1..5) {
            trial.edit(&plain, Some(&session));
        }
        let script = trial.git_edit(&plain);
        trial.note(format!("  {script}"));
        git::run(&plain, &script);
        git::run(&session, &script);
        let state = trial.pick(&states);
        assert_patches(gateway, trial, &session, &state, &plain);
        match trial.rng.u8(..6) {
            0..=2 => {
                states.push((session.checkpoint(), copy_of(gateway, &plain)));
                trial.note(format!("checkpoint {}", states[states.len() - 1].0));
            }
            3 if states.len() > 2 => {
                let (id, saved) = trial.pick(&states[2..]);
                trial.note(format!("rollback to {id}"));
                session.rollback(Some(&id));
                plain = copy_of(gateway, &saved);
            }
            4 => {
                trial.note("start a process that holds the mount");
                _holder = Some(Gate::process(&session, ":"));
            }
            _ => {}
        }
    }
}

#[test]
fn git_applies_every_patch_and_agrees_on_what_it_leaves_out() {
    for_each_seed(4, edit_and_patch);
}
