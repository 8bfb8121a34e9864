//! Which network a session gets, from what was asked for and what the host can do.

use isoexec_protocol::{Allowed, Host, Kind, NetworkMode, Result, Spec};

/// The list travels in each status.
const MAX_ALLOWED: usize = 1024;

/// What a request says about the network, if anything.
#[derive(Debug, Clone, Default)]
pub struct AskedNetwork {
    mode: Option<NetworkMode>,
    allow: Option<Vec<Allowed>>,
}

impl AskedNetwork {
    /// A list alone asks for a private network.
    pub fn new(mode: Option<NetworkMode>, allow: Option<Vec<Allowed>>) -> Result<Self> {
        match (mode, allow) {
            (mode, None) => Ok(Self { mode, allow: None }),
            (None | Some(NetworkMode::Private), Some(allow)) => {
                Ok(Self { mode: Some(NetworkMode::Private), allow: Some(bounded(allow)?) })
            }
            (Some(mode), Some(_)) => {
                Err(Kind::Invalid.because(format!("allow: needs a private network, and this one is {mode}")))
            }
        }
    }

    /// Whether the session is to be private, if it is one that would be by default.
    pub fn may_be_private(&self) -> bool {
        self.mode.is_none_or(|mode| mode == NetworkMode::Private)
    }

    /// Replaces the spec's network, unless nothing was asked for.
    pub fn apply(self, spec: &mut Spec) {
        if let Some(mode) = self.mode {
            spec.shape.set_network(mode);
            (spec.shape.allow, spec.names_network) = (self.allow, true);
        }
    }
}

pub fn bounded(allow: Vec<Allowed>) -> Result<Vec<Allowed>> {
    match allow.len() {
        ..=MAX_ALLOWED => Ok(allow),
        _ => Err(Kind::Invalid.because(format!("allow: has more than {MAX_ALLOWED} entries"))),
    }
}

/// For a rollout, which must not get another's answers: a fork, a session on an image, or a step of a build. Makes it
/// private unless a network was named. Where the host cannot, that default gives a warning, and a request fails.
pub fn prefer_private(spec: &mut Spec, host: &Host) -> Result<Option<String>> {
    let is_default = !spec.names_network && spec.shape.network() == NetworkMode::Shared;
    match &host.no_private_network {
        Some(why) if is_default => Ok(Some(format!(
            "the session shares the Pod's ports and addresses, since it cannot have a private network here: {why}"
        ))),
        Some(why) if spec.shape.network() == NetworkMode::Private => {
            Err(Kind::Unsupported.because(format!("network.mode private is not supported here: {why}")))
        }
        None if is_default => {
            spec.shape.set_network(NetworkMode::Private);
            Ok(None)
        }
        _ => Ok(None),
    }
}
