//! A session's requests about runs.

use std::rc::Rc;
use std::time::Duration;

use isoexec_protocol::{Context, Kind, Outcome, Reason, Reply, Result, RunRequest, RunSpec, Stream, Uuid};
use tokio::net::unix::pipe::Sender;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{Live, Session};
use crate::client::Client;
use crate::run::{Admission, Output, Run};
use crate::transfer::{CHUNK_BYTES, PATIENCE};

/// What a shell gives for a command that cannot be executed.
const CANNOT_START: u8 = 126;
const MAX_LOG_READ_BYTES: u64 = 16 << 20;

impl Session {
    pub async fn serve_run(self: &Rc<Self>, request: RunRequest, client: &mut Client) -> Result<Reply> {
        let find = |id| self.runs.borrow().get(id);
        match request {
            RunRequest::Start { run: spec, after } => {
                let run = self.start(*spec).await?;
                if run.status().background {
                    Ok(Reply::Run(run.status()))
                } else {
                    self.follow(&run, after, client).await
                }
            }
            RunRequest::Follow { id, after } => match find(id)? {
                run if matches!(*run.output.borrow(), Output::Events(_)) => {
                    self.follow(&run, after, client).await
                }
                _ => Err(Kind::Invalid.because(format!(
                    "run {id} has no events to replay; only a foreground run with a run_id has"
                ))),
            },
            RunRequest::Status(id) => Ok(Reply::Run(find(id)?.status())),
            RunRequest::List => Ok(Reply::Runs(self.runs.borrow().list())),
            RunRequest::Interrupt { id, signal } => {
                let run = find(id)?;
                run.stop(signal, Reason::Interrupted);
                if signal == libc::SIGKILL {
                    let _ = timeout(PATIENCE, run.until(Run::is_finished)).await;
                }
                Ok(Reply::Done)
            }
            RunRequest::Log { id, cursor } => send_log(&*find(id)?, id, cursor, client).await,
            RunRequest::Input { id, close } => receive_input(&*find(id)?, id, close, client).await,
        }
    }

    async fn follow(&self, run: &Run, after: u64, client: &Client) -> Result<Reply> {
        let _busy = self.activity.hold();
        run.follow(client.channel()?, after).await
    }

    async fn start(self: &Rc<Self>, spec: RunSpec) -> Result<Rc<Run>> {
        let admission = self.runs.borrow_mut().admit(&spec, &self.stage)?;
        let run = match admission {
            Admission::New(run) => run,
            Admission::Known(run) => return Ok(run),
        };
        if !spec.background {
            spawn_local(self.clone().foreground(run.clone(), spec));
            return Ok(run);
        }
        let started = async {
            let _access = self.access.read().await;
            run.start();
            self.live()?.runner.start_job(&run, &spec).await
        };
        match started.await {
            Ok(job) => drop(spawn_local(self.clone().background(run.clone(), spec, job))),
            Err(failure) => {
                run.finish(Outcome::killed(Reason::SessionEnded));
                self.runs.borrow_mut().withdraw(&run);
                return Err(failure);
            }
        }
        Ok(run)
    }

    async fn foreground(self: Rc<Self>, run: Rc<Run>, spec: RunSpec) {
        let _busy = self.activity.hold();
        let dropped =
            || self.finish(&run, Outcome::killed(run.stopped_for.get().unwrap_or(Reason::SessionEnded)));
        let Some(Live { runner, .. }) = &self.live else { return dropped() };
        let (_turn, mut main) = tokio::select! {
            biased;
            _ = run.next_signal() => return dropped(),
            turn = async { (self.turn.lock().await, runner.main.lock().await) } => turn,
        };
        if self.ending.get().is_some() {
            return dropped();
        }
        run.start();
        let limit = Duration::from_secs(spec.timeout_seconds.unwrap_or(self.spec.run_timeout_seconds));
        let outcome = runner.execute(&mut main, &run, &spec, limit).await.unwrap_or_else(|failure| {
            run.push(Stream::Stderr, format!("isoexec: {failure}\n").into_bytes());
            Outcome { exit_code: CANNOT_START, ..Outcome::killed(Reason::Exited) }
        });
        let settling = runner.settling.lock().await;
        self.finish(&run, self.judged(outcome).await);
        // The caller hears first.
        tokio::task::yield_now().await;
        runner.settle(&mut main, &spec).await;
        drop(settling);
        if self.ending.get().is_none() {
            runner.revive(&mut main).await;
        }
    }

