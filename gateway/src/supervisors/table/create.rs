//! New sessions: created, or forked.

use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use isoexec_protocol::{Create, Kind, Result, Spec, Uuid};
use tokio::sync::OwnedSemaphorePermit;

use super::{Created, Sessions, to_the_end};
use crate::supervisors::launcher::Begun;

impl Sessions {
    pub async fn create(self: &Arc<Self>, spec: Spec) -> Result<Created> {
        let (sessions, place) = (self.clone(), self.reserve(1)?);
        to_the_end(async move { sessions.create_in(place, spec, None).await }).await
    }

    fn reserve(&self, count: u32) -> Result<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_many_owned(count).map_err(|_| {
            Kind::TooMany.because(format!(
                "this gateway serves at most {} sessions; delete some, or raise --max-sessions",
                self.max_sessions
            ))
        })
    }

    async fn create_in(
        self: &Arc<Self>,
        place: OwnedSemaphorePermit,
        spec: Spec,
        parent: Option<(Uuid, Uuid)>,
    ) -> Result<Created> {
        let started = Instant::now();
        let create = Create { spec, parent, tethered: false };
        let (spare, Begun { status, warnings, namespace_time }) = self.spares.create(&create).await?;
        self.enter(spare.id, Some(status.clone()), Some(spare.supervisor), Some(place))
            .keep_idle(spare.link.into_channel());
        self.metrics.created.inc();
        self.metrics.create_seconds.observe(started.elapsed().as_secs_f64());
        self.metrics.namespace_seconds.observe(namespace_time.as_secs_f64());
        tracing::info!(session_id = %status.id, supervisor_pid = status.supervisor_pid, "session created");
        Ok(Created { status, warnings })
    }

    /// Makes `count` forks, or none.
    pub async fn fork(
        self: &Arc<Self>,
        parent: Uuid,
        checkpoint: Option<Uuid>,
        count: u32,
    ) -> Result<Vec<Created>> {
        let (sessions, mut link) = (self.clone(), self.link(parent).await?);
        let mut places = self.reserve(count)?;
        let (spec, offer) = link.offer(checkpoint).await?;
        to_the_end(async move {
            let places: Vec<_> = std::iter::from_fn(|| places.split(1)).collect();
            let width = std::thread::available_parallelism().map_or(2, usize::from) * 2;
            let forks = stream::iter(places)
                .map(|place| sessions.create_in(place, spec.clone(), Some(offer)))
                .buffer_unordered(width);
            let burst = sessions.spares.bursts.try_read().ok().filter(|_| count > 1);
            let forks: Vec<_> = forks.collect().await;
            drop(burst);
            // The offer lasts as long as this connection.
            drop(link);
            if forks.iter().any(Result::is_err) {
                for fork in forks.iter().flatten() {
                    let _ = sessions.delete(fork.status.id, true).await;
                }
            }
            forks.into_iter().collect()
        })
        .await
    }
}
