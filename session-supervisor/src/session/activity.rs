//! Whether anything is going on in a session.

use std::cell::Cell;
use std::time::Duration;

use isoexec_protocol::Time;
use tokio::sync::Notify;
use tokio::time::Instant;

pub struct Activity {
    /// Runs, and requests that stream.
    busy: Cell<usize>,
    last_run: Cell<(Time, Instant)>,
    /// Whether anything has been busy since [`Activity::stirred`] last returned.
    is_stirred: Cell<bool>,
    changed: Notify,
}

/// Keeps the session from expiring.
pub struct Busy<'a>(&'a Activity);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.set_busy(self.0.busy.get() - 1);
    }
}

impl Activity {
    pub fn new(created_at: Time) -> Self {
        let last_run = Cell::new((created_at, Instant::now()));
        Self { busy: Cell::new(0), last_run, is_stirred: Cell::new(false), changed: Notify::new() }
    }

    pub fn hold(&self) -> Busy<'_> {
        self.set_busy(self.busy.get() + 1);
        Busy(self)
    }

    fn set_busy(&self, busy: usize) {
        self.busy.set(busy);
        self.is_stirred.set(true);
        self.changed.notify_waiters();
    }

    pub fn is_busy(&self) -> bool {
        self.busy.get() > 0
    }

    /// Only the end of a run, or of a connection into the session, starts the idle time anew.
    pub fn used(&self, at: Time) {
        self.last_run.set((at, Instant::now()));
    }

    pub fn last_run_at(&self) -> Time {
        self.last_run.get().0
    }

    pub fn idle_since(&self) -> Option<Time> {
        (!self.is_busy()).then(|| self.last_run_at())
    }

    /// Resolves once something has been busy since it last did.
    pub async fn stirred(&self) {
        while !self.is_stirred.take() {
            self.changed.notified().await;
        }
    }

    /// Resolves when something next begins or ends.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Resolves once something is busy, or after `timeout`.
    pub async fn busy_within(&self, timeout: Duration) {
        if !self.is_busy() {
            tokio::time::timeout(timeout, self.changed()).await.unwrap_or_default();
        }
    }

    /// Resolves when the last run is `timeout` ago and nothing is busy; never, if that is zero.
    pub async fn idle_for(&self, timeout: Duration) {
        loop {
            match self.last_run.get().1.checked_add(timeout).filter(|_| !timeout.is_zero()) {
                None => std::future::pending().await,
                Some(deadline) if deadline > Instant::now() => tokio::time::sleep_until(deadline).await,
                Some(_) if self.is_busy() => self.changed.notified().await,
                Some(_) => return,
            }
        }
    }
}
