//! The pool of spares: supervisors started ahead of their sessions.
//!
//! It follows demand. It grows when a create finds no spare ready, shrinks when none comes for a while, and
//! prepares its spares for what the last creates asked for.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use isoexec_protocol::{
    Context, Create, Created, Groundwork, Kind, NetworkMode, Preparation, Result, Shape, is_pending,
};
use rustix::event::PollFlags;
use tokio::sync::{Notify, RwLock};
use tokio::time::{sleep, timeout};

use super::launcher::{HUNG_MOUNT, Launched, Launcher};
use crate::lock;
use crate::metrics::Metrics;

const MOST_UNDER_BURST: usize = 32;
const CREATES_REMEMBERED: usize = 8;
const SHRINK_AFTER: Duration = Duration::from_secs(5);
/// After a create: long enough for its first run to have the CPUs to themselves.
const REFILL_DELAY: Duration = Duration::from_millis(2);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// For all the steps of a create together.
const CREATE_TIMEOUT: Duration = Duration::from_secs(60);
/// For a spare that is still being prepared, before a create does without it.
const READY_TIMEOUT: Duration = Duration::from_secs(5);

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
    /// Held while spares let go of their images, so that a second caller waits for them too.
    dismissal: tokio::sync::Mutex<()>,
    /// Shows as exceptional when the container's mounts have changed.
    mount_table: File,
}

#[derive(Default)]
struct Pool {
    /// Oldest first.
    spares: VecDeque<(Preparation, Launched)>,
    target: usize,
    /// The fullest preparation that would have served each of the last creates.
    recent: VecDeque<Preparation>,
}

/// How much of a preparation is of use on the way to another, best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Whole,
    Shell,
    Groundwork,
    Namespace,
    /// The spare must throw all of it away.
    Wrong,
}

fn shape_of(preparation: &Preparation) -> Option<&Shape> {
    match preparation {
        Preparation::Nothing | Preparation::Namespace(_) => None,
        Preparation::Shell(shape) => Some(shape),
        Preparation::Session(spec) => Some(&spec.shape),
    }
}

fn groundwork_of(preparation: &Preparation) -> Option<Groundwork> {
    match preparation {
        Preparation::Namespace(groundwork) => Some(*groundwork),
        _ => shape_of(preparation).map(Groundwork::of),
    }
}

fn fit(prepared: &Preparation, wanted: &Preparation) -> Fit {
    match (prepared, groundwork_of(wanted)) {
        _ if prepared == wanted => Fit::Whole,
        (Preparation::Shell(shape), _) if shape_of(wanted) == Some(shape) => Fit::Shell,
        (Preparation::Namespace(laid), Some(needed)) if *laid == needed => Fit::Groundwork,
        (Preparation::Namespace(laid), Some(needed)) if laid.network.leads_to(needed.network) => {
            Fit::Namespace
        }
        _ => Fit::Wrong,
    }
}

/// The fullest preparation that would serve `create`.
fn wanted_by(create: &Create) -> Preparation {
    let shape = &create.spec.shape;
    if shape.root.is_some() && shape.image().is_none() {
        // A shell that waited on an overlay of the container's root would have looked up files that change.
        Preparation::Namespace(Groundwork::of(shape))
    } else if create.parent.is_none() && create.spec.can_be_prepared() {
        Preparation::Session(create.spec.clone().into())
    } else {
        Preparation::Shell(shape.clone().into())
    }
}

/// Whether a spare has said that it is ready, or has ended, and that has not been read yet.
fn has_spoken(spare: &Launched) -> bool {
    is_pending(&spare.link, PollFlags::IN)
}

/// Asks for a refill once a create is over, however it ends. Sooner, making another spare would compete with it.
struct RefillAfter<'a>(&'a Notify);

impl Drop for RefillAfter<'_> {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

