//! Pulling from a registry and pushing to one.
#![allow(unused, clippy::todo)]

use std::path::PathBuf;

use isoexec_protocol::Result;
use serde::{Deserialize, Serialize};

use crate::{Held, Limits, Name, Progress, Store};

/// What the operator has decided about registries.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The hosts that may be reached by plain HTTP, as loopback always may.
    pub insecure: Vec<String>,
    /// URLs that are tried before Docker Hub.
    pub mirrors: Vec<String>,
    /// PEM files of authorities to trust beside the system's.
    pub authorities: Vec<PathBuf>,
    /// Docker's `config.json`, which need not exist.
    pub docker_config: Option<PathBuf>,
}

/// What a request gives to log in with.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Credentials {
    Password {
        username: String,
        password: String,
    },
    /// Sent to the registry as it is.
    Token(String),
}

/// Brings the image that has this name in its registry into the store.
pub fn pull(
    store: &Store,
    name: &Name,
    (settings, credentials): (&Settings, Option<&Credentials>),
    limits: Limits,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Held> {
    todo!()
}

/// Sends `image` to the registry of `name`, but for the blobs that it has.
pub fn push(
    image: &Held,
    name: &Name,
    (settings, credentials): (&Settings, Option<&Credentials>),
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<()> {
    todo!()
}
