//! Listing sessions, and deleting them by label.

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::State;
use isoexec_protocol::{Context, Selector, Uuid};
use isoexec_supervisor::record::Record;
use serde::Serialize;
use utoipa::ToSchema;

use super::error::{Result, invalid};
use super::sessions::SessionSummary;
use super::wire::{Json, Query};
use super::{Api, Shared};
use crate::supervisors::Seen;

#[derive(Serialize, ToSchema)]
pub struct SessionList {
    sessions: Vec<SessionSummary>,
}

#[derive(Serialize, ToSchema)]
pub struct DeletedSessions {
    deleted: Vec<Uuid>,
}

fn selectors(query: &Query) -> Result<Vec<Selector>> {
    let parse = |text: Option<&str>| Ok(text.ok_or_else(|| invalid("label", "is not UTF-8"))?.parse()?);
    query.all("label").map(|text| parse(text.to_str())).collect()
}

/// The sessions that have all the labels, oldest first.
struct Selection {
    seen: Vec<Seen>,
    retained: Vec<Record>,
}

async fn select(api: Arc<Api>, selectors: &[Selector], with_retained: bool) -> Result<Selection> {
    let mut seen = api.table.list(selectors).await?;
    let mut retained = Vec::new();
    if with_retained {
        let read = tokio::task::spawn_blocking(move || api.sessions.records());
        retained = read.await.cannot("read the records")??;
        let listed: HashSet<_> = seen.iter().map(|one| one.id).collect();
        retained.retain(|record| record.closed_at.is_some() && !listed.contains(&record.id));
    }
    seen.sort_by_key(|one| one.status.as_ref().map_or(one.found_at, |status| status.created_at));
    retained.retain(|record| record.provenance.matches(selectors));
    retained.sort_by_key(|record| record.created_at);
    Ok(Selection { seen, retained })
}

/// List the sessions
#[utoipa::path(
    get, path = "/sessions", operation_id = "list_sessions",
    params(
        ("label" = Option<Vec<String>>, Query, description = "Only those with this `KEY=VALUE`, or with this `KEY`"),
        ("retained" = Option<bool>, Query, description = "Also those that have ended and whose changes are kept"),
    ),
    responses((status = 200, body = SessionList)),
)]
pub async fn list(State(api): Shared, query: Query) -> Result<Json<SessionList>> {
    let Selection { seen, retained } = select(api, &selectors(&query)?, query.flag("retained")?).await?;
    let sessions = seen.iter().map(Into::into).chain(retained.iter().map(SessionSummary::retained));
    Ok(Json(SessionList { sessions: sessions.collect() }))
}

/// End the sessions that have these labels
#[utoipa::path(
    delete, path = "/sessions", operation_id = "delete_sessions",
    params(
        ("label" = Vec<String>, Query, description = "`KEY=VALUE`, or `KEY` for any value"),
        ("purge" = Option<bool>, Query, description = "Drop persisted uppers too, also of sessions that have ended"),
    ),
    responses((status = 200, body = DeletedSessions)),
)]
pub async fn delete_labelled(State(api): Shared, query: Query) -> Result<Json<DeletedSessions>> {
    let (selectors, purge) = (selectors(&query)?, query.flag("purge")?);
    if selectors.is_empty() {
        return Err(invalid("label", "is required, so that no slip deletes every session"));
    }
    let Selection { seen, retained } = select(api.clone(), &selectors, purge).await?;
    let deleted: Vec<_> =
        seen.iter().map(|one| one.id).chain(retained.iter().map(|record| record.id)).collect();
    api.sessions.delete_all(&deleted, purge).await?;
    Ok(Json(DeletedSessions { deleted }))
}
