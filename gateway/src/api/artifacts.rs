//! Changes, diff, apply and commit.

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use isoexec_protocol::{BytePath, Change, Commit, Committed, Strategy, Uuid, call};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::{Result, invalid};
use super::files::{MAX_PATHS, checked_path};
use super::wire::{Ids, Json, Query, relay_in, relay_out};
use super::{Api, Binary, Shared};
use crate::probe::Feature;
use crate::supervisors::Link;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the query, whose values are read as bytes")]
struct Which {
    /// The path of one of several overlays. The first by default.
    #[param(value_type = Option<String>)]
    workspace: Option<BytePath>,
}

impl Which {
    fn of(query: &Query) -> Option<BytePath> {
        query.first("workspace")
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChangeList {
    /// Each has `path`, `change` (`added`, `modified` or `deleted`), `type` and `size`.
    #[schema(value_type = Vec<Object>)]
    pub changes: Vec<Change>,
    pub stale: bool,
}

impl ChangeList {
    pub async fn fetch(link: Link, workspace: Option<BytePath>) -> isoexec_protocol::Result<Self> {
        let mut changes = Vec::new();
        let stale =
            link.gather(call::changes(workspace, Default::default()), |batch| changes.extend(batch)).await?.0;
        Ok(Self { changes, stale })
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CommitOptions {
    #[schema(value_type = Option<String>, pattern = "^(overwrite|skip-existing|fail-on-conflict)$")]
    strategy: Option<Strategy>,
    /// Only these, and what lies beneath them.
    #[schema(value_type = Option<Vec<String>>)]
    paths: Option<Vec<BytePath>>,
    /// Kill background processes, and drop what was committed from the upper.
    reset_upper_after: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct CommitResult {
    committed: u64,
    #[schema(value_type = Vec<String>)]
    skipped: Vec<BytePath>,
}

async fn link(api: &Api, session: Uuid) -> isoexec_protocol::Result<Link> {
    api.findings.require(Feature::Overlay, "keeping changes")?;
    api.sessions.link_or_retained(session).await
}

/// List what the session changed
#[utoipa::path(get, path = "/session/{session_id}/changes", params(Which), responses((status = 200, body = ChangeList)))]
pub async fn changes(State(api): Shared, Ids([session]): Ids<1>, query: Query) -> Result<Json<ChangeList>> {
    Ok(Json(ChangeList::fetch(link(&api, session).await?, Which::of(&query)).await?))
}

/// Download the changes as an OCI layer
#[utoipa::path(get, path = "/session/{session_id}/diff", params(Which), responses((status = 200, body = Binary, content_type = "application/gzip")))]
pub async fn diff(State(api): Shared, Ids([session]): Ids<1>, query: Query) -> Result<Response> {
    let mut link = link(&api, session).await?;
    link.call(call::diff(Which::of(&query), Default::default())).await?;
    let disposition = format!("attachment; filename=\"{session}.tar.gz\"");
    Ok((
        [(header::CONTENT_TYPE, "application/gzip".into()), (header::CONTENT_DISPOSITION, disposition)],
        relay_out(link),
    )
        .into_response())
}

/// Take an OCI layer into the session
#[utoipa::path(
    post, path = "/session/{session_id}/apply", params(Which),
    request_body(content = Binary, content_type = "application/gzip"), responses((status = 200)),
)]
pub async fn apply(State(api): Shared, Ids([session]): Ids<1>, query: Query, body: Body) -> Result<()> {
    relay_in(api.sessions.link(session).await?, call::apply(Which::of(&query)), body).await
}

/// Write the changes to the workspace
#[utoipa::path(
    post, path = "/session/{session_id}/commit", params(Which),
    request_body = Option<CommitOptions>, responses((status = 200, body = CommitResult)),
)]
pub async fn commit(
    State(api): Shared,
    Ids([session]): Ids<1>,
    query: Query,
    Json(options): Json<CommitOptions>,
) -> Result<Json<CommitResult>> {
    let CommitOptions { strategy, paths, reset_upper_after } = options;
    if paths.as_ref().is_some_and(|paths| paths.len() > MAX_PATHS) {
        return Err(invalid("paths", format_args!("has more than {MAX_PATHS} entries")));
    }
    let paths =
        paths.map(|paths| paths.into_iter().map(|path| checked_path("paths", path)).collect()).transpose()?;
    let commit = Commit {
        strategy: strategy.unwrap_or_default(),
        paths,
        reset: reset_upper_after.unwrap_or(false),
        ..Commit::default()
    };
    let link = link(&api, session).await?;
    let Committed { committed, skipped, .. } =
        link.gather(call::commit(Which::of(&query), commit), |_| {}).await?;
    api.table.count_commit();
    tracing::info!(session_id = %session, committed, "committed");
    Ok(Json(CommitResult { committed, skipped }))
}
