//! One repository of one registry: its URLs, logging in to it, and what its refusals mean.

use std::sync::{Mutex, MutexGuard, PoisonError};

use isoexec_protocol::{Kind, Result};
use ureq::http::Method;
use url::Url;

use super::hosts::authority;
use super::login::{Login, read_token};
use super::network::{Network, Request};
use super::reply::Reply;
use super::retry::Fault;
use super::{Credentials, Settings, docker_config};
use crate::{Digest, Name, Version};

const DOCKER_HUB_API: &str = "registry-1.docker.io";

/// What a repository is opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Pull,
    Push,
}

/// A repository that any number of threads may use.
pub struct Repository<'a> {
    pub network: Network,
    /// It ends with `/v2/`.
    api: Url,
    /// Such as `library/python`.
    path: &'a str,
    access: Access,
    settings: &'a Settings,
    /// It stays locked during a login, so that threads whose token has expired fetch one new token between them.
    identity: Mutex<Identity>,
}

#[derive(Default)]
struct Identity {
    /// Unless the request gave one, it is looked for at the first challenge, so an open registry runs no helper.
    login: Option<Login>,
    /// The header that answered the last challenge.
    authorization: Option<String>,
}

impl Identity {
    fn secrets(&self) -> Vec<String> {
        self.login.as_ref().map(|login| login.secrets(self.authorization.as_deref())).unwrap_or_default()
    }
}

impl<'a> Repository<'a> {
    /// That of `name`, in its own registry.
    pub fn open(
        name: &'a Name,
        access: Access,
        (settings, credentials): (&'a Settings, Option<&Credentials>),
    ) -> Result<Self> {
        let network = Network::new(settings)?;
        let api = network.locate(if name.is_on_docker_hub() { DOCKER_HUB_API } else { name.registry() })?;
        let identity = Identity { login: credentials.map(Login::from), authorization: None }.into();
        Ok(Self { network, api, path: name.repository(), access, settings, identity })
    }

    /// That of `name` in a mirror, which gets no login but the one that Docker's `config.json` has for it.
    pub fn mirrored(name: &'a Name, mut api: Url, settings: &'a Settings) -> Result<Self> {
        api.set_path(&format!("{}/v2/", api.path().trim_end_matches('/').trim_end_matches("/v2")));
        let network = Network::new(settings)?;
        Ok(Self {
            network,
            api,
            path: name.repository(),
            access: Access::Pull,
            settings,
            identity: Mutex::default(),
        })
    }

    pub fn host(&self) -> String {
        authority(&self.api)
    }

    /// A request for `path` within it.
    pub fn request<'r>(&self, method: Method, path: &str) -> Request<'r> {
        let mut url = self.api.clone();
        url.set_path(&format!("{}{}/{path}", self.api.path(), self.path));
        Request::new(method, url)
    }

    pub fn blob_request<'r>(&self, method: Method, digest: &Digest) -> Request<'r> {
        self.request(method, &format!("blobs/{digest}"))
    }

    pub fn manifest_request<'r>(&self, method: Method, version: &Version) -> Request<'r> {
        match version {
            Version::Tag(tag) => self.request(method, &format!("manifests/{tag}")),
            Version::Digest(digest) => self.request(method, &format!("manifests/{digest}")),
        }
    }

    /// Sends `request`, and if the registry asks for a login or a new token, sends it again with that.
    pub fn send(&self, request: &Request) -> Result<Reply, Fault> {
        // A registry may have an upload go to another host, which gets no login.
        if !self.is_own(&request.url) {
            return self.network.send(request, None);
        }
        let mut used = self.identity().authorization.clone();
        let mut reply = self.network.send(request, used.as_deref())?;
        // The first round may take up another thread's token, which can have expired too by now.
        for may_share in [true, false] {
            if reply.status() != 401 || !self.is_own(reply.url()) {
                break;
            }
            let mut identity = self.identity();
            let is_shared = may_share && identity.authorization != used;
            if !is_shared {
                identity.authorization = self.log_in(&mut identity, &reply)?;
            }
            if identity.authorization == used {
                break;
            }
            used.clone_from(&identity.authorization);
            drop(identity);
            reply.discard();
            reply = self.network.send(request, used.as_deref())?;
            if !is_shared {
                break;
            }
        }
        Ok(reply)
    }

    /// As [`send`](Self::send), with any status but a success as a fault.
    pub fn expect_success(&self, request: &Request) -> Result<Reply, Fault> {
        let reply = self.send(request)?;
        if reply.is_success() { Ok(reply) } else { Err(self.refusal(reply)) }
    }

    /// The fault that an unwanted status stands for.
    pub fn refusal(&self, reply: Reply) -> Fault {
        let is_about_login = matches!(reply.status(), 401 | 403) && self.is_own(reply.url());
        self.explain(&self.identity(), reply, is_about_login)
    }

    /// As [`refusal`](Self::refusal), where the caller knows what the status means.
    pub fn refusal_as(&self, kind: Kind, reply: Reply) -> Fault {
        reply.refusal(kind, "", &self.identity().secrets())
    }

    fn explain(&self, identity: &Identity, reply: Reply, is_about_login: bool) -> Fault {
        let is_anonymous = matches!(identity.login, None | Some(Login::Anonymous));
        let lacks_scope =
            reply.challenges().iter().any(|one| one.parameter("error") == Some("insufficient_scope"));
        // Registries answer for an unknown repository as for a private one, so as not to give its name away.
        let (kind, advice) = match (self.access, is_anonymous) {
            _ if !is_about_login => (Kind::Registry, ""),
            (Access::Pull, true) => (Kind::NoImage, "it does not exist, or needs credentials: "),
            (Access::Pull, false) if lacks_scope => {
                (Kind::NoImage, "it does not exist, or needs other credentials: ")
            }
            (Access::Push, true) => (Kind::Denied, "it needs credentials: "),
            (_, false) => (Kind::Denied, "the credentials were refused: "),
        };
        reply.refusal(kind, advice, &identity.secrets())
    }

    /// The header that answers the challenge in `refusal`, if we have an answer.
    fn log_in(&self, identity: &mut Identity, refusal: &Reply) -> Result<Option<String>, Fault> {
        let login = match (&identity.login, &self.settings.docker_config) {
            (Some(login), _) => login.clone(),
            (None, Some(file)) => docker_config::find(file, &self.host(), self.path)?,
            (None, None) => Login::Anonymous,
        };
        identity.login = Some(login.clone());
        let challenges = refusal.challenges();
        let bearer = challenges.iter().find(|challenge| challenge.scheme == "bearer");
        let Some(challenge) = bearer.filter(|_| !matches!(login, Login::RegistryToken(_))) else {
            return Ok(login.authorization());
        };
        let realm = challenge.parameter("realm").ok_or_else(|| refusal.failure("names no token service"))?;
        let realm = self.network.follow(refusal.url(), realm)?;
        let actions = if self.access == Access::Push { "pull,push" } else { "pull" };
        let reply = login.ask_for_token(
            &self.network,
            realm,
            challenge,
            &format!("repository:{}:{actions}", self.path),
        )?;
        if reply.is_success() {
            return read_token(reply).map(Some);
        }
        // OAuth refuses a refresh token with 400.
        let is_about_login =
            matches!((reply.status(), &login), (401 | 403, _) | (400, Login::IdentityToken(_)));
        Err(self.explain(identity, reply, is_about_login))
    }

    fn is_own(&self, url: &Url) -> bool {
        url.origin() == self.api.origin()
    }

    fn identity(&self) -> MutexGuard<'_, Identity> {
        self.identity.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
