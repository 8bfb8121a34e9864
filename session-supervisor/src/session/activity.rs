//! Whether anything is going on in a session.

use std::cell::Cell;
use std::time::Duration;

use isoexec_protocol::{Spec, Time};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::beacon::Beacon;

pub struct Activity {
    /// Runs, and requests that stream.
    busy: Cell<usize>,
    last_run_at: Cell<Time>,
    kept_alive_at: Cell<Option<Time>>,
    /// The later of the two, on a clock that is never set.
    idle_from: Cell<Instant>,
    /// Whether anything has been busy since [`Activity::stirred`] last returned.
    is_stirred: Cell<bool>,
    changed: Notify,
    pub beacon: Beacon,
}

/// Keeps the session from expiring.
pub struct Busy<'a>(&'a Activity);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.set_busy(self.0.busy.get() - 1);
    }
}

impl Activity {
    pub fn new(created_at: Time, beacon: Beacon) -> Self {
        Self {
            busy: Cell::new(0),
            last_run_at: Cell::new(created_at),
            kept_alive_at: Cell::new(None),
            idle_from: Cell::new(Instant::now()),
            is_stirred: Cell::new(false),
            changed: Notify::new(),
            beacon,
        }
    }

    pub fn hold(&self) -> Busy<'_> {
        self.set_busy(self.busy.get() + 1);
        Busy(self)
    }

    fn set_busy(&self, busy: usize) {
        self.beacon.withdraw();
        self.busy.set(busy);
        self.is_stirred.set(true);
        self.changed.notify_waiters();
    }

    pub fn is_busy(&self) -> bool {
        self.busy.get() > 0
    }

    /// Starts the idle time anew, at the end of a run or of a connection into the session.
    pub fn used(&self, at: Time) {
        self.beacon.withdraw();
        self.last_run_at.set(at);
        self.idle_from.set(Instant::now());
    }

    /// Starts the idle time anew, at a client's word.
    pub fn keep_alive(&self) {
        self.beacon.withdraw();
        self.kept_alive_at.set(Some(Time::now()));
        self.idle_from.set(Instant::now());
    }

    pub fn last_run_at(&self) -> Time {
        self.last_run_at.get()
    }

    pub fn kept_alive_at(&self) -> Option<Time> {
        self.kept_alive_at.get()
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

    /// Resolves when the session has been idle for as long as `spec` allows.
    pub async fn expired(&self, spec: &Spec) {
        let timeout = Duration::from_secs(spec.idle_timeout_seconds);
        loop {
            match self.idle_from.get().checked_add(timeout).filter(|_| !timeout.is_zero()) {
                None => std::future::pending().await,
                Some(deadline) if deadline > Instant::now() => tokio::time::sleep_until(deadline).await,
                Some(_) if self.is_busy() && !spec.needs_keepalive => self.changed.notified().await,
                Some(_) => return,
            }
        }
    }
}
