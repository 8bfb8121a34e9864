//! A session's network as requests and replies have it, and changing what it allows.

use axum::extract::State;
use isoexec_protocol::{Allowed, NetworkMode, Shape, call};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Shared;
use super::error::{Result, invalid};
use super::wire::{Ids, Json};
use crate::network::{AskedNetwork, bounded};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Network {
    /// `shared` has the Pod's ports, `private` its own and a way out, and `none` its own and no way out.
    #[schema(value_type = Option<String>, pattern = "^(shared|private|none)$")]
    mode: Option<NetworkMode>,
    /// All that a private session may reach: names, `*.suffix`, addresses and CIDR blocks, each with an optional `:port`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    allow: Option<Vec<Allowed>>,
}

impl Network {
    /// `share_net` says less than `mode`, and may stand beside it if they agree.
    pub fn resolve(self, share_net: Option<bool>) -> Result<AskedNetwork> {
        let named = self.mode.or(self.allow.as_ref().map(|_| NetworkMode::Private));
        let mode = match (named, share_net) {
            (Some(mode), Some(is_shared)) if is_shared != (mode == NetworkMode::Shared) => {
                return Err(invalid(
                    "share_net",
                    format_args!("cannot be {is_shared} if the network is {mode}"),
                ));
            }
            (None, Some(true)) => Some(NetworkMode::Shared),
            (None, Some(false)) => Some(NetworkMode::None),
            (named, _) => named,
        };
        Ok(AskedNetwork::new(mode, self.allow)?)
    }
}

impl From<&Shape> for Network {
    fn from(shape: &Shape) -> Self {
        Self { mode: Some(shape.network()), allow: shape.allow.clone() }
    }
}

/// Change what a private session may reach, for the connections that it makes from now on
#[utoipa::path(put, path = "/session/{session_id}/network", operation_id = "set_network", request_body = Network, responses((status = 200, body = Network)))]
pub async fn set(
    State(api): Shared,
    Ids([session]): Ids<1>,
    Json(network): Json<Network>,
) -> Result<Json<Network>> {
    if network.mode.is_some_and(|mode| mode != NetworkMode::Private) {
        return Err(invalid("mode", "is fixed when a session is created; an empty allow cuts it off"));
    }
    let allow =
        bounded(network.allow.ok_or_else(|| invalid("allow", "is required; [\"*\"] is the default reach"))?)?;
    api.ask(session, call::allow(allow.clone())).await?;
    Ok(Json(Network { mode: Some(NetworkMode::Private), allow: Some(allow) }))
}
