//! The container's files that a spare masks or copies. A mount on a file goes when that is replaced.

use std::path::{Path, PathBuf};

use isoexec_protocol::Time;
use rustix::fs::{self, AtFlags, StatxFlags};

const COPIED: [&str; 3] = ["/etc/passwd", "/etc/group", "/etc/resolv.conf"];

/// For each file, its inode and the time that tells it from a later one with that number.
#[derive(PartialEq)]
pub struct Originals(Vec<Option<(u64, Time)>>);

impl Originals {
    pub fn now(masked: &[PathBuf]) -> Self {
        let stat = |path: &Path| fs::statx(fs::CWD, path, AtFlags::empty(), StatxFlags::ALL).ok();
        let time = |time: fs::StatxTimestamp| Time::from_parts(time.tv_sec, time.tv_nsec);
        // A masked file may be written to, as the log is.
        let masked = masked.iter().map(|path| stat(path).map(|stat| (stat.stx_ino, time(stat.stx_btime))));
        let copied = COPIED.map(|path| stat(path.as_ref()).map(|stat| (stat.stx_ino, time(stat.stx_ctime))));
        Self(masked.chain(copied).collect())
    }
}
