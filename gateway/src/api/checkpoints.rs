//! Checkpoints, rollback, fork and snapshot.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use isoexec_protocol::{self as protocol, Kind, Uuid, call};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Shared;
use super::error::{Result, invalid};
use super::images::parse_name;
use super::network::Network;
use super::sessions::NewSession;
use super::wire::{Ids, Json, Timestamp};
use crate::images::Snapshot;

pub const MAX_FORKS: u32 = 1024;

#[derive(Serialize, ToSchema)]
pub struct Checkpoint {
    checkpoint_id: Uuid,
    created_at: Timestamp,
}

impl From<protocol::Checkpoint> for Checkpoint {
    fn from(checkpoint: protocol::Checkpoint) -> Self {
        Self { checkpoint_id: checkpoint.id, created_at: Timestamp(checkpoint.created_at) }
    }
}

#[derive(Serialize, ToSchema)]
pub struct CheckpointList {
    checkpoints: Vec<Checkpoint>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoOptions {}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackOptions {
    /// The session as created, by default.
    checkpoint_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkOptions {
    /// The session as it is now, by default.
    checkpoint_id: Option<String>,
    #[schema(minimum = 1, maximum = 1024)]
    count: Option<u32>,
    /// By default the parent's, with its present `allow`; but `private` if the parent named none.
    network: Option<Network>,
    /// Set over the parent's.
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, ToSchema)]
pub struct Forks {
    sessions: Vec<NewSession>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotOptions {
    /// Any image that has this name loses it.
    name: String,
    /// The session as it is now, by default.
    checkpoint_id: Option<String>,
}

fn checkpoint_id(text: Option<String>) -> Result<Option<Uuid>> {
    text.map(|text| {
        text.parse()
            .map_err(|_| Kind::NoCheckpoint.because(format!("checkpoint_id: no checkpoint {text:?}")).into())
    })
    .transpose()
}

/// Take a checkpoint
#[utoipa::path(post, path = "/session/{session_id}/checkpoints", operation_id = "create_checkpoint", responses((status = 201, body = Checkpoint)))]
pub async fn take(
    State(api): Shared,
    Ids([session]): Ids<1>,
    _: Json<NoOptions>,
) -> Result<(StatusCode, Json<Checkpoint>)> {
    Ok((StatusCode::CREATED, Json(api.ask(session, call::take_checkpoint()).await?.into())))
}

/// List the checkpoints
#[utoipa::path(get, path = "/session/{session_id}/checkpoints", operation_id = "list_checkpoints", responses((status = 200, body = CheckpointList)))]
pub async fn list(State(api): Shared, Ids([session]): Ids<1>) -> Result<Json<CheckpointList>> {
    let all = api.ask(session, call::list_checkpoints()).await?;
    Ok(Json(CheckpointList { checkpoints: all.into_iter().map(Into::into).collect() }))
}

/// Delete a checkpoint
#[utoipa::path(delete, path = "/session/{session_id}/checkpoints/{checkpoint_id}", operation_id = "delete_checkpoint", responses((status = 200)))]
pub async fn delete(State(api): Shared, Ids([session, id]): Ids<2>) -> Result<()> {
    api.ask(session, call::delete_checkpoint(id)).await
}

/// Return to a checkpoint, killing every process
#[utoipa::path(post, path = "/session/{session_id}/rollback", request_body = Option<RollbackOptions>, responses((status = 200)))]
pub async fn rollback(
    State(api): Shared,
    Ids([session]): Ids<1>,
    Json(options): Json<RollbackOptions>,
) -> Result<()> {
    api.ask(session, call::rollback(checkpoint_id(options.checkpoint_id)?)).await
}

/// Make new sessions from this one: all of them, or none
#[utoipa::path(post, path = "/session/{session_id}/fork", request_body = Option<ForkOptions>, responses((status = 201, body = Forks)))]
pub async fn fork(
    State(api): Shared,
    Ids([session]): Ids<1>,
    Json(options): Json<ForkOptions>,
) -> Result<(StatusCode, Json<Forks>)> {
    let count = options.count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(invalid("count", format_args!("must be between 1 and {MAX_FORKS}")));
    }
    let network = options.network.unwrap_or_default().resolve(None)?;
    let (checkpoint, labels) = (checkpoint_id(options.checkpoint_id)?, options.labels.unwrap_or_default());
    let forks = api.sessions.fork(session, checkpoint, count, network, labels).await?;
    Ok((StatusCode::CREATED, Json(Forks { sessions: forks.into_iter().map(Into::into).collect() })))
}

/// Save the session as an image
#[utoipa::path(post, path = "/session/{session_id}/snapshot", request_body = SnapshotOptions, responses((status = 201, body = Snapshot)))]
pub async fn snapshot(
    State(api): Shared,
    Ids([session]): Ids<1>,
    Json(options): Json<SnapshotOptions>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let (name, checkpoint) = (parse_name("name", &options.name)?, checkpoint_id(options.checkpoint_id)?);
    Ok((StatusCode::CREATED, Json(api.images.snapshot((&api.sessions, session), checkpoint, name).await?)))
}
