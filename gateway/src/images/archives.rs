//! Importing and exporting, a piece at a time.

use std::fmt::Display;
use std::future::pending;
use std::pin::pin;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use isoexec_images::{Held, Name, Progress};
use isoexec_protocol::{AsyncChannel, Failure, Frame, Kind, Result};

use super::Images;
use super::job::{Named, Outcome, Report, Task};
use super::worker::Worker;

impl Images {
    /// Adds the image in `archive`, whose pieces must not be empty. Without `name`, the archive must have one.
    pub async fn import<E: From<Failure>>(
        &self,
        name: Option<Name>,
        archive: impl Stream<Item = Result<Bytes, E>>,
        show: impl FnMut(Progress),
    ) -> Result<Named, E> {
        self.store()?;
        let turn = self.imports.join()?.turn().await;
        self.allow_evictions(None).await?;
        let mut worker = self.start(Task::Import(name), turn).await?;
        let sender = worker.sender()?;
        let outcome = tokio::select! {
            biased;
            outcome = worker.outcome(show) => outcome,
            error = feed(sender, archive) => {
                worker.end().await;
                self.collect_soon().await;
                return Err(error);
            }
        };
        let (named, _) = self.take_over(worker, outcome).await?;
        tracing::info!(image = %named.name, digest = %named.digest, "image imported");
        Ok(named)
    }

    /// Holds the image that a worker has added, before the worker lets go of it.
    pub(super) async fn take_over(&self, worker: Worker, outcome: Result<Outcome>) -> Result<(Named, Held)> {
        let added = outcome.and_then(|outcome| {
            self.note_evictions(&outcome.pruned.names);
            let named = outcome.added.ok_or_else(|| Kind::Internal.because("a worker added no image"))?;
            self.store.hold(&named.digest).map(|held| (named, held))
        });
        worker.end().await;
        if added.is_err() {
            self.collect_soon().await;
        }
        added
    }

    pub(super) fn note_evictions(&self, names: &[impl Display]) {
        for name in names {
            self.metrics.image_evictions.inc();
            tracing::info!(image = %name, "image evicted");
        }
    }

    /// The image as an OCI archive. It waits for the first piece, so that most failures come before the stream.
    pub async fn export(&self, name: &Name) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let held = self.find(name)?;
        let task = Task::Export(Named { name: name.clone(), digest: held.image().digest.clone() });
        let worker = self.start(task, self.departures.join()?.turn().await).await?;
        let mut pieces = Box::pin(stream::try_unfold(worker, next_piece).fuse());
        let first = pieces.try_next().await?;
        Ok(stream::iter(first.map(Ok)).chain(pieces))
    }
}

/// Sends all of `archive` and then its end. Resolves only if the archive fails.
pub(super) async fn feed<E>(worker: AsyncChannel, archive: impl Stream<Item = Result<Bytes, E>>) -> E {
    let mut pieces = pin!(archive.chain(stream::once(async { Ok(Bytes::new()) })));
    while let Some(piece) = pieces.next().await {
        let sent = match piece {
            Ok(piece) => worker.send_data(&piece).await,
            Err(error) => return error,
        };
        // The worker's last report, or its end, says why it takes no more.
        if sent.is_err() {
            break;
        }
    }
    pending().await
}

async fn next_piece(mut worker: Worker) -> Result<Option<(Bytes, Worker)>> {
    loop {
        match worker.next().await? {
            Frame::Data(piece) => return Ok(Some((piece, worker))),
            Frame::Message(Report::Progress(_) | Report::Build(_)) => {}
            Frame::Message(Report::Done(outcome)) => {
                worker.end().await;
                return outcome.map(|_| None);
            }
        }
    }
}
