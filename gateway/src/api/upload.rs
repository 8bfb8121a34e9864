//! Multipart upload. Each file streams to the supervisor as it arrives.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Mutex;
use std::task::Poll;

use axum::body::Body;
use axum::extract::Extension;
use axum::http::{HeaderMap, header};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use isoexec_protocol::{BytePath, Call, call};
use multer::{Field, Multipart};
use serde::Deserialize;
use utoipa::ToSchema;

use super::Binary;
use super::body::Room;
use super::error::{ApiError, Result};
use super::file_calls::{Files, User};
use super::files::{MAX_PATHS, Permissions, checked_path};
use super::json::parse_json;
use crate::lock;
use crate::supervisors::Link;

const MAX_METADATA_BYTES: usize = 64 << 10;
/// The parser keeps whatever it cannot yet make sense of, so only this much may come without a part or a chunk.
const MAX_UNPARSED_BYTES: usize = 64 << 10;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Metadata {
    #[schema(value_type = String)]
    path: BytePath,
    mode: Option<u32>,
    owner: Option<String>,
    group: Option<String>,
}

/// The two parts may be repeated. The nth of one goes with the nth of the other, and comes before it.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the form, which is read as it streams")]
struct UploadForm {
    metadata: Metadata,
    file: Binary,
}

fn malformed(error: multer::Error) -> ApiError {
    ApiError::bad("INVALID_FILE", format!("the upload is not whole multipart data: {error}"))
}

/// Write files
#[utoipa::path(
    post, path = "/session/{session_id}/files/upload", params(User),
    request_body(content = UploadForm, content_type = "multipart/form-data"), responses((status = 200)),
)]
pub async fn upload(
    files: Files,
    headers: HeaderMap,
    Extension(room): Extension<Room>,
    body: Body,
) -> Result<()> {
    let link = files.link().await?;
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let boundary = multer::parse_boundary(content_type.unwrap_or_default()).map_err(malformed)?;
    let next = Mutex::new(Poll::Pending);
    let chunks = stream::poll_fn(|_| {
        std::mem::replace(&mut *lock(&next), Poll::Pending)
            .map(|chunk: Option<Bytes>| chunk.map(Ok::<_, Infallible>))
    });
    let feeder = Feeder { body, room, next: &next };
    Upload { files, link, feeder, waiting: VecDeque::new(), waiting_bytes: 0, written: 0 }
        .receive(Multipart::new(chunks, boundary))
        .await
}

/// Gives the parser a chunk only when it can do nothing without. Left to itself, it buffers all that has arrived.
struct Feeder<'a> {
    body: Body,
    room: Room,
    /// What the parser's stream gives when it is next polled.
    next: &'a Mutex<Poll<Option<Bytes>>>,
}

impl Feeder<'_> {
    async fn drive<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> Result<T> {
        let mut step = pin!(step);
        let (mut unparsed, mut last, mut has_ended) = (0, 0, false);
        loop {
            if let Some(done) = step.as_mut().now_or_never() {
                return done.map_err(malformed);
            } else if has_ended {
                return Err(malformed(multer::Error::IncompleteStream));
            } else if unparsed > MAX_UNPARSED_BYTES {
                let why = "the upload's boundary, or the end of a part's headers, was not found";
                return Err(ApiError::bad("INVALID_FILE", why));
            }
            let chunk = self.room.next_chunk(&mut self.body).await?;
            has_ended = chunk.is_none();
            // The latest chunk may yet be of use, so it does not count.
            unparsed += std::mem::replace(&mut last, chunk.as_ref().map_or(0, Bytes::len));
            *lock(self.next) = Poll::Ready(chunk);
        }
    }
}

struct Upload<'a> {
    files: Files,
    link: Link,
    feeder: Feeder<'a>,
    /// Requests whose metadata has come and whose content has not, each with the size of that metadata.
    waiting: VecDeque<(Call<()>, usize)>,
    waiting_bytes: usize,
    written: usize,
}

impl Upload<'_> {
    async fn receive(mut self, mut parts: Multipart<'_>) -> Result<()> {
        while let Some(part) = self.feeder.drive(parts.next_field()).await? {
            match part.name() {
                Some("metadata") if self.waiting.len() + self.written < MAX_PATHS => {
                    self.metadata(part).await?
                }
                Some("metadata") => {
                    return Err(ApiError::bad(
                        "INVALID_FILE",
                        format!("an upload takes at most {MAX_PATHS} files"),
                    ));
                }
                Some("file") => self.file(part).await?,
                other => {
                    return Err(ApiError::bad(
                        "INVALID_FILE",
                        format!("a part is named {:?}, not metadata or file", other.unwrap_or_default()),
                    ));
                }
            }
        }
        self.link.finish();
        match (self.waiting.len(), self.written) {
            (0, 0) => Err(ApiError::bad("INVALID_FILE_METADATA", "the upload has no metadata part")),
            (0, _) => Ok(()),
            (_, 0) => Err(ApiError::bad("INVALID_FILE_CONTENT", "the upload has no file part")),
            _ => Err(ApiError::bad("INVALID_FILE", "the upload has more metadata parts than file parts")),
        }
    }

    async fn file(&mut self, mut part: Field<'_>) -> Result<()> {
        let code = if self.written == 0 { "INVALID_FILE_METADATA" } else { "INVALID_FILE" };
        let (request, size) = self
            .waiting
            .pop_front()
            .ok_or_else(|| ApiError::bad(code, "a file part has no metadata part before it"))?;
        self.waiting_bytes -= size;
        self.link.send(&request).await?;
        while let Some(chunk) = self.feeder.drive(part.chunk()).await? {
            if !chunk.is_empty() {
                self.link.send_data(&chunk).await?;
            }
        }
        self.link.end_data().await?;
        self.written += 1;
        Ok(())
    }

    async fn metadata(&mut self, mut part: Field<'_>) -> Result<()> {
        let refuse =
            |error: ApiError| ApiError::bad("INVALID_FILE_METADATA", format!("metadata: {}", error.message));
        let mut bytes = Vec::new();
        while let Some(chunk) = self.feeder.drive(part.chunk()).await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > MAX_METADATA_BYTES {
                return Err(ApiError::bad("INVALID_FILE_METADATA", "metadata: is over 64 KiB"));
            }
        }
        let Metadata { path, mode, owner, group } = parse_json(&bytes).map_err(refuse)?;
        let request = call::upload(
            checked_path("path", path).map_err(refuse)?,
            Permissions { mode, owner, group }.checked().map_err(refuse)?,
        );
        self.waiting_bytes += bytes.len();
        self.feeder.room.hold(self.waiting_bytes as u64, false).await?;
        self.waiting.push_back((self.files.signed(request), bytes.len()));
        Ok(())
    }
}