impl Spares {
    pub fn new(launcher: Arc<Launcher>, metrics: Arc<Metrics>, floor: usize, usual: Shape) -> Result<Self> {
        Ok(Self {
            launcher,
            metrics,
            floor,
            usual,
            pool: Mutex::new(Pool { target: floor, ..Pool::default() }),
            taken: Notify::new(),
            bursts: RwLock::new(()),
            dismissal: tokio::sync::Mutex::new(()),
            mount_table: File::open("/proc/self/mountinfo").cannot("watch the mount table")?,
        })
    }

    /// Makes a session in the best spare, or else in a new supervisor.
    pub async fn create(&self, create: &Create) -> Result<(Launched, Created)> {
        let _refill = RefillAfter(&self.taken);
        let wanted = wanted_by(create);
        let attempts = async {
            // A spare that failed, hangs, or was killed while it waited, must not fail the request.
            if let Some(mut spare) = self.take_best(wanted.clone())
                && matches!(timeout(READY_TIMEOUT, spare.booted()).await, Ok(Ok(())))
            {
                match self.create_in(spare, create).await {
                    Err(failure) if failure.kind == Kind::Unavailable => {}
                    created => return created,
                }
            }
            self.create_in(self.launcher.spare(Preparation::Nothing)?, create).await
        };
        let late =
            |_| Err(Kind::Unavailable.because(format!("the session was not made in 60 s; {HUNG_MOUNT}")));
        let created = match create.parent {
            // A fork may rightly wait for a long commit, and each of its waits has a bound.
            Some(_) => attempts.await,
            None => timeout(CREATE_TIMEOUT, attempts).await.unwrap_or_else(late),
        };
        if matches!((&created, &wanted), (Err(failure), Preparation::Session(_)) if failure.kind == Kind::Unavailable)
        {
            // Spares for this workspace would meet the same hung mount.
            let mut pool = lock(&self.pool);
            pool.recent.retain(|recent| *recent != wanted);
            pool.spares.retain(|(prepared, _)| *prepared != wanted);
        }
        created
    }

    async fn create_in(&self, mut spare: Launched, create: &Create) -> Result<(Launched, Created)> {
        match spare.create(create.clone()).await {
            Ok(created) => Ok((spare, created)),
            Err(failure) => {
                if failure.kind == Kind::Unavailable {
                    // What the supervisor lacked for the session, it may also lack for clearing up.
                    spare.end().await;
                    self.launcher.litter.notify_one();
                }
                Err(failure)
            }
        }
    }

    fn take_best(&self, wanted: Preparation) -> Option<Launched> {
        let mut pool = lock(&self.pool);
        // A spare has a copy of the mounts, and would see what lies under a new one.
        if is_pending(&self.mount_table, PollFlags::PRI) {
            pool.spares.clear();
        }
        let mut ranked: Vec<_> =
            pool.spares.iter().map(|(prepared, _)| fit(prepared, &wanted)).zip(0..).collect();
        ranked.sort_unstable();
        // Mounting a workspace is quicker than waiting for a spare; starting a shell is not.
        let mut worth_taking = ranked.iter().take_while(|(fit, _)| *fit <= ranked[0].0.max(Fit::Shell));
        let ready = worth_taking.find(|(_, index)| has_spoken(&pool.spares[*index].1));
        if ready.is_none() {
            self.metrics.spare_misses.inc();
            pool.target = (pool.target + usize::from(self.floor > 0)).min(MOST_UNDER_BURST.max(self.floor));
        }
        // One that is being prepared for something else is not worth waiting for, and may never be ready.
        let spare = ready
            .or(ranked.first().filter(|(fit, _)| *fit != Fit::Wrong))
            .and_then(|&(_, index)| pool.spares.remove(index));

        if pool.recent.len() == CREATES_REMEMBERED {
            pool.recent.pop_front();
        }
        pool.recent.push_back(wanted);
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
            while let Some(preparation) = self.next_preparation() {
                match self.launcher.spare(preparation.clone()) {
                    Ok(spare) => lock(&self.pool).spares.push_back((preparation, spare)),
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
                // The oldest go, but for the one that would serve the last create again.
                let Pool { spares, recent, .. } = &mut *pool;
                if let Some(index) = spares.iter().rposition(|(prepared, _)| Some(prepared) == recent.back())
                {
                    spares.swap(index, spares.len() - 1);
                }
                let excess = pool.spares.len().saturating_sub(self.floor);
                pool.spares.drain(..excess);
            }
            if !self.is_low(&lock(&self.pool)) {
                sleep(REFILL_DELAY).await;
            }
        }
    }

