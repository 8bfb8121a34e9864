//! Starting, watching and stopping runs.

use std::str::FromStr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use isoexec_protocol::{self as protocol, Kind, LogSpan, Reason, RunSpec, RunState, Screen, Uuid, call};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::{Result, invalid};
use super::events::{Event, EventStream, Joining, Usage};
use super::run_spec::{NewRun, TerminalSize};
use super::wire::{Ids, Json, Query, Timestamp, relay_in, relay_out};
use super::{Binary, Shared};

const MAX_LOG_WAIT: Duration = Duration::from_secs(600);

#[derive(Serialize, ToSchema)]
pub struct StartedRun {
    session_id: Uuid,
    run_id: Uuid,
    started_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
pub struct RunStatus {
    session_id: Uuid,
    run_id: Uuid,
    /// `queued`, `running` or `finished`.
    state: &'static str,
    /// Whether it has not finished.
    running: bool,
    background: bool,
    started_at: Timestamp,
    log_truncated: bool,
    /// Whether output past `max_output_bytes` was dropped.
    truncated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<u8>,
    /// In place of `exit_code`, if the session ended first.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

impl RunStatus {
    pub fn new(session_id: Uuid, status: protocol::RunStatus) -> Self {
        let (state, outcome) = match status.state {
            RunState::Queued => ("queued", None),
            RunState::Running => ("running", None),
            RunState::Finished(outcome) => ("finished", Some(outcome)),
        };
        let is_lost = outcome
            .is_some_and(|outcome| matches!(outcome.reason, Reason::SessionEnded | Reason::UpperLimit));
        Self {
            session_id,
            run_id: status.id,
            state,
            running: outcome.is_none(),
            background: status.background,
            started_at: Timestamp(status.started_at),
            log_truncated: status.log_truncated,
            truncated: status.truncated,
            finished_at: outcome.map(|outcome| Timestamp(outcome.finished_at)),
            exit_code: outcome.filter(|_| !is_lost).map(|outcome| outcome.exit_code),
            error: is_lost.then_some("session terminated"),
            reason: outcome.map(|outcome| outcome.reason.name()),
            usage: outcome.map(|outcome| outcome.usage.into()),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct RunList {
    runs: Vec<RunStatus>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Interruption {
    /// SIGKILL by default.
    signal: Option<SignalName>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a signal's name or number")]
enum SignalName {
    Number(i32),
    Name(String),
}

impl SignalName {
    fn number(self) -> Option<i32> {
        match self {
            Self::Number(number) => (1..=64).contains(&number).then_some(number),
            Self::Name(name) => {
                let name = name.to_ascii_uppercase();
                Signal::from_str(&format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)))
                    .ok()
                    .map(|signal| signal as i32)
            }
        }
    }
}

fn last_event_id(headers: &HeaderMap) -> Result<u64> {
    let value = headers.get("last-event-id").filter(|value| !value.is_empty());
    let parsed = value.map_or(Some(0), |value| value.to_str().ok()?.parse().ok());
    parsed.ok_or_else(|| invalid("Last-Event-ID", "is not the id of an event"))
}

/// Run shell code or a program
#[utoipa::path(
    post, path = "/session/{session_id}/run", operation_id = "run", request_body = NewRun,
    params(("Last-Event-ID" = Option<u64>, Header, description = "When attaching to a durable run, the last event received")),
    responses(
        (status = 200, description = "The run's events", body = Event, content_type = "text/event-stream"),
        (status = 202, description = "A background run has started", body = StartedRun),
    ),
)]
pub async fn start(
    State(api): Shared,
    Ids([session]): Ids<1>,
    headers: HeaderMap,
    Json(run): Json<NewRun>,
) -> Result<Response> {
    let spec = run.into_spec(api.merge_stderr)?;
    let RunSpec { id, background, .. } = spec;
    let after = spec.durable.then(|| last_event_id(&headers)).transpose()?;
    let started = async {
        let mut link = api.sessions.link(session).await?;
        link.call(call::start_run(spec, after.unwrap_or(0))).await.map(|status| (link, status))
    };
    match started.await {
        Ok((link, status)) if background => {
            link.finish();
            tracing::info!(session_id = %session, run_id = %id, "background run started");
            let started =
                StartedRun { session_id: session, run_id: id, started_at: Timestamp(status.started_at) };
            Ok((StatusCode::ACCEPTED, Json(started)).into_response())
        }
        Ok((link, status)) => {
            Ok(EventStream::new(api, session, status, after, Joining::of(&headers)).respond(Some(link)))
        }
        // The SDKs expect these two of a dead session.
        Err(failure) if failure.kind == Kind::Dead && background => Err(invalid("background", failure)),
        Err(failure) if failure.kind == Kind::Dead => {
            Ok(EventStream::never_started(api, session, id).respond(None))
        }
        Err(failure) => Err(failure.into()),
    }
}

/// List the runs that the session remembers
#[utoipa::path(get, path = "/session/{session_id}/runs", operation_id = "list_runs", responses((status = 200, body = RunList)))]
pub async fn list(State(api): Shared, Ids([session]): Ids<1>) -> Result<Json<RunList>> {
    let runs = api.ask(session, call::list_runs()).await?;
    Ok(Json(RunList { runs: runs.into_iter().map(|run| RunStatus::new(session, run)).collect() }))
}

/// Describe a run
#[utoipa::path(get, path = "/session/{session_id}/runs/{run_id}", operation_id = "get_run", responses((status = 200, body = RunStatus)))]
pub async fn get(State(api): Shared, Ids([session, id]): Ids<2>) -> Result<Json<RunStatus>> {
    Ok(Json(RunStatus::new(session, api.ask(session, call::run_status(id)).await?)))
}

/// Signal all that a run started
#[utoipa::path(post, path = "/session/{session_id}/runs/{run_id}/interrupt", request_body = Option<Interruption>, responses((status = 200)))]
pub async fn interrupt(
    State(api): Shared,
    Ids([session, id]): Ids<2>,
    Json(body): Json<Interruption>,
) -> Result<()> {
    let signal = body.signal.map_or(Some(Signal::SIGKILL as i32), SignalName::number);
    let signal = signal.ok_or_else(|| invalid("signal", "is not the name or number of a signal"))?;
    api.ask(session, call::interrupt(id, signal)).await
}

/// Replay and follow a durable run
#[utoipa::path(
    get, path = "/session/{session_id}/runs/{run_id}/events",
    params(("Last-Event-ID" = Option<u64>, Header, description = "The last event received")),
    responses(
        (status = 200, body = Event, content_type = "text/event-stream"),
        (status = 204, description = "The run is over, and the client has its last event"),
    ),
)]
pub async fn events(State(api): Shared, Ids([session, id]): Ids<2>, headers: HeaderMap) -> Result<Response> {
    let after = last_event_id(&headers)?;
    let mut link = api.sessions.link(session).await?;
    let status = link.call(call::follow_run(id, after)).await?;
    Ok(EventStream::new(api, session, status, Some(after), Joining::of(&headers)).resume(link).await)
}

/// Read a background run's log
#[utoipa::path(
    get, path = "/session/{session_id}/runs/{run_id}/logs",
    params(
        ("cursor" = Option<u64>, Query, description = "A byte offset"),
        ("wait" = Option<f64>, Query, minimum = 0, maximum = 600, description = "Seconds to wait for output past the cursor, or for the run's end"),
    ),
    responses((status = 200, body = String, content_type = "text/plain", headers(
        ("EXECD-ISOLATED-TAIL-CURSOR" = u64, description = "The next cursor"),
        ("EXECD-ISOLATED-LOG-SKIPPED" = u64, description = "How many bytes after the cursor are no longer kept"),
    ))),
)]
pub async fn logs(State(api): Shared, Ids([session, id]): Ids<2>, query: Query) -> Result<Response> {
    let cursor = query.number("cursor")?.unwrap_or(0);
    let wait = Duration::try_from_secs_f64(query.get("wait", "a number of seconds")?.unwrap_or(0.0));
    let wait = wait.ok().filter(|wait| *wait <= MAX_LOG_WAIT);
    let wait = wait.ok_or_else(|| invalid("wait", "must be from 0 to 600 seconds"))?;
    let mut link = api.sessions.link(session).await?;
    let LogSpan { next_cursor, skipped } = link.call(call::read_log(id, cursor, wait)).await?;
    let mut response =
        ([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], relay_out(link)).into_response();
    response.headers_mut().insert("execd-isolated-tail-cursor", next_cursor.into());
    if skipped > 0 {
        response.headers_mut().insert("execd-isolated-log-skipped", skipped.into());
    }
    Ok(response)
}

