//! The body of a create. Either form of it becomes one [`Spec`](isoexec_protocol::Spec).

mod echo;
mod resolve;

use std::collections::BTreeMap;
use std::fmt;

use isoexec_protocol::{Limits, Mode, UidMode};
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

pub use self::echo::profile_name;
pub use self::resolve::{Asking, Wanted, is_environment_name, seconds};
use super::network::Network;
use crate::images::Pull;

pub const DEFAULT_RETAIN_SECONDS: u64 = 3600;
const DEFAULT_PERSIST_BYTES: u64 = 2 << 30;

/// A session's settings: at the top level, or all under `isolation`. The two forms differ only in their defaults.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SessionSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion)]
    isolation: Option<Box<SessionSettings>>,
    /// `strict` has a private `/tmp`, and `balanced` the container's.
    #[schema(pattern = "^(strict|balanced)$")]
    profile: Option<String>,
    /// The image to run on, copy-on-write, in place of the container's root.
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    /// When to fetch the image from its registry; by default, if it is missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pull: Option<Pull>,
    /// Start the image's ENTRYPOINT and CMD as a background run.
    #[serde(skip_serializing_if = "Option::is_none")]
    entrypoint: Option<bool>,
    /// Optional with `image`. The path `/` makes the root copy-on-write.
    #[serde(skip_serializing_if = "Option::is_none")]
    workspace: Option<Workspace>,
    /// More workspaces. Deeper ones cover shallower ones.
    overlays: Option<Vec<Workspace>>,
    /// Mounted writable in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_writable: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    binds: Option<Vec<Bind>>,
    /// Shown as empty and read-only.
    #[serde(skip_serializing_if = "Option::is_none")]
    hide: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    devices: Option<Vec<String>>,
    /// True is the network `shared`, and false alone is `none`.
    share_net: Option<bool>,
    /// By default `private` with `image`, and otherwise `shared`.
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<Network>,
    env_passthrough: Option<EnvPassthrough>,
    /// Set over the image's variables and the daemon's.
    #[serde(skip_serializing_if = "Option::is_none")]
    envs: Option<BTreeMap<String, String>>,
    /// Where the shell and relative paths start. On a writable root it is made if it is absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
    /// A name or `uid[:gid]` of the session's root, in place of `uid` and `gid`.
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    uid: Option<u32>,
    /// Without it, a `uid` that is in `/etc/passwd` has its own group and supplementary groups.
    gid: Option<u32>,
    #[schema(value_type = Option<String>, pattern = "^(setpriv|userns)$")]
    uid_mode: Option<UidMode>,
    /// Zero is never.
    idle_timeout_seconds: Option<u64>,
    /// Count the idle time during runs too, so that the session ends soon after the last `POST keepalive`.
    #[serde(skip_serializing_if = "Option::is_none")]
    keepalive: Option<bool>,
    /// For finding the session again. Forks inherit them.
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<SessionLimits>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Workspace {
    /// Absolute; created if absent.
    path: String,
    #[schema(value_type = Option<String>, pattern = "^(overlay|rw|ro)$")]
    mode: Option<Mode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    persist: Option<Persist>,
    /// Show an overlay's files as the session's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    own: Option<bool>,
}

/// A boolean chooses between disk and memory, with no retention.
#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
enum Persist {
    OnDisk(bool),
    Retention(Retention),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Retention {
    enabled: Option<bool>,
    retain_seconds: Option<u64>,
    max_size_bytes: Option<u64>,
}

/// By hand, because an untagged enum would not say which field is wrong.
impl<'de> Deserialize<'de> for Persist {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Persist;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a boolean or an object")
            }

            fn visit_bool<E>(self, on_disk: bool) -> std::result::Result<Persist, E> {
                Ok(Persist::OnDisk(on_disk))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> std::result::Result<Persist, A::Error> {
                Retention::deserialize(MapAccessDeserializer::new(map)).map(Persist::Retention)
            }
        }
        deserializer.deserialize_any(Either)
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Bind {
    source: String,
    dest: Option<String>,
    readonly: Option<bool>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct EnvPassthrough {
    mode: Option<EnvMode>,
    /// With `allow`, `*` is everything.
    keys: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EnvMode {
    Deny,
    Allow,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SessionLimits {
    memory_bytes: Option<u64>,
    cpus: Option<f64>,
    pids: Option<u64>,
}

/// What the operator has decided for every session.
#[derive(Debug, Clone, Copy)]
pub struct Defaults {
    pub upper_max_bytes: u64,
    pub limits: Limits,
}

impl Defaults {
    pub fn persist_bytes(&self) -> u64 {
        if self.upper_max_bytes == 0 {
            DEFAULT_PERSIST_BYTES
        } else {
            DEFAULT_PERSIST_BYTES.min(self.upper_max_bytes)
        }
    }
}
