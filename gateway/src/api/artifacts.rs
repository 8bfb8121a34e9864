//! Changes, diff, apply and commit.

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use isoexec_protocol::{
    BytePath, Call, Change, ChangeKind, Commit, Committed, Content, FileKind, Filter, Strategy, Uuid, call,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::{Result, invalid};
use super::files::{MAX_PATHS, checked_path, octal_digits};
use super::wire::{Ids, Json, Query, relay_in, relay_out};
use super::{Api, Binary, Shared};
use crate::probe::Feature;
use crate::supervisors::Link;

/// Globs are compiled for each request, and every change is matched against them.
const MAX_GLOBS: usize = 1000;
const MAX_GLOB_BYTES: usize = 1024;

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

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the query, whose values are read as bytes")]
struct Selection {
    /// Only these, and what lies beneath them. Each is relative to the workspace, or absolute inside it.
    path: Option<Vec<String>>,
    /// Globs for what to leave out.
    exclude: Option<Vec<String>>,
    /// Tell the changes from this checkpoint, or with `fork` from the session as created.
    since: Option<String>,
}

impl Selection {
    fn of(query: &Query) -> Result<Filter> {
        let paths = checked_paths("path", query.all("path").collect())?;
        let text = |glob: BytePath| {
            let text = glob.to_str().map(str::to_owned);
            text.ok_or_else(|| invalid("exclude", format_args!("{glob:?} is not UTF-8")))
        };
        let exclude = checked_globs(query.all("exclude").map(text).collect::<Result<_>>()?)?;
        let since = query.get("since", "a checkpoint's id, or fork")?;
        Ok(Filter { paths: (!paths.is_empty()).then_some(paths), exclude, since })
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the query")]
struct Form {
    /// `tar` by default.
    #[param(pattern = "^(tar|patch)$")]
    format: Option<String>,
}

/// The form of a diff.
#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DiffFormat {
    /// A tar.gz in the OCI layer convention
    #[default]
    Tar,
    /// What `git apply` takes
    Patch,
}

impl DiffFormat {
    fn of(query: &Query) -> Result<Self> {
        match query.get::<String>("format", "tar or patch")?.as_deref() {
            None | Some("tar") => Ok(Self::Tar),
            Some("patch") => Ok(Self::Patch),
            Some(other) => Err(invalid("format", format_args!("{other:?} is not tar or patch"))),
        }
    }

    pub fn call(self, workspace: Option<BytePath>, filter: Filter) -> Call<Content> {
        match self {
            Self::Tar => call::diff(workspace, filter),
            Self::Patch => call::patch(workspace, filter),
        }
    }
}

fn checked_paths(field: &str, paths: Vec<BytePath>) -> Result<Vec<BytePath>> {
    if paths.len() > MAX_PATHS {
        return Err(invalid(field, format_args!("has more than {MAX_PATHS} entries")));
    }
    paths.into_iter().map(|path| checked_path(field, path)).collect()
}

fn checked_globs(globs: Vec<String>) -> Result<Vec<String>> {
    if globs.len() > MAX_GLOBS {
        return Err(invalid("exclude", format_args!("has more than {MAX_GLOBS} entries")));
    }
    if globs.iter().any(|glob| glob.is_empty() || glob.len() > MAX_GLOB_BYTES) {
        return Err(invalid("exclude", format_args!("a glob has from 1 to {MAX_GLOB_BYTES} bytes")));
    }
    Ok(globs)
}

/// One changed path. It has `mode`, `uid` and `gid` if it is new, or if any of them changed.
#[derive(Serialize, ToSchema)]
pub struct ChangeEntry {
    /// Relative to the workspace, which itself is `.`.
    #[schema(value_type = String)]
    pub path: BytePath,
    /// `added`, `modified` or `deleted`.
    #[schema(value_type = String)]
    pub change: ChangeKind,
    /// `file`, `directory`, `symlink` or `other`.
    #[serde(rename = "type")]
    #[schema(value_type = String)]
    pub kind: FileKind,
    size: u64,
    /// The octal digits, read as a decimal number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid: Option<u32>,
}

impl From<Change> for ChangeEntry {
    fn from(Change { path, change, kind, size, access }: Change) -> Self {
        Self {
            path: if path.as_bytes().is_empty() { ".".into() } else { path },
            change,
            kind,
            size,
            mode: access.map(|access| octal_digits(access.mode)),
            uid: access.map(|access| access.uid),
            gid: access.map(|access| access.gid),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChangeList {
    pub changes: Vec<ChangeEntry>,
    pub stale: bool,
}

impl ChangeList {
    pub async fn fetch(
        link: Link,
        workspace: Option<BytePath>,
        filter: Filter,
    ) -> isoexec_protocol::Result<Self> {
        let mut changes = Vec::new();
        let take = |batch: Vec<Change>| changes.extend(batch.into_iter().map(ChangeEntry::from));
        let stale = link.gather(call::changes(workspace, filter), take).await?.0;
        Ok(Self { changes, stale })
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CommitOptions {
    /// `fail-on-conflict` by default.
    #[schema(value_type = Option<String>, pattern = "^(overwrite|skip-existing|fail-on-conflict)$")]
    strategy: Option<Strategy>,
    /// Only these, and what lies beneath them.
    #[schema(value_type = Option<Vec<String>>)]
    paths: Option<Vec<BytePath>>,
    /// Globs for what to leave out.
    exclude: Option<Vec<String>>,
    /// Keep the setuid and setgid bits and the capabilities that the session gave to files.
    keep_special_bits: Option<bool>,
    /// Kill background processes, and drop what was committed from the upper.
    reset_upper_after: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct CommitResult {
    committed: u64,
    #[schema(value_type = Vec<String>)]
    skipped: Vec<BytePath>,
    /// The files that were written without their special bits, if any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Option<Vec<String>>)]
    cleared: Vec<BytePath>,
}

impl From<Committed> for CommitResult {
    fn from(Committed { committed, skipped, cleared }: Committed) -> Self {
        Self { committed, skipped, cleared }
    }
}

async fn link(api: &Api, session: Uuid) -> isoexec_protocol::Result<Link> {
    api.findings.require(Feature::Overlay, "keeping changes")?;
    api.sessions.link_or_retained(session).await
}

/// List what the session changed
#[utoipa::path(get, path = "/session/{session_id}/changes", params(Which, Selection), responses((status = 200, body = ChangeList)))]
pub async fn changes(State(api): Shared, Ids([session]): Ids<1>, query: Query) -> Result<Json<ChangeList>> {
    let filter = Selection::of(&query)?;
    Ok(Json(ChangeList::fetch(link(&api, session).await?, Which::of(&query), filter).await?))
}

/// Download the changes as an OCI layer or a patch
#[utoipa::path(
    get, path = "/session/{session_id}/diff", params(Which, Selection, Form),
    responses((status = 200, content((Binary = "application/gzip"), (Binary = "text/x-diff")))),
)]
pub async fn diff(State(api): Shared, Ids([session]): Ids<1>, query: Query) -> Result<Response> {
    let filter = Selection::of(&query)?;
    let format = DiffFormat::of(&query)?;
    let mut link = link(&api, session).await?;
    link.call(format.call(Which::of(&query), filter)).await?;
    // A patch holds the files' own bytes, so it has no charset.
    let (content_type, extension) = match format {
        DiffFormat::Tar => ("application/gzip", "tar.gz"),
        DiffFormat::Patch => ("text/x-diff", "patch"),
    };
    let disposition = format!("attachment; filename=\"{session}.{extension}\"");
    Ok((
        [(header::CONTENT_TYPE, content_type.into()), (header::CONTENT_DISPOSITION, disposition)],
        relay_out(link),
    )
        .into_response())
}

/// Take an OCI layer into the session
#[utoipa::path(
    post, path = "/session/{session_id}/apply", params(Which),
    request_body(content((Binary = "application/gzip"), (Binary = "application/x-tar"))), responses((status = 200)),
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
    let CommitOptions { strategy, paths, exclude, keep_special_bits, reset_upper_after } = options;
    let commit = Commit {
        strategy: strategy.unwrap_or_default(),
        paths: paths.map(|paths| checked_paths("paths", paths)).transpose()?,
        reset: reset_upper_after.unwrap_or(false),
        exclude: checked_globs(exclude.unwrap_or_default())?,
        keep_special_bits: keep_special_bits.unwrap_or(false),
    };
    let link = link(&api, session).await?;
    let result = link.gather(call::commit(Which::of(&query), commit), |_| {}).await?;
    api.table.count_commit();
    tracing::info!(session_id = %session, committed = result.committed, "committed");
    Ok(Json(result.into()))
}
