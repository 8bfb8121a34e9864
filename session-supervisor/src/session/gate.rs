//! The gate: the session's one lock, which hands out three kinds of guard.
//!
//! | Guard | For | Excludes |
//! |---|---|---|
//! | [`Turn`] | A foreground run | Another turn, and `Alone` |
//! | [`Share`] | A file call, a diff, the start of a background run | `Alone` |
//! | [`Alone`] | Commit, checkpoint, rollback | Everything |
//!
//! Requests get their guards in the order that they came, with one rule on top: nothing waits behind a request for
//! `Alone` that is itself waiting for something long. So shares pass one that waits for a run, and shares and runs
//! both pass one that waits for a slow transfer.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// A share that has lasted this long is taken to depend on its client, and no one waits for it who need not.
const SLOW_SHARE: Duration = Duration::from_millis(100);

/// Guards a `T`, which whoever has a turn or is alone may use.
pub struct Gate<T> {
    /// `None` while a turn or `Alone` is out.
    guarded: Cell<Option<T>>,
    state: RefCell<State>,
    changed: Notify,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Want {
    Turn,
    Share,
    Alone,
}

#[derive(Default)]
struct State {
    tickets_issued: u64,
    /// Oldest first, like `shares`.
    waiting: Vec<(u64, Want)>,
    shares: Vec<(u64, Instant)>,
    /// Which of the other two guards is out, if any.
    holder: Option<Want>,
    is_shut: bool,
}

impl State {
    /// When the oldest share will have become slow, if that is yet to come.
    fn slow_at(&self) -> Option<Instant> {
        self.shares.first().map(|(_, since)| *since + SLOW_SHARE).filter(|at| *at > Instant::now())
    }

    fn admits(&self, ticket: u64, want: Want) -> bool {
        let ahead = || self.waiting.iter().take_while(|(other, _)| *other != ticket).map(|(_, want)| *want);
        let has_slow_share = !self.shares.is_empty() && self.slow_at().is_none();
        match (want, self.holder) {
            (_, Some(Want::Alone)) => false,
            (Want::Share, Some(_)) => true,
            (_, Some(_)) => false,
            (Want::Alone, None) => self.shares.is_empty() && ahead().next().is_none(),
            (Want::Turn, None) => {
                ahead().all(|other| other == Want::Share || other == Want::Alone && has_slow_share)
            }
            (Want::Share, None) => {
                has_slow_share || ahead().find(|other| *other != Want::Share) != Some(Want::Alone)
            }
        }
    }
}

/// A place in the queue, which is given up if its future is dropped.
struct Ticket<'a, T> {
    gate: &'a Gate<T>,
    number: u64,
}

impl<T> Drop for Ticket<'_, T> {
    fn drop(&mut self) {
        self.gate.update(|state| state.waiting.retain(|(other, _)| *other != self.number));
    }
}

impl<T> Gate<T> {
    pub fn new(guarded: T) -> Self {
        Self { guarded: Cell::new(Some(guarded)), state: RefCell::default(), changed: Notify::new() }
    }

    pub async fn turn(&self) -> Turn<'_, T> {
        self.admit(Want::Turn).await;
        self.hand_out(Want::Turn)
    }

    pub async fn share(&self) -> Share<'_, T> {
        let number = self.admit(Want::Share).await;
        self.update(|state| state.shares.push((number, Instant::now())));
        Share { gate: self, number }
    }

    /// `None` once the gate is shut.
    pub async fn alone(&self) -> Option<Alone<'_, T>> {
        self.admit(Want::Alone).await;
        let is_shut = self.state.borrow().is_shut;
        (!is_shut).then(|| Alone(self.hand_out(Want::Alone)))
    }

    /// Lets no one have the session alone again, and waits for whoever has it now.
    pub async fn shut(&self) {
        self.update(|state| state.is_shut = true);
        while self.is_held_alone() {
            self.changed.notified().await;
        }
    }

    /// Whether no guard is out or waited for.
    pub fn is_free(&self) -> bool {
        let state = self.state.borrow();
        state.holder.is_none() && state.shares.is_empty() && state.waiting.is_empty()
    }

    pub fn is_turn_taken(&self) -> bool {
        self.state.borrow().holder == Some(Want::Turn)
    }

    pub fn is_held_alone(&self) -> bool {
        self.state.borrow().holder == Some(Want::Alone)
    }

    /// Waits in the queue, and returns a number that no other guard has.
    async fn admit(&self, want: Want) -> u64 {
        let ticket = Ticket { gate: self, number: self.state.borrow().tickets_issued };
        self.state.borrow_mut().tickets_issued += 1;
        self.state.borrow_mut().waiting.push((ticket.number, want));
        loop {
            // Read before the test, so that a share which turns slow in between cannot be missed.
            let slow_at = self.state.borrow().slow_at();
            let is_refused = want == Want::Alone && self.state.borrow().is_shut;
            if is_refused || self.state.borrow().admits(ticket.number, want) {
                return ticket.number;
            }
            match slow_at {
                Some(deadline) => timeout_at(deadline, self.changed.notified()).await.unwrap_or_default(),
                None => self.changed.notified().await,
            }
        }
    }

    fn hand_out(&self, want: Want) -> Turn<'_, T> {
        self.update(|state| state.holder = Some(want));
        Turn { gate: self, guarded: self.guarded.take() }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.borrow_mut());
        self.changed.notify_waiters();
    }
}

