//! A run's stream, as server-sent events.

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use futures_util::{StreamExt, stream};
use isoexec_protocol::{
    self as protocol, FIRST_EVENT_ID, Frame, Outcome, Reason, RunEvent, RunState, RunStatus, Stream, Time,
    Uuid,
};
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::Api;
use super::error::abridged;
use super::escape::push_json_text;
use super::wire::Timestamp;
use crate::supervisors::Link;

pub const PING_AFTER: Duration = Duration::from_secs(3);

#[derive(Serialize, ToSchema)]
pub struct Usage {
    cpu_ms: u64,
    wall_ms: u64,
    /// Known for background and fresh runs: that of the largest process.
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_memory_bytes: Option<u64>,
}

impl From<protocol::Usage> for Usage {
    fn from(protocol::Usage { cpu_ms, wall_ms, peak_memory_bytes }: protocol::Usage) -> Self {
        Self { cpu_ms, wall_ms, peak_memory_bytes }
    }
}

/// One server-sent event of a run.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the stream, which is written as it comes")]
pub struct Event {
    /// Pings have none.
    id: Option<String>,
    #[schema(pattern = "^(init|stdout|stderr|ping|gap|error|execution_complete)$")]
    event: String,
    /// A JSON object with `type`, `timestamp` and the fields of that type.
    data: String,
}

#[derive(Serialize)]
struct Completion {
    run_id: Uuid,
    exit_code: u8,
    started_at: Timestamp,
    finished_at: Timestamp,
    execution_time: u64,
    reason: &'static str,
    usage: Usage,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
}

/// How a client puts the texts of output events together.
#[derive(Clone, Copy, PartialEq)]
pub enum Joining {
    AsTheyAre,
    /// With a line break between each two, whether or not one is there.
    WithLineBreaks,
}

impl Joining {
    pub fn of(headers: &HeaderMap) -> Self {
        let agent = headers.get(header::USER_AGENT).map_or(&[][..], |agent| agent.as_bytes());
        match memchr::memmem::find(agent, b"OpenSandbox-Go-SDK") {
            Some(_) => Self::WithLineBreaks,
            None => Self::AsTheyAre,
        }
    }
}

pub struct EventStream {
    api: Arc<Api>,
    session: Uuid,
    run: RunStatus,
    /// The id of the last event that the client has.
    last_id: u64,
    /// The output event whose data comes next.
    announced: Option<(u64, Stream)>,
    is_durable: bool,
    joining: Joining,
    /// Whether the run's end has shown that the client had every event already.
    had_last_event: bool,
}

impl Drop for EventStream {
    fn drop(&mut self) {
        if !self.is_durable {
            self.record_end(self.run.started_at, Outcome::killed(Reason::Interrupted));
        } else if !self.has_ended() {
            tracing::info!(session_id = %self.session, run_id = %self.run.id, "run goes on without its client");
        }
    }
}

/// Writes an event up to where its own fields go.
fn open_event(out: &mut Vec<u8>, id: Option<u64>, kind: &str) {
    let _ = id.map(|id| writeln!(out, "id: {id}"));
    let _ = write!(out, "event: {kind}\ndata: {{\"type\":\"{kind}\",\"timestamp\":{}", Time::now().millis());
}

/// `fields` must be an object that is not empty.
pub fn push_event(out: &mut Vec<u8>, id: Option<u64>, kind: &str, fields: &impl Serialize) {
    open_event(out, id, kind);
    let brace = out.len();
    serde_json::to_writer(&mut *out, fields).expect("events have string keys");
    out[brace] = b',';
    out.extend(b"\n\n");
}

pub fn event_response(events: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, events).into_response()
}

impl EventStream {
    /// `after` is the last event that the client has of a durable run, and `None` for any other run.
    pub fn new(api: Arc<Api>, session: Uuid, run: RunStatus, after: Option<u64>, joining: Joining) -> Self {
        Self {
            api,
            session,
            run,
            last_id: after.unwrap_or(0),
            announced: None,
            is_durable: after.is_some(),
            joining,
            had_last_event: false,
        }
    }

    /// For a run that no supervisor took.
    pub fn never_started(api: Arc<Api>, session: Uuid, id: Uuid) -> Self {
        let run = RunStatus {
            id,
            background: false,
            raw: false,
            started_at: Time::now(),
            state: RunState::Queued,
            log_truncated: false,
            truncated: false,
        };
        Self::new(api, session, run, None, Joining::AsTheyAre)
    }

    /// Like [`EventStream::respond`], but a client that has the last event gets 204. Nothing else keeps an
    /// `EventSource` from coming back for ever.
    pub async fn resume(mut self, link: Link) -> Response {
        if !self.has_ended() || self.last_id < FIRST_EVENT_ID {
            return self.respond(Some(link));
        }
        match self.next(link).await {
            (_, None) if self.had_last_event => StatusCode::NO_CONTENT.into_response(),
            (opening, link) => self.respond_with(opening, link),
        }
    }

