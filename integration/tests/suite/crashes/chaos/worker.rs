//! One client of the chaos test, with a model of what its session must hold.
//!
//! A client harms only its own session and the gateway. So any other failure that it sees is a bystander's.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use isoexec_integration::process::{self, Signal};
use isoexec_integration::{
    API, Client, Gateway, Multipart, Reply, Session, TOKEN, Value, eventually, host, json, merged, text,
    write_file,
};

use super::calls::{answer, durable_run, purge, state};
use crate::fixtures::{await_exit, persisted};

/// Prints every line of every file as `./name:line`.
const LIST_LINES: &str = "grep -r '' .";

/// The sorted output of [`LIST_LINES`].
type Lines = Vec<String>;

#[derive(Clone, Copy, Debug)]
enum Operation {
    Append,
    Upload,
    Remove,
    Checkpoint,
    Rollback,
    Fork,
    Commit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Shell,
    Supervisor,
    Gateway,
}

#[derive(Clone)]
struct Model {
    lines: Lines,
    /// The value of `$LAST`, unless a kill has left it uncertain.
    variable: Option<u64>,
}

pub struct Worker<'a> {
    gateway: &'a Mutex<Gateway>,
    random: Rng,
    workspace: PathBuf,
    session: Session,
    model: Model,
    checkpoints: Vec<(Value, Model)>,
    /// Printed on failure.
    history: Vec<String>,
}

impl<'a> Worker<'a> {
    pub fn new(gateway: &'a Mutex<Gateway>, seed: u64) -> Self {
        let (address, workspace) = gateway.lock().map(|it| (it.address(), it.workspace())).unwrap();
        write_file(workspace.join("first"), "line\n");
        let session = create(&Client::new(address, Some(TOKEN)), &workspace);
        let model = Model { lines: sorted(&host::sh(&workspace, LIST_LINES)), variable: None };
        let history = vec![format!("client seed {seed}")];
        Self {
            gateway,
            random: Rng::with_seed(seed),
            workspace,
            session,
            model,
            checkpoints: vec![],
            history,
        }
    }

    pub fn work(mut self, steps: u64) {
        use Operation::{Append, Checkpoint, Commit, Fork, Remove, Rollback, Upload};
        for step in 0..steps {
            let operations = [Append, Append, Append, Upload, Remove, Checkpoint, Rollback, Fork, Commit];
            let operation = self.random.choice(operations).unwrap();
            let victims =
                [Victim::Shell, Victim::Shell, Victim::Supervisor, Victim::Supervisor, Victim::Gateway];
            let victim = self.random.choice(victims).filter(|_| self.random.u8(..4) == 0);
            self.history.push(format!("{step}: {operation:?} on {}, killing {victim:?}", self.session.id));
            self.step(step, operation, victim);
        }
    }

    fn step(&mut self, step: u64, operation: Operation, victim: Option<Victim>) {
        let before = self.model.lines.clone();
        let target = victim.and_then(|victim| self.process_of(victim));
        let delay = Duration::from_micros(self.random.u64(..3000));
        let (gateway, original) = (self.gateway, self.session.clone());
        let outcome = thread::scope(|scope| {
            scope.spawn(move || {
                thread::sleep(delay);
                if let Some(pid) = target {
                    process::signal(pid, Signal::KILL);
                    await_exit(&[pid]);
                } else if victim == Some(Victim::Gateway) {
                    gateway.lock().unwrap().restart();
                }
            });
            self.perform(step, operation)
        });

        // An operation that was not acknowledged may or may not have happened.
        let mut allowed = vec![self.model.lines.clone()];
        if let Err(failure) = outcome {
            assert!(target.is_some(), "a bystander failed: {failure}");
            self.history.push(format!("  failed: {failure}"));
            allowed.push(before);
            if matches!(operation, Operation::Commit) {
                self.checkpoints.clear();
            }
        }
        if target.is_some() {
            self.model.variable = None;
            self.checkpoints.iter_mut().for_each(|(_, model)| model.variable = None);
        }
        let forked = original.id != self.session.id;
        if forked {
            purge(&original);
        }
        let found =
            if victim == Some(Victim::Supervisor) && !forked { self.salvage() } else { self.observe() };
        assert!(allowed.contains(&found), "found {found:?}, expected one of {allowed:?}");
        self.model.lines = found;
    }

