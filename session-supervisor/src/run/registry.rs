//! The runs that a session remembers. Every part of it is bounded.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use isoexec_protocol::{Context, Kind, Result, RunSpec, RunStatus, Uuid};
use sha2::{Digest, Sha256};

use super::record::{Output, Run};
use super::spool::{Keep, Shelf, Spool};
use crate::layers::LayerStore;

const MAX_QUEUED: usize = 256;
const MAX_BACKGROUND: usize = 64;
const MAX_FRESH: usize = 64;
/// Finished runs that someone may come back for, and others.
const MAX_KEPT: usize = 10_000;
const MAX_PLAIN: usize = 100;
const MAX_KEPT_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Registry {
    by_id: HashMap<Uuid, Rc<Run>>,
    /// Oldest first, like the rest.
    unfinished: Vec<Rc<Run>>,
    plain: VecDeque<Rc<Run>>,
    kept: VecDeque<Rc<Run>>,
    /// How many at the front of `kept` have lost their output, and how much the others have.
    emptied: usize,
    kept_bytes: u64,
    /// Where spools lie; made for the first.
    spools: Option<Rc<Shelf>>,
    pub total: u64,
    pub cpu_ms: u64,
}

/// The bound that an unfinished run counts against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Shell,
    Fresh,
    Background,
}

impl Lane {
    pub fn of(spec: &RunSpec) -> Self {
        match spec {
            RunSpec { background: true, .. } => Self::Background,
            _ if spec.is_job() => Self::Fresh,
            _ => Self::Shell,
        }
    }
}

pub enum Admission {
    New(Rc<Run>),
    /// The same request came before.
    Known(Rc<Run>),
}

impl Registry {
    pub fn get(&self, id: Uuid) -> Result<Rc<Run>> {
        self.by_id
            .get(&id)
            .cloned()
            .ok_or_else(|| Kind::NoSession.because(format!("no run {id} in this session")))
    }

    pub fn unfinished(&self) -> &[Rc<Run>] {
        &self.unfinished
    }

    /// Whether a run has the main shell, or waits for it.
    pub fn is_shell_wanted(&self) -> bool {
        self.unfinished.iter().any(|run| run.lane == Lane::Shell)
    }

    pub fn list(&self) -> Vec<RunStatus> {
        let mut all: Vec<_> = self.by_id.values().collect();
        all.sort_by_key(|run| run.admitted_at);
        all.into_iter().map(|run| run.status()).collect()
    }

    pub fn admit(&mut self, spec: &RunSpec, store: &LayerStore) -> Result<Admission> {
        let fingerprint = match spec.durable {
            true => Some(Sha256::digest(isoexec_protocol::encode(spec)?).into()),
            false => None,
        };
        if let Some(known) = self.by_id.get(&spec.id) {
            return match known.fingerprint == fingerprint {
                true => Ok(Admission::Known(known.clone())),
                false => {
                    Err(Kind::Conflict.because(format!("run_id {} was used for another request", spec.id)))
                }
            };
        }
        let lane = Lane::of(spec);
        let (most, what) = match lane {
            Lane::Shell => (MAX_QUEUED, "queued"),
            Lane::Fresh => (MAX_FRESH, "fresh"),
            Lane::Background => (MAX_BACKGROUND, "background"),
        };
        // The run that has the shell is not in the queue.
        let running = usize::from(lane == Lane::Shell);
        if self.unfinished.iter().filter(|run| run.lane == lane).count() >= most + running {
            return Err(
                Kind::TooMany.because(format!("a session may have {most} {what} runs; wait for one to end"))
            );
        }
        let output = match spec {
            RunSpec { background: true, .. } => {
                Output::Log(Spool::new(Some(self.shelf(store)?), spec.id, Keep::BothEnds))
            }
            // Its client gets the output even if the disk is too full for a shelf.
            RunSpec { durable: true, .. } => {
                Output::Events(Spool::new(self.shelf(store).ok(), spec.id, Keep::Tail))
            }
            _ => Output::Passing(VecDeque::new()),
        };
        let run = Rc::new(Run::new(spec, fingerprint, output));
        self.by_id.insert(spec.id, run.clone());
        self.unfinished.push(run.clone());
        Ok(Admission::New(run))
    }

    fn shelf(&mut self, store: &LayerStore) -> Result<Rc<Shelf>> {
        if let Some(shelf) = &self.spools {
            return Ok(shelf.clone());
        }
        let layer = store.new_layer(store.roomiest_pool()).cannot("make a place for output")?;
        Ok(self.spools.insert(Rc::new(Shelf::new(layer))).clone())
    }

    /// Forgets a run that never started, so that its id may be tried again.
    pub fn withdraw(&mut self, run: &Rc<Run>) {
        self.unfinished.retain(|other| !Rc::ptr_eq(other, run));
        self.by_id.remove(&run.status().id);
    }

    /// Files a finished run, and makes room for it.
    pub fn retire(&mut self, run: &Rc<Run>, cpu_ms: u64) {
        self.unfinished.retain(|other| !Rc::ptr_eq(other, run));
        self.total += 1;
        self.cpu_ms += cpu_ms;
        match run.kept_bytes() {
            Some(bytes) => {
                self.kept_bytes += bytes;
                self.kept.push_back(run.clone());
            }
            None => self.plain.push_back(run.clone()),
        }
        while self.kept_bytes > MAX_KEPT_BYTES || (self.kept.len() > MAX_KEPT && self.emptied == 0) {
            let oldest = &self.kept[self.emptied];
            self.kept_bytes -= oldest.kept_bytes().unwrap_or(0);
            oldest.forget_output();
            self.emptied += 1;
        }
        let forgotten = if self.kept.len() > MAX_KEPT {
            self.emptied -= 1;
            self.kept.pop_front()
        } else {
            (self.plain.len() > MAX_PLAIN).then(|| self.plain.pop_front()).flatten()
        };
        if let Some(run) = forgotten {
            self.by_id.remove(&run.status().id);
        }
    }
}