    /// Dropping the response closes `link`, which ends a run that is not durable.
    pub fn respond(mut self, link: Option<Link>) -> Response {
        let mut opening = Vec::with_capacity(256);
        if self.last_id < FIRST_EVENT_ID {
            self.last_id = FIRST_EVENT_ID;
            open_event(&mut opening, Some(FIRST_EVENT_ID), "init");
            let _ = write!(opening, ",\"text\":\"{}\"}}\n\n", self.run.id);
        }
        if link.is_none() {
            self.push_lost(&mut opening);
        }
        self.respond_with(opening, link)
    }

    fn respond_with(self, opening: Vec<u8>, link: Option<Link>) -> Response {
        let rest = stream::unfold((self, link), async |(mut events, link)| {
            let (bytes, link) = events.next(link?).await;
            Some((bytes, (events, link)))
        });
        event_response(Body::from_stream(stream::iter([opening]).chain(rest).map(Ok::<_, Infallible>)))
    }

    /// The next events, and the link again unless they are the last.
    async fn next(&mut self, mut link: Link) -> (Vec<u8>, Option<Link>) {
        let mut out = Vec::new();
        while out.is_empty() {
            match timeout(PING_AFTER, link.run_event()).await {
                Err(_) => push_event(&mut out, None, "ping", &json!({"text": "pong"})),
                Ok(Ok(Frame::Message(RunEvent::Output { id, stream }))) => {
                    self.announced = Some((id, stream))
                }
                Ok(Ok(Frame::Data(bytes))) => self.push_output(&mut out, &bytes),
                Ok(Ok(Frame::Message(RunEvent::Gap { from, to }))) => {
                    self.last_id = to;
                    push_event(&mut out, Some(to), "gap", &json!({"from": from, "to": to}));
                }
                Ok(Ok(Frame::Message(RunEvent::Finished {
                    next_id,
                    started_at,
                    outcome,
                    warnings,
                    truncated,
                }))) => {
                    self.run.truncated = truncated;
                    link.finish();
                    self.push_end(&mut out, next_id, started_at, outcome, warnings);
                    return (out, None);
                }
                Ok(Err(_)) => {
                    self.push_lost(&mut out);
                    return (out, None);
                }
            }
        }
        (out, Some(link))
    }

    fn push_output(&mut self, out: &mut Vec<u8>, bytes: &[u8]) {
        let Some((id, stream)) = self.announced.take() else { return };
        self.last_id = id;
        out.reserve(bytes.len() + bytes.len() / 3 + 128);
        open_event(out, Some(id), if stream == Stream::Stdout { "stdout" } else { "stderr" });
        if self.run.raw {
            out.extend(b",\"data\":\"");
            out.extend(BASE64.encode(bytes).as_bytes());
        } else {
            out.extend(b",\"text\":\"");
            let unterminated = bytes.strip_suffix(b"\n").filter(|_| self.joining == Joining::WithLineBreaks);
            push_json_text(out, unterminated.unwrap_or(bytes));
        }
        out.extend(b"\"}\n\n");
    }

    /// The supervisor has gone, and the run with it.
    fn push_lost(&mut self, out: &mut Vec<u8>) {
        self.push_end(
            out,
            self.last_id.saturating_add(1),
            self.run.started_at,
            Outcome::killed(Reason::SessionEnded),
            Vec::new(),
        );
    }

    fn push_end(
        &mut self,
        out: &mut Vec<u8>,
        mut id: u64,
        started_at: Time,
        outcome: Outcome,
        warnings: Vec<String>,
    ) {
        let Outcome { exit_code, reason, finished_at, usage } = outcome;
        // The SDKs take the exit code from this event alone.
        if exit_code != 0 {
            let ename = if reason == Reason::Exited { "ExitError" } else { "RuntimeError" };
            let text = format!("{} with code {exit_code}", reason.name());
            let fields = json!({"text": text, "error": {"ename": ename, "evalue": exit_code.to_string(), "traceback": [text]}});
            (id > self.last_id).then(|| push_event(out, Some(id), "error", &fields));
            id = id.saturating_add(1);
        }
        let completion = Completion {
            run_id: self.run.id,
            exit_code,
            started_at: Timestamp(started_at),
            finished_at: Timestamp(finished_at),
            execution_time: usage.wall_ms,
            reason: reason.name(),
            usage: usage.into(),
            warnings: warnings.into_iter().map(abridged).collect(),
            truncated: self.run.truncated,
        };
        self.had_last_event = id <= self.last_id;
        push_event(out, Some(id), "execution_complete", &completion);
        self.record_end(started_at, outcome);
    }

    fn has_ended(&self) -> bool {
        matches!(self.run.state, RunState::Finished(_))
    }

    /// Counts and logs the run, unless it had ended before.
    fn record_end(&mut self, started_at: Time, outcome: Outcome) {
        let Outcome { exit_code, reason, finished_at, usage } = outcome;
        if !self.has_ended() {
            self.run.state = RunState::Finished(outcome);
            self.api.metrics.runs.get_or_create(&[("reason", reason.name())]).inc();
            self.api.metrics.run_seconds.observe(finished_at.since(started_at).as_secs_f64());
            tracing::info!(session_id = %self.session, run_id = %self.run.id, exit_code, reason = reason.name(), wall_ms = usage.wall_ms, "run ended");
        }
    }
}
