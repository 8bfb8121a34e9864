//! Pulling: once for all who want the same image at the same time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use isoexec_images::registry::Credentials;
use isoexec_images::{Held, Lookup, Name, Progress};
use isoexec_protocol::{Context, Kind, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::job::Task;
use super::transfer::{State, Transfer};
use super::worker::Place;
use super::{Images, unknown};
use crate::lock;

/// When a create asks the image's registry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pull {
    /// If the store lacks the image
    #[default]
    Missing,
    /// Every time, since a tag may have moved
    Always,
    /// Not at all
    Never,
}

/// A pull that is waiting or running.
pub struct Underway {
    name: Name,
    /// Only those who give the same share it, so that no one fails or succeeds by another's.
    credentials: Option<Credentials>,
    state: watch::Sender<State>,
    /// Once it has, it may have read a tag that has moved since.
    has_begun: AtomicBool,
    /// Whether a create wants it. It then goes on without listeners, so that a client that times out and tries again
    /// gets there in the end.
    is_for_create: AtomicBool,
    /// Whether anyone wants the registry asked even if the store has the name.
    is_renewal: AtomicBool,
    ended: CancellationToken,
}

impl Images {
    /// Holds the image that a create names. A stored one costs no process and no wait.
    pub async fn obtain(self: &Arc<Self>, name: &Name, pull: Pull) -> Result<Held> {
        self.obtain_showing(name, pull, drop).await
    }

    /// Like [`Images::obtain`], and gives `show` the progress of a pull.
    pub async fn obtain_showing(
        self: &Arc<Self>,
        name: &Name,
        pull: Pull,
        show: impl FnMut(Progress),
    ) -> Result<Held> {
        let store = self.store()?;
        let transfer = loop {
            {
                // A pull leaves the list after it has named its image, so under this lock one of the two is found.
                let mut pulls = lock(&self.pulls);
                match if pull == Pull::Always { Lookup::Missing } else { store.try_find(name)? } {
                    Lookup::Found(held) => return Ok(*held),
                    Lookup::Missing if pull == Pull::Never => {
                        return Err(Kind::NoImage.because(format!("{}, and pull is never", unknown(name))));
                    }
                    Lookup::Missing => {
                        let underway = self.share_or_begin(&mut pulls, name, None, pull)?;
                        underway.is_for_create.store(true, Ordering::Relaxed);
                        break Transfer::of(&underway.state);
                    }
                    Lookup::Busy => {}
                }
            }
            if let Some(held) = self.find_on_a_thread(name).await? {
                return Ok(held);
            }
        };
        let shared = transfer.finish(show).await?;
        store.hold(&shared.digest)
    }

    async fn find_on_a_thread(&self, name: &Name) -> Result<Option<Held>> {
        let (store, name) = (self.store.clone(), name.clone());
        let found = tokio::task::spawn_blocking(move || store.find(&name)).await;
        found.map_err(std::io::Error::from).cannot("look in the image store")?
    }

    /// Starts to bring the image that has this name in its registry now.
    pub fn pull(self: &Arc<Self>, name: &Name, credentials: Option<Credentials>) -> Result<Transfer> {
        self.store()?;
        let mut pulls = lock(&self.pulls);
        Ok(Transfer::of(&self.share_or_begin(&mut pulls, name, credentials, Pull::Always)?.state))
    }

