//! A bound on waits whose askers may have given up without a word.

use std::cell::RefCell;
use std::collections::VecDeque;

use tokio::sync::oneshot;

/// Room for a number of waits. One more ends the oldest, so waits for a host that is down never keep others out.
pub struct Room {
    size: usize,
    waits: RefCell<VecDeque<oneshot::Sender<()>>>,
}

impl Room {
    pub fn new(size: usize) -> Self {
        Self { size, waits: RefCell::default() }
    }

    /// `None` if `work` had to make room.
    pub async fn wait_for<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let evicted = self.enter();
        tokio::select! {
            done = work => Some(done),
            _ = evicted => None,
        }
    }

    /// Says whether there was one.
    pub fn evict_oldest(&self) -> bool {
        std::iter::from_fn(|| self.waits.borrow_mut().pop_front()).any(|wait| !wait.is_closed())
    }

    fn enter(&self) -> oneshot::Receiver<()> {
        let mut waits = self.waits.borrow_mut();
        waits.retain(|wait| !wait.is_closed());
        if waits.len() == self.size {
            waits.pop_front();
        }
        let (place, evicted) = oneshot::channel();
        waits.push_back(place);
        evicted
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    #[tokio::test(start_paused = true)]
    async fn only_a_wait_too_many_ends_the_oldest() {
        let room = super::Room::new(2);
        let wait = || room.wait_for(tokio::time::sleep(Duration::from_secs(1)));
        assert_eq!(tokio::join!(wait(), wait(), wait()), (None, Some(()), Some(())));
        assert_eq!(tokio::join!(wait(), wait()), (Some(()), Some(())));
    }
}
