//! One run, as the task that carries it out and the connections that watch it share it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use isoexec_protocol::{
    AsyncChannel, ChannelError, Context, FIRST_EVENT_ID, Outcome, Reason, Reply, Result, RunEvent, RunSpec,
    RunState, RunStatus, Stream, Time,
};
use tokio::sync::Notify;

use super::cap::OutputCap;
use super::input::Input;
use super::registry::Lane;
use super::spool::Spool;
use super::terminal::Terminal;
use crate::init::messages::Exit;

/// How far a durable run may get ahead of its reader.
const MAX_LEAD_BYTES: u64 = 1 << 20;
/// Each is a sentence or two, and a run has at most a few kinds.
const MAX_WARNINGS: usize = 16;
/// An event in a spool: its id, whether it is stderr, and the length of what follows.
const EVENT_HEADER_BYTES: usize = 8 + 1 + 4;

pub enum Output {
    /// Events on their way to the one connection that may have them.
    Passing(VecDeque<(u64, Stream, Bytes)>),
    /// That connection has gone.
    Nowhere,
    /// A durable run's events.
    Events(Spool),
    /// A background run's bytes.
    Log(Spool),
}

pub struct Run {
    status: Cell<RunStatus>,
    pub lane: Lane,
    pub admitted_at: Time,
    /// A digest of the request, for a run whose id the caller chose.
    pub fingerprint: Option<[u8; 32]>,
    pub output: RefCell<Output>,
    cap: Cell<OutputCap>,
    next_id: Cell<u64>,
    /// The readers' offsets. Only the latest holds the run back, since an earlier one may be a connection that died
    /// unnoticed.
    readers: RefCell<Vec<Rc<Cell<u64>>>>,
    /// A signal that is yet to be sent, and why the run was first told to stop.
    signal: Cell<Option<i32>>,
    pub stopped_for: Cell<Option<Reason>>,
    pub input: Input,
    pub terminal: Option<Terminal>,
    warnings: RefCell<Vec<String>>,
    changed: Notify,
}

impl Run {
    pub fn new(spec: &RunSpec, fingerprint: Option<[u8; 32]>, output: Output) -> Self {
        let RunSpec { id, background, raw, .. } = *spec;
        let status = RunStatus {
            id,
            background,
            raw,
            started_at: Time::now(),
            state: RunState::Queued,
            log_truncated: false,
            truncated: false,
        };
        Self {
            status: Cell::new(status),
            lane: Lane::of(spec),
            admitted_at: status.started_at,
            fingerprint,
            output: RefCell::new(output),
            cap: Cell::new(OutputCap::new(spec.max_output_bytes, !raw)),
            next_id: Cell::new(FIRST_EVENT_ID + 1),
            readers: RefCell::default(),
            signal: Cell::new(None),
            stopped_for: Cell::new(None),
            input: if spec.is_stdin_open() { Input::open() } else { Input::default() },
            terminal: spec.tty.map(Terminal::new),
            warnings: RefCell::default(),
            changed: Notify::new(),
        }
    }