    /// What to prepare next, if the pool lacks any: what it has fewest of for how likely that is to be asked for.
    fn next_preparation(&self) -> Option<Preparation> {
        let Pool { spares, target, recent } = &mut *lock(&self.pool);
        let likely = likely(recent, &self.usual);
        if recent.len() == CREATES_REMEMBERED {
            spares.retain(|(prepared, _)| likely.iter().any(|wanted| fit(prepared, wanted) != Fit::Wrong));
        }
        self.metrics.spares.set(spares.len().try_into().unwrap_or(0));

        let supply = |wanted: &&Preparation| {
            let have = spares.iter().filter(|(prepared, _)| prepared == *wanted).count();
            have * 1000 / likely.iter().filter(|other| other == wanted).count()
        };
        likely.iter().min_by_key(supply).filter(|_| spares.len() < *target).cloned()
    }

    /// Ends the spares that hold any other image than those with these digests, and waits until they have let go.
    /// No more are prepared for such an image until it is asked for again.
    pub async fn dismiss_images_but(&self, digests: &[String]) {
        let stays = |preparation: &Preparation| {
            shape_of(preparation).and_then(Shape::image).is_none_or(|image| digests.contains(&image.digest))
        };
        let _dismissal = self.dismissal.lock().await;
        let leaving: VecDeque<_>;
        {
            let Pool { spares, recent, .. } = &mut *lock(&self.pool);
            recent.retain(stays);
            (*spares, leaving) = spares.drain(..).partition(|(prepared, _)| stays(prepared));
        }
        if !leaving.is_empty() {
            let _refill = RefillAfter(&self.taken);
            join_all(leaving.into_iter().map(|(_, spare)| spare.end())).await;
        }
    }

    /// Ends every spare, and waits until they have cleared up.
    pub async fn dismiss(&self) {
        let spares = std::mem::take(&mut lock(&self.pool).spares);
        join_all(spares.into_iter().map(|(_, spare)| spare.end())).await;
    }
}

/// What the next creates may need, latest first and each as often as it is likely.
fn likely(recent: &VecDeque<Preparation>, usual: &Shape) -> Vec<Preparation> {
    // What came only once may never come again, as when each session has a uid or a directory of its own.
    let recurs =
        |is_like: &dyn Fn(&Preparation) -> bool| recent.iter().filter(|other| is_like(other)).count() > 1;
    let mut its_fork = usual.clone();
    its_fork.set_network(NetworkMode::Private);
    let worth_preparing = |seen: &Preparation| match shape_of(seen) {
        _ if recurs(&|other| other == seen) => seen.clone(),
        Some(shape)
            if shape == usual || *shape == its_fork || recurs(&|other| shape_of(other) == Some(shape)) =>
        {
            Preparation::Shell(shape.clone().into())
        }
        Some(shape) => Preparation::Namespace(Groundwork::of(shape)),
        None => seen.clone(),
    };
    let mut likely: Vec<_> = recent.iter().rev().map(worth_preparing).collect();
    // A prepared session serves nothing but its own spec, so one shell is kept for a fork or another workspace.
    if likely.iter().all(|preparation| matches!(preparation, Preparation::Session(_))) {
        likely.push(Preparation::Shell(likely.first().and_then(shape_of).unwrap_or(usual).clone().into()));
    }
    likely
}
