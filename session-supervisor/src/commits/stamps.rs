//! How commits to one workspace take turns, and how other sessions learn of them.
//!
//! Each directory has two files here, named by a digest of its path: `.at` for commits to it and `.within` for
//! commits to it or anywhere beneath. Each holds the time of the last, then the path. `.within` is also the lock.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use isoexec_protocol::{BytePath, Context, Kind, Ledger, Result, Time};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

/// For the commits ahead of this one.
const TURN_TIMEOUT: Duration = Duration::from_secs(600);
const TIME_BYTES: usize = size_of::<u64>();

fn path(stamps: &Path, directory: &Path, suffix: &str) -> PathBuf {
    stamps.join(format!("{}.{suffix}", super::key(directory)))
}

/// When the last commits that concern a workspace were made.
#[derive(Debug, Clone, Copy)]
pub struct Stamps {
    /// To a directory above it.
    pub above: Time,
    /// To it, or to a directory beneath it.
    pub within: Time,
}

impl Stamps {
    pub fn latest(self) -> Time {
        self.above.max(self.within)
    }

    /// Whether anyone else has committed since the session began.
    pub fn is_stale(self, ledger: &Ledger) -> bool {
        ledger.stale
            || [self.above, self.within].iter().any(|&time| time >= ledger.began && !ledger.is_own(time))
    }
}

pub fn read(stamps: &Path, workspace: &Path) -> Stamps {
    let time = |path: PathBuf| {
        let mut bytes = [0; TIME_BYTES];
        let read = File::open(path).and_then(|file| file.read_exact_at(&mut bytes, 0));
        read.map_or(Time::default(), |()| Time(u64::from_le_bytes(bytes)))
    };
    let above = workspace.ancestors().skip(1).map(|directory| time(path(stamps, directory, "at"))).max();
    Stamps { above: above.unwrap_or_default(), within: time(path(stamps, workspace, "within")) }
}

/// Changes with every commit to any workspace, once that shows in the workspace's own stamps.
pub fn last_commit(stamps: &Path) -> Time {
    read(stamps, Path::new("/")).within
}

/// Whether someone has the turn of the workspace with this key.
pub(super) fn is_turn_taken(stamps: &Path, key: &str) -> bool {
    let file = File::open(stamps.join(format!("{key}.within")));
    file.is_ok_and(|file| flock(file, FlockOperation::NonBlockingLockShared).is_err())
}

/// Returns once no commit to `workspace` is under way.
pub fn await_commit(stamps: &Path, workspace: &Path) -> io::Result<()> {
    match File::open(path(stamps, workspace, "within")) {
        Ok(file)
            if !lock_by(&file, FlockOperation::NonBlockingLockShared, Instant::now() + TURN_TIMEOUT)? =>
        {
            Err(io::Error::new(io::ErrorKind::TimedOut, "a commit to it does not end"))
        }
        _ => Ok(()),
    }
}

/// The right to commit to a workspace.
pub struct Turn(Vec<File>);

impl Turn {
    /// Waits for commits above, at and beneath `workspace`.
    pub fn take(stamps: &Path, workspace: &Path) -> Result<Self> {
        let open = |directory: &Path, suffix| {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(path(stamps, directory, suffix))?;
            file.write_all_at(directory.as_os_str().as_bytes(), TIME_BYTES as u64).map(|()| file)
        };
        let deadline = Instant::now() + TURN_TIMEOUT;
        let mut files = vec![open(workspace, "at").cannot("open a commit stamp")?];
        // Always from the root down, so that two commits cannot each hold what the other waits for.
        for directory in workspace.ancestors().collect::<Vec<_>>().into_iter().rev() {
            let file = open(directory, "within").cannot("open a commit stamp")?;
            let lock = match directory == workspace {
                true => FlockOperation::NonBlockingLockExclusive,
                false => FlockOperation::NonBlockingLockShared,
            };
            if !lock_by(&file, lock, deadline).cannot("lock a commit stamp")? {
                return Err(Kind::Conflict.because(format!("another commit to {directory:?} does not end")));
            }
            files.push(file);
        }
        Ok(Self(files))
    }

    pub fn stamp(&self, time: Time) -> io::Result<()> {
        // The root's goes last, for the sake of `last_commit`.
        let (at, within) = self.0.split_at(1);
        at.iter().chain(within.iter().rev()).try_for_each(|file| file.write_all_at(&time.0.to_le_bytes(), 0))
    }
}

/// Tries a lock that does not block until `deadline`: `flock` has no way to wait for a bounded time.
pub fn lock_by(file: &File, lock: FlockOperation, deadline: Instant) -> io::Result<bool> {
    loop {
        match flock(file, lock) {
            Err(Errno::WOULDBLOCK) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(Errno::WOULDBLOCK) => return Ok(false),
            locked => return Ok(locked.map(|()| true)?),
        }
    }
}

/// Removes the stamps of directories that no longer exist.
pub(super) fn collect(stamps: &Path) -> io::Result<()> {
    for entry in fs::read_dir(stamps)? {
        let file = entry?.path();
        let Ok(content) = fs::read(&file) else { continue };
        let directory = BytePath::from_bytes(content.get(TIME_BYTES..).unwrap_or_default().to_vec());
        let is_ours = ["at", "within"].iter().any(|suffix| file == path(stamps, &directory, suffix));
        if is_ours && !directory.try_exists().unwrap_or(true) {
            fs::remove_file(file)?;
        }
    }
    Ok(())
}
