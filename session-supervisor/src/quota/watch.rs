//! Finding out that a session has taken too much, and stopping it.

use std::cell::Cell;
use std::time::Duration;

use isoexec_protocol::{DeathReason, Result};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{Account, counted, journals, look, reclaim, survey};
use crate::layers::Pool;
use crate::log::OrLog;
use crate::session::Session;
use crate::tree::space::time_to_write;

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// The pause between measurements, in multiples of how long the last one took.
const PAUSE_FACTOR: u32 = 20;
/// The bounds on the time between two looks at the file systems.
const QUICKEST_LOOK: Duration = Duration::from_millis(1);
const SLOWEST_LOOK: Duration = Duration::from_millis(100);
/// The lower bound where nothing is at stake but the session's own limit, or no one has written for a while.
const CALM_LOOK: Duration = Duration::from_millis(10);
const CALM_AFTER: Duration = Duration::from_secs(2);
/// How far over its limit a session may seem before it is measured out of turn. One that is close to its limit would
/// otherwise be stopped for every write of a neighbour's.
const TOLERATED_BYTES: u64 = 8 << 20;

/// Measures, and takes notes, while anything can be writing, and otherwise sleeps without a timer. Tells `measured`
/// after each round.
pub async fn watch(session: &Session, measured: impl Fn()) {
    let mut pause = SHORTEST_PAUSE;
    loop {
        session.activity.stirred().await;
        let is_over = Cell::new(false);
        let rounds = async {
            while !is_over.get() {
                sleep(pause).await;
                // Asked first, so that the last measurement comes after the last write.
                let may_grow = may_grow(session);
                let started = Instant::now();
                session.take_notes().await;
                enforce(session).await;
                pause = SHORTEST_PAUSE.max(started.elapsed() * PAUSE_FACTOR);
                measured();
                is_over.set(!may_grow);
            }
            crate::process::release_memory();
        };
        tokio::join!(rounds, guard(session, &is_over));
    }
}

fn may_grow(session: &Session) -> bool {
    counted(session).next().is_some() && session.is_at_work()
}

/// Between the rounds, and during a slow one, watches the file systems fill.
async fn guard(session: &Session, is_over: &Cell<bool>) {
    let mut last_fall = (session.books.filled(Pool::Disk), Instant::now());
    while !is_over.get() {
        look(session);
        let filled = session.books.filled(Pool::Disk);
        if filled != last_fall.0 {
            last_fall = (filled, Instant::now());
        }
        let quickest = if last_fall.1.elapsed() < CALM_AFTER { QUICKEST_LOOK } else { CALM_LOOK };
        let pace = time_left(session).clamp(quickest, SLOWEST_LOOK);
        if is_suspect(session, TOLERATED_BYTES) && !session.gate.is_held_alone() {
            examine(session, pace).await;
        }
        sleep(pace).await;
        // With no process and no request, nothing writes until something is stirred again.
        if !is_over.get() && !may_grow(session) {
            session.activity.busy_within(SHORTEST_PAUSE).await;
        }
    }
}

/// How soon the session could reach a limit or the floor.
fn time_left(session: &Session) -> Duration {
    let room =
        Account::all(session).map(|account| account.limit.saturating_sub(account.upper_bound(session)));
    let own = time_to_write(room.min().unwrap_or(u64::MAX)).max(CALM_LOOK);
    session.books.disk().map_or(own, |disk| disk.lasts().min(own))
}

/// Whether a file system has filled by more than the session had left.
fn is_suspect(session: &Session, tolerated: u64) -> bool {
    let is_over =
        |account: Account<'_>| account.upper_bound(session).saturating_sub(tolerated) > account.limit;
    session.live().is_ok() && (Account::all(session).any(is_over) || session.books.is_due())
}

