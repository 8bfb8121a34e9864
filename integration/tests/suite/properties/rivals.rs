//! Sessions and the host edit one workspace, with commits and checkpoints between any two steps.
//!
//! What a mounted overlay shows of the host's edits is undefined, so no plain directory can be the model here.
//! Instead every write has a content of its own, and the test records what each session saw and touched.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use isoexec_integration::{Gateway, Reply, Session, json, snapshot, text};

use super::{Trial, for_each_seed};
use crate::trees::{Calls, Gate, Place, workspace_with};

const STEPS: usize = 120;
const SESSIONS: usize = 3;
const DIRECTORIES: [&str; 7] = ["a", "b", "c", "d", "e", "a/s", "b/s"];
const NAMES: [&str; 3] = ["x", "y", "z"];
const ORIGINAL: &str = "for file in {a,b,c,a/s}/{x,y} x y; do put $file; done";

/// Each file's content, by path.
type Files = BTreeMap<String, String>;

fn files(place: &impl Place) -> Files {
    // A name that the host has removed may still be listed in a session.
    let lines = place.output("grep -rs '' || true");
    let split = |line: &str| line.split_once(':').map(|(path, content)| (path.into(), content.into()));
    String::from_utf8_lossy(&lines).lines().filter_map(split).collect()
}

fn is_within(path: &str, roots: &[String]) -> bool {
    roots.iter().any(|root| Path::new(path).starts_with(root))
}

/// A script, and the paths at or beneath which it may change something.
struct Edit {
    script: String,
    paths: Vec<String>,
}

impl Edit {
    fn random(trial: &mut Trial, view: &Files, step: usize) -> Self {
        let directory = trial.pick(&DIRECTORIES);
        let name = trial.pick(&NAMES);
        let place = if trial.rng.u8(..5) == 0 { name.into() } else { format!("{directory}/{name}") };
        let file = trial.rng.choice(view.keys()).unwrap_or(&place).clone();
        let parent = file.rsplit_once('/').map_or("e", |(parent, _)| parent).to_owned();
        let (script, paths) = match trial.rng.u8(..12) {
            0..=2 => (format!("put {place} w{step}"), vec![place]),
            3 | 4 => (format!("printf +{step} >> {file}"), vec![file]),
            5 => (format!("sed -i s/$/-{step}/ {file}"), vec![file]),
            6 => (format!("rm {file}"), vec![file]),
            7 => (format!("mv -T {file} {place}"), vec![file, place]),
            8 => (format!("mv -T {parent} {directory}"), vec![parent, directory.into()]),
            9 if trial.rng.bool() => (format!("rm -r {parent}"), vec![parent]),
            9 => (format!("rm -rf {parent}; put {parent}/{name} r{step}"), vec![parent]),
            _ => (format!("dd if=/dev/null of={file} conv=nocreat,notrunc status=none"), vec![]),
        };
        Self { script, paths }
    }

    /// An edit may fail, as when it would move a directory onto one that is not empty.
    fn make(&self, place: &impl Place) {
        place.edit(&format!("{{ {}; }} || true", self.script));
    }
}

/// What a session has been through. A fork starts with its parent's.
#[derive(Clone, Default)]
struct History {
    /// The files that it began with, and those that it had before it when it edited them.
    seen: BTreeSet<(String, String)>,
    /// Where it has edited since its last commit.
    touched: Vec<String>,
    /// Where others have written to the workspace since it began.
    foreign: Vec<String>,
    /// Whether the host is among those.
    has_host_edits: bool,
}

impl History {
    fn may_conflict(&self) -> bool {
        self.touched.iter().any(|path| is_within(path, &self.foreign))
            || self.foreign.iter().any(|path| is_within(path, &self.touched))
    }

    /// Whether a rollback or fork was refused, which only the host's edits can justify.
    #[track_caller]
    fn excuses(&self, reply: &Reply) -> bool {
        if reply.status < 300 {
            return false;
        }
        assert!(self.has_host_edits && reply.status == 409 && reply.json()["code"] == "STALE", "{reply:?}");
        true
    }
}

