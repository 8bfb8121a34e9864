//! Holding overlay workspaces to their size limits.

use std::collections::BTreeMap;
use std::time::Duration;

use isoexec_protocol::{Context, DeathReason, Result};
use tokio::time::{Instant, sleep};

use crate::log;
use crate::plan::{VolumeId, VolumePlan};
use crate::session::Session;
use crate::storage::Volume;
use crate::threads::on_thread;

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// The pause between measurements, in multiples of how long the last one took.
const PAUSE_FACTOR: u32 = 20;

/// Each workspace that has a limit, with that limit.
fn limited(session: &Session) -> impl Iterator<Item = (&VolumePlan, u64)> {
    session.plan.volumes.iter().filter_map(|volume| Some((volume, volume.limit()?)))
}

/// Measures, and takes notes, while anything can be writing, and otherwise sleeps without a timer. Tells `measured` after each round.
pub async fn watch(session: &Session, measured: impl Fn()) {
    let mut pause = SHORTEST_PAUSE;
    loop {
        session.activity.stirred().await;
        loop {
            sleep(pause).await;
            // Asked first, so that the last measurement comes after the last write.
            let may_grow = may_grow(session);
            let started = Instant::now();
            session.take_notes().await;
            for (volume, limit) in limited(session) {
                enforce(session, volume, limit).await;
            }
            pause = SHORTEST_PAUSE.max(started.elapsed() * PAUSE_FACTOR);
            measured();
            if !may_grow {
                crate::process::release_memory();
                break;
            }
        }
    }
}

fn may_grow(session: &Session) -> bool {
    session.plan.volumes.iter().any(VolumePlan::is_workspace)
        && session.live().is_ok_and(|live| {
            session.activity.is_busy() || live.sandbox().procfs.pids().is_ok_and(|pids| pids.len() > 1)
        })
}

/// Catches a run that went over between two measurements, so that its own reason says so. A walk is worth
/// its time only if the file system has filled by more than the workspace had left.
pub async fn enforce_after_run(session: &Session) {
    for (plan, limit) in limited(session) {
        let most = session.peek(|storage| {
            let volume = storage.volume(plan.id);
            volume.gauge.upper_bound(&volume.top)
        });
        if most > limit {
            enforce(session, plan, limit).await;
        }
    }
}

/// Whether `volume` is a workspace that has used over half of its limit.
pub async fn is_half_full(session: &Session, volume: &VolumePlan) -> Result<bool> {
    let Some(half) = volume.limit().map(|limit| limit / 2) else { return Ok(false) };
    Ok(is_near(session, volume.id, half) && measure(session, volume.id).await? > half)
}

/// Whether the last measurement is too close to `bytes` to be relied on.
fn is_near(session: &Session, id: VolumeId, bytes: u64) -> bool {
    const NEAR_BYTES: u64 = 256 << 20;
    session.peek(|storage| storage.volume(id).gauge.bytes()) + NEAR_BYTES > bytes
}

/// What may still be written to a workspace.
pub async fn room(session: &Session, volume: &VolumePlan) -> Result<u64> {
    match volume.limit() {
        Some(limit) => Ok(limit.saturating_sub(measure(session, volume.id).await?)),
        None => Ok(u64::MAX),
    }
}

/// Before a write that is checked against the last measurement. Far from the limit, that is recent enough.
pub async fn measure_if_tight(session: &Session) -> Result<()> {
    for (volume, limit) in limited(session) {
        if is_near(session, volume.id, limit) {
            measure(session, volume.id).await?;
        }
    }
    Ok(())
}

/// What may surely still be written to a volume.
pub fn least_room(volume: &Volume) -> u64 {
    volume.plan.limit().map_or(u64::MAX, |limit| limit.saturating_sub(volume.gauge.upper_bound(&volume.top)))
}

async fn enforce(session: &Session, volume: &VolumePlan, limit: u64) {
    let top = || session.peek(|storage| storage.volume(volume.id).top.name());
    let measured = top();
    let excess = match measure(session, volume.id).await {
        Ok(bytes) if bytes <= limit => return,
        Ok(bytes) => format!("holds {bytes} bytes, over its limit of {limit}"),
        Err(failure) => return log::failure(failure.message),
    };
    // A commit may go over the limit until it resets the upper. Nothing else can write meanwhile.
    if !session.gate.is_held_alone() && top() == measured {
        session.die(DeathReason::UpperLimit, format!("the upper of {:?} {excess}", volume.dest)).await;
    }
}

/// What a volume's layers hold, its checkpoints' too.
pub async fn measure(session: &Session, id: VolumeId) -> Result<u64> {
    let (gauge, top, own) = session.peek(|storage| {
        let volume = storage.volume(id);
        (volume.gauge.clone(), volume.top.clone(), volume.sealed.clone())
    });
    let all = session.checkpoints.borrow().layers(id).into_iter().chain(own);
    let by_name: BTreeMap<_, _> = all.map(|layer| (layer.name(), layer)).collect();
    let sealed: Vec<_> = by_name.into_values().collect();
    on_thread(move || gauge.measure(&sealed, &top).cannot("measure the upper")).await
}
