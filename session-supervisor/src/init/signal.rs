//! Finding, stopping and killing the processes of a run.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Kind, Result, wait_for};
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::procfs::Procfs;

/// For killed processes to go. One that frees hundreds of gigabytes, or sleeps on a dead mount, takes longer.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);
/// For a process to stop. One that sleeps in the kernel longer, as the parent of a `vfork` does, is as good as stopped.
const FREEZE_TIMEOUT: Duration = Duration::from_millis(500);

fn send(pid: u32, signal: i32) {
    // SAFETY: takes no pointer. A pid from `/proc` is positive, so this reaches one process.
    unsafe { libc::kill(pid.cast_signed(), signal) };
}

/// Stops the processes that `wanted` picks and adds them to `seen`, until a pass finds no more. Stopped, they
/// can neither fork nor free a pid for another to fork into, so this ends even for a fork bomb.
fn stop_all(procfs: &Procfs, seen: &mut HashSet<u32>, wanted: impl Fn(u32) -> bool) -> Result<Vec<u32>> {
    let mut stopped = Vec::new();
    let deadline = Instant::now() + KILL_TIMEOUT;
    loop {
        let before = stopped.len();
        for pid in procfs.pids().cannot("list processes")? {
            if !seen.contains(&pid) && wanted(pid) {
                send(pid, libc::SIGSTOP);
                seen.insert(pid);
                stopped.push(pid);
            }
        }
        if stopped.len() == before || Instant::now() > deadline {
            return Ok(stopped);
        }
    }
}

/// Carries out `Call::Signal`.
pub fn signal_run(procfs: &Procfs, shell: u32, tags: &RangeInclusive<u64>, signal: i32) -> Result<u64> {
    let belongs = |pid| pid == shell || procfs.tag(pid).is_some_and(|tag| tags.contains(&tag));
    if signal != libc::SIGKILL {
        let pids: Vec<_> =
            procfs.pids().cannot("list processes")?.into_iter().filter(|&pid| belongs(pid)).collect();
        pids.into_iter().for_each(|pid| send(pid, signal));
        return Ok(0);
    }
    let mut seen = HashSet::new();
    let mut cpu_ms = 0;
    let deadline = Instant::now() + KILL_TIMEOUT;
    // A fork that was under way when its parent was stopped shows only in the next round.
    loop {
        let victims = stop_all(procfs, &mut seen, belongs)?;
        if victims.is_empty() {
            return Ok(cpu_ms);
        }
        let others = victims.iter().filter(|&&pid| pid != shell);
        cpu_ms += others.filter_map(|&pid| Some(procfs.stat(pid)?.cpu_ms)).sum::<u64>();
        victims.iter().for_each(|&pid| send(pid, libc::SIGKILL));
        if let Some(pid) = victims.into_iter().find(|&pid| !ends_by(pid, deadline)) {
            return Err(Kind::Unavailable.because(format!("process {pid} was killed but does not end")));
        }
    }
}

fn ends_by(pid: u32, deadline: Instant) -> bool {
    let pidfd = Pid::from_raw(pid.cast_signed()).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    pidfd.is_none_or(|pidfd| {
        wait_for(pidfd, PollFlags::IN, Some(deadline)).is_ok_and(|events| !events.is_empty())
    })
}

/// Carries out `Call::Freeze`. What was stopped already is not added to `frozen`, and so stays stopped.
///
/// A parent that runs while its child is stopped learns of it from `wait`: a shell with job control then gives the
/// job up as "Stopped", and tmux continues it. So a process is stopped only once its ancestors have stopped.
pub fn freeze(procfs: &Procfs, except: Option<u32>, frozen: &mut Vec<u32>) -> Result<()> {
    let is_still = |pid| procfs.thread_states(pid).all(|state| matches!(state, 'T' | 't' | 'Z' | 'X'));
    let mut seen: HashSet<u32> = except.into_iter().collect();
    let give_up = Instant::now() + KILL_TIMEOUT;
    // A child that was forked before its parent stopped shows only in the next round.
    loop {
        let levels = by_depth(procfs, |pid| !seen.contains(&pid) && !is_still(pid))?;
        if levels.is_empty() {
            return Ok(());
        }
        if Instant::now() > give_up {
            return Err(
                Kind::Unavailable.because("the session starts processes faster than they can be stopped")
            );
        }
        for level in levels.into_values() {
            // `script` goes by the cause that comes with SIGCHLD, and stops itself for good if that is a stop. Only
            // one SIGCHLD can be pending, so this one, which has no cause, takes the place of the kernel's.
            let parents: HashSet<u32> = level.iter().map(|member| member.parent).collect();
            let held = parents.into_iter().filter(|parent| seen.contains(parent) && Some(*parent) != except);
            held.for_each(|parent| send(parent, libc::SIGCHLD));

            let mut level: Vec<u32> = level.iter().map(|member| member.pid).collect();
            level.iter().for_each(|&pid| send(pid, libc::SIGSTOP));
            seen.extend(&level);
            frozen.extend(&level);
            let deadline = give_up.min(Instant::now() + FREEZE_TIMEOUT);
            // Only a parent is told that a process has stopped, so there is no event to wait for.
            while !level.is_empty() && Instant::now() < deadline {
                rustix::thread::sched_yield();
                level.retain(|&pid| !is_still(pid));
            }
        }
    }
}

struct Member {
    pid: u32,
    parent: u32,
}

/// The processes that `wanted` picks, by how many ancestors they have.
fn by_depth(procfs: &Procfs, wanted: impl Fn(u32) -> bool) -> Result<BTreeMap<usize, Vec<Member>>> {
    let pids = procfs.pids().cannot("list processes")?;
    let parents: HashMap<u32, u32> =
        pids.iter().filter_map(|&pid| Some((pid, procfs.stat(pid)?.parent))).collect();
    let mut levels = BTreeMap::<_, Vec<_>>::new();
    for (&pid, &parent) in parents.iter().filter(|&(&pid, _)| wanted(pid)) {
        // A pid that was used again while the parents were read could close a cycle.
        let ancestors = std::iter::successors(parents.get(&pid), |parent| parents.get(parent));
        levels.entry(ancestors.take(parents.len()).count()).or_default().push(Member { pid, parent });
    }
    Ok(levels)
}

/// Continues children before their parents. SIGCONT withdraws the report of the stop before `kill` returns, so no
/// parent finds one.
pub fn thaw(frozen: &mut Vec<u32>) {
    frozen.drain(..).rev().for_each(|pid| send(pid, libc::SIGCONT));
}
