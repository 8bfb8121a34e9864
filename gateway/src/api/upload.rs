//! Multipart upload. Each file streams to the supervisor as it arrives.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use isoexec_protocol::{BytePath, Call, call};
use multer::{Field, Multipart};
use serde::Deserialize;
use utoipa::ToSchema;

use super::error::{ApiError, Result};
use super::files::{MAX_PATHS, Permissions, checked_path};
use super::wire::{Ids, next_chunk, parse_json};
use super::{Binary, Shared};
use crate::supervisors::Link;

const MAX_METADATA_BYTES: usize = 64 << 10;
/// The parser keeps whatever it cannot yet make sense of, so only this much may come without a part or a chunk.
const MAX_UNPARSED_BYTES: usize = 8 << 20;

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
    match error {
        multer::Error::StreamReadFailed(cause) if cause.is::<Interrupted>() => {
            cause.downcast::<Interrupted>().map_or_else(
                |cause| ApiError::bad("INVALID_FILE", cause.to_string()),
                |interrupted| interrupted.0,
            )
        }
        other => ApiError::bad("INVALID_FILE", format!("the upload is not whole multipart data: {other}")),
    }
}

/// Carries our own error through the parser.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
struct Interrupted(ApiError);

/// Write files
#[utoipa::path(
    post, path = "/session/{session_id}/files/upload",
    request_body(content = UploadForm, content_type = "multipart/form-data"), responses((status = 200)),
)]
pub async fn upload(
    State(api): Shared,
    Ids([session]): Ids<1>,
    headers: HeaderMap,
    mut body: Body,
) -> Result<()> {
    let unparsed = AtomicUsize::new(0);
    let link = api.sessions.link(session).await?;
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let boundary = multer::parse_boundary(content_type.unwrap_or_default()).map_err(malformed)?;
    let chunks = futures_util::stream::try_unfold((&mut body, &unparsed), async |(body, unparsed)| {
        let Some(chunk) = next_chunk(body).await.map_err(Interrupted)? else { return Ok(None) };
        match unparsed.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_UNPARSED_BYTES {
            true => Err(Interrupted(ApiError::bad("INVALID_FILE", "the upload's boundary was not found"))),
            false => Ok(Some((chunk, (body, unparsed)))),
        }
    });
    Upload { link, waiting: VecDeque::new(), written: 0, unparsed: &unparsed }
        .receive(Multipart::new(chunks, boundary))
        .await
}

struct Upload<'a> {
    link: Link,
    /// Requests whose metadata has come, and whose content has not.
    waiting: VecDeque<Call<()>>,
    written: usize,
    unparsed: &'a AtomicUsize,
}

impl Upload<'_> {
    async fn receive(mut self, mut parts: Multipart<'_>) -> Result<()> {
        while let Some(part) = parts.next_field().await.map_err(malformed)? {
            self.unparsed.store(0, Ordering::Relaxed);
            match part.name() {
                Some("metadata") if self.waiting.len() + self.written < MAX_PATHS => {
                    self.waiting.push_back(metadata(part).await?)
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
        let request = self
            .waiting
            .pop_front()
            .ok_or_else(|| ApiError::bad(code, "a file part has no metadata part before it"))?;
        self.link.send(&request).await?;
        while let Some(chunk) = part.chunk().await.map_err(malformed)? {
            self.unparsed.store(0, Ordering::Relaxed);
            if !chunk.is_empty() {
                self.link.send_data(&chunk).await?;
            }
        }
        self.link.end_data().await?;
        self.written += 1;
        Ok(())
    }
}

async fn metadata(mut part: Field<'_>) -> Result<Call<()>> {
    let refuse =
        |error: ApiError| ApiError::bad("INVALID_FILE_METADATA", format!("metadata: {}", error.message));
    let mut bytes = Vec::new();
    while let Some(chunk) = part.chunk().await.map_err(malformed)? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > MAX_METADATA_BYTES {
            return Err(ApiError::bad("INVALID_FILE_METADATA", "metadata: is over 64 KiB"));
        }
    }
    let Metadata { path, mode, owner, group } = parse_json(&bytes).map_err(refuse)?;
    Ok(call::upload(
        checked_path("path", path).map_err(refuse)?,
        Permissions { mode, owner, group }.checked().map_err(refuse)?,
    ))
}
