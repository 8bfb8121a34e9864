//! Reading a request's body, with room in the [budget](crate::budget) for what is kept of it.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use bytes::Bytes;
use http_body_util::BodyExt;
use isoexec_protocol::Kind;
use tokio::time::{sleep, timeout};

use super::error::{ApiError, Result, invalid};
use crate::budget::{LARGE_BODIES, Lease, SMALL_BODIES, Share};
use crate::lock;

const MAX_KEPT_BYTES: u32 = 16 << 20;
const SMALL_BYTES: u32 = 256 << 10;
/// A body no larger than a connection's own buffer needs no room, so ordinary requests never wait.
const FREE_BYTES: u32 = 16 << 10;
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a silent body may keep room that another waits for.
const PATIENCE: Duration = Duration::from_secs(1);
const ROOM_TIMEOUT: Duration = Duration::from_secs(30);

/// One request's room. The handler keeps a handle until it has answered, since what was parsed is as large.
#[derive(Clone, Default)]
pub struct Room(Arc<Mutex<Option<(&'static Share, Lease)>>>);

impl Room {
    /// Waits until there is room to keep `bytes` in all. `is_final` says that no more will be asked for.
    pub async fn hold(&self, bytes: u64, is_final: bool) -> Result<()> {
        let bytes = u32::try_from(bytes).ok().filter(|&bytes| bytes <= MAX_KEPT_BYTES);
        let bytes = bytes.ok_or_else(|| Kind::TooLarge.because("the body is over the limit of 16 MiB"))?;
        let is_held =
            || lock(&self.0).as_ref().is_some_and(|(_, lease)| lease.num_permits() >= bytes as usize);
        if bytes <= FREE_BYTES || is_held() {
            return Ok(());
        }
        // A body of unknown length takes the most at once. Bodies that grew side by side would wait for each other.
        let (share, most) = match bytes <= SMALL_BYTES {
            true => (&SMALL_BODIES, SMALL_BYTES),
            false => (&LARGE_BODIES, MAX_KEPT_BYTES),
        };
        let lease =
            timeout(ROOM_TIMEOUT, share.take(if is_final { bytes } else { most })).await.map_err(|_| {
                Kind::Unavailable
                    .because("other requests' bodies fill the memory that is set aside for them; try again")
            })?;
        *lock(&self.0) = Some((share, lease));
        Ok(())
    }

    /// Like [`next_chunk`], but a body that stalls gives its room to those who wait.
    pub async fn next_chunk(&self, body: &mut Body) -> Result<Option<Bytes>> {
        let share = lock(&self.0).as_ref().map(|(share, _)| *share);
        let overstayed = async {
            let Some(share) = share else { return pending().await };
            sleep(PATIENCE).await;
            share.wanted().await;
        };
        tokio::select! {
            biased;
            chunk = next_chunk(body) => chunk,
            () = overstayed => Err(timed_out("the body stopped arriving while others waited for its memory")),
        }
    }

    pub async fn read_whole(&self, mut body: Body) -> Result<Vec<u8>> {
        let promised = http_body::Body::size_hint(&body).lower();
        self.hold(promised, true).await?;
        let mut bytes = Vec::with_capacity(promised.try_into().unwrap_or(0));
        while let Some(chunk) = self.next_chunk(&mut body).await? {
            self.hold((bytes.len() + chunk.len()) as u64, false).await?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

pub fn timed_out(message: &str) -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "REQUEST_TIMEOUT", message)
}

/// The next piece of a request's body that is not empty.
pub async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>> {
    let silent = |_| timed_out("the body stopped arriving");
    while let Some(frame) = timeout(SILENCE_TIMEOUT, body.frame()).await.map_err(silent)? {
        let frame =
            frame.map_err(|error| invalid("body", format_args!("is cut off or malformed: {error}")))?;
        if let Some(chunk) = frame.into_data().ok().filter(|chunk| !chunk.is_empty()) {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}
