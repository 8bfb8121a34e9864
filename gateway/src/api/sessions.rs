//! Creating, describing and deleting sessions.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use isoexec_protocol::{Created, DeathReason, Mode, NetworkMode, Spec, Status, UidMode, Uuid, call};
use isoexec_supervisor::record::Record;
use serde::Serialize;
use utoipa::ToSchema;

use super::Shared;
use super::error::Result;
use super::spec::{Asking, SessionSettings, Wanted, Workspace, profile_name};
use super::wire::{Ids, Json, Query, Timestamp};
use crate::network::prefer_private;
use crate::on_image::{entrypoint, put_on_image};
use crate::plain::plain_shape;
use crate::probe::{Feature, Findings};
use crate::supervisors::Seen;

#[derive(Serialize, ToSchema)]
pub struct NewSession {
    session_id: Uuid,
    created_at: Timestamp,
    isolation: Isolation,
    /// Null unless a workspace has `persist.enabled`.
    artifacts: Option<ArtifactUrls>,
    /// The background run that `entrypoint` started.
    #[serde(skip_serializing_if = "Option::is_none")]
    entrypoint_run_id: Option<Uuid>,
    warnings: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct Isolation {
    profile: &'static str,
    workspace: Workspace,
}

#[derive(Serialize, ToSchema)]
struct ArtifactUrls {
    diff_url: String,
    commit_url: String,
}

impl From<Created> for NewSession {
    fn from(Created { status: Status { id, spec, created_at, .. }, warnings, .. }: Created) -> Self {
        let url = |route| format!("/v1/isolated/session/{id}/{route}");
        Self {
            session_id: id,
            created_at: Timestamp(created_at),
            isolation: Isolation {
                profile: profile_name(spec.shape.profile),
                workspace: (&spec.workspaces[0]).into(),
            },
            artifacts: spec
                .retention()
                .map(|_| ArtifactUrls { diff_url: url("diff"), commit_url: url("commit") }),
            entrypoint_run_id: None,
            warnings,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct SessionSummary {
    session_id: Uuid,
    /// `active` or `dead`, or in a list that asks for them `retained`.
    status: &'static str,
    labels: BTreeMap<String, String>,
    /// The session that it was forked from.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_id: Option<Uuid>,
    created_at: Timestamp,
    last_run_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    idle_remaining_seconds: Option<u64>,
    /// Whether another session has committed to one of its workspaces.
    stale: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    supervisor_pid: Option<u32>,
    /// Why it is dead: `upper_limit`, `supervisor_lost` or `sandbox_lost`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    reason: Option<DeathReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    /// When a retained session's changes are dropped.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<Timestamp>,
}

impl SessionSummary {
    pub fn retained(record: &Record) -> Self {
        let seen = Seen::new(record.id, Some(record.status()), record.created_at, None);
        Self {
            status: "retained",
            idle_remaining_seconds: None,
            supervisor_pid: None,
            expires_at: record.expires_at().map(Timestamp),
            ..(&seen).into()
        }
    }
}

impl From<&Seen> for SessionSummary {
    fn from(Seen { id, status, found_at, death, .. }: &Seen) -> Self {
        let status = status.as_deref();
        let reason = death.as_ref().map(|death| death.reason);
        let is_supervised = reason != Some(DeathReason::SupervisorLost);
        Self {
            session_id: *id,
            status: if death.is_some() { "dead" } else { "active" },
            labels: status.map(|status| status.provenance.labels.clone()).unwrap_or_default(),
            parent_id: status.and_then(|status| status.provenance.parent_id),
            created_at: Timestamp(status.map_or(*found_at, |status| status.created_at)),
            last_run_at: Timestamp(status.map_or(*found_at, |status| status.last_run_at)),
            idle_remaining_seconds: status
                .filter(|_| is_supervised)
                .and_then(Status::idle_remaining)
                .map(|time| time.as_secs() + u64::from(time.subsec_nanos() > 0)),
            stale: status.is_some_and(|status| status.stale),
            supervisor_pid: status.filter(|_| is_supervised).map(|status| status.supervisor_pid),
            reason,
            detail: death.as_ref().map(|death| death.detail.clone()),
            expires_at: None,
        }
    }
}

/// The summary, and beside it the fields that the session was created with.
#[derive(Serialize, ToSchema)]
pub struct SessionState {
    #[serde(flatten)]
    summary: SessionSummary,
    #[serde(flatten)]
    #[schema(value_type = Object)]
    settings: Option<SessionSettings>,
    /// The digest of its image, which `image` may no longer name.
    #[serde(skip_serializing_if = "Option::is_none")]
    image_digest: Option<String>,
    /// The names of the daemon's variables that `deny` removed.
    env_removed: Vec<String>,
}

/// Refuses at once, with the probe's cause, what is known not to work.
fn check_support(findings: &Findings, spec: &Spec) -> Result<()> {
    let shape = &spec.shape;
    let plain = plain_shape(shape.limits);
    let is_mapped = shape.uid_mode == UidMode::Userns;
    let needs = [
        (
            Feature::Overlay,
            "workspace.mode overlay",
            spec.workspaces.iter().any(|workspace| workspace.mode == Mode::Overlay),
        ),
        (Feature::Own, "workspace.own", spec.workspaces.iter().any(|workspace| workspace.own)),
        (Feature::Userns, "uid_mode userns", is_mapped),
        (
            Feature::Setpriv,
            "another uid or gid",
            !is_mapped && (shape.uid, shape.gid) != (plain.uid, plain.gid),
        ),
        (Feature::PrivateNetwork, "network.mode private", shape.network() == NetworkMode::Private),
        (Feature::OwnNetwork, "share_net false", !shape.share_net),
        (Feature::Limits, "limits", shape.limits.any()),
    ];
    Ok(needs
        .into_iter()
        .filter(|(.., is_needed)| *is_needed)
        .try_for_each(|(feature, field, _)| findings.require(feature, field))?)
}

/// Create a session
#[utoipa::path(post, path = "/session", operation_id = "create_session", request_body = SessionSettings, responses((status = 201, body = NewSession)))]
pub async fn create(
    State(api): Shared,
    Json(settings): Json<SessionSettings>,
) -> Result<(StatusCode, Json<NewSession>)> {
    let Asking { mut spec, image: wanted, provenance } = settings.into_spec(api.defaults)?;
    check_support(&api.findings, &spec)?;
    let warning = if wanted.is_some() { prefer_private(&mut spec, &api.findings.host)? } else { None };
    let mut first_run = None;
    // The image is held until the session's supervisor holds it too.
    let mut _held = None;
    if let Some(Wanted { name, pull, starts_entrypoint, asked }) = wanted {
        let image = _held.insert(api.images.obtain(&name, pull).await?).image();
        put_on_image(&mut spec, (&name, image), asked)?;
        // A snapshot may bring its `uid_mode`.
        check_support(&api.findings, &spec)?;
        first_run = starts_entrypoint.then(|| entrypoint(&spec, (&name, image))).transpose()?;
    }
    let entrypoint_run_id = first_run.as_ref().map(|run| run.id);
    let mut created = api.sessions.create(spec, provenance, first_run).await?;
    created.warnings.extend(warning);
    Ok((StatusCode::CREATED, Json(NewSession { entrypoint_run_id, ..created.into() })))
}

/// Describe a session
#[utoipa::path(get, path = "/session/{session_id}", operation_id = "get_session", responses((status = 200, body = SessionState)))]
pub async fn get(State(api): Shared, Ids([id]): Ids<1>) -> Result<Json<SessionState>> {
    let seen = api.table.status(id).await?;
    Ok(Json(SessionState {
        summary: (&seen).into(),
        settings: seen.status.as_deref().map(Into::into),
        image_digest: seen
            .status
            .as_ref()
            .and_then(|status| Some(status.spec.shape.stored()?.digest.clone())),
        env_removed: seen.status.map(|status| status.env_removed.clone()).unwrap_or_default(),
    }))
}

/// End a session
#[utoipa::path(
    delete, path = "/session/{session_id}", operation_id = "delete_session",
    params(("purge" = Option<bool>, Query, description = "Drop a persisted upper too, even after an earlier delete")),
    responses((status = 200)),
)]
pub async fn delete(State(api): Shared, Ids([id]): Ids<1>, query: Query) -> Result<()> {
    Ok(api.sessions.delete(id, query.flag("purge")?).await?)
}

/// Start a session's idle time anew
#[utoipa::path(post, path = "/session/{session_id}/keepalive", responses((status = 200)))]
pub async fn keep_alive(State(api): Shared, Ids([id]): Ids<1>) -> Result<()> {
    api.ask(id, call::keep_alive()).await
}
