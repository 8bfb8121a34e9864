//! Keeping `fallocate` off the floor of the disk. It takes no time, so no watch could catch it before the disk is full.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use isoexec_protocol::{Context, Watched, wait_for};
use isoexec_seccomp::allocations::Allocation;
use rustix::event::PollFlags;
use rustix::fs::{self, Mode, OFlags, StatVfs};
use tokio::io::Interest;
use tokio::time::{Instant, sleep};

use crate::rights::as_owner;
use crate::threads::on_thread;
use crate::tree::space::{Space, Supply};
use crate::tree::{self, Meta};

/// For a call that was let through to show in the free space.
const SETTLING: Duration = Duration::from_secs(1);
const SETTLING_STEP: Duration = Duration::from_millis(2);

/// Answers the calls that wait on `listener`, for as long as the session has a process.
pub fn judge_allocations(listener: OwnedFd, upper_root: Option<PathBuf>) -> io::Result<()> {
    let listener = Watched::new(listener, Interest::READABLE)?;
    let mut judge = Judge { upper_root, promised: None, beneath_floor: None };
    tokio::task::spawn_local(async move {
        while let Some(call) = next_call(&listener).await {
            let fits = Box::pin(judge.fits(call)).await;
            // A caller that a signal has interrupted asks again.
            call.answer(listener.get_ref(), fits).unwrap_or_default();
            tokio::task::coop::consume_budget().await;
        }
    });
    Ok(())
}

/// `None` once no process is left to call.
async fn next_call(listener: &Watched) -> Option<Allocation> {
    loop {
        let mut ready = listener.readable().await.ok()?;
        match wait_for(listener.get_ref(), PollFlags::IN, Some(std::time::Instant::now())).ok()? {
            events if events.contains(PollFlags::HUP) => return None,
            events if !events.contains(PollFlags::IN) => ready.clear_ready(),
            _ => {
                if let Ok(call) = Allocation::receive(listener.get_ref()) {
                    return Some(call);
                }
            }
        }
    }
}

struct Judge {
    upper_root: Option<PathBuf>,
    /// What will be free once the last call is done, and by when it should be.
    promised: Option<(u64, Instant)>,
    /// What was free when the session first went beneath the floor, and what it has been let take since.
    beneath_floor: Option<(u64, u64)>,
}

impl Judge {
    fn supply(&self) -> Option<Supply> {
        let upper_root = tree::open_trusted_dir(self.upper_root.as_ref()?).ok()?;
        Some(Space::of(upper_root).ok()?.bytes)
    }

    async fn fits(&mut self, call: Allocation) -> bool {
        let (Some(mut supply), Some(upper_root)) = (self.supply(), self.upper_root.clone()) else {
            return true;
        };
        // Calls from several threads must not each be given the same room.
        let (promised, by) =
            self.promised.filter(|(_, by)| *by > Instant::now()).unwrap_or((u64::MAX, Instant::now()));
        let free = supply.free.min(promised);
        if call.bytes <= free.saturating_sub(supply.floor) {
            self.promised = Some((free - call.bytes, Instant::now() + SETTLING));
            return true;
        }
        // A file that cannot be looked at is taken to be new, and on the disk.
        let bytes = on_thread(move || bytes_on_disk(call, &upper_root).cannot("look at a file")).await;
        let bytes = bytes.unwrap_or(call.bytes);
        if bytes == 0 {
            return true;
        }
        supply = self.supply().unwrap_or(supply);
        while promised < supply.free && Instant::now() < by {
            sleep(SETTLING_STEP).await;
            supply = self.supply().unwrap_or(supply);
        }
        let fits = self.takes_no_more_than_its_share(supply, bytes);
        self.promised = fits.then(|| (supply.free.saturating_sub(bytes), Instant::now() + SETTLING));
        fits
    }

    fn takes_no_more_than_its_share(&mut self, supply: Supply, bytes: u64) -> bool {
        if bytes <= supply.free.saturating_sub(supply.floor) {
            return true;
        }
        // What has come free again is not held against the session.
        let (at_first, taken) =
            self.beneath_floor.filter(|(at_first, _)| *at_first > supply.free).unwrap_or((supply.free, 0));
        let taken = taken.min(at_first - supply.free).saturating_add(bytes);
        let fits = taken <= supply.room();
        if fits {
            self.beneath_floor = Some((at_first, taken));
        }
        fits
    }
}

/// The most that `call` takes of the file system that `upper_root` is on. The calling thread takes on the caller's ids.
fn bytes_on_disk(call: Allocation, upper_root: &Path) -> io::Result<u64> {
    let disk = fs::statvfs(upper_root)?;
    let owner = Meta::at(fs::CWD, format!("/proc/{}", call.thread))?;
    // Without `CAP_SYS_PTRACE`, the kernel shows a process's files only to its own user and group.
    let link = format!("/proc/{}/fd/{}", call.thread, call.descriptor);
    let file = as_owner(&owner, || fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()))?;
    // An overlay has a device of its own, but gives the totals of its upper's file system.
    let totals = |stat: StatVfs| (stat.f_blocks, stat.f_frsize);
    if totals(fs::fstatvfs(&file)?) != totals(disk) {
        return Ok(0);
    }
    // Programs grow a file by asking for all of it again.
    let meta = Meta::of(&file)?;
    let is_whole = call.offset == 0 && meta.size <= call.bytes;
    Ok(call.bytes.saturating_sub(if is_whole { meta.allocated.min(meta.size) } else { 0 }))
}
