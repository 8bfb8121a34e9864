//! Waiting for any descriptor.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Whether `event` holds for `fd` now. Asks the kernel, since the event loop may not have heard yet.
pub fn is_pending(fd: impl AsFd, event: PollFlags) -> bool {
    poll(&mut [PollFd::new(&fd, event)], Some(&Timespec::default())) != Ok(0)
}

/// A descriptor in the event loop.
#[derive(Debug)]
pub struct Watched(AsyncFd<OwnedFd>);

impl Watched {
    /// Brings `fd` into the event loop.
    pub fn new(fd: OwnedFd, interest: Interest) -> io::Result<Self> {
        // SAFETY: the `AsyncFd` owns the descriptor and is only ever lent out shared, so nothing can replace it.
        Ok(Self(unsafe { AsyncFd::register_with_interest(fd, interest) }?))
    }
}

impl Deref for Watched {
    type Target = AsyncFd<OwnedFd>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
