//! A pull or a push, as its listeners see it.
//!
//! The work is a task of its own, which posts only its latest state. So a slow listener delays no one and costs no
//! memory: it just hears less often.

use std::sync::Arc;

use isoexec_images::registry::Credentials;
use isoexec_images::{Digest, Held, Name, Progress};
use isoexec_protocol::{Kind, Result};
use tokio::sync::watch;

use super::Images;
use super::job::{Named, Task};

#[derive(Default)]
pub(super) struct State {
    /// In the order in which they began.
    blobs: Vec<Progress>,
    pub result: Option<Result<Arrived>>,
}

/// An image that has come to the store, or to a registry.
#[derive(Clone)]
pub struct Arrived {
    /// That which it has there.
    pub digest: Digest,
    /// It stays in the store until the last listener has gone.
    _held: Arc<Held>,
}

impl From<Held> for Arrived {
    fn from(held: Held) -> Self {
        Self { digest: held.image().digest.clone(), _held: Arc::new(held) }
    }
}

impl State {
    /// Returns how many more bytes are done than before.
    pub fn advance(&mut self, progress: Progress) -> u64 {
        let now = progress.done_bytes;
        match self.blobs.iter_mut().find(|blob| blob.digest == progress.digest) {
            Some(blob) => now.saturating_sub(std::mem::replace(blob, progress).done_bytes),
            None => {
                self.blobs.push(progress);
                now
            }
        }
    }
}

/// One listener.
pub struct Transfer {
    state: watch::Receiver<State>,
    heard: Vec<Progress>,
}

pub enum Step {
    /// The blobs that have moved on.
    Progress(Vec<Progress>),
    Done(Result<Arrived>),
}

impl Transfer {
    pub(super) fn of(state: &watch::Sender<State>) -> Self {
        Self { state: state.subscribe(), heard: Vec::new() }
    }

    /// May be cancelled.
    pub async fn next(&mut self) -> Step {
        let has_news = |state: &State| state.blobs != self.heard || state.result.is_some();
        let Ok(state) = self.state.wait_for(has_news).await else {
            return Step::Done(Err(Kind::Unavailable.because("the gateway is stopping")));
        };
        let is_news = |(index, blob): &(usize, &Progress)| self.heard.get(*index) != Some(blob);
        let news: Vec<_> =
            state.blobs.iter().enumerate().filter(is_news).map(|(_, blob)| blob.clone()).collect();
        self.heard.clone_from(&state.blobs);
        match &state.result {
            Some(result) if news.is_empty() => Step::Done(result.clone()),
            _ => Step::Progress(news),
        }
    }

    /// Waits for its end, and gives `show` its progress meanwhile.
    pub async fn finish(mut self, mut show: impl FnMut(Progress)) -> Result<Arrived> {
        loop {
            match self.next().await {
                Step::Progress(news) => news.into_iter().for_each(&mut show),
                Step::Done(result) => return result,
            }
        }
    }
}

impl Images {
    /// Starts to send an image to the registry that its name names. That ends if the [`Transfer`] is dropped.
    pub fn push(self: &Arc<Self>, name: &Name, credentials: Option<Credentials>) -> Result<Transfer> {
        let held = self.find(name)?;
        let place = self.departures.join()?;
        let task = Task::Push(Named { name: name.clone(), digest: held.image().digest.clone() }, credentials);
        let state = watch::Sender::default();
        let transfer = Transfer::of(&state);
        let images = self.clone();
        tokio::spawn(async move {
            let push = async {
                let turn = place.turn().await;
                images.hide_docker_config().await;
                let mut worker = images.start(task, turn).await?;
                let post = |progress| state.send_modify(|state| _ = state.advance(progress));
                let outcome = worker.outcome(post).await;
                worker.end().await;
                let pushed =
                    outcome?.added.ok_or_else(|| Kind::Internal.because("a worker pushed no image"))?;
                Ok(Arrived { digest: pushed.digest, ..held.into() })
            };
            tokio::select! {
                result = push => state.send_modify(|state| state.result = Some(result)),
                () = state.closed() => {}
            }
        });
        Ok(transfer)
    }
}
