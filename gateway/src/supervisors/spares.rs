//! The pool of spares: supervisors started ahead of their sessions.
//!
//! It follows demand. It grows when a create finds no spare ready, shrinks when none comes for a while, and
//! prepares its spares for the shapes and workspaces that the last creates had.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use isoexec_protocol::{Context, Create, Guess, Kind, Result, Role, Shape, Workspace, is_pending, new_id};
use rustix::event::PollFlags;
use tokio::sync::{Notify, RwLock};
use tokio::time::{sleep, timeout};

use super::launcher::Begun;
use super::{Launched, Launcher, lock};
use crate::metrics::Metrics;

const MOST_UNDER_BURST: usize = 32;
const CREATES_REMEMBERED: usize = 8;
const SHRINK_AFTER: Duration = Duration::from_secs(5);
/// After a create: long enough for its first run to have the CPUs to themselves.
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
    /// Oldest first.
    spares: VecDeque<(Guess, Launched)>,
    target: usize,
    /// What would have been the right guess for each of the last creates.
    recent: VecDeque<Guess>,
}

/// Whether a spare has said that it is ready, or has ended, and that has not been read yet.
fn has_spoken(spare: &Launched) -> bool {
    is_pending(&spare.link, PollFlags::IN)
}

/// A right guess is better than none, and none is better than one that must be undone.
fn misfit<T: PartialEq>(guess: &Option<T>, wanted: Option<&T>) -> u8 {
    match guess {
        None => 1,
        Some(guess) if Some(guess) == wanted => 0,
        Some(_) => 2,
    }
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

    /// Makes a session in the best spare, or else in a new supervisor.
    pub async fn create(&self, create: &Create) -> Result<(Launched, Begun)> {
        let created = self.create_in_any(create).await;
        // Only now, so that making another spare does not compete with it.
        self.taken.notify_one();
        created
    }

    async fn create_in_any(&self, create: &Create) -> Result<(Launched, Begun)> {
        let shape = &create.spec.shape;
        // A spare that failed, or was killed while it waited, must not fail the request.
        if let Some(mut spare) = self.best(shape, create.foreseeable())
            && spare.booted().await.is_ok()
        {
            match self.create_in(spare, create).await {
                Err(failure) if failure.kind == Kind::Unavailable => {}
                created => return created,
            }
        }
        let mut fresh = self.launcher.launch(new_id(), Role::Spare(shape.clone().into()))?;
        fresh.booted().await?;
        self.create_in(fresh, create).await
    }

    async fn create_in(&self, mut spare: Launched, create: &Create) -> Result<(Launched, Begun)> {
        let begun = spare.create(create.clone()).await;
        if begun.as_ref().is_err_and(|failure| failure.kind == Kind::Unavailable) {
            // What it lacked for the session, it may also lack for clearing up.
            let (supervisor, launcher) = (spare.supervisor.clone(), self.launcher.clone());
            tokio::spawn(async move {
                supervisor.ended().await;
                launcher.litter.notify_one();
            });
        }
        Ok((spare, begun?))
    }

    fn best(&self, shape: &Shape, workspace: Option<&Workspace>) -> Option<Launched> {
        let mut pool = lock(&self.pool);
        // A spare has a copy of the mounts, and would see what lies under a new one.
        if is_pending(&self.mount_table, PollFlags::PRI) {
            pool.spares.clear();
        }
        if pool.recent.len() == CREATES_REMEMBERED {
            pool.recent.pop_front();
        }
        pool.recent.push_back(Guess { shape: Some(shape.clone()), workspace: workspace.cloned() });
        // A namespace that has left the network cannot return to it.
        let can_serve =
            |guess: &Guess| guess.shape.as_ref().is_none_or(|own| own.share_net || !shape.share_net);
        let mut ranked: Vec<_> = (pool.spares.iter().enumerate())
            .filter(|(_, (guess, _))| can_serve(guess))
            .map(|(index, (guess, _))| {
                (misfit(&guess.shape, Some(shape)), misfit(&guess.workspace, workspace), index)
            })
            .collect();
        ranked.sort_unstable();
        // Mounting a workspace is quicker than waiting for a spare; starting a shell is not.
        let mut same_shell = ranked.iter().take_while(|(for_shape, ..)| *for_shape == ranked[0].0);
        let ready = same_shell.find(|(.., index)| has_spoken(&pool.spares[*index].1));
        if ready.is_none() {
            self.metrics.spare_misses.inc();
            pool.target = (pool.target + usize::from(self.floor > 0)).min(MOST_UNDER_BURST.max(self.floor));
        }
        let spare = ready.or(ranked.first()).and_then(|&(.., index)| pool.spares.remove(index));
        self.metrics.spares.set(pool.spares.len().try_into().unwrap_or(0));
        if self.is_low(&pool) {
            self.taken.notify_one();
        }
        spare.map(|(_, spare)| spare)
    }

    fn is_low(&self, pool: &Pool) -> bool {
        pool.spares.len() * 2 < self.floor
    }

    /// Keeps the pool full, for ever.
    pub async fn refill(&self) {
        loop {
            drop(self.bursts.write().await);
            while let Some(guess) = self.next_guess() {
                match self.launcher.launch(new_id(), Role::Spare(guess.clone())) {
                    Ok(spare) => lock(&self.pool).spares.push_back((guess, spare)),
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
            if !self.is_low(&lock(&self.pool)) {
                sleep(COURTESY).await;
            }
        }
    }

    /// What to prepare next, if the pool lacks any: the guess that it has fewest of for how often it was right.
    fn next_guess(&self) -> Option<Guess> {
        let Pool { spares, target, recent } = &mut *lock(&self.pool);
        // What came only once may never come again, as when each session has a uid or a directory of its own.
        let recurs =
            |is_like: &dyn Fn(&Guess) -> bool| recent.iter().filter(|other| is_like(other)).count() > 1;
        let likely = |seen: &Guess| Guess {
            shape: (seen.shape.clone())
                .filter(|shape| *shape == self.usual || recurs(&|other| other.shape == seen.shape)),
            workspace: seen.workspace.clone().filter(|_| recurs(&|other| other.workspace == seen.workspace)),
        };
        let mut wanted: Vec<_> = recent.iter().rev().map(likely).collect();
        wanted.extend(wanted.is_empty().then(|| self.usual.clone().into()));
        if recent.len() == CREATES_REMEMBERED {
            spares.retain(|(guess, _)| {
                wanted.iter().any(|want| {
                    misfit(&guess.shape, want.shape.as_ref()) < 2
                        && misfit(&guess.workspace, want.workspace.as_ref()) < 2
                })
            });
        }
        self.metrics.spares.set(spares.len().try_into().unwrap_or(0));

        let supply = |want: &&Guess| {
            let have = spares.iter().filter(|(guess, _)| guess == *want).count();
            have * 1000 / wanted.iter().filter(|other| other == want).count()
        };
        wanted.iter().min_by_key(supply).filter(|_| spares.len() < *target).cloned()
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
