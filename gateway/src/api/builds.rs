//! Building an image from a Dockerfile.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use futures_util::stream;
use isoexec_images::build::Request;
use isoexec_protocol::{self as protocol, Kind};
use serde::Serialize;
use serde_json::json;
use tokio::sync::mpsc::{self, Sender};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::error::{ApiError, Result, invalid};
use super::events::{PING_AFTER, event_response, push_event};
use super::images::{name_in, paced};
use super::wire::Query;
use super::{Api, Binary, Shared};
use crate::images::{Build, BuildError, BuildEvent as Event, Patron, Steps};
use crate::network::AskedNetwork;
use crate::probe::Feature;

/// How many events may wait for the client.
const EVENTS_AHEAD: usize = 16;
/// A client that reads nothing for this long loses its build, for whose step others may be waiting.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// One server-sent event of a build.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the stream, which is written as it comes")]
pub struct BuildEvent {
    #[schema(pattern = "^(step|output|progress|ping|complete|error)$")]
    event: String,
    /// A JSON object with `type` and `timestamp`. `step` has `line`, `text` and `status`, `output` has `text`, and
    /// `progress` is as in a pull. The last is `complete`, with `name` and `digest`, or `error`, with `code`,
    /// `message`, `line`, `exit_code` and `output`.
    data: String,
}

#[derive(Serialize)]
struct Failed {
    #[serde(flatten)]
    error: ApiError,
    line: Option<usize>,
    exit_code: Option<u8>,
    output: String,
}

impl From<BuildError> for Failed {
    fn from(BuildError { failure, line, exit_code, output }: BuildError) -> Self {
        let error = match (failure.kind, line) {
            (Kind::Invalid | Kind::Conflict, Some(_)) => ApiError::bad("BUILD_FAILED", failure.message),
            _ => failure.into(),
        };
        Self { error, line, exit_code, output }
    }
}

struct Client {
    api: Arc<Api>,
    network: AskedNetwork,
    events: Sender<Vec<u8>>,
}

fn framed(kind: &str, data: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::new();
    push_event(&mut out, None, kind, data);
    out
}

fn frame_of(event: Event) -> Vec<u8> {
    match event {
        Event::Step(notice) => framed("step", &notice),
        Event::Output(text) => framed("output", &json!({"text": text})),
        Event::Progress(progress) => framed("progress", &progress),
    }
}

impl Patron for Client {
    async fn sessions(&mut self) -> protocol::Result<Steps> {
        self.api.findings.require(Feature::Isolation, "RUN")?;
        let launcher = self.api.table.launcher.clone();
        Ok(Steps { launcher, limits: self.api.defaults.limits, network: self.network.clone() })
    }

    async fn show(&mut self, event: Event) -> protocol::Result<()> {
        let sent = self.events.send_timeout(frame_of(event), STALL_TIMEOUT).await;
        sent.map_err(|_| Kind::Unavailable.because("the client does not read the build's output"))
    }

    fn offer(&mut self, event: Event) {
        self.events.try_send(frame_of(event)).ok();
    }
}

impl Client {
    /// Ends the build if the response is dropped.
    async fn attend(mut self, build: Build) {
        let events = self.events.clone();
        let last = tokio::select! {
            built = build.finish(&mut self) => match built {
                Ok(named) => framed("complete", &named),
                Err(error) => framed("error", &Failed::from(error)),
            },
            () = events.closed() => return,
        };
        events.send(last).await.ok();
    }
}

fn request_in(query: &Query) -> Result<Request> {
    let argument = |pair: protocol::BytePath| {
        let text = pair.to_str().filter(|text| !text.contains('\0'));
        // The value may be a secret, so it is not quoted.
        match text.and_then(|text| text.split_once('=')).filter(|(name, _)| !name.is_empty()) {
            Some((name, value)) => Ok((name.into(), value.into())),
            None => Err(invalid("arg", "must be NAME=value, in UTF-8 and without a NUL")),
        }
    };
    Ok(Request {
        name: name_in(query)?,
        dockerfile: query.get("dockerfile", "UTF-8")?,
        target: query.get("target", "UTF-8")?,
        arguments: query.all("arg").map(argument).collect::<Result<_>>()?,
        no_cache: query.flag("no_cache")?,
    })
}

/// An empty `allow` is a list with no entries.
fn network_in(query: &Query) -> Result<AskedNetwork> {
    let entry =
        |text: protocol::BytePath| text.to_string_lossy().parse().map_err(|why| invalid("allow", why));
    let entries = query.all("allow").filter(|text| !text.as_bytes().is_empty()).map(entry);
    let allow = query.all("allow").next().map(|_| entries.collect()).transpose()?;
    Ok(AskedNetwork::new(query.get("network", "shared, private or none")?, allow)?)
}

/// Build an image from a Dockerfile, with its context as the body
#[utoipa::path(
    post, path = "/images/build", operation_id = "build_image",
    params(
        ("name" = Option<String>, Query, description = "By default `built`, with the image's digest"),
        ("dockerfile" = Option<String>, Query, description = "Its path in the context; by default `Dockerfile`"),
        ("target" = Option<String>, Query, description = "The stage to build; by default the last"),
        ("arg" = Option<Vec<String>>, Query, description = "`NAME=value` for an ARG"),
        ("no_cache" = Option<bool>, Query, description = "Run every step anew"),
        ("network" = Option<String>, Query, description = "That of each RUN: `shared`, `none`, or by default `private`"),
        ("allow" = Option<Vec<String>>, Query, description = "All that a private RUN may reach"),
    ),
    request_body(content((Binary = "application/x-tar"), (Binary = "application/gzip"), (Binary = "application/zstd"))),
    responses((status = 200, body = BuildEvent, content_type = "text/event-stream")),
)]
pub async fn build(State(api): Shared, query: Query, body: Body) -> Result<Response> {
    let network = network_in(&query)?;
    let build = api.images.begin_build(request_in(&query)?, paced(body)).await?;
    let (events, waiting) = mpsc::channel(EVENTS_AHEAD);
    tokio::spawn(Client { api, network, events }.attend(build));
    let frames = stream::unfold(waiting, async |mut waiting| {
        let ping = |_| Some(framed("ping", &json!({"text": "pong"})));
        let frame = timeout(PING_AFTER, waiting.recv()).await.unwrap_or_else(ping)?;
        Some((Ok::<_, Infallible>(frame), waiting))
    });
    Ok(event_response(Body::from_stream(frames)))
}
