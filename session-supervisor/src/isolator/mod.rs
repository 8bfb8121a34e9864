//! What makes a session's namespaces and starts `init` in them.

mod bwrap;
pub mod native;

use std::io;
use std::os::fd::OwnedFd;
use std::process::Child;

use isoexec_bwrap::Plan;

pub use self::bwrap::Bwrap;
pub use self::native::Native;

/// A way to carry out a [`Plan`].
pub trait Isolator {
    /// Starts `isoexec init` as PID 1 under `plan`, with `socket` as its standard input and no environment.
    /// The child ends when `init` does. If that is at once, it says why on `complaints`.
    fn start(&self, plan: &Plan, socket: OwnedFd, complaints: OwnedFd) -> io::Result<Child>;
}
