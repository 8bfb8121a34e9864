//! Requests about runs.

use std::rc::Rc;
use std::time::Duration;

use isoexec_protocol::{
    Context, Failure, Kind, LogSpan, Outcome, Reason, Reply, Result, RunRequest, RunSpec, Stream, Uuid,
};
use tokio::net::unix::pipe::Sender;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{isolation, masks};
use crate::client::Client;
use crate::log::{self, OrLog};
use crate::quota;
use crate::run::{Admission, Job, Output, Run};
use crate::session::Session;
use crate::transfer::STALL_TIMEOUT;
use crate::tree::CHUNK_BYTES;

/// What a shell gives for a command that cannot be executed.
const CANNOT_START: u8 = 126;
const MAX_LOG_READ_BYTES: u64 = 16 << 20;
/// For a run that was sent SIGKILL to be over.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);
const OVERLAP_WARNING: &str =
    "another session committed to the workspace during this run, which may have seen its files";

pub async fn serve(session: &Rc<Session>, request: RunRequest, client: &mut Client) -> Result<Reply> {
    let find = |id| session.runs.borrow().get(id);
    match request {
        RunRequest::Start { run: spec, after } => match start(session, *spec).await? {
            run if run.status().background => Ok(Reply::Run(run.status())),
            run => follow(session, &run, after, client).await,
        },
        RunRequest::Follow { id, after } => match find(id)? {
            run if matches!(*run.output.borrow(), Output::Events(_)) => {
                follow(session, &run, after, client).await
            }
            _ => Err(Kind::Invalid.because(format!(
                "run {id} has no events to replay; only a foreground run with a run_id has"
            ))),
        },
        RunRequest::Status(id) => Ok(Reply::Run(find(id)?.status())),
        RunRequest::List => Ok(Reply::Runs(session.runs.borrow().list())),
        RunRequest::Interrupt { id, signal } => {
            let run = find(id)?;
            run.stop(signal, Reason::Interrupted);
            if signal == libc::SIGKILL {
                timeout(KILL_TIMEOUT, run.until(Run::is_finished)).await.or_log(format_args!("end run {id}"));
            }
            Ok(Reply::Done)
        }
        RunRequest::Log { id, cursor } => send_log(&*find(id)?, id, cursor, client).await,
        RunRequest::Input { id, close } => receive_input(&*find(id)?, id, close, client).await,
    }
}

async fn follow(session: &Session, run: &Run, after: u64, client: &Client) -> Result<Reply> {
    let _busy = session.activity.hold();
    run.follow(client.channel()?, after).await
}

async fn start(session: &Rc<Session>, spec: RunSpec) -> Result<Rc<Run>> {
    let _busy = session.activity.hold();
    // A request that came before starts nothing, so it is answered even if the session cannot catch up.
    let is_known = spec.durable && session.runs.borrow().get(spec.id).is_ok();
    // A run that must wait its turn is answered at once, and catches up when that comes.
    let catches_up = !is_known && (spec.background || !session.gate.is_turn_taken());
    if catches_up {
        isolation::catch_up(session).await?;
    }
    let run = match session.peek(|storage| session.runs.borrow_mut().admit(&spec, &storage.store))? {
        Admission::New(run) => run,
        Admission::Known(run) => return Ok(run),
    };
    if !spec.background {
        spawn_local(foreground(session.clone(), run.clone(), spec, catches_up));
        return Ok(run);
    }
    let started = async {
        let _share = session.gate.share().await;
        session.unpaused().await;
        run.start();
        let undone = isolation::commits_undone(session);
        session.live()?.runner.start_job(&run, &spec).await.map(|job| (job, undone))
    };
    let (job, undone) = started.await.inspect_err(|_| {
        run.finish(Outcome::killed(Reason::SessionEnded));
        session.runs.borrow_mut().withdraw(&run);
    })?;
    spawn_local(background(session.clone(), run.clone(), spec, job, undone));
    Ok(run)
}

