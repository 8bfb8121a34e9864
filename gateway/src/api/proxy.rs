//! Carrying HTTP and WebSockets to a server in a session. That server is not trusted with our token, nor with where
//! the caller sends it next.

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::response::Response;
use axum::routing::any;
use isoexec_protocol::{Context, Kind, Uuid};
use percent_encoding::percent_decode_str;
use tokio::net::TcpStream;

use super::error::{Result, invalid};
use super::{Api, PREFIX, Shared, forward, session_in};

const FORWARDED_PREFIX: HeaderName = HeaderName::from_static("x-forwarded-prefix");
/// Takes the place of a `Location` that leads elsewhere.
const WITHHELD_LOCATION: HeaderName = HeaderName::from_static("x-isoexec-location");

const OWN_NAMES: [&str; 6] = ["localhost", "sandbox", "127.0.0.1", "[::1]", "0.0.0.0", "192.0.0.2"];

/// They take any method, path and query, which OpenAPI cannot describe.
pub fn routes() -> Router<std::sync::Arc<Api>> {
    let route = |rest| format!("{PREFIX}/session/{{session_id}}/proxy/{{port}}{rest}");
    ["", "/", "/{*path}"]
        .into_iter()
        .fold(Router::new(), |router, rest| router.route(&route(rest), any(proxy)))
}

async fn proxy(State(api): Shared, mut request: Request) -> Result<Response> {
    let target = Target::of(&request)?;
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let inside = format!("/{}{query}", request.uri().path()[target.prefix.len()..].replacen('/', "", 1));
    *request.uri_mut() = inside.parse().map_err(|error| invalid("path", error))?;
    let headers = request.headers_mut();
    api.tokens.remove_from(headers);
    headers.insert(FORWARDED_PREFIX, target.prefix.parse().map_err(|error| invalid("path", error))?);
    let is_websocket = keep_only_websocket_upgrade(headers);

    let mut link = api.sessions.link(target.session).await?;
    let socket =
        TcpStream::from_std(link.connect(target.port).await?.into()).cannot("watch the connection")?;
    let failed = |cause: &dyn std::fmt::Display| {
        Kind::NoListener.because(format!("port {} of the session gives no HTTP answer: {cause}", target.port))
    };
    let mut response = forward::exchange(socket, request, link).await.map_err(|error| failed(&error))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS && !is_websocket {
        return Err(failed(&"it switched protocols unasked").into());
    }
    // Some clients follow these as they do a `Location`.
    for name in ["uri", "refresh"] {
        response.headers_mut().remove(name);
    }
    if response.status().is_redirection() {
        target.confine_redirect(response.headers_mut());
    }
    Ok(response)
}

/// After an upgrade to HTTP/2, which some clients offer unasked, their later requests would go straight to the session.
fn keep_only_websocket_upgrade(headers: &mut HeaderMap) -> bool {
    let websocket =
        headers.remove(header::UPGRADE).filter(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    websocket.map(|to| headers.insert(header::UPGRADE, to)).is_some()
}

struct Target {
    session: Uuid,
    /// The request's path up to and with the port.
    prefix: String,
    port: u16,
    /// What the caller calls the gateway.
    host: Option<HeaderValue>,
}

impl Target {
    fn of(request: &Request) -> Result<Self> {
        let (session, rest) = request.uri().path().split_once("/proxy/").unwrap_or_default();
        let text = rest.split('/').next().unwrap_or_default();
        let port = text.parse().ok().filter(|&port| port > 0);
        Ok(Self {
            session: session_in(session).ok_or_else(|| Kind::NoSession.because("no such session"))?,
            prefix: format!("{session}/proxy/{text}"),
            port: port.ok_or_else(|| invalid("port", format_args!("{text:?} is not from 1 to 65535")))?,
            host: request.headers().get(header::HOST).cloned(),
        })
    }

    /// Clients send their token wherever a redirect leads, so one may lead only to the same server.
    fn confine_redirect(&self, headers: &mut HeaderMap) {
        let Some(location) = headers.remove(header::LOCATION) else { return };
        match location.to_str().ok().and_then(|text| self.within(text)?.parse().ok()) {
            Some(confined) => headers.insert(header::LOCATION, confined),
            None => headers.insert(WITHHELD_LOCATION, location),
        };
    }

    /// `location` as the caller must ask for it, if it is of the same server.
    fn within(&self, location: &str) -> Option<String> {
        let path = location.split(['?', '#']).next()?;
        // Clients differ in what they take for a slash, a dot and a blank.
        let decoded = percent_decode_str(path).decode_utf8_lossy();
        if path.contains(['\t', ' ']) || decoded.contains('\\') || decoded.split('/').any(|name| name == "..")
        {
            return None;
        }
        let has_scheme = path.split('/').next()?.contains(':');
        match path.as_bytes() {
            _ if has_scheme => Some(self.prefixed(&(self.path_of_ours(path)? + &location[path.len()..]))),
            [b'/', b'/', ..] => None,
            [b'/', ..] => Some(self.prefixed(location)),
            _ => Some(location.into()),
        }
    }

    /// The path of a URL that names the gateway as the caller does, or the server as it may name itself.
    fn path_of_ours(&self, url: &str) -> Option<String> {
        let uri: Uri = url.parse().ok()?;
        let authority = uri.authority()?;
        let is_same = self.host.as_ref().is_some_and(|host| host == authority.as_str())
            || (OWN_NAMES.contains(&authority.host()) && authority.port_u16().unwrap_or(80) == self.port);
        is_same.then(|| uri.path().into())
    }

    /// A server that heeds `X-Forwarded-Prefix` has put it there already.
    fn prefixed(&self, path: &str) -> String {
        match path.strip_prefix(&self.prefix) {
            Some(rest) if rest.starts_with('/') => path.into(),
            _ => format!("{}{path}", self.prefix),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_leads_to_the_same_server_or_nowhere() {
        let target = Target {
            session: Uuid::nil(),
            prefix: "/p/80".into(),
            port: 80,
            host: Some(HeaderValue::from_static("pod:1")),
        };
        for (location, confined) in [
            ("/a?b=..#c", "/p/80/a?b=..#c"),
            ("/p/80/a", "/p/80/a"),
            ("/p/8000/a", "/p/80/p/8000/a"),
            ("a/b", "a/b"),
            ("?a", "?a"),
            ("http://pod:1/a?b", "/p/80/a?b"),
            ("http://localhost", "/p/80/"),
        ] {
            assert_eq!(target.within(location).as_deref(), Some(confined));
        }
        for location in
            ["http://other/", "http://localhost:81/", "//other", "/../a", "%2E%2e/a", "/\\other", "http:a"]
        {
            assert_eq!(target.within(location), None, "{location}");
        }
    }
}