struct Rival {
    name: String,
    session: Session,
    history: History,
    /// What it showed when last read; none since a commit of its own.
    view: Option<Files>,
    as_created: Option<Files>,
    checkpoints: Vec<(String, Files)>,
    process: Option<Gate>,
    /// Whether another has committed while it had a process.
    may_be_blocked: bool,
}

impl Rival {
    fn new(name: String, session: Session, history: History, view: Files) -> Self {
        let as_created = Some(view.clone());
        let view = Some(view);
        Self {
            name,
            session,
            history,
            view,
            as_created,
            checkpoints: vec![],
            process: None,
            may_be_blocked: false,
        }
    }

    /// Reads the session, which nobody's commit may have changed.
    #[track_caller]
    fn look(&mut self) -> Files {
        let now = files(&self.session);
        if let Some(before) = self.view.replace(now.clone()).filter(|_| !self.history.has_host_edits) {
            assert_eq!(now, before, "the view of {}", self.name);
        }
        now
    }

    fn edit(&mut self, trial: &mut Trial, step: usize) {
        let before = self.look();
        let edit = Edit::random(trial, &before, step);
        trial.note(format!("{}: {}", self.name, edit.script));
        edit.make(&self.session);
        let after = files(&self.session);
        let met = before.into_iter().chain(after.clone()).filter(|(path, _)| is_within(path, &edit.paths));
        self.history.seen.extend(met);
        self.history.touched.extend(edit.paths);
        self.view = Some(after);
    }

    fn checkpoint(&mut self, trial: &mut Trial) {
        trial.note(format!("{}: checkpoint {}", self.name, self.checkpoints.len()));
        let mut view = self.look();
        let id = self.session.checkpoint();
        if self.history.has_host_edits {
            // The session may have cached what the host has since replaced. A new mount has not.
            let Some(fork) = self.try_fork(&id) else { return };
            view = files(&fork);
            fork.end();
        }
        self.checkpoints.push((id, view));
    }

    fn try_fork(&self, checkpoint: &str) -> Option<Session> {
        let reply = self.session.post("/fork", json!({"checkpoint_id": checkpoint}));
        if self.history.excuses(&reply) {
            return None;
        }
        Some(self.session.attach(text(&reply.json()["sessions"][0]["session_id"])))
    }

    fn fork(&self, trial: &mut Trial, name: String) -> Option<Self> {
        let index = trial.rng.choice(0..self.checkpoints.len())?;
        trial.note(format!("{}: fork checkpoint {index} as {name}", self.name));
        let (id, expected) = &self.checkpoints[index];
        let fork = self.try_fork(id)?;
        assert_eq!(&files(&fork), expected, "the fork");
        Some(Self::new(name, fork, self.history.clone(), expected.clone()))
    }

    /// False if it was refused.
    fn roll_back(&mut self, trial: &mut Trial) -> bool {
        let index = trial.rng.usize(..=self.checkpoints.len());
        let chosen = self.checkpoints.get(index);
        trial.note(format!("{}: rollback to {:?}", self.name, chosen.map(|_| index)));
        let reply = self.session.post("/rollback", json!({"checkpoint_id": chosen.map(|(id, _)| id)}));
        if self.history.excuses(&reply) {
            return false;
        }
        let now = files(&self.session);
        if let Some(expected) = chosen.map(|(_, view)| view).or(self.as_created.as_ref()) {
            assert_eq!(&now, expected, "the view after the rollback");
        }
        self.view = Some(now);
        self.process.take().into_iter().for_each(Gate::assert_killed);
        self.may_be_blocked = false;
        true
    }

