//! Pulling from a registry and pushing to one, by the OCI distribution specification.
//!
//! `pull` and `push` speak to a `Repository`, which logs in when it is challenged. That sends its requests through a
//! `Network`, which follows redirects and decides where a secret may go. Each makes one attempt: whoever knows what
//! can safely be done again wraps it in `retry`.

mod challenge;
mod docker_config;
mod download;
mod hosts;
mod login;
mod network;
mod proxy;
mod pull;
mod push;
mod reply;
mod repository;
mod resolver;
mod retry;
mod tls;

use std::path::PathBuf;

use isoexec_protocol::{Failure, Kind, Result};
use serde::{Deserialize, Serialize};
use url::Url;

use self::hosts::Hosts;
use crate::{Blobs, Held, Limits, Name, Origin, Progress, Store};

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

impl Settings {
    /// Fails if one of them is malformed, so that the operator hears of it before the first pull.
    pub fn check(&self) -> Result<()> {
        tls::read_authorities(&self.authorities)?;
        self.mirror_urls()?;
        Ok(())
    }

    fn mirror_urls(&self) -> Result<Vec<Url>> {
        let plain_hosts = Hosts::insecure(&self.insecure)?;
        let parse = |text: &String| {
            let is_plain =
                |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
            let url =
                Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https") && is_plain(url));
            // The text is not repeated, since what is wrong with it may be a password.
            let url = url.ok_or(Kind::Invalid.because(
                "--registry-mirror takes a URL such as https://mirror.example; its login belongs in Docker's config.json",
            ))?;
            match url.scheme() == "https" || plain_hosts.contains(&url) {
                true => Ok(url),
                false => Err(Kind::Invalid.because(format!(
                    "the mirror {url} uses plain HTTP, which needs --insecure-registry {}",
                    hosts::authority(&url)
                ))),
            }
        };
        self.mirrors.iter().map(parse).collect()
    }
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
    let add = |manifest: &[u8], blobs: &dyn Blobs| {
        store.add((name, Origin::Pulled), manifest, blobs, limits, progress)
    };
    pull::pull(name, (settings, credentials), add).map_err(failure_to("pull", name))
}

/// Sends `image` to the registry of `name`, but for the blobs that it has. Returns the digest that it has there.
pub fn push(
    image: &Held,
    name: &Name,
    (settings, credentials): (&Settings, Option<&Credentials>),
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<crate::Digest> {
    push::push(image, name, (settings, credentials), progress).map_err(failure_to("push", name))
}

fn failure_to(step: &str, name: &Name) -> impl FnOnce(Failure) -> Failure {
    move |cause| Failure { message: format!("cannot {step} {name}: {cause}"), ..cause }
}
