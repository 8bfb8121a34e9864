//! One of a run's streams, on its way from the pipe to the record.

use isoexec_protocol::{RunSpec, Stream};

use super::Run;
use super::lines::Lines;
use super::tap::Tap;

pub struct Outlet<'a> {
    run: &'a Run,
    stream: Stream,
    /// Gives what need not be held back any longer.
    next_event: fn(&mut Lines) -> Option<Vec<u8>>,
    pub tap: Tap,
    lines: Lines,
}

impl<'a> Outlet<'a> {
    pub fn new(run: &'a Run, spec: &RunSpec, stream: Stream, tap: Tap) -> Self {
        let next_event = match spec {
            RunSpec { raw: true, .. } | RunSpec { background: true, .. } => Lines::rest,
            RunSpec { tty: Some(_), .. } => Lines::characters,
            _ => Lines::next_event,
        };
        Self { run, stream, next_event, tap, lines: Lines::default() }
    }

    /// Must not be cancelled.
    pub async fn pump(&mut self) {
        let held = self.lines.buffer.len();
        self.tap.take(&mut self.lines.buffer);
        show(self.run, &self.lines.buffer[held..]).await;
        while let Some(event) = (self.next_event)(&mut self.lines) {
            self.run.push_output(self.stream, event);
        }
    }

    /// Passes on all that the run wrote, whether or not its reader has room: it is at most a pipe's worth.
    pub async fn close(mut self, is_coming: impl Fn() -> bool) -> Option<Tap> {
        self.pump().await;
        let held = self.lines.buffer.len();
        let tap = self.tap.finish(&mut self.lines.buffer, is_coming).await;
        show(self.run, &self.lines.buffer[held..]).await;
        while let Some(event) = self.lines.next_event().or_else(|| self.lines.rest()) {
            self.run.push_output(self.stream, event);
        }
        tap
    }
}

/// The screen comes first, so that whoever has read some output finds it there.
async fn show(run: &Run, bytes: &[u8]) {
    if let Some(terminal) = &run.terminal {
        Box::pin(terminal.show(bytes)).await;
    }
}
