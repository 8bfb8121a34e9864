//! Writing content that is already whole into a file under its own name, which is what a watcher follows.
//!
//! A lease makes that look atomic: the kernel grants one only if no one else has the file open, and then holds back
//! whoever opens it until it is closed.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{self, AtFlags, FallocateFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use tokio::sync::{RwLock, RwLockReadGuard};

use super::stage::Stage;
use crate::lease;
use crate::log::OrLog;
use crate::tree::{self, Meta};

/// A watcher may just be reading the last version.
const LEASE_TRIES: usize = 10;
const LEASE_PAUSE: Duration = Duration::from_millis(2);

/// Held for writing while a file is half-written. A lease does not hold back those who read the layers directly.
static CONTENT: RwLock<()> = RwLock::const_new(());
/// Held for writing while a new file has its name and not yet its lease.
static NAMES: RwLock<()> = RwLock::const_new(());

/// While this lasts, no file call has a file half-written.
pub struct WholeFiles(#[expect(dead_code, reason = "it is only held")] RwLockReadGuard<'static, ()>);

impl WholeFiles {
    pub async fn wait() -> Self {
        Self(CONTENT.read().await)
    }
}

/// Looks a file up, such that a new one is not found before it has its lease.
pub(super) fn look_up<T>(open: impl FnOnce() -> T) -> T {
    let _names = NAMES.blocking_read();
    open()
}

/// The mode and owner that a caller asked for.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub mode: Option<u32>,
    pub uid: Option<Uid>,
    pub gid: Option<Gid>,
}

/// What to do about a file that someone has open.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfOpen {
    Fail,
    Write,
}

/// Makes a file that did not exist, or leaves none.
pub(super) fn create(
    directory: &OwnedFd,
    name: &OsStr,
    content: &mut Stage<'_>,
    wanted: Wanted,
) -> io::Result<()> {
    let _content = CONTENT.blocking_write();
    let mode = wanted.mode.unwrap_or(0o644);
    let names = NAMES.blocking_write();
    let file = tree::create_file(directory, name, mode & 0o777)?;
    // A watcher that has opened it already hears of the content as it would from any writer.
    let _ = lease::for_writing(&file);
    drop(names);
    fill(&file, content, Wanted { mode: Some(mode), ..wanted }).inspect_err(|_| {
        fs::unlinkat(directory, name, AtFlags::empty()).or_log(format_args!("remove the unfinished {name:?}"))
    })
}

/// Gives a file new content. Room and rights are seen to before its first byte is touched.
pub(super) fn overwrite(
    directory: &OwnedFd,
    name: &OsStr,
    content: &mut Stage<'_>,
    wanted: Wanted,
    if_open: IfOpen,
) -> io::Result<()> {
    let _content = CONTENT.blocking_write();
    let file = open_for_writing(directory, name)?;
    match patiently(|| lease_as_owner(&file)) {
        // The session may write another user's file but not lease it. A rename would take the file from that user.
        Err(error) if if_open == IfOpen::Fail && error.kind() != io::ErrorKind::PermissionDenied => {
            Err(error)
        }
        _ => fill(&file, content, wanted),
    }
}

/// Tells those who watch the directory of a file that was written before it had its name.
pub(super) fn announce(directory: &OwnedFd, name: &OsStr) {
    let at = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps { last_access: at(fs::UTIME_OMIT), last_modification: at(fs::UTIME_NOW) };
    // The file's mode may forbid this, and the upload has succeeded all the same.
    let _ = open_for_writing(directory, name).map(|file| fs::futimens(file, &times));
}

/// Anything but a regular file is not even opened.
fn open_for_writing(directory: &OwnedFd, name: &OsStr) -> io::Result<File> {
    let found = tree::open(directory, name, OFlags::PATH)?;
    if !Meta::of(&found)?.is_file() {
        return Err(Errno::INVAL.into());
    }
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(fs::open(tree::path_of(&found), flags, Mode::empty())?.into())
}

fn fill(file: &File, content: &mut Stage<'_>, wanted: Wanted) -> io::Result<()> {
    let (old, length) = (Meta::of(file)?, content.length());
    if old.size > 0 && length > 0 && (length > old.size || old.allocated < old.size) {
        match fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, length) {
            Err(Errno::NOTSUP) => {}
            reserved => reserved?,
        }
    }
    let uid = wanted.uid.filter(|uid| uid.as_raw() != old.uid);
    let gid = wanted.gid.filter(|gid| gid.as_raw() != old.gid);
    if uid.is_some() || gid.is_some() {
        fs::fchown(file, uid, gid)?;
    }
    let mode = wanted.mode.unwrap_or(old.mode);
    if mode != old.mode {
        fs::fchmod(file, Mode::from_raw_mode(mode))?;
    }
    if let Err(error) = content.copy_to(file) {
        // An empty file had no room reserved, and is easily put back.
        return if old.size == 0 { file.set_len(0).and(Err(error)) } else { Err(error) };
    }
    if length < old.size || length == 0 {
        file.set_len(length)?;
    }
    if mode & 0o6000 != 0 {
        // Writing may have cleared these bits. They come back as far as the session's rights go.
        let _ = fs::fchmod(file, Mode::from_raw_mode(mode));
    }
    Ok(())
}

fn patiently(attempt: impl Fn() -> io::Result<()>) -> io::Result<()> {
    for _ in 1..LEASE_TRIES {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => std::thread::sleep(LEASE_PAUSE),
            other => return other,
        }
    }
    attempt()
}

/// Only a file's owner may lease it. A session of uid 0 may become that, which a thread does for good.
fn lease_as_owner(file: &File) -> io::Result<()> {
    match lease::for_writing(file) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => std::thread::scope(|scope| {
            let owner = Uid::from_raw(Meta::of(file)?.uid);
            let as_owner = move || {
                rustix::thread::set_thread_res_uid(owner, owner, owner)?;
                lease::for_writing(file)
            };
            std::thread::Builder::new().spawn_scoped(scope, as_owner)?.join().unwrap_or(Err(error))
        }),
        other => other,
    }
}