/// Measures a suspect, and pauses it if that takes longer than `patience`.
async fn examine(session: &Session, patience: Duration) {
    let judged = CancellationToken::new();
    let is_pausing = Cell::new(false);
    let judge = async {
        enforce(session).await;
        // A process in a long `write` is slow to pause, and must be watched meanwhile.
        while is_pausing.get() {
            sleep(QUICKEST_LOOK).await;
            look(session);
            if is_suspect(session, TOLERATED_BYTES) {
                enforce(session).await;
            }
        }
        judged.cancel();
    };
    let hold = async {
        let share = async {
            sleep(patience).await;
            session.gate.share().await
        };
        let Some(_share) = judged.run_until_cancelled(share).await else { return Ok(()) };
        is_pausing.set(true);
        let pause = session.pause().await;
        is_pausing.set(false);
        let pause = pause?;
        look(session);
        session.books.is_paused.set(true);
        judged.cancelled().await;
        look(session);
        session.books.is_paused.set(false);
        pause.end().await;
        Result::<()>::Ok(())
    };
    tokio::join!(judge, hold).1.or_log("pause the session to measure it");
}

/// Catches a run that went over between two looks, so that its own reason says so.
pub async fn enforce_after_run(session: &Session) {
    look(session);
    session.books.note_run_ended();
    if is_suspect(session, 0) {
        enforce(session).await;
    }
    drop(session.books.stopping.lock().await);
}

pub(super) async fn enforce(session: &Session) {
    if session.live().is_err() || counted(session).next().is_none() {
        return;
    }
    let tops =
        || -> Vec<_> { session.peek(|storage| storage.volumes().iter().map(|it| it.top.name()).collect()) };
    let measured = tops();
    let excess = match find_excess(session).await {
        Ok(Some(excess)) => excess,
        other => return other.or_log("hold the session to its limits"),
    };
    // A commit may go over the limit until it resets the upper. Nothing else can write meanwhile.
    if session.gate.is_held_alone() || tops() != measured {
        return;
    }
    let (Ok(live), Ok(_stopping)) = (session.live(), session.books.stopping.try_lock()) else { return };
    // Only SIGKILL ends a large `write`, and `init` may be waiting for just such a process to pause.
    let kill = async { live.sandbox().procfs.kill_each() };
    tokio::join!(biased; session.die(DeathReason::UpperLimit, excess), kill);
    session.books.forgive();
    reclaim::give_back(session).await.or_log("free the dead session's room");
}

/// Measures everything, and says what there is too much of.
async fn find_excess(session: &Session) -> Result<Option<String>> {
    let books = &session.books;
    let _turn = books.measuring.lock().await;
    let volumes: Vec<_> = counted(session).collect();
    look(session);
    let (since, mark) = (books.settled_at(), books.filled(Pool::Disk));
    let held = survey(session, &volumes, since).await?;
    let held = || volumes.iter().zip(&held);
    look(session);
    let on_disk = held().filter(|(plan, _)| plan.pool == Pool::Disk);
    books.settle(on_disk.fold(journals(session, since), |sum, (_, held)| sum + *held), mark);

    for Account { volumes, limit } in Account::all(session) {
        let own = held().filter(|(plan, _)| volumes.iter().any(|own| own.id == plan.id));
        let bytes: u64 = own.map(|(_, held)| held.all.bytes).sum();
        if bytes > limit {
            return Ok(Some(match volumes[0] {
                plan if plan.has_changes() => {
                    format!("the upper of {:?} holds {bytes} bytes, over its limit of {limit}", plan.dest)
                }
                _ => format!("its /tmp, /var/tmp and home hold {bytes} bytes, over their limit of {limit}"),
            }));
        }
    }
    let Some((disk, taken)) = books.disk().map(|disk| (disk, books.taken())) else { return Ok(None) };
    let supplies = [(disk.bytes, taken.bytes, "bytes"), (disk.inodes, taken.inodes, "inodes")];
    let overdrawn = supplies.into_iter().find(|(supply, taken, _)| supply.is_overdrawn_by(*taken));
    Ok(overdrawn.map(|(supply, taken, unit)| {
        format!(
            "it took {taken} {unit} of the upper root, which has {} left and keeps {} for other sessions",
            supply.free, supply.floor
        )
    }))
}
