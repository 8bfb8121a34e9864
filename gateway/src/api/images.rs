//! The store of images.

use std::convert::Infallible;
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use isoexec_images::registry::Credentials;
use isoexec_images::{Name, Pace};
use isoexec_protocol::Failure;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::body::{next_chunk, timed_out};
use super::error::{ApiError, Result, invalid};
use super::events::{PING_AFTER, event_response, push_event};
use super::wire::{Json, Query};
use super::{Binary, Shared};
use crate::images::{Entry, Named, Removed, Step, Transfer};

/// More than any registry's tokens need, and less than a server takes in a header.
const MAX_SECRET_BYTES: usize = 32 << 10;

#[derive(Serialize, ToSchema)]
pub struct ImageList {
    images: Vec<Entry>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageTransfer {
    /// By Docker's rules, so that `python:3.12` is Docker Hub's.
    name: String,
    /// By default, what Docker's `config.json` has for the registry.
    #[schema(value_type = Option<RegistryAuth>)]
    auth: Option<Value>,
}

/// `username` and `password`, or else `token`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistryAuth {
    username: Option<String>,
    password: Option<String>,
    /// A bearer token, which is sent to the registry as it is.
    token: Option<String>,
}

impl ImageTransfer {
    fn checked(self) -> Result<(Name, Option<Credentials>)> {
        Ok((parse_name("name", &self.name)?, self.auth.map(RegistryAuth::checked).transpose()?))
    }
}

impl RegistryAuth {
    /// The parser's own errors would quote a misplaced secret, and clients log errors.
    fn checked(auth: Value) -> Result<Credentials> {
        let malformed = || invalid("auth", "takes the strings username and password, or else token");
        let Self { username, password, token } = serde_json::from_value(auth).map_err(|_| malformed())?;
        if [&username, &password, &token].into_iter().flatten().any(|text| text.len() > MAX_SECRET_BYTES) {
            return Err(invalid("auth", "a value is over 32 KiB"));
        }
        // A token from a file often ends in a line break, which no header can hold.
        match (username, password, token.as_deref().map(str::trim)) {
            (Some(username), Some(_), None) if username.contains(':') => {
                Err(invalid("auth.username", "cannot hold a colon"))
            }
            (Some(username), Some(password), None) => Ok(Credentials::Password { username, password }),
            (None, None, Some(token))
                if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) =>
            {
                Err(invalid("auth.token", "must be printable ASCII without spaces"))
            }
            (None, None, Some(token)) => Ok(Credentials::Token(token.into())),
            _ => Err(malformed()),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTag {
    /// A name that the image has.
    source: String,
    /// The name to give it, which any other image loses.
    name: String,
}

/// One server-sent event of a pull or a push.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the stream, which is written as it comes")]
pub struct ImageEvent {
    #[schema(pattern = "^(progress|ping|complete|error)$")]
    event: String,
    /// A JSON object with `type` and `timestamp`. `progress` has a blob's `digest`, `done_bytes` and `total_bytes`.
    /// The last is `complete`, with `name` and `digest`, or `error`, with `code` and `message`.
    data: String,
}

pub(super) fn parse_name(field: &str, text: &str) -> Result<Name> {
    text.parse().map_err(|failure: Failure| invalid(field, failure))
}

/// An empty value is no name, so that a script whose variable is unset does not act on something else.
pub(super) fn name_in(query: &Query) -> Result<Option<Name>> {
    let mut given = query.all("name");
    match (given.next(), given.next()) {
        (_, Some(_)) => Err(invalid("name", "is given twice")),
        (name, None) => name.map(|name| parse_name("name", &name.to_string_lossy())).transpose(),
    }
}

fn required_name_in(query: &Query) -> Result<Name> {
    name_in(query)?.ok_or_else(|| invalid("name", "is missing from the query"))
}

/// Dropping the response drops `transfer`.
fn events(name: Name, transfer: Transfer) -> Response {
    let events = stream::unfold((name, Some(transfer)), async |(name, transfer)| {
        let mut transfer = transfer?;
        let mut out = Vec::new();
        let step = timeout(PING_AFTER, transfer.next()).await;
        let goes_on = !matches!(step, Ok(Step::Done(_)));
        match step {
            Err(_) => push_event(&mut out, None, "ping", &json!({"text": "pong"})),
            Ok(Step::Progress(news)) => {
                news.iter().for_each(|blob| push_event(&mut out, None, "progress", blob))
            }
            Ok(Step::Done(Ok(arrived))) => {
                let named = Named { name: name.clone(), digest: arrived.digest };
                push_event(&mut out, None, "complete", &named);
            }
            Ok(Step::Done(Err(failure))) => push_event(&mut out, None, "error", &ApiError::from(failure)),
        }
        Some((out, (name, goes_on.then_some(transfer))))
    });
    event_response(Body::from_stream(events.map(Ok::<_, Infallible>)))
}

/// List the stored images
#[utoipa::path(
    get, path = "/images", operation_id = "list_images",
    params(("name" = Option<String>, Query, description = "Only this one, which must be there")),
    responses((status = 200, body = ImageList)),
)]
pub async fn list(State(api): Shared, query: Query) -> Result<Json<ImageList>> {
    Ok(Json(ImageList { images: api.images.list(name_in(&query)?.as_ref()).await? }))
}

