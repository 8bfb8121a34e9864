//! Isolation by the embedded bubblewrap.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use isoexec_bwrap::BaseMounts;
use rustix::process::Pid;

use super::Isolator;

/// Holds the extracted executable.
pub struct Bwrap(pub OwnedFd);

impl Isolator for Bwrap {
    /// `--die-with-parent` follows the thread that calls this, so that must be the main one.
    fn start(&self, base: &BaseMounts, socket: OwnedFd, complaints: OwnedFd) -> io::Result<Pid> {
        // Our executable may have been replaced, or lie under a directory that a base mount covers. It goes in as a
        // descriptor, in the place of an output that `init` has no use for.
        Command::new(crate::tree::path_of(&self.0))
            .arg0("bwrap")
            .args(["--argv0", "isoexec"])
            .args(base.arguments(&["/proc/self/fd/1", "init"]))
            .env_clear()
            .stdin(socket)
            .stdout(File::open("/proc/self/exe")?)
            .stderr(complaints)
            .spawn()
            .map(|child| Pid::from_child(&child))
    }
}