pub struct Turn<'a, T> {
    gate: &'a Gate<T>,
    /// `None` only while it is dropped.
    guarded: Option<T>,
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.guarded.as_ref().expect("only one turn is out at a time")
    }
}

impl<T> DerefMut for Turn<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.guarded.as_mut().expect("only one turn is out at a time")
    }
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        self.gate.guarded.set(self.guarded.take());
        self.gate.update(|state| state.holder = None);
    }
}

pub struct Share<'a, T> {
    gate: &'a Gate<T>,
    number: u64,
}

impl<T> Drop for Share<'_, T> {
    fn drop(&mut self) {
        self.gate.update(|state| state.shares.retain(|(other, _)| *other != self.number));
    }
}

/// A turn during which nothing is shared.
pub struct Alone<'a, T>(Turn<'a, T>);

impl<T> Alone<'_, T> {
    pub fn guarded(&mut self) -> &mut T {
        &mut self.0
    }
}

/// A guard under which the session's storage stays the same.
pub trait Steady {}

impl<T> Steady for Share<'_, T> {}
impl<T> Steady for Alone<'_, T> {}

#[cfg(test)]
mod tests {
    use std::pin::{Pin, pin};
    use std::task::{Context, Poll, Waker};

    use super::*;

    fn poll<F: Future>(future: Pin<&mut F>) -> Option<F::Output> {
        match future.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_keeps_its_place_behind_a_checkpoint_that_waits_for_a_run() {
        let gate = Gate::new(());
        let running = gate.turn().await;
        let mut alone = pin!(gate.alone());
        let mut queued = pin!(gate.turn());
        assert!(poll(alone.as_mut()).is_none() && poll(queued.as_mut()).is_none());
        assert!(poll(pin!(gate.share())).is_some());
        drop(running);
        assert!(poll(queued.as_mut()).is_none());
        let alone = alone.await;
        assert!(poll(queued.as_mut()).is_none() && poll(pin!(gate.share())).is_none());
        drop(alone);
        assert!(poll(queued).is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn brief_shares_cannot_starve_a_checkpoint() {
        let gate = Gate::new(());
        let first = gate.share().await;
        let mut alone = pin!(gate.alone());
        let mut second = pin!(gate.share());
        assert!(poll(alone.as_mut()).is_none() && poll(second.as_mut()).is_none());
        drop(first);
        assert!(poll(second).is_none() && poll(alone).is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn runs_and_shares_pass_a_checkpoint_that_waits_for_a_slow_share() {
        let gate = Gate::new(());
        let download = gate.share().await;
        let mut alone = pin!(gate.alone());
        assert!(poll(alone.as_mut()).is_none());
        let running = gate.turn().await;
        assert!(poll(pin!(gate.share())).is_some());
        drop(download);
        assert!(poll(alone.as_mut()).is_none());
        drop(running);
        assert!(poll(pin!(gate.turn())).is_none() && poll(alone).is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn shutting_waits_for_the_holder_and_refuses_those_who_wait() {
        let gate = Gate::new(());
        let holder = gate.alone().await;
        let mut next = pin!(gate.alone());
        let mut shut = pin!(gate.shut());
        assert!(poll(next.as_mut()).is_none() && poll(shut.as_mut()).is_none());
        assert!(next.await.is_none());
        drop(holder);
        assert!(poll(shut).is_some());
    }
}
