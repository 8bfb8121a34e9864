//! The pool of spares: supervisors started ahead of their sessions.
//!
//! It follows demand. It grows when a create finds no spare ready, shrinks when none comes for a while, and
//! prepares its spares for the shapes that the last creates had.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use isoexec_protocol::{Context, Result, Role, Shape, is_pending, new_id};
use rustix::event::PollFlags;
use tokio::sync::{Notify, RwLock};
use tokio::time::{sleep, timeout};

use super::{Launched, Launcher, lock};
use crate::metrics::Metrics;

const MOST_UNDER_BURST: usize = 32;
const SHAPES_REMEMBERED: usize = 8;
const SHRINK_AFTER: Duration = Duration::from_secs(5);
/// Long enough for a create and its first run to have the CPUs to themselves.
const COURTESY: Duration = Duration::from_millis(2);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Spares {
    launcher: Arc<Launcher>,
    metrics: Arc<Metrics>,
    /// How many to keep when idle.
    floor: usize,
    /// What a request with no options asks for, and so the first guess.
    usual: Shape,
    pool: Mutex<Pool>,
    taken: Notify,
    /// Shared by bursts, during which a refill would only take CPU from sessions that someone waits for.
    pub bursts: RwLock<()>,
    /// Shows as exceptional when the container's mounts have changed.
    mount_table: File,
}

#[derive(Default)]
struct Pool {
    /// Oldest first. One with no shape has only its namespaces.
    spares: VecDeque<(Option<Shape>, Launched)>,
    target: usize,
    recent: VecDeque<Shape>,
}

impl Spares {
    pub fn new(
        launcher: Arc<Launcher>,
        metrics: Arc<Metrics>,
        floor: usize,
        usual: Shape,
    ) -> Result<Arc<Self>> {
        let mount_table = File::open("/proc/self/mountinfo").cannot("watch the mount table")?;
        let pool = Mutex::new(Pool { target: floor, ..Pool::default() });
        Ok(Arc::new(Self {
            launcher,
            metrics,
            floor,
            usual,
            pool,
            taken: Notify::new(),
            bursts: RwLock::new(()),
            mount_table,
        }))
    }

    /// A supervisor that is ready for a session of this shape: the best spare, or else a new one.
    pub async fn take(&self, shape: &Shape) -> Result<Launched> {
        if let Some(mut spare) = self.best(shape)
            // One that failed, or was killed while it waited, must not fail the request.
            && spare.booted().await.is_ok()
            && !is_pending(&spare.link, PollFlags::IN)
        {
            return Ok(spare);
        }
        let mut fresh = self.launcher.launch(new_id(), Role::Spare(Some(shape.clone())))?;
        fresh.booted().await.map(|()| fresh)
    }

    fn best(&self, shape: &Shape) -> Option<Launched> {
        let mut pool = lock(&self.pool);
        // A spare has a copy of the mounts, and would see what lies under a new one.
        if is_pending(&self.mount_table, PollFlags::PRI) {
            pool.spares.clear();
        }
        if pool.recent.len() == SHAPES_REMEMBERED {
            pool.recent.pop_front();
        }
        pool.recent.push_back(shape.clone());
        let misfit = |guess: &Option<Shape>| match guess {
            Some(guess) if guess == shape => Some(0),
            None => Some(1),
            // A namespace that has left the network cannot return to it.
            Some(guess) => (guess.share_net || !shape.share_net).then_some(2),
        };
        let best = pool
            .spares
            .iter()
            .enumerate()
            .filter_map(|(index, (guess, _))| Some((misfit(guess)?, index)))
            .min();
        let spare = best.and_then(|(_, index)| pool.spares.remove(index)).map(|(_, spare)| spare);
        if !spare.as_ref().is_some_and(|spare| is_pending(&spare.link, PollFlags::IN)) {
            self.metrics.spare_misses.inc();
            pool.target = (pool.target + usize::from(self.floor > 0)).min(MOST_UNDER_BURST.max(self.floor));
        }
        self.metrics.spares.set(pool.spares.len().try_into().unwrap_or(0));
        self.taken.notify_one();
        spare
    }

    /// Keeps the pool full, for ever.
    pub async fn refill(&self) {
        loop {
            drop(self.bursts.write().await);
            while let Some(shape) = self.next_shape() {
                match self.launcher.launch(new_id(), Role::Spare(shape.clone())) {
                    Ok(spare) => lock(&self.pool).spares.push_back((shape, spare)),
                    Err(failure) => {
                        tracing::debug!(error = failure.message, "cannot start a spare");
                        sleep(RETRY_AFTER).await;
                    }
                }
                tokio::task::yield_now().await;
            }
            if lock(&self.pool).target == self.floor {
                self.taken.notified().await;
            } else if timeout(SHRINK_AFTER, self.taken.notified()).await.is_err() {
                let mut pool = lock(&self.pool);
                pool.target = self.floor;
                let excess = pool.spares.len().saturating_sub(self.floor);
                pool.spares.drain(..excess);
            }
            if lock(&self.pool).spares.len() * 2 >= self.floor {
                sleep(COURTESY).await;
            }
        }
    }

    /// What to prepare next, if the pool lacks any: the shape that it has fewest of for how often it was asked.
    fn next_shape(&self) -> Option<Option<Shape>> {
        let Pool { spares, target, recent } = &mut *lock(&self.pool);
        // A shape that came only once may never come again, as when each session has a uid of its own.
        let is_likely = |shape: &&Shape| {
            **shape == self.usual || recent.iter().filter(|other| other == shape).count() > 1
        };
        let mut wanted: Vec<_> = recent.iter().rev().map(|shape| Some(shape).filter(is_likely)).collect();
        wanted.extend(wanted.is_empty().then_some(Some(&self.usual)));
        spares.retain(|(guess, _)| {
            guess.is_none() || wanted.contains(&guess.as_ref()) || recent.len() < SHAPES_REMEMBERED
        });
        self.metrics.spares.set(spares.len().try_into().unwrap_or(0));

        let supply = |shape: &Option<&Shape>| {
            let have = spares.iter().filter(|(guess, _)| guess.as_ref() == *shape).count();
            have * 1000 / wanted.iter().filter(|other| *other == shape).count()
        };
        wanted
            .iter()
            .copied()
            .min_by_key(supply)
            .filter(|_| spares.len() < *target)
            .map(Option::<&Shape>::cloned)
    }

    /// Ends every spare, and waits until they have cleared up.
    pub async fn dismiss(&self) {
        let spares = std::mem::take(&mut lock(&self.pool).spares);
        let supervisors: Vec<_> = spares.into_iter().map(|(_, spare)| spare.supervisor).collect();
        for supervisor in supervisors {
            supervisor.ended().await;
        }
    }
}