    /// Commits with the default strategy, and returns where it may have written; none if it was refused.
    fn commit(&mut self, trial: &mut Trial, workspace: &PathBuf) -> Option<Vec<String>> {
        let reset = trial.rng.bool();
        trial.note(format!("{}: commit with reset {reset}", self.name));
        let (before, untouched) = (files(workspace), snapshot(workspace));
        let reply = self.session.post("/commit", json!({"reset_upper_after": reset}));
        let may_conflict = self.history.may_conflict();
        if reply.status != 200 {
            trial.note(format!("  {}", reply.text()));
            assert!(
                reply.status == 409 && may_conflict,
                "nobody else wrote where the session did: {reply:?}"
            );
            assert_eq!(snapshot(workspace), untouched, "a refused commit wrote");
            return None;
        }

        let after = files(workspace);
        let touched = std::mem::take(&mut self.history.touched);
        for (path, content) in before.iter().filter(|(path, content)| after.get(*path) != Some(content)) {
            let was_seen = self.history.seen.contains(&(path.clone(), content.clone()));
            assert!(was_seen, "the commit destroyed {content:?} at {path}, which its session never saw");
        }
        for path in before.keys().chain(after.keys()).filter(|path| !is_within(path, &touched)) {
            assert_eq!(after.get(path), before.get(path), "{path}, which the session never changed");
        }
        if let Some(view) = self.view.take().filter(|_| !may_conflict) {
            for path in view.keys().chain(after.keys()).filter(|path| is_within(path, &touched)) {
                assert_eq!(after.get(path), view.get(path), "{path} as committed");
            }
        }
        self.session.assert_unchanged();
        self.history.seen.extend(after.into_iter().filter(|(path, _)| is_within(path, &touched)));
        self.as_created = None;
        let kept = self.session.checkpoints();
        self.checkpoints.retain(|(id, _)| kept.contains(id));
        Some(touched)
    }
}

struct Contest<'a> {
    gateway: &'a Gateway,
    workspace: PathBuf,
    rivals: Vec<Rival>,
}

impl Contest<'_> {
    fn step(&mut self, trial: &mut Trial, step: usize) {
        let name = format!("s{step}");
        if self.rivals.len() < SESSIONS {
            trial.note(format!("{name}: create"));
            let view = files(&self.workspace);
            let history = History { seen: view.clone().into_iter().collect(), ..History::default() };
            let session = self.gateway.session_over(&self.workspace, trial.create_fields());
            self.rivals.push(Rival::new(name, session, history, view));
            return;
        }
        // A third of the cases have no host, so that nothing excuses a refusal.
        if !trial.seed.is_multiple_of(3) && trial.rng.u8(..8) == 0 {
            return self.edit_on_host(trial, step);
        }
        let mut rival = self.rivals.swap_remove(trial.rng.usize(..self.rivals.len()));
        if self.act(trial, &mut rival, step) {
            self.rivals.push(rival);
        } else {
            trial.note(format!("{}: delete", rival.name));
            rival.session.end();
        }
    }

    /// Has a session, which is out of the list meanwhile, take a step. False if it is to end.
    fn act(&mut self, trial: &mut Trial, rival: &mut Rival, step: usize) -> bool {
        match trial.rng.u8(..20) {
            0..=3 => {
                let Some(written) = rival.commit(trial, &self.workspace) else {
                    return trial.rng.u8(..4) == 0;
                };
                for other in &mut self.rivals {
                    other.history.foreign.extend(written.clone());
                    other.may_be_blocked |= other.process.is_some();
                }
            }
            _ if rival.may_be_blocked => return rival.roll_back(trial),
            4..=6 => rival.checkpoint(trial),
            7 | 8 => return rival.roll_back(trial) || trial.rng.bool(),
            9 | 10 => {
                self.rivals.extend(rival.fork(trial, format!("s{step}")));
                return self.rivals.len() <= SESSIONS;
            }
            11 if rival.process.is_none() => {
                trial.note(format!("{}: start a process that holds the mount", rival.name));
                rival.process = Some(Gate::process(&rival.session, ":"));
            }
            _ => rival.edit(trial, step),
        }
        true
    }

    fn edit_on_host(&mut self, trial: &mut Trial, step: usize) {
        let edit = Edit::random(trial, &files(&self.workspace), step);
        trial.note(format!("host: {}", edit.script));
        edit.make(&self.workspace);
        for rival in &mut self.rivals {
            rival.history.foreign.extend(edit.paths.clone());
            rival.history.has_host_edits |= !edit.paths.is_empty();
        }
    }
}

#[test]
fn no_commit_destroys_unseen_work_and_no_checkpoint_changes() {
    for_each_seed(6, |gateway, trial| {
        let mut contest =
            Contest { gateway, workspace: workspace_with(gateway, ORIGINAL), rivals: Vec::new() };
        for step in 0..STEPS {
            contest.step(trial, step);
        }
    });
}
