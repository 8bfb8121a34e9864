//! What every file route does alike: finding its session, and acting as the `user` of its query.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::response::Response;
use isoexec_protocol::call::Listing;
use isoexec_protocol::{Answer, Call, Uuid};
use utoipa::IntoParams;

use super::Api;
use super::error::{ApiError, Result, invalid};
use super::files::FileInfo;
use super::wire::{Ids, Query, json_response};
use crate::supervisors::Link;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct User {
    /// Act as this user of the session's root: a name or a uid, and then perhaps `:` and a group or a gid.
    user: Option<String>,
}

/// The files of the session that a request names.
pub struct Files {
    api: Arc<Api>,
    session: Uuid,
    actor: User,
}

impl FromRequestParts<Arc<Api>> for Files {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self> {
        let Ids([session]) = Ids::from_request_parts(parts, api).await?;
        let query = Query::of(&parts.uri);
        let user = query.get::<String>("user", "UTF-8")?;
        // An unset variable in a URL must not give the session's own rights.
        if user.is_none() && query.all("user").next().is_some() {
            return Err(invalid("user", "is empty"));
        }
        if user.as_ref().is_some_and(|user| user.len() > super::wire::MAX_USER_BYTES) {
            return Err(invalid("user", "is too long"));
        }
        Ok(Self { api: api.clone(), session, actor: User { user } })
    }
}

impl Files {
    pub async fn link(&self) -> Result<Link> {
        Ok(self.api.sessions.link(self.session).await?)
    }

    /// `call` in the name of the request's user.
    pub fn signed<A>(&self, call: Call<A>) -> Call<A> {
        call.by(self.actor.user.clone())
    }

    /// Makes a call that has only one reply.
    pub async fn ask<A: Answer>(&self, call: Call<A>) -> Result<A> {
        self.api.ask(self.session, self.signed(call)).await
    }

    pub async fn each_info(&self, call: Call<Listing>, mut take: impl FnMut(FileInfo)) -> Result<()> {
        let take_batch = |batch: Vec<_>| batch.into_iter().map(FileInfo::from).for_each(&mut take);
        Ok(self.link().await?.gather(self.signed(call), take_batch).await?)
    }

    /// Encodes each batch while the supervisor finds the next.
    pub async fn info_array(&self, call: Call<Listing>) -> Result<Response> {
        let mut json = vec![b'['];
        let add = |info| {
            json.extend((json.len() > 1).then_some(b','));
            serde_json::to_writer(&mut json, &info).expect("a FileInfo has string keys");
        };
        self.each_info(call, add).await?;
        json.push(b']');
        Ok(json_response(json))
    }
}
