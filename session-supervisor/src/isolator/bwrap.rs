//! Isolation by the embedded bubblewrap.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use isoexec_bwrap::Plan;
use rustix::process::Pid;

use super::Isolator;

/// Holds the extracted executable.
pub struct Bwrap(pub OwnedFd);

impl Isolator for Bwrap {
    /// `--die-with-parent` follows the thread that calls this, so that must be the main one.
    fn start(&self, plan: &Plan, socket: OwnedFd, complaints: OwnedFd) -> io::Result<Pid> {
        // Our executable may have been replaced, or lie under a directory that the plan covers. It goes in as a
        // descriptor, in the place of an output that `init` has no use for.
        Command::new(crate::tree::path_of(&self.0))
            .arg0("bwrap")
            .args(["--argv0", "isoexec"])
            .args(plan.arguments(&["/proc/self/fd/1", "init"]))
            .env_clear()
            .stdin(socket)
            .stdout(File::open("/proc/self/exe")?)
            .stderr(complaints)
            .spawn()
            .map(|child| Pid::from_child(&child))
    }
}
