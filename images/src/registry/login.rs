//! Logins, and the tokens that a token service gives for them.

use base64::prelude::{BASE64_STANDARD, Engine};
use isoexec_protocol::Result;
use serde_json::Value;
use ureq::http::Method;
use url::{Url, form_urlencoded};

use super::Credentials;
use super::challenge::Challenge;
use super::network::{Content, Network, Request};
use super::reply::Reply;
use super::retry::Fault;

const MAX_TOKEN_REPLY_BYTES: u64 = 1 << 20;

/// Who we are to a registry.
#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    Anonymous,
    Password {
        username: String,
        password: String,
    },
    /// An OAuth refresh token, which the token service exchanges.
    IdentityToken(String),
    /// A token for the registry itself.
    RegistryToken(String),
}

impl From<&Credentials> for Login {
    fn from(credentials: &Credentials) -> Self {
        match credentials {
            Credentials::Password { username, password } => Self::of_user(username, password),
            Credentials::Token(token) => Self::RegistryToken(token.trim().into()),
        }
    }
}

impl Login {
    /// By Docker's convention, the password of the user `<token>` is an identity token.
    pub fn of_user(username: &str, password: &str) -> Self {
        match (username, password) {
            ("", "") => Self::Anonymous,
            ("<token>", _) => Self::IdentityToken(password.into()),
            _ => Self::Password { username: username.into(), password: password.into() },
        }
    }

    /// The `Authorization` header that it is by itself, if it is one.
    pub fn authorization(&self) -> Option<String> {
        match self {
            Self::Password { username, password } => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}"))))
            }
            Self::RegistryToken(token) => Some(format!("Bearer {token}")),
            Self::Anonymous | Self::IdentityToken(_) => None,
        }
    }

    /// What no message may show of it, or of the header `authorization` that it led to.
    pub fn secrets(&self, authorization: Option<&str>) -> Vec<String> {
        let own = self.authorization();
        let headers = [authorization, own.as_deref()].into_iter().flatten();
        let mut secrets: Vec<String> =
            headers.filter_map(|header| Some(header.split_once(' ')?.1.into())).collect();
        if let Self::Password { password: secret, .. } | Self::IdentityToken(secret) = self {
            secrets.push(secret.clone());
        }
        secrets
    }

    /// Asks the token service at `realm` for a token with `scope`, and with whatever else `challenge` calls for.
    pub fn ask_for_token(
        &self,
        network: &Network,
        mut realm: Url,
        challenge: &Challenge,
        scope: &str,
    ) -> Result<Reply, Fault> {
        let demanded = challenge.parameter("scope").unwrap_or_default().split_whitespace();
        let scopes: Vec<_> =
            [scope].into_iter().chain(demanded.filter(|demanded| *demanded != scope)).collect();
        let service = challenge.parameter("service").map(|service| ("service", service));
        if let Self::IdentityToken(token) = self {
            let form = form_urlencoded::Serializer::new(String::new())
                .extend_pairs([
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token),
                    ("client_id", "isoexec"),
                ])
                .extend_pairs(service)
                .append_pair("scope", &scopes.join(" "))
                .finish();
            let request = Request::new(Method::POST, realm);
            return network
                .send(&request.content("application/x-www-form-urlencoded", Content::Secret(&form)), None);
        }
        realm
            .query_pairs_mut()
            .extend_pairs(service)
            .extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
        if let Self::Password { username, .. } = self {
            realm.query_pairs_mut().append_pair("account", username);
        }
        network.send(&Request::new(Method::GET, realm), self.authorization().as_deref())
    }
}

/// The `Authorization` header for the token that a token service has granted.
pub fn read_token(mut reply: Reply) -> Result<String, Fault> {
    let body = reply.document("a token", MAX_TOKEN_REPLY_BYTES)?;
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let mut tokens = ["access_token", "token"].into_iter().filter_map(|field| json[field].as_str());
    match tokens.find(|token| !token.is_empty()) {
        Some(token) => Ok(format!("Bearer {token}")),
        None => Err(reply.failure("was asked for a token, and its answer holds none").into()),
    }
}
