//! Random trees of edit, checkpoint, rollback, fork, delete and commit.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use isoexec_integration::{Gateway, Session, json};

use super::{Trial, for_each_seed, on_project_image};
use crate::trees::{Calls, Gate, Place, copy_of, layer, workspace_with};

const STEPS: usize = 60;
const MOST_SESSIONS: usize = 5;

/// What a session, or a checkpoint of one, should hold.
struct State {
    plain: PathBuf,
    /// What its diff applies to.
    original: PathBuf,
    /// The last step that wrote to its `/tmp` and its shell, where the model knows.
    step: Option<String>,
}

impl State {
    fn copy(&self, gateway: &Gateway) -> Self {
        Self {
            plain: copy_of(gateway, &self.plain),
            original: self.original.clone(),
            step: self.step.clone(),
        }
    }
}

struct Member {
    name: String,
    session: Session,
    now: State,
    as_created: State,
    checkpoints: Vec<(String, State)>,
    holder: Option<Gate>,
    /// A fork that was made along with it, and only ever takes its diffs.
    sibling: Option<Session>,
    has_committed: bool,
}

impl Member {
    fn new(gateway: &Gateway, name: String, session: Session, state: &State) -> Self {
        let (now, as_created) = (state.copy(gateway), state.copy(gateway));
        Self {
            name,
            session,
            now,
            as_created,
            checkpoints: Vec::new(),
            holder: None,
            sibling: None,
            has_committed: false,
        }
    }

    #[track_caller]
    fn assert_view(&self) {
        self.session.tree().assert_is(&self.now.plain.tree(), &format!("the view of {}", self.name));
        if let Some(step) = &self.now.step {
            let seen = self.session.run("printf %s $step; cat /tmp/step").stdout;
            assert_eq!(seen, step.repeat(2), "the shell and /tmp of {}", self.name);
        }
    }

    #[track_caller]
    fn assert_diff(&self, gateway: &Gateway) {
        self.assert_leads_here(gateway, &self.now.original, &self.session.diff());
    }

    #[track_caller]
    fn assert_leads_here(&self, gateway: &Gateway, original: &Path, diff: &[u8]) {
        let patched = match self.session.state()["image"].is_null() {
            true => layer::applied(gateway, original, diff),
            false => {
                let root = workspace_with(gateway, &format!("cp -a {original:?} project"));
                layer::applied(gateway, &root, diff).join("project")
            }
        };
        patched.tree().assert_is(&self.now.plain.tree(), &format!("the diff of {}", self.name));
    }

    /// Asserts that the diff since `earlier` leads here, and that no file is listed that is still the same.
    #[track_caller]
    fn assert_since(&self, gateway: &Gateway, since: &str, earlier: &State) {
        self.assert_leads_here(gateway, &earlier.plain, &self.session.diff_since(since));
        let (before, now) = (earlier.plain.tree().0, self.now.plain.tree().0);
        for line in self.session.changes_since(since) {
            let path = line.split_once(' ').unwrap().1;
            let path = Path::new(path.strip_prefix("project/").unwrap_or(path));
            // The names of one file are listed together.
            let is_linked = || self.now.plain.join(path).symlink_metadata().unwrap().nlink() > 1;
            let is_same = now.contains_key(path) && before.get(path) == now.get(path);
            assert!(!is_same || is_linked(), "{} lists {line:?} since {since}", self.name);
        }
    }

    #[track_caller]
    fn assert_since_fork(&self, gateway: &Gateway) {
        if !self.has_committed {
            self.assert_since(gateway, "fork", &self.as_created);
        }
        if let Some(sibling) = &self.sibling {
            sibling.apply(&self.session.diff_since("fork")).expect(200);
            sibling.tree().assert_is(&self.now.plain.tree(), &format!("the sibling of {}", self.name));
            sibling.rollback(None);
        }
    }

    fn end(self) {
        self.sibling.iter().chain([&self.session]).for_each(Session::end);
    }

    /// One of its checkpoints or none, by index, noted with the operation that is to use it.
    fn choose_checkpoint(&self, trial: &mut Trial, operation: &str) -> Option<&(String, State)> {
        let index = trial.rng.usize(..=self.checkpoints.len());
        let chosen = self.checkpoints.get(index);
        trial.note(format!("{}: {operation}, checkpoint {:?}", self.name, chosen.map(|_| index)));
        chosen
    }
}

struct Family<'a> {
    gateway: &'a Gateway,
    /// `None` on an image, to which nothing is committed.
    workspace: Option<PathBuf>,
    members: Vec<Member>,
}