    fn share_or_begin(
        self: &Arc<Self>,
        pulls: &mut Vec<Arc<Underway>>,
        name: &Name,
        credentials: Option<Credentials>,
        pull: Pull,
    ) -> Result<Arc<Underway>> {
        let mut alike = pulls.iter().filter(|other| other.name == *name);
        let will_do = |other: &&Arc<Underway>| {
            other.credentials == credentials
                && (pull == Pull::Missing || !other.has_begun.load(Ordering::SeqCst))
        };
        if let Some(shared) = alike.clone().find(will_do) {
            shared.is_renewal.fetch_or(pull == Pull::Always, Ordering::Relaxed);
            return Ok(shared.clone());
        }
        // It waits for the one before it, and then finds the layers there.
        let before = alike.next_back().map(|other| other.ended.clone());
        let place = self.downloads.join()?;
        let underway = Arc::new(Underway {
            name: name.clone(),
            credentials,
            state: watch::Sender::default(),
            has_begun: AtomicBool::new(false),
            is_for_create: AtomicBool::new(false),
            is_renewal: AtomicBool::new(pull == Pull::Always),
            ended: CancellationToken::new(),
        });
        pulls.push(underway.clone());
        tokio::spawn(self.clone().see_through(underway.clone(), before, place));
        Ok(underway)
    }

    async fn see_through(
        self: Arc<Self>,
        pull: Arc<Underway>,
        before: Option<CancellationToken>,
        place: Place,
    ) {
        let _ended = pull.ended.clone().drop_guard();
        let fetch = async {
            if let Some(before) = before {
                before.cancelled().await;
                if let Some(held) = self.settle_from_store(&pull).await {
                    return (Ok(held), false);
                }
            }
            (self.fetch(&pull, place).await, true)
        };
        let result = tokio::select! {
            (result, was_pulled) = fetch => match was_pulled {
                true => Some(result),
                false => return pull.state.send_modify(|state| state.result = Some(result.map(Into::into))),
            },
            () = self.abandoned(&pull) => None,
        };
        lock(&self.pulls).retain(|other| !Arc::ptr_eq(other, &pull));
        let label = match &result {
            None => "cancelled",
            Some(Ok(_)) => "ok",
            Some(Err(failure)) if failure.kind == Kind::NoImage => "not_found",
            Some(Err(_)) => "failed",
        };
        self.metrics.image_pulls.get_or_create(&[("result", label)]).inc();
        let error = result.as_ref().and_then(|result| result.as_ref().err()).map(|failure| &failure.message);
        tracing::info!(image = %pull.name, result = label, error, "pull ended");
        pull.state.send_modify(|state| state.result = result.map(|result| result.map(Into::into)));
    }

    /// Takes a pull off the list if the store has its image by now, and that is all that its listeners want. The pull
    /// before it may have had credentials that this one lacks.
    async fn settle_from_store(&self, pull: &Arc<Underway>) -> Option<Held> {
        // The worker meets the same failure, and reports it.
        let held = self.find_on_a_thread(&pull.name).await.ok()??;
        let mut pulls = lock(&self.pulls);
        if pull.is_renewal.load(Ordering::Relaxed) {
            return None;
        }
        pulls.retain(|other| !Arc::ptr_eq(other, pull));
        Some(held)
    }

    /// Resolves once no one wants the pull, and no one can join it any more.
    async fn abandoned(&self, pull: &Arc<Underway>) {
        loop {
            pull.state.closed().await;
            let mut pulls = lock(&self.pulls);
            if pull.is_for_create.load(Ordering::Relaxed) {
                break;
            } else if pull.state.is_closed() {
                return pulls.retain(|other| !Arc::ptr_eq(other, pull));
            }
        }
        std::future::pending().await
    }

    async fn fetch(&self, pull: &Underway, place: Place) -> Result<Held> {
        let turn = place.turn().await;
        let started = Instant::now();
        self.hide_docker_config().await;
        self.allow_evictions(Some(&pull.name)).await?;
        pull.has_begun.store(true, Ordering::SeqCst);
        let mut worker = self.start(Task::Pull(pull.name.clone(), pull.credentials.clone()), turn).await?;
        let post = |progress| {
            pull.state
                .send_modify(|state| _ = self.metrics.image_pulled_bytes.inc_by(state.advance(progress)));
        };
        let outcome = worker.outcome(post).await;
        let (_, held) = self.take_over(worker, outcome).await?;
        self.metrics.image_pull_seconds.observe(started.elapsed().as_secs_f64());
        Ok(held)
    }
}
