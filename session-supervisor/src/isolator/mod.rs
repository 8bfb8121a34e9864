//! What makes a session's namespaces and starts `init` in them.

mod bwrap;
mod native;

use std::io;
use std::os::fd::OwnedFd;

use isoexec_bwrap::BaseMounts;
use isoexec_protocol::{IsolatorKind, Kind, Result};
use rustix::process::Pid;

use self::bwrap::Bwrap;
use self::native::Native;

/// A way to make the namespaces and their [`BaseMounts`].
pub trait Isolator {
    /// Starts `isoexec init` as PID 1 over `base`, with `socket` as its standard input and no environment.
    /// The child ends when `init` does. If that is at once, it says why on `complaints`.
    fn start(&self, base: &BaseMounts, socket: OwnedFd, complaints: OwnedFd) -> io::Result<Pid>;
}

/// `bwrap` is the extracted executable, which that isolator needs.
pub fn choose(kind: IsolatorKind, bwrap: Option<OwnedFd>) -> Result<Box<dyn Isolator>> {
    match (kind, bwrap) {
        (IsolatorKind::Native, _) => Ok(Box::new(Native)),
        (IsolatorKind::Bwrap, Some(executable)) => Ok(Box::new(Bwrap(executable))),
        (IsolatorKind::Bwrap, None) => Err(Kind::Internal.because("bwrap was not passed")),
    }
}
