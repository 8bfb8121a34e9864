//! Requests about runs.

use std::rc::Rc;
use std::time::Duration;

use isoexec_protocol::{Failure, Kind, Outcome, Reason, Reply, Result, RunRequest, RunSpec, Stream};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{isolation, masks, run_io};
use crate::client::Client;
use crate::log::{self, OrLog};
use crate::quota;
use crate::run::{Admission, Job, Output, Run, StateChange};
use crate::session::Session;

/// For a run that was sent SIGKILL to be over.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);
const OVERLAP_WARNING: &str =
    "another session committed to the workspace during this run, which may have seen its files";
const UNKEPT_WARNING: &str = "the session's shell was in use, so this ran in a copy of it; its changes to \
    variables, functions and the directory were not kept";
/// What Docker says that its terminals are.
const DEFAULT_TERM: &str = "xterm";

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
        RunRequest::Log { id, cursor, wait } => run_io::send_log(&*find(id)?, cursor, wait, client).await,
        RunRequest::Input { id, close } => run_io::receive_input(&*find(id)?, close, client).await,
        RunRequest::Resize { id, size } => {
            run_io::terminal_of(&*find(id)?)?.resize(size).map(|()| Reply::Done)
        }
        RunRequest::Screen(id) => Ok(Reply::Screen(run_io::terminal_of(&*find(id)?)?.screen())),
    }
}

async fn follow(session: &Session, run: &Run, after: u64, client: &Client) -> Result<Reply> {
    let _busy = session.activity.hold();
    run.follow(client.channel()?, after).await
}

/// Decides what the request has left to the session.
fn complete(session: &Session, spec: &mut RunSpec) {
    spec.steps_aside &= spec.tty.is_some() || session.runs.borrow().is_shell_wanted();
    let mut variables = spec.envs.iter().chain(&session.plan.spec.shape.envs);
    if spec.tty.is_some() && variables.all(|(name, _)| name != "TERM") {
        spec.envs.push(("TERM".into(), DEFAULT_TERM.into()));
    }
}

async fn start(session: &Rc<Session>, mut spec: RunSpec) -> Result<Rc<Run>> {
    let _busy = session.activity.hold();
    complete(session, &mut spec);
    // A request that came before starts nothing, so it is answered even if the session cannot catch up.
    let is_known = spec.durable && session.runs.borrow().get(spec.id).is_ok();
    // A run that must wait its turn is answered at once, and catches up when that comes.
    let catches_up = !is_known && (spec.is_job() || !session.gate.is_turn_taken());
    if let (Ok(live), []) = (session.live(), &spec.argv[..]) {
        live.runner.launcher.shell_program()?;
    }
    if catches_up {
        isolation::catch_up(session).await?;
    }
    let run = match session.peek(|storage| session.runs.borrow_mut().admit(&spec, &storage.store))? {
        Admission::New(run) => run,
        Admission::Known(run) => return Ok(run),
    };
    if !spec.is_job() {
        spawn_local(foreground(session.clone(), run.clone(), spec, catches_up));
        return Ok(run);
    }
    let started = Box::pin(start_job(session, &run, &spec)).await.inspect_err(|_| {
        run.finish(Outcome::killed(Reason::SessionEnded));
        session.runs.borrow_mut().withdraw(&run);
    })?;
    match started {
        Some((job, undone)) => {
            spawn_local(watch_job(session.clone(), run.clone(), spec, job, undone));
        }
        None => finish_unstarted(session, &run),
    }
    Ok(run)
}

/// Gives the job with [`isolation::commits_undone`] as it was then, or `None` for a run that was stopped first.
///
/// A job holds the gate only while it starts. From then on it is among the processes that a checkpoint or a diff holds
/// still, and that a commit or a rollback kills.
async fn start_job(session: &Session, run: &Run, spec: &RunSpec) -> Result<Option<(Job, usize)>> {
    let _share = session.gate.share().await;
    session.unpaused().await;
    let live = session.live()?;
    let actor = spec.user.as_deref().map(|user| live.act_as(user)).transpose()?;
    if run.stopped_for.get().is_some() {
        return Ok(None);
    }
    run.start();
    let undone = isolation::commits_undone(session);
    Ok(Some((live.runner.start_job(run, spec, actor).await?, undone)))
}

/// How long the run may take; zero is for ever.
fn time_limit(session: &Session, spec: &RunSpec) -> Duration {
    match spec.background {
        true => Duration::ZERO,
        false => spec.timeout().unwrap_or(Duration::from_secs(session.plan.spec.run_timeout_seconds)),
    }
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
        return finish_unstarted(&session, &run);
    };
    run.start();
    let outcome = live.runner.execute(&mut turn, &run, &spec, time_limit(&session, &spec)).await;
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
    Outcome { exit_code: Outcome::CANNOT_START, ..Outcome::killed(Reason::Exited) }
}

/// `undone` is what [`isolation::commits_undone`] gave when the job started.
async fn watch_job(session: Rc<Session>, run: Rc<Run>, spec: RunSpec, job: Job, undone: usize) {
    let _busy = session.activity.hold();
    let (outcome, change) = match session.live() {
        Ok(live) => live.runner.watch_job(&run, &spec, job, time_limit(&session, &spec)).await,
        Err(_) => (Outcome::killed(Reason::SessionEnded), None),
    };
    if let Some(change) = change
        && !Box::pin(hand_back(&session, &run, &spec, change)).await
    {
        run.warn(UNKEPT_WARNING.into());
    }
    // A job holds no guard, so the session may have caught up since its last process went.
    if isolation::is_behind(&session) || isolation::commits_undone(&session) > undone {
        match spec.background {
            // A background run has no `warnings`, so its log tells.
            true => run.push(Stream::Stderr, format!("isoexec: warning: {OVERLAP_WARNING}\n").into_bytes()),
            false => run.warn(OVERLAP_WARNING.into()),
        }
    }
    finish(&session, &run, judged(&session, outcome).await);
}

/// Gives the main shell the state that a run has left in its copy. Says whether it could.
async fn hand_back(session: &Session, run: &Run, spec: &RunSpec, change: StateChange) -> bool {
    if session.runs.borrow().is_shell_wanted() {
        return false;
    }
    let mut turn = session.gate.turn().await;
    session.unpaused().await;
    let Ok(live) = session.live() else { return false };
    live.runner.take_on(&mut turn, run, spec, change).await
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

fn finish_unstarted(session: &Session, run: &Rc<Run>) {
    finish(session, run, Outcome::killed(run.stopped_for.get().unwrap_or(Reason::SessionEnded)));
}

fn finish(session: &Session, run: &Rc<Run>, outcome: Outcome) {
    let Outcome { exit_code, reason, finished_at, usage } = outcome;
    run.finish(outcome);
    session.activity.used(finished_at);
    session.runs.borrow_mut().retire(run, usage.cpu_ms);
    let id = run.status().id;
    log::event(format!("run {id}: {} with code {exit_code} after {} ms", reason.name(), usage.wall_ms));
}