/// Write to the input of a run that was started with `stdin_open`
#[utoipa::path(
    post, path = "/session/{session_id}/runs/{run_id}/stdin",
    params(("close" = Option<bool>, Query, description = "End the input after this")),
    request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 200)),
)]
pub async fn stdin(State(api): Shared, Ids([session, id]): Ids<2>, query: Query, body: Body) -> Result<()> {
    let call = call::write_input(id, query.flag("close")?);
    relay_in(api.sessions.link(session).await?, call, body).await
}

/// Resize a run's terminal
#[utoipa::path(post, path = "/session/{session_id}/runs/{run_id}/resize", request_body = TerminalSize, responses((status = 200)))]
pub async fn resize(
    State(api): Shared,
    Ids([session, id]): Ids<2>,
    Json(size): Json<TerminalSize>,
) -> Result<()> {
    api.ask(session, call::resize(id, size.check()?)).await
}

/// Read what a run's terminal shows
#[utoipa::path(
    get, path = "/session/{session_id}/runs/{run_id}/screen",
    responses((status = 200, body = String, content_type = "text/plain", headers(
        ("EXECD-ISOLATED-CURSOR-ROW" = u64, description = "Counted from 0"),
        ("EXECD-ISOLATED-CURSOR-COL" = u64, description = "Counted from 0"),
    ))),
)]
pub async fn screen(State(api): Shared, Ids([session, id]): Ids<2>) -> Result<Response> {
    let Screen { text, cursor_row, cursor_col } = api.ask(session, call::screen(id)).await?;
    let mut response = text.into_response();
    response.headers_mut().insert("execd-isolated-cursor-row", cursor_row.into());
    response.headers_mut().insert("execd-isolated-cursor-col", cursor_col.into());
    Ok(response)
}