/// Pull an image from its registry
#[utoipa::path(
    post, path = "/images/pull", operation_id = "pull_image", request_body = ImageTransfer,
    responses((status = 200, body = ImageEvent, content_type = "text/event-stream")),
)]
pub async fn pull(State(api): Shared, Json(request): Json<ImageTransfer>) -> Result<Response> {
    let (name, credentials) = request.checked()?;
    let transfer = api.images.pull(&name, credentials)?;
    Ok(events(name, transfer))
}

/// Push a stored image to the registry that its name names
#[utoipa::path(
    post, path = "/images/push", operation_id = "push_image", request_body = ImageTransfer,
    responses((status = 200, body = ImageEvent, content_type = "text/event-stream")),
)]
pub async fn push(State(api): Shared, Json(request): Json<ImageTransfer>) -> Result<Response> {
    let (name, credentials) = request.checked()?;
    let transfer = api.images.push(&name, credentials)?;
    Ok(events(name, transfer))
}

/// Import an OCI archive, a `docker save` archive or a plain root tar
#[utoipa::path(
    post, path = "/images/import", operation_id = "import_image",
    params(("name" = Option<String>, Query, description = "By default, the name that the archive has")),
    request_body(content((Binary = "application/x-tar"), (Binary = "application/gzip"), (Binary = "application/zstd"))),
    responses((status = 201, body = Named)),
)]
pub async fn import(State(api): Shared, query: Query, body: Body) -> Result<(StatusCode, Json<Named>)> {
    Ok((StatusCode::CREATED, Json(api.images.import(name_in(&query)?, paced(body), drop).await?)))
}

/// The pieces of a body of any size, which fails if they come too slowly.
pub(super) fn paced(body: Body) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold((body, Pace::over_minutes(1)), async |(mut body, mut pace)| {
        let asked = Instant::now();
        let Some(chunk) = next_chunk(&mut body).await? else { return Result::Ok(None) };
        pace.note(chunk.len(), asked.elapsed())
            .map_err(|slow| timed_out(&format!("the body is too slow: {slow}")))?;
        Ok(Some((chunk, (body, pace))))
    })
}

/// Download an image as an OCI archive
#[utoipa::path(
    get, path = "/images/export", operation_id = "export_image", params(("name" = String, Query)),
    responses((status = 200, body = Binary, content_type = "application/x-tar")),
)]
pub async fn export(State(api): Shared, query: Query) -> Result<Response> {
    let archive = api.images.export(&required_name_in(&query)?).await?;
    // A stream that fails cuts the connection, without the last chunk.
    let logged = archive.inspect(|piece| {
        if let Err(failure) = piece {
            tracing::warn!(error = failure.message, "an export failed half-way");
        }
    });
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], Body::from_stream(logged)).into_response())
}

/// Give an image one more name
#[utoipa::path(
    post, path = "/images/tag", operation_id = "tag_image", request_body = NewTag,
    responses((status = 201, body = Named)),
)]
pub async fn tag(State(api): Shared, Json(tag): Json<NewTag>) -> Result<(StatusCode, Json<Named>)> {
    let source = parse_name("source", &tag.source)?;
    Ok((StatusCode::CREATED, Json(api.images.tag(&source, parse_name("name", &tag.name)?).await?)))
}

/// Remove a name, and the image if that was its last
#[utoipa::path(
    delete, path = "/images", operation_id = "remove_image", params(("name" = String, Query)),
    responses((status = 200, body = Removed)),
)]
pub async fn remove(State(api): Shared, query: Query) -> Result<Json<Removed>> {
    Ok(Json(api.images.remove(&required_name_in(&query)?).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoOptions {}

/// Remove the pulled and unnamed images that no session uses, and the build cache
#[utoipa::path(post, path = "/images/prune", operation_id = "prune_images", responses((status = 200, body = Removed)))]
pub async fn prune(State(api): Shared, Json(NoOptions {}): Json<NoOptions>) -> Result<Json<Removed>> {
    Ok(Json(api.images.prune().await?))
}
