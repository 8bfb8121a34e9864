//! What makes a session's namespaces and starts `init` in them.

mod bwrap;
mod native;

use std::io;
use std::os::fd::OwnedFd;

use isoexec_bwrap::Plan;
use rustix::process::Pid;

pub use self::bwrap::Bwrap;
pub use self::native::Native;

/// A way to carry out a [`Plan`].
pub trait Isolator {
    /// Starts `isoexec init` as PID 1 under `plan`, with `socket` as its standard input and no environment.
    /// The child ends when `init` does. If that is at once, it says why on `complaints`.
    fn start(&self, plan: &Plan, socket: OwnedFd, complaints: OwnedFd) -> io::Result<Pid>;
}