    pub fn status(&self) -> RunStatus {
        let log_truncated = self.with_spool(|spool| spool.kept_bytes() < spool.end).unwrap_or(false);
        RunStatus { log_truncated, truncated: self.cap.get().is_exceeded, ..self.status.get() }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.get().state, RunState::Finished(_))
    }

    pub fn with_spool<T>(&self, action: impl FnOnce(&mut Spool) -> T) -> Option<T> {
        match &mut *self.output.borrow_mut() {
            Output::Events(spool) | Output::Log(spool) => Some(action(spool)),
            Output::Passing(_) | Output::Nowhere => None,
        }
    }

    /// How much of a finished run's output is kept, if it is of a kind that someone may come back for.
    pub fn kept_bytes(&self) -> Option<u64> {
        Some(
            self.with_spool(|spool| spool.kept_bytes())?
                + self.terminal.as_ref().map_or(0, Terminal::kept_bytes),
        )
    }

    pub fn forget_output(&self) {
        self.with_spool(Spool::clear);
        self.terminal.iter().for_each(Terminal::forget_screen);
    }

    /// Resolves once `condition` holds.
    pub async fn until(&self, condition: impl Fn(&Self) -> bool) {
        while !condition(self) {
            self.changed.notified().await;
        }
    }

    pub fn start(&self) {
        self.status.set(RunStatus { started_at: Time::now(), state: RunState::Running, ..self.status.get() });
    }

    /// Adds to what the run's last event tells its caller. Must come before [`Run::finish`].
    pub fn warn(&self, text: String) {
        let mut warnings = self.warnings.borrow_mut();
        if warnings.len() < MAX_WARNINGS && !warnings.contains(&text) {
            warnings.push(text);
        }
    }

    pub fn finish(&self, outcome: Outcome) {
        self.with_spool(Spool::close);
        self.input.end();
        self.terminal.iter().for_each(Terminal::close);
        self.status.set(RunStatus { state: RunState::Finished(outcome), ..self.status.get() });
        self.changed.notify_waiters();
    }

    /// Asks the run's task to send `signal`. SIGKILL overrides any other, and its reason theirs.
    pub fn stop(&self, signal: i32, reason: Reason) {
        if self.signal.get() != Some(libc::SIGKILL) {
            self.signal.set(Some(signal));
            self.stopped_for.set(Some(reason));
            self.changed.notify_waiters();
        }
    }

    /// Has the run killed once `limit` has passed, unless that is zero. Never resolves.
    pub async fn stop_after(&self, limit: Duration) {
        if !limit.is_zero() {
            tokio::time::sleep(limit).await;
            self.stop(libc::SIGKILL, Reason::Timeout);
        }
        std::future::pending().await
    }

    /// The code of a run whose shell ended so.
    pub fn exit_code(&self, exit: Exit) -> u8 {
        if exit.with_init {
            self.stopped_for.set(Some(Reason::SessionEnded));
        }
        exit.code
    }

    /// Waits for a signal to send.
    pub async fn next_signal(&self) -> i32 {
        self.until(|run| run.signal.get().is_some()).await;
        self.signal.take().unwrap_or(libc::SIGKILL)
    }

    /// Whether its reader has kept up.
    pub fn has_room(&self) -> bool {
        match &*self.output.borrow() {
            Output::Passing(queue) => queue.is_empty(),
            Output::Events(spool) => {
                self.readers.borrow().last().is_none_or(|offset| spool.end <= offset.get() + MAX_LEAD_BYTES)
            }
            Output::Nowhere | Output::Log(_) => true,
        }
    }

    /// Passes on what the run wrote, as far as its caller wants it.
    pub fn push_output(&self, stream: Stream, mut bytes: Vec<u8>) {
        let mut cap = self.cap.get();
        bytes.truncate(cap.admit(&bytes));
        self.cap.set(cap);
        if !bytes.is_empty() {
            self.push(stream, bytes);
        }
    }

    pub fn push(&self, stream: Stream, bytes: Vec<u8>) {
        let id = self.next_id.replace(self.next_id.get() + 1);
        match &mut *self.output.borrow_mut() {
            Output::Passing(queue) => queue.push_back((id, stream, bytes.into())),
            Output::Nowhere => {}
            Output::Events(spool) => {
                let is_stderr = u8::from(stream == Stream::Stderr);
                let length = u32::try_from(bytes.len()).unwrap_or(0);
                let event = [&id.to_le_bytes()[..], &[is_stderr], &length.to_le_bytes(), &bytes].concat();
                match self.readers.borrow().last() {
                    Some(offset) => spool.append_for_reader(event, offset.get()),
                    None => spool.append(&event),
                }
            }
            Output::Log(spool) => spool.append(&bytes),
        }
        self.changed.notify_waiters();
    }

    /// Sends the status, then the events after `after` as they come, and returns the last.
    pub async fn follow(&self, client: &AsyncChannel, after: u64) -> Result<Reply> {
        let mut reader = Reader::new(self);
        client.send(&Reply::Run(self.status())).await?;
        let mut wanted = after.max(FIRST_EVENT_ID).saturating_add(1);
        let gap = |from, next: u64| Reply::Event(RunEvent::Gap { from, to: next - 1 });
        loop {
            while let Some((id, stream, bytes)) = reader.next_event().cannot("read the run's output")? {
                if id > wanted {
                    client.send(&gap(wanted, id)).await?;
                }
                if id >= wanted {
                    client.send_announced(&Reply::Event(RunEvent::Output { id, stream }), &bytes).await?;
                    wanted = id + 1;
                }
            }
            let (RunStatus { started_at, state, .. }, next_id) = (self.status.get(), self.next_id.get());
            if let RunState::Finished(outcome) = state {
                if next_id > wanted {
                    client.send(&gap(wanted, next_id)).await?;
                }
                let warnings = self.warnings.borrow().clone();
                let truncated = self.cap.get().is_exceeded;
                return Ok(Reply::Event(RunEvent::Finished {
                    next_id,
                    started_at,
                    outcome,
                    warnings,
                    truncated,
                }));
            }
            tokio::select! {
                () = self.until(|run| run.is_finished() || run.next_id.get() != next_id) => {}
                () = client.closed() => return Err(ChannelError::Closed.into()),
            }
        }
    }
}

