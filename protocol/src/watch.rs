//! Waiting for any descriptor.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Blocks until `event`, a hang-up or an error holds for `fd`, and says which. The answer is empty if `deadline` came first.
///
/// A handled signal fails `poll` despite `SA_RESTART`, even one that has no time to wait. That is no event.
#[expect(clippy::disallowed_methods)]
pub fn wait_for(fd: impl AsFd, event: PollFlags, deadline: Option<Instant>) -> rustix::io::Result<PollFlags> {
    let mut polled = [PollFd::new(&fd, event)];
    let left = || Timespec::try_from(deadline?.saturating_duration_since(Instant::now())).ok();
    retry_on_intr(|| poll(&mut polled, left().as_ref()))?;
    Ok(polled[0].revents())
}

/// Whether `event` holds for `fd` now. Asks the kernel, since the event loop may not have heard yet.
pub fn is_pending(fd: impl AsFd, event: PollFlags) -> bool {
    wait_for(fd, event, Some(Instant::now())).is_ok_and(|events| !events.is_empty())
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
