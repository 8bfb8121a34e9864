//! The one place where failures become statuses and codes.

use std::fmt::Display;
use std::io::Write;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use isoexec_protocol::{BytePath, Failure, Kind};
use serde::Serialize;
use utoipa::ToSchema;

/// Enough for a message that names a few of the longest paths.
const MAX_QUOTED_BYTES: usize = 16 << 10;

pub type Result<T> = std::result::Result<T, ApiError>;

/// Why a request failed.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[schema(as = Error)]
pub struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    pub code: &'static str,
    /// Names the field, path or step, and the remedy where there is one.
    pub message: String,
    /// The paths in conflict, if any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Option<Vec<String>>)]
    paths: Vec<BytePath>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: abridged(message.into()), paths: Vec::new() }
    }

    /// A 400 with one of the contract's more particular codes.
    pub fn bad(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }
}

pub fn invalid(field: impl Display, why: impl Display) -> ApiError {
    Kind::Invalid.because(format!("{}: {}", abridged(field), abridged(why))).into()
}

/// The start of a text that may quote input of any size. The rest is not even formatted.
pub fn abridged(text: impl Display) -> String {
    let mut buffer = vec![0; MAX_QUOTED_BYTES];
    let mut rest = &mut buffer[..];
    let ellipsis = if write!(rest, "{text}").is_ok() { "" } else { "..." };
    let length = MAX_QUOTED_BYTES - rest.len();
    String::from_utf8_lossy(&buffer[..length]).into_owned() + ellipsis
}

impl From<Failure> for ApiError {
    fn from(Failure { kind, message, paths }: Failure) -> Self {
        let (status, code) = match kind {
            Kind::Invalid => (StatusCode::BAD_REQUEST, "INVALID_REQUEST_BODY"),
            Kind::IsADirectory => (StatusCode::BAD_REQUEST, "IS_A_DIRECTORY"),
            Kind::NotADirectory => (StatusCode::BAD_REQUEST, "NOT_A_DIRECTORY"),
            Kind::NotAllowed => (StatusCode::BAD_REQUEST, "RUNTIME_ERROR"),
            Kind::Denied => (StatusCode::FORBIDDEN, "PERMISSION_DENIED"),
            Kind::NoSession => (StatusCode::NOT_FOUND, "SESSION_NOT_FOUND"),
            Kind::NoFile => (StatusCode::NOT_FOUND, "FILE_NOT_FOUND"),
            Kind::NoCheckpoint => (StatusCode::NOT_FOUND, "CHECKPOINT_NOT_FOUND"),
            Kind::NoImage => (StatusCode::NOT_FOUND, "IMAGE_NOT_FOUND"),
            Kind::Registry => (StatusCode::BAD_GATEWAY, "REGISTRY_ERROR"),
            Kind::NoListener => (StatusCode::BAD_GATEWAY, "BAD_GATEWAY"),
            Kind::Conflict => (StatusCode::CONFLICT, "CONFLICT"),
            Kind::Stale => (StatusCode::CONFLICT, "STALE"),
            Kind::Dead => (StatusCode::CONFLICT, "SESSION_DEAD"),
            Kind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "TOO_LARGE"),
            Kind::BadRange => (StatusCode::RANGE_NOT_SATISFIABLE, "UNKNOWN"),
            Kind::TooMany => (StatusCode::TOO_MANY_REQUESTS, "TOO_MANY"),
            Kind::Unsupported => (StatusCode::SERVICE_UNAVAILABLE, "NOT_SUPPORTED"),
            Kind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "SERVICE_UNAVAILABLE"),
            Kind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "RUNTIME_ERROR"),
        };
        Self { status, code, message: abridged(message), paths }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, super::wire::Json(&self)).into_response();
        // For the log, which is written where the request is known.
        response.extensions_mut().insert(self);
        response
    }
}