async fn foreground(session: Rc<Session>, run: Rc<Run>, spec: RunSpec, has_caught_up: bool) {
    let _busy = session.activity.hold();
    // A run that has just caught up, and waits for nothing, would only read the same stamps again.
    let is_current = has_caught_up && session.gate.is_free();
    let turn = tokio::select! {
        biased;
        _ = run.next_signal() => None,
        turn = session.gate.turn() => Some(turn),
    };
    let turn = match turn {
        Some(turn) if !is_current && (isolation::is_behind(&session) || masks::are_off(&session)) => {
            drop(turn);
            if let Err(failure) = isolation::catch_up(&session).await {
                return finish(&session, &run, cannot_start(&run, &failure));
            }
            Some(session.gate.turn().await)
        }
        turn => turn,
    };
    session.unpaused().await;
    let (Some(mut turn), Ok(live)) = (turn, session.live()) else {
        return finish(
            &session,
            &run,
            Outcome::killed(run.stopped_for.get().unwrap_or(Reason::SessionEnded)),
        );
    };
    run.start();
    let limit = Duration::from_secs(spec.timeout_seconds.unwrap_or(session.plan.spec.run_timeout_seconds));
    let outcome = live.runner.execute(&mut turn, &run, &spec, limit).await;
    let outcome = outcome.unwrap_or_else(|failure| cannot_start(&run, &failure));
    if isolation::is_behind(&session) {
        run.warn(OVERLAP_WARNING.into());
    }
    finish(&session, &run, judged(&session, outcome).await);
    // The run's caller is told of its end before the shell is attended to.
    tokio::task::yield_now().await;
    live.runner.settle(&mut turn, &spec).await;
    if session.ending().is_none() {
        let revived = live.runner.revive(&mut turn).await;
        // A delete that came meanwhile has killed the new shell, which is no failure.
        if session.ending().is_none() {
            revived.or_log("start a new shell");
        }
    }
}

fn cannot_start(run: &Run, failure: &Failure) -> Outcome {
    run.push(Stream::Stderr, format!("isoexec: {failure}\n").into_bytes());
    Outcome { exit_code: CANNOT_START, ..Outcome::killed(Reason::Exited) }
}

/// `undone` is what [`isolation::commits_undone`] gave when the job started.
async fn background(session: Rc<Session>, run: Rc<Run>, spec: RunSpec, job: Job, undone: usize) {
    let _busy = session.activity.hold();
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
    let outcome = match session.live() {
        Ok(live) => tokio::select! {
            biased;
            never = feed => never,
            outcome = live.runner.watch_job(&run, job) => outcome,
        },
        Err(_) => Outcome::killed(Reason::SessionEnded),
    };
    // A background run holds no guard, so the session may have caught up since its last process went.
    if isolation::is_behind(&session) || isolation::commits_undone(&session) > undone {
        // A background run has no `warnings`, so its log tells.
        run.push(Stream::Stderr, format!("isoexec: warning: {OVERLAP_WARNING}\n").into_bytes());
    }
    finish(&session, &run, judged(&session, outcome).await);
    run.input.lock().await.take();
}

/// The outcome in the light of what has become of the session.
async fn judged(session: &Session, outcome: Outcome) -> Outcome {
    session.take_notes().await;
    quota::enforce_after_run(session).await;
    if outcome.reason == Reason::SessionEnded {
        session.note_sandbox_lost().await;
    }
    match session.ending() {
        Some(reason) => Outcome { reason, exit_code: Outcome::KILLED, ..outcome },
        None => outcome,
    }
}

fn finish(session: &Session, run: &Rc<Run>, outcome: Outcome) {
    let Outcome { exit_code, reason, finished_at, usage } = outcome;
    run.finish(outcome);
    session.activity.run_ended(finished_at);
    session.runs.borrow_mut().retire(run, usage.cpu_ms);
    let id = run.status().id;
    log::event(format!("run {id}: {} with code {exit_code} after {} ms", reason.name(), usage.wall_ms));
}

async fn send_log(run: &Run, id: Uuid, cursor: u64, client: &Client) -> Result<Reply> {
    if !run.status().background {
        return Err(Kind::Invalid.because(format!("run {id} has no log; only a background run has")));
    }
    let span = run.with_spool(|spool| spool.span(cursor)).unwrap_or(cursor..cursor);
    let channel = client.channel()?;
    let end = span.end.min(span.start.saturating_add(MAX_LOG_READ_BYTES));
    channel.send(&Reply::Log(LogSpan { next_cursor: end, skipped: span.start - cursor })).await?;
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
    let mut input = timeout(STALL_TIMEOUT, run.input.lock()).await.map_err(stalled)?;
    let pipe = input.as_ref().filter(|_| !run.is_finished()).ok_or_else(closed)?;
    loop {
        let bytes = client.channel_mut()?.receive_data().await?;
        if bytes.is_empty() {
            input.take_if(|_| close);
            return Ok(Reply::Done);
        }
        timeout(STALL_TIMEOUT, write_all(pipe, &bytes)).await.map_err(stalled)?.map_err(|_| closed())?;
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
