//! What the kernel tells of the processes that runs leave behind.

use std::io::{self, Read};

use isoexec_protocol::is_pending;
use rustix::event::PollFlags;
use rustix::fs::{self, FileType, Mode, OFlags};

use crate::sandbox::Sandbox;
use crate::tree;

/// The kernel's flag for a process that has been forked and has not called `execve`.
const PF_FORKNOEXEC: u32 = 0x40;

/// The fields of `/proc/PID/stat` that matter here.
struct Leftover {
    pid: u32,
    group: u32,
    /// Whether it is a copy of its parent and at work, and so perhaps still arranging its descriptors.
    is_starting: bool,
}

impl Leftover {
    /// `None` if the process has ended.
    fn read(sandbox: &Sandbox, pid: u32) -> Option<Self> {
        let mut bytes = Vec::with_capacity(1024);
        sandbox.procfs.open_stat(pid).ok()?.take(1024).read_to_end(&mut bytes).ok()?;
        let after_name = str::from_utf8(&bytes[memchr::memrchr(b')', &bytes)? + 1..]).ok()?;
        let fields: Vec<_> = after_name.split_whitespace().take(7).collect();
        let [state, _, group, _, _, _, flags] = fields[..] else { return None };
        if state == "Z" {
            return None;
        }
        let is_starting = matches!(state, "R" | "D") && flags.parse::<u32>().ok()? & PF_FORKNOEXEC != 0;
        Some(Self { pid, group: group.parse().ok()?, is_starting })
    }

    /// Whether its input is a pipe that no one writes to any more.
    fn has_last_input(&self, sandbox: &Sandbox) -> io::Result<bool> {
        let link = format!("proc/{}/fd/0", self.pid);
        let input = fs::openat(sandbox.root(), link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        if FileType::from_raw_mode(fs::fstat(&input)?.st_mode) != FileType::Fifo {
            return Ok(false);
        }
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(is_pending(fs::open(tree::path_of(&input), flags, Mode::empty())?, PollFlags::HUP))
    }
}

fn others(sandbox: &Sandbox, shell: u32) -> impl Iterator<Item = Leftover> {
    let pids = sandbox.procfs.pids().unwrap_or_default();
    pids.into_iter().filter(move |&pid| pid != shell).filter_map(|pid| Leftover::read(sandbox, pid))
}

/// Whether any other process is in the process group that `shell` leads.
pub fn share_group(sandbox: &Sandbox, shell: u32) -> bool {
    others(sandbox, shell).any(|process| process.group == shell)
}

/// Whether the run with `tag` may have left a process that is passing on the last of its input, as the `tee` of
/// `exec > >(tee log)` does. No one waits for such a process, yet its output is the run's.
pub fn has_filter(sandbox: &Sandbox, shell: u32, tag: u64) -> bool {
    others(sandbox, shell).filter(|process| sandbox.procfs.tag(process.pid) == Some(tag)).any(|process| {
        // Without `CAP_SYS_PTRACE`, another user's descriptors cannot be seen.
        let is_hidden = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        process.is_starting || process.has_last_input(sandbox).unwrap_or_else(is_hidden)
    })
}