    async fn background(self: Rc<Self>, run: Rc<Run>, spec: RunSpec, job: crate::run::Job) {
        let _busy = self.activity.hold();
        let Some(Live { runner, .. }) = &self.live else { return };
        let feed = async {
            let mut input = run.input.lock().await;
            if let (Some(pipe), Some(stdin)) = (&*input, &spec.stdin) {
                // A run need not read its input.
                let _ = write_all(pipe, stdin).await;
            }
            input.take_if(|_| !spec.stdin_open);
            drop(input);
            std::future::pending().await
        };
        let outcome = tokio::select! {
            biased;
            never = feed => never,
            outcome = runner.watch_job(&run, job) => outcome,
        };
        self.finish(&run, self.judged(outcome).await);
        run.input.lock().await.take();
    }

    /// The outcome in the light of what has become of the session.
    async fn judged(&self, outcome: Outcome) -> Outcome {
        self.enforce_after_run().await;
        if outcome.reason == Reason::SessionEnded {
            self.mourn_sandbox().await;
        }
        match self.ending.get() {
            Some(reason) => Outcome { reason, exit_code: Outcome::KILLED, ..outcome },
            _ => outcome,
        }
    }

    fn finish(&self, run: &Rc<Run>, outcome: Outcome) {
        run.finish(outcome);
        self.activity.run_ended(outcome.finished_at);
        self.runs.borrow_mut().retire(run, outcome.usage.cpu_ms);
        let Outcome { exit_code, reason, usage, .. } = outcome;
        self.note(format!(
            "run {}: {} with code {exit_code} after {} ms",
            run.status().id,
            reason.name(),
            usage.wall_ms
        ));
    }
}

async fn send_log(run: &Run, id: Uuid, cursor: u64, client: &Client) -> Result<Reply> {
    if !run.status().background {
        return Err(Kind::Invalid.because(format!("run {id} has no log; only a background run has")));
    }
    let span = run.with_spool(|spool| spool.span(cursor)).unwrap_or(cursor..cursor);
    let (channel, end) = (client.channel()?, span.end.min(span.start.saturating_add(MAX_LOG_READ_BYTES)));
    channel.send(&Reply::Log { next_cursor: end, skipped: span.start - cursor }).await?;
    let mut offset = span.start;
    while offset < end {
        let read =
            run.with_spool(|spool| spool.read(offset, (end - offset).min(CHUNK_BYTES as u64))).transpose();
        let Some((_, bytes)) =
            read.cannot("read the log")?.filter(|(from, bytes)| *from == offset && !bytes.is_empty())
        else {
            return Err(Kind::Conflict.because("that part of the log was dropped while it was read"));
        };
        channel.send_data(&bytes).await?;
        offset += bytes.len() as u64;
    }
    Ok(Reply::Done)
}

async fn receive_input(run: &Run, id: Uuid, close: bool, client: &mut Client) -> Result<Reply> {
    let stalled = |_| Kind::Conflict.because(format!("run {id} does not read its input"));
    let closed =
        || Kind::Conflict.because(format!("the input of run {id} is not open; start it with stdin_open"));
    let mut input = timeout(PATIENCE, run.input.lock()).await.map_err(stalled)?;
    let pipe = input.as_ref().filter(|_| !run.is_finished()).ok_or_else(closed)?;
    loop {
        let bytes = client.channel_mut()?.receive_data().await?;
        if bytes.is_empty() {
            input.take_if(|_| close);
            return Ok(Reply::Done);
        }
        timeout(PATIENCE, write_all(pipe, &bytes)).await.map_err(stalled)?.map_err(|_| closed())?;
    }
}

async fn write_all(pipe: &Sender, mut bytes: &[u8]) -> std::io::Result<()> {
    while !bytes.is_empty() {
        pipe.writable().await?;
        match pipe.try_write(bytes) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