impl Family<'_> {
    fn step(&mut self, trial: &mut Trial, step: usize) {
        let (gateway, size) = (self.gateway, self.members.len());
        let index = trial.rng.usize(..size);
        let member = &mut self.members[index];
        let name = member.name.clone();
        match trial.rng.u8(..28) {
            0..=4 => {
                trial.note(format!("{name}: checkpoint {}", member.checkpoints.len()));
                member.checkpoints.push((member.session.checkpoint(), member.now.copy(gateway)));
                member.assert_view();
            }
            5..=7 => {
                let chosen = member.choose_checkpoint(trial, "rollback");
                member.session.rollback(chosen.map(|(id, _)| &**id));
                member.now = chosen.map_or(&member.as_created, |(_, state)| state).copy(gateway);
                member.holder.take().into_iter().for_each(Gate::assert_killed);
                member.assert_view();
            }
            8..=10 if size < MOST_SESSIONS => {
                let chosen = member.choose_checkpoint(trial, &format!("fork as s{step}"));
                let mut forks =
                    member.session.forks(json!({"checkpoint_id": chosen.map(|(id, _)| id), "count": 2}));
                let state = chosen.map_or(&member.now, |(_, state)| state);
                let fork = Member::new(gateway, format!("s{step}"), forks.remove(0), state);
                let fork = Member { sibling: forks.pop(), ..fork };
                fork.assert_view();
                self.members.push(fork);
            }
            11 if size > 1 => {
                trial.note(format!("{name}: diff and delete"));
                member.assert_diff(gateway);
                member.assert_since_fork(gateway);
                self.members.remove(index).end();
            }
            12 if !member.checkpoints.is_empty() => {
                let doomed = trial.rng.usize(..member.checkpoints.len());
                trial.note(format!("{name}: delete checkpoint {doomed}"));
                let (id, _) = member.checkpoints.remove(doomed);
                member.session.delete(&format!("/checkpoints/{id}")).expect(200);
            }
            13 => {
                trial.note(format!("{name}: start a process that holds the mount"));
                member.holder = Some(Gate::process(&member.session, ":"));
            }
            14 => self.commit(trial, index),
            15..=18 => match member.choose_checkpoint(trial, "diff since") {
                Some((id, state)) => member.assert_since(gateway, id, state),
                None => member.assert_since_fork(gateway),
            },
            _ => {
                trial.note(format!("{name}: edit"));
                for _ in 0..trial.rng.usize(1..5) {
                    trial.edit(&member.now.plain, Some(&member.session));
                }
                member.session.sh(&format!("step={step}; printf $step > /tmp/step"));
                member.now.step = Some(step.to_string());
            }
        }
    }

    /// Checks everyone, commits one member, checks that the others read what they had, and deletes them.
    fn commit(&mut self, trial: &mut Trial, index: usize) {
        let reset = trial.rng.bool();
        trial.note(format!(
            "{}: commit with reset {reset}, after every view and diff",
            self.members[index].name
        ));
        for member in &self.members {
            member.assert_view();
            member.assert_diff(self.gateway);
            member.assert_since_fork(self.gateway);
        }
        let Some(workspace) = &self.workspace else { return };
        let mut winner = self.members.remove(index);
        winner.session.commit(json!({"reset_upper_after": reset, "keep_special_bits": true}));
        workspace.tree().assert_is(&winner.now.plain.tree(), "the committed workspace");
        for loser in self.members.drain(..) {
            if loser.holder.is_none() {
                loser.assert_view();
            }
            // A new time alone is no change to a file that the winner has replaced.
            let patched = layer::applied(self.gateway, &loser.now.original, &loser.session.diff());
            patched
                .tree()
                .without_times()
                .assert_is(&loser.now.plain.tree().without_times(), &format!("the diff of {}", loser.name));
            loser.end();
        }
        let committed = copy_of(self.gateway, workspace);
        winner.now.original = committed.clone();
        winner.as_created = State { plain: committed.clone(), original: committed, step: None };
        winner.checkpoints.clear();
        winner.sibling.take().iter().for_each(Session::end);
        winner.has_committed = true;
        winner.assert_view();
        winner.assert_diff(self.gateway);
        self.members.push(winner);
    }
}

/// `original` has the files that `session` starts with.
fn live(gateway: &Gateway, trial: &mut Trial, session: Session, original: &Path, workspace: Option<PathBuf>) {
    let original = copy_of(gateway, original);
    let state = State { plain: original.clone(), original, step: Some(String::new()) };
    let members = vec![Member::new(gateway, "s0".into(), session, &state)];
    let mut family = Family { gateway, workspace, members };
    for step in 1..=STEPS {
        family.step(trial, step);
    }
    family.commit(trial, 0);
}

#[test]
fn every_session_of_a_family_equals_its_plain_copy() {
    for_each_seed(4, |gateway, trial| {
        let workspace = trial.random_workspace(gateway);
        let session = gateway.session_over(&workspace, trial.create_fields());
        live(gateway, trial, session, &workspace, Some(workspace.clone()));
    });
}

#[test]
fn every_session_of_a_family_on_an_image_equals_its_plain_copy() {
    for_each_seed(2, |gateway, trial| {
        let (session, project) = on_project_image(gateway, trial);
        live(gateway, trial, session, &project, None);
    });
}
