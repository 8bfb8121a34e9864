//! The supervisor's log, which `isoexec logs` shows.
//!
//! *Events* are what the session did, and *refusals* what its network kept it from. *Failures* are those that no
//! request is told of, such as a layer that cannot be removed. Each kind is kept apart, so that a busy session does
//! not push the others out. Many failures come as the session ends, when no one can ask any more, so they also go to
//! a file that the gateway moves into its own log.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use isoexec_protocol::Time;

/// Of each kind, and in the file.
const MAX_LINES: usize = 100;

pub type Lines = Vec<(Time, String)>;

struct Log {
    events: VecDeque<(Time, String)>,
    /// Each text once, with how often it came, and when last.
    refusals: VecDeque<(Time, (String, u64))>,
    failures: VecDeque<(Time, String)>,
    file: Option<PathBuf>,
}

static LOG: Mutex<Log> = Mutex::new(Log {
    events: VecDeque::new(),
    refusals: VecDeque::new(),
    failures: VecDeque::new(),
    file: None,
});

fn log() -> MutexGuard<'static, Log> {
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has the first failures written to `file` too. It is made only if there is one.
pub fn copy_failures_to(file: PathBuf) {
    log().file = Some(file);
}

pub fn event(text: String) {
    push(&mut log().events, text);
}

pub fn refusal(text: String) {
    let refusals = &mut log().refusals;
    let known = refusals.iter().position(|(_, (known, _))| *known == text);
    let earlier = known.and_then(|place| refusals.remove(place)).map_or(0, |(_, (_, count))| count);
    push(refusals, (text, earlier + 1));
}

pub fn failure(text: String) {
    let mut log = log();
    if let Some(path) = log.file.as_ref().filter(|_| log.failures.len() < MAX_LINES) {
        let line = format!("{}\n", text.replace('\n', " "));
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        // With no room or no right to write the file, the line is still kept in memory.
        let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
    }
    push(&mut log.failures, text);
}

fn push<T>(lines: &mut VecDeque<(Time, T)>, line: T) {
    if lines.len() == MAX_LINES {
        lines.pop_front();
    }
    lines.push_back((Time::now(), line));
}

/// With the refusals among them.
pub fn events() -> Lines {
    let log = log();
    let refusals = log.refusals.iter().map(|(at, (text, count))| match count {
        1 => (*at, text.clone()),
        _ => (*at, format!("{text} ({count} times)")),
    });
    let mut lines: Lines = log.events.iter().cloned().chain(refusals).collect();
    lines.sort_by_key(|(at, _)| *at);
    lines
}

pub fn failures() -> Lines {
    log().failures.iter().cloned().collect()
}

/// For a step whose failure stops nothing, and has no caller to be returned to.
pub trait OrLog {
    /// Logs "cannot `step`: cause" on failure.
    fn or_log(self, step: impl Display);
}

impl<T, E: Display> OrLog for Result<T, E> {
    fn or_log(self, step: impl Display) {
        if let Err(cause) = self {
            failure(format!("cannot {step}: {cause}"));
        }
    }
}
