//! The memory for requests that are still arriving: 128 MiB for all of them.
//!
//! It is split into shares, so that one kind of request cannot take what another needs. Room is handed out in order
//! of arrival, and a holder whose client has stalled gives way to those who wait.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Notify, Semaphore, SemaphorePermit};

/// Connections that have sent something, but no token yet.
pub static STRANGERS: Share = Share::new(32 << 20);
/// Heads that have outgrown a connection's own buffer, and have shown no token yet.
pub static LONG_HEADS: Share = Share::new(16 << 20);
/// Large read buffers, which only make a body arrive faster.
pub static WIDE_BUFFERS: Share = Share::new(24 << 20);
/// Bodies that must be whole before they can be used. Small ones never queue behind large ones.
pub static SMALL_BODIES: Share = Share::new(8 << 20);
pub static LARGE_BODIES: Share = Share::new(48 << 20);

/// Room in a share, which is given back when this is dropped.
pub type Lease = SemaphorePermit<'static>;

pub struct Share {
    size: usize,
    free: Semaphore,
    waiters: AtomicUsize,
    waiter_came: Notify,
}

impl Share {
    const fn new(size: usize) -> Self {
        Self {
            size,
            free: Semaphore::const_new(size),
            waiters: AtomicUsize::new(0),
            waiter_came: Notify::const_new(),
        }
    }

    pub fn try_take(&'static self, bytes: u32) -> Option<Lease> {
        self.free.try_acquire_many(bytes).ok()
    }

    /// Waits for room, for as long as the caller does.
    pub async fn take(&'static self, bytes: u32) -> Lease {
        if let Some(lease) = self.try_take(bytes) {
            return lease;
        }
        self.waiters.fetch_add(1, Ordering::SeqCst);
        let _waiter = Waiter(self);
        self.waiter_came.notify_waiters();
        self.free.acquire_many(bytes).await.expect("a share is never closed")
    }

    /// Resolves once someone waits for room.
    pub async fn wanted(&self) {
        let came = self.waiter_came.notified();
        if self.waiters.load(Ordering::SeqCst) == 0 {
            came.await;
        }
    }

    pub fn is_half_empty(&self) -> bool {
        self.free.available_permits() >= self.size / 2
    }
}

struct Waiter(&'static Share);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, Ordering::SeqCst);
    }
}
