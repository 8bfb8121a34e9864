//! Who may make a request.

use axum::http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::PREFIX;
use super::openapi::Unauthorized;
use super::wire::Json;

pub const TOKEN_HEADER: &str = "X-EXECD-ACCESS-TOKEN";

pub struct Tokens {
    /// `None` lets everyone in.
    pub access: Option<String>,
    /// Good for reading the metrics, and nothing else.
    pub metrics: Option<String>,
}

impl Tokens {
    pub fn allow<B>(&self, request: &Request<B>) -> bool {
        let headers = request.headers();
        let is_shown = |token: &String| is(token, in_own_header(headers)) || is(token, as_bearer(headers));
        let reads_metrics = || {
            matches!(*request.method(), Method::GET | Method::HEAD)
                && request.uri().path().strip_prefix(PREFIX) == Some("/metrics")
        };
        self.access.as_ref().is_none_or(is_shown)
            || (reads_metrics() && self.metrics.as_ref().is_some_and(is_shown))
    }

    /// Leaves an `Authorization` that is meant for someone else.
    pub fn remove_from(&self, headers: &mut HeaderMap) {
        headers.remove(TOKEN_HEADER);
        let is_ours =
            |value| [&self.access, &self.metrics].into_iter().flatten().any(|token| is(token, bearer(value)));
        if headers.get_all(header::AUTHORIZATION).iter().any(is_ours) {
            headers.remove(header::AUTHORIZATION);
        }
    }

    /// Moves our token out of `Authorization`, where execd would not look for it and would pass it on to others.
    pub fn respell_for_execd(&self, headers: &mut HeaderMap) {
        if let Some(token) = self.access.as_ref().filter(|token| is(token, as_bearer(headers)))
            && let Ok(value) = HeaderValue::from_bytes(token.as_bytes())
        {
            headers.remove(header::AUTHORIZATION);
            headers.insert(TOKEN_HEADER, value);
        }
    }
}

fn is(token: &str, given: Option<&[u8]>) -> bool {
    given.is_some_and(|given| token.as_bytes().ct_eq(given).into())
}

fn in_own_header(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(TOKEN_HEADER).map(HeaderValue::as_bytes)
}

fn as_bearer(headers: &HeaderMap) -> Option<&[u8]> {
    bearer(headers.get(header::AUTHORIZATION)?)
}

fn bearer(authorization: &HeaderValue) -> Option<&[u8]> {
    let (scheme, token) = authorization.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

pub fn unauthorized() -> Response {
    let error =
        format!("the token in the header {TOKEN_HEADER}, or in Authorization: Bearer, is missing or wrong");
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], Json(Unauthorized { error }))
        .into_response()
}