/// One connection's place in a run's output.
struct Reader<'a> {
    run: &'a Run,
    /// The spool's offset of `buffer`.
    offset: Rc<Cell<u64>>,
    buffer: Bytes,
}

impl<'a> Reader<'a> {
    fn new(run: &'a Run) -> Self {
        let offset = Rc::<Cell<u64>>::default();
        run.readers.borrow_mut().push(offset.clone());
        Self { run, offset, buffer: Bytes::new() }
    }

    fn next_event(&mut self) -> io::Result<Option<(u64, Stream, Bytes)>> {
        let run = self.run;
        let event = match &mut *run.output.borrow_mut() {
            Output::Passing(queue) => queue.pop_front(),
            Output::Events(spool) => self.next_in(spool)?,
            Output::Nowhere | Output::Log(_) => None,
        };
        run.changed.notify_waiters();
        Ok(event)
    }

    fn next_in(&mut self, spool: &Spool) -> io::Result<Option<(u64, Stream, Bytes)>> {
        loop {
            let mut header = self.buffer.get(..EVENT_HEADER_BYTES).unwrap_or(&[0; EVENT_HEADER_BYTES]);
            let id = header.get_u64_le();
            let is_stderr = header.get_u8() != 0;
            let length = header.get_u32_le() as usize;
            let size = EVENT_HEADER_BYTES + length;
            if self.buffer.len() >= size {
                self.offset.update(|offset| offset + size as u64);
                let stream = if is_stderr { Stream::Stderr } else { Stream::Stdout };
                return Ok(Some((id, stream, self.buffer.split_to(size).slice(EVENT_HEADER_BYTES..))));
            }
            let (offset, bytes) = spool.read(self.offset.get(), size.max(256 << 10) as u64)?;
            self.offset.set(offset);
            self.buffer = bytes.into();
            if self.buffer.is_empty() {
                return Ok(None);
            }
        }
    }
}

impl Drop for Reader<'_> {
    /// A run that is not durable ends with its connection.
    fn drop(&mut self) {
        self.run.readers.borrow_mut().retain(|offset| !Rc::ptr_eq(offset, &self.offset));
        if self.run.readers.borrow().is_empty() {
            self.run.with_spool(|spool| spool.forget_unwritten(u64::MAX));
        }
        self.run.changed.notify_waiters();
        let mut output = self.run.output.borrow_mut();
        if matches!(*output, Output::Passing(_)) {
            *output = Output::Nowhere;
            self.run.stop(libc::SIGKILL, Reason::Interrupted);
        }
    }
}
