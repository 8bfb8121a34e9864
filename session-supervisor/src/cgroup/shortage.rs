//! Choosing the session that gives way when all of them together have used up their memory.
//!
//! Every supervisor whose session is at work takes turns at this, so it needs no gateway and no process of its own.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Result};
use rustix::param::page_size;
use rustix::time::{ClockId, clock_gettime};

use super::PREFIX;
use super::commons::{Commons, Survey};
use super::directory::{Directory, field};
use crate::threads::on_thread;

/// A note of the bytes in a session's files in memory, whoever wrote them.
pub const FILES: &str = "trusted.isoexec.files";
/// A note that tells a supervisor to end its session, since no kill frees the memory.
pub const EVICTED: &str = "trusted.isoexec.evicted";
/// A note of the time until which no one is killed, since an evicted session's memory is on its way back.
const TRUCE: &str = "trusted.isoexec.truce";
const TRUCE_SECONDS: u64 = 15;
/// For killed processes to give their memory back.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
const RELEASE_PAUSE: Duration = Duration::from_millis(10);

struct Candidate {
    name: String,
    held: u64,
    files: u64,
    /// What it holds besides its files.
    weight: u64,
}

/// Moves the sessions' bounds, and frees memory if it is short. Does nothing while another supervisor is at it.
/// `own` is the caller's session's cgroup, and `own_limit` the memory limit that it should have.
pub async fn relieve(commons: &Commons, own: &Directory, own_limit: u64) -> Result<()> {
    let _turn = match commons.sessions.lock("memory.max") {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
        turn => turn.cannot("lock the sessions' cgroup")?,
    };
    // A supervisor that was killed in the middle of a squeeze has left the limit low.
    if own.number("memory.max").is_ok_and(|limit| limit.saturating_add(page_size() as u64) <= own_limit) {
        own.write("memory.max", own_limit).cannot("restore memory.max")?;
    }
    let survey = commons.survey().cannot("read the container's use of memory")?;
    commons.set_bounds(&survey).cannot("set the sessions' bounds")?;
    if commons.sessions.note(TRUCE) > seconds_now() {
        return match survey.is_short() {
            true => Ok(()),
            false => commons.sessions.set_note(TRUCE, 0).cannot("mark the sessions' cgroup"),
        };
    }
    // A lower bound has made the kernel drop caches, which may have been enough.
    if !survey.is_short() || commons.survey().is_ok_and(|survey| !survey.is_short()) {
        return Ok(());
    }
    let candidates = candidates(commons).cannot("list the sessions' cgroups")?;
    let heaviest = candidates.iter().max_by_key(|candidate| candidate.weight);
    let fullest = candidates.iter().max_by_key(|candidate| candidate.files);
    let Some((heaviest, fullest)) = heaviest.zip(fullest) else { return Ok(()) };
    // Files pass their bound only if several sessions write fast at once.
    let files: u64 = candidates.iter().map(|candidate| candidate.files).sum();
    if files > survey.files_bound() && fullest.files > heaviest.weight {
        return evict(commons, fullest).await;
    }
    if squeeze(commons, heaviest, heaviest.held - heaviest.weight / 4).await? || !is_large(heaviest, &survey)
    {
        return Ok(());
    }
    evict(commons, heaviest).await
}

/// Whether ending the session would be of any use.
fn is_large(candidate: &Candidate, survey: &Survey) -> bool {
    candidate.weight > survey.limit / 32
}

fn candidates(commons: &Commons) -> io::Result<Vec<Candidate>> {
    // A session may end meanwhile.
    let weigh = |name: String| {
        let cgroup = commons.sessions.child(&name).ok().filter(|cgroup| cgroup.note(EVICTED) == 0)?;
        let (memory, files) = (cgroup.memory().ok()?, cgroup.note(FILES));
        Some(Candidate { name, held: memory.held, files, weight: memory.held - memory.shared.min(files) })
    };
    Ok(commons.sessions.children(PREFIX)?.into_iter().filter_map(weigh).collect())
}

/// Lowers a session's limit to `bytes` for a moment, so that the kernel kills its largest processes and counts the
/// kills as that session's. Says whether that brought it under.
async fn squeeze(commons: &Commons, victim: &Candidate, bytes: u64) -> Result<bool> {
    let Ok(cgroup) = commons.sessions.child(&victim.name) else { return Ok(true) };
    // On a thread, which the end of this session does not cut short with the limit still low.
    on_thread(move || {
        let is_under = || cgroup.memory().ok().is_none_or(|memory| memory.held <= bytes);
        let is_empty = || cgroup.read("cgroup.events").is_ok_and(|text| field(&text, "populated") == 0);
        let squeezed = cgroup.number("memory.max").and_then(|limit| {
            let lowered = cgroup.write("memory.max", bytes);
            let deadline = Instant::now() + RELEASE_TIMEOUT;
            while lowered.is_ok() && !is_under() && !is_empty() && Instant::now() < deadline {
                sleep(RELEASE_PAUSE);
            }
            cgroup.write("memory.max", limit).and(lowered)
        });
        if is_under() { Ok(true) } else { squeezed.map(|()| false).cannot("lower a session's memory limit") }
    })
    .await
}

async fn evict(commons: &Commons, victim: &Candidate) -> Result<()> {
    let Ok(cgroup) = commons.sessions.child(&victim.name) else { return Ok(()) };
    cgroup.set_note(EVICTED, 1).cannot("mark a session's cgroup")?;
    commons.sessions.set_note(TRUCE, seconds_now() + TRUCE_SECONDS).cannot("mark the sessions' cgroup")?;
    // The kills wake its supervisor.
    squeeze(commons, victim, 0).await.map(drop)
}

/// On a clock that all supervisors share.
fn seconds_now() -> u64 {
    clock_gettime(ClockId::Monotonic).tv_sec.unsigned_abs()
}