    fn process_of(&self, victim: Victim) -> Option<u32> {
        let supervisor = || serde_json::from_value(state(&self.session)["supervisor_pid"].take()).unwrap();
        let is_shell = |pid: &u32| process::status_field(*pid, "Name").is_some_and(|name| name == "bash");
        match victim {
            Victim::Supervisor => Some(supervisor()),
            Victim::Shell => process::descendants(supervisor()).into_iter().find(is_shell),
            Victim::Gateway => None,
        }
    }

    /// Changes the model as the operation should, then asks for it.
    fn perform(&mut self, step: u64, operation: Operation) -> Result<(), String> {
        let name = format!("file-{}", self.random.u8(..6));
        let pick = self.random.usize(..);
        match operation {
            Operation::Append => {
                self.add_line(&name, step);
                self.model.variable = Some(step);
                durable_run(&self.session, &format!("echo {step} >> {name}; LAST={step}"))?;
            }
            Operation::Upload => {
                self.remove_file(&name);
                self.add_line(&name, step);
                let form = Multipart::default().file(json!({"path": name}), format!("{step}\n"));
                successful(answer(|| self.session.request("POST", "/files/upload").multipart(&form)))?;
            }
            Operation::Remove => {
                self.remove_file(&name);
                durable_run(&self.session, &format!("rm -f {name}"))?;
            }
            Operation::Checkpoint => {
                let id = self.post("/checkpoints", json!({}))?.json()["checkpoint_id"].take();
                self.checkpoints.push((id, self.model.clone()));
            }
            Operation::Rollback if self.checkpoints.is_empty() => {}
            Operation::Rollback => {
                let (id, model) = self.checkpoints[pick % self.checkpoints.len()].clone();
                self.model = model;
                self.post("/rollback", json!({"checkpoint_id": id}))?;
            }
            Operation::Fork => {
                let forks = self.post("/fork", json!({}))?.json();
                self.session = self.session.attach(text(&forks["sessions"][0]["session_id"]));
                self.checkpoints.clear();
            }
            Operation::Commit => {
                self.post("/commit", json!({"reset_upper_after": pick.is_multiple_of(2)}))?;
                self.checkpoints.clear();
                assert_eq!(sorted(&host::sh(&self.workspace, LIST_LINES)), self.model.lines, "the commit");
            }
        }
        Ok(())
    }

    fn add_line(&mut self, name: &str, step: u64) {
        self.model.lines.push(format!("./{name}:{step}"));
        self.model.lines.sort();
    }

    fn remove_file(&mut self, name: &str) {
        self.model.lines.retain(|line| !line.starts_with(&format!("./{name}:")));
    }

    /// What the live session holds.
    fn observe(&self) -> Lines {
        let output = durable_run(&self.session, &format!("echo $LAST; {LIST_LINES}"))
            .expect("the session works")
            .stdout;
        let (variable, lines) = output.split_once('\n').unwrap();
        if let Some(expected) = self.model.variable {
            assert_eq!(variable, expected.to_string(), "the shell's state");
        }
        sorted(lines)
    }

    /// Commits what a dead session left, goes on in a new one, and returns what the workspace holds.
    fn salvage(&mut self) -> Lines {
        eventually("the session is dead", || state(&self.session)["status"] == "dead");
        self.post("/commit", json!({})).expect("a dead session commits");
        purge(&self.session);
        self.session = create(&self.session, &self.workspace);
        self.checkpoints.clear();
        sorted(&host::sh(&self.workspace, LIST_LINES))
    }

    fn post(&self, path: &str, body: Value) -> Result<Reply, String> {
        successful(answer(|| self.session.request("POST", path).json(&body)))
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let recent = &self.history[1..][self.history.len().saturating_sub(16)..];
            eprintln!("-- last steps of {}\n{}", self.history[0], recent.join("\n"));
        }
    }
}

fn successful(reply: Reply) -> Result<Reply, String> {
    if reply.status < 300 { Ok(reply) } else { Err(format!("{reply:?}")) }
}

fn create(client: &Client, workspace: &Path) -> Session {
    let body = merged(persisted(), json!({"workspace": {"path": workspace}}));
    let created = answer(|| client.at(API).request("POST", "/session").json(&body));
    client.attach(text(&created.expect(201).json()["session_id"]))
}

fn sorted(output: &str) -> Lines {
    let mut lines: Lines = output.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}
