//! This executable, in a form that a session cannot change.
//!
//! A session's process is a copy of `init` until it calls `execve`. If the session has it run `/proc/self/exe`, by
//! `argv` or a `#!` line, the result is a process of the session's whose `exe` link leads to the file that the
//! supervisor was started from. uid 0 owns that file, and could change its mode.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use crate::mounts::{self, READ_ONLY, Reach};
use crate::tree;

/// The path to start a supervisor from. It is good only in this process, and in a child until its `execve`.
pub fn read_only_executable() -> io::Result<String> {
    static EXECUTABLE: OnceLock<OwnedFd> = OnceLock::new();
    if let Some(executable) = EXECUTABLE.get() {
        return Ok(tree::path_of(executable));
    }
    let file = File::open("/proc/self/exe")?;
    // A mount costs no memory, but gVisor cannot make one read-only while it is detached.
    let executable = read_only_mount(&file).or_else(|_| isoexec_bwrap::sealed_copy("isoexec", &file))?;
    Ok(tree::path_of(EXECUTABLE.get_or_init(|| executable)))
}

fn read_only_mount(file: impl AsFd) -> io::Result<OwnedFd> {
    let mount = mounts::clone(file, Reach::One)?;
    mounts::restrict(&mount, READ_ONLY, Reach::One)?;
    Ok(mount)
}
