//! A run's server-sent events, one at a time or collected.

use std::fmt;
use std::io::{BufRead, BufReader, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::text;

/// One server-sent event.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// The `id:` line; pings have none.
    pub id: Option<u64>,
    /// The `event:` line.
    pub kind: String,
    /// The `data:` line.
    pub data: Value,
}

impl Event {
    /// The output that a `stdout` or `stderr` event carries, as text or raw.
    pub fn output(&self) -> Vec<u8> {
        match self.data["data"].as_str() {
            Some(encoded) => BASE64_STANDARD.decode(encoded).expect("raw output is base64"),
            None => text(&self.data["text"]).into(),
        }
    }
}

/// Events as they arrive; the iterator ends when the stream does or breaks. Dropping it drops the connection.
pub struct EventStream {
    reader: BufReader<Box<dyn Read + Send>>,
    /// What [`until`](Self::until) has passed over, which [`finish`](Self::finish) includes.
    seen: Vec<Event>,
}

impl EventStream {
    pub(crate) fn new(body: impl Read + Send + 'static) -> Self {
        Self { reader: BufReader::with_capacity(1 << 16, Box::new(body)), seen: Vec::new() }
    }

    /// Reads up to the next event that `wanted` accepts.
    #[track_caller]
    pub fn until(&mut self, wanted: impl Fn(&Event) -> bool) -> Event {
        loop {
            let Some(event) = self.next() else { panic!("the stream ended early: {:?}", self.seen) };
            self.seen.push(event.clone());
            if wanted(&event) {
                return event;
            }
        }
    }

    /// Reads up to the next `stdout` event that holds `marker`.
    #[track_caller]
    pub fn until_output(&mut self, marker: &str) -> Event {
        self.until(|event| {
            event.kind == "stdout" && String::from_utf8_lossy(&event.output()).contains(marker)
        })
    }

    /// The run's id, from its `init` event.
    #[track_caller]
    pub fn run_id(&mut self) -> String {
        let is_init = |event: &Event| event.kind == "init";
        let init =
            self.seen.iter().find(|event| is_init(event)).cloned().unwrap_or_else(|| self.until(is_init));
        text(&init.data["text"]).to_owned()
    }

    /// Reads to the end, which must be `execution_complete`.
    #[track_caller]
    pub fn finish(self) -> Run {
        match self.try_finish() {
            Ok(run) => run,
            Err(events) => {
                panic!("the stream did not end with execution_complete: {:.2000}", format!("{events:?}"))
            }
        }
    }

    /// As [`finish`](Self::finish); a stream that broke gives the events that came.
    pub fn try_finish(mut self) -> Result<Run, Vec<Event>> {
        let mut events = std::mem::take(&mut self.seen);
        events.extend(self);
        let Some(last) = events.last().filter(|event| event.kind == "execution_complete") else {
            return Err(events);
        };
        let joined = |kind| String::from_utf8_lossy(&output_of(&events, kind)).into_owned();
        Ok(Run {
            id: text(&last.data["run_id"]).into(),
            stdout: joined("stdout"),
            stderr: joined("stderr"),
            exit_code: last.data["exit_code"].as_i64().expect("an exit code"),
            reason: text(&last.data["reason"]).into(),
            completion: last.data.clone(),
            events,
        })
    }
}

impl Iterator for EventStream {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let mut event = Event::default();
        loop {
            let mut line = String::new();
            self.reader.read_line(&mut line).ok()?;
            match line.strip_suffix('\n')?.split_once(':') {
                Some(("id", id)) => event.id = Some(id.trim().parse().expect("a numeric event id")),
                Some(("event", kind)) => event.kind = kind.trim().into(),
                Some(("data", data)) => event.data = serde_json::from_str(data).expect("JSON in an event"),
                Some(("", _comment)) => {}
                None if line == "\n" && event.data.is_null() => {}
                None if line == "\n" => return Some(event),
                _ => panic!("not a line of server-sent events: {line:.200}"),
            }
        }
    }
}

fn output_of(events: &[Event], kind: &str) -> Vec<u8> {
    events.iter().filter(|event| event.kind == kind).map(Event::output).collect::<Vec<_>>().concat()
}

/// A finished run.
pub struct Run {
    /// The run id.
    pub id: String,
    /// All standard output.
    pub stdout: String,
    /// All standard error.
    pub stderr: String,
    /// The exit code.
    pub exit_code: i64,
    /// Why it ended.
    pub reason: String,
    /// The data of `execution_complete`.
    pub completion: Value,
    /// Every event, pings included.
    pub events: Vec<Event>,
}

impl Run {
    /// The exit code and the reason, to assert both at once.
    pub fn ending(&self) -> (i64, &str) {
        (self.exit_code, &self.reason)
    }

    /// The exact bytes of `stdout` or `stderr`.
    pub fn bytes(&self, kind: &str) -> Vec<u8> {
        output_of(&self.events, kind)
    }

    /// Asserts that the run succeeded and returns its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.ending() == (0, "exited"), "the run failed: {self:?}");
        self.stdout
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { exit_code, reason, stdout, stderr, .. } = self;
        write!(f, "{reason} with {exit_code}\n-- stdout\n{stdout:.4000}\n-- stderr\n{stderr:.4000}")
    }
}
