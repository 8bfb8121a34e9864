//! Reading requests and writing replies: JSON, queries, ids, times and byte streams.

use std::borrow::Cow;
use std::convert::Infallible;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use isoexec_protocol::{BytePath, Call, Kind, Time, Uuid};
use percent_encoding::percent_decode;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::body::{Room, next_chunk};
use super::error::{ApiError, Result, invalid};
use super::json::parse_json;
use crate::supervisors::Link;

/// For a `user`: two names of the length that Linux allows, and a colon.
pub const MAX_USER_BYTES: usize = 513;

/// A JSON body, in either direction. An empty request body counts as `{}`.
pub struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        json_response(serde_json::to_vec(&self.0).expect("replies have string keys"))
    }
}

pub fn json_response(json: Vec<u8>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let room = request.extensions().get::<Room>().cloned().unwrap_or_default();
        parse_json(&room.read_whole(request.into_body()).await?).map(Self)
    }
}

/// Makes `call` with the HTTP body as its own.
pub async fn relay_in(mut link: Link, call: Call<()>, mut body: Body) -> Result<()> {
    link.send(&call).await?;
    while let Some(chunk) = next_chunk(&mut body).await? {
        link.send_data(&chunk).await?;
    }
    link.end_data().await?;
    link.finish();
    Ok(())
}

/// The body of the supervisor's reply as an HTTP body. If it fails half-way, the connection is cut.
pub fn relay_out(link: Link) -> Body {
    Body::from_stream(futures_util::stream::try_unfold(link, async |mut link| match link.data().await? {
        Some(bytes) => Ok::<_, isoexec_protocol::Failure>(Some((bytes, link))),
        None => {
            link.finish();
            Ok(None)
        }
    }))
}

/// The ids in a route, in order. One that is no UUID names nothing.
pub struct Ids<const N: usize>(pub [Uuid; N]);

impl<S: Send + Sync, const N: usize> FromRequestParts<S> for Ids<N> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let parameters = RawPathParams::from_request_parts(parts, state)
            .await
            .map_err(|_| Kind::NoSession.because("no such session"))?;
        let mut ids = [Uuid::nil(); N];
        for (id, (name, text)) in ids.iter_mut().zip(&parameters) {
            let kind = if name == "checkpoint_id" { Kind::NoCheckpoint } else { Kind::NoSession };
            *id = text
                .parse()
                .map_err(|_| kind.because(format!("no {} {text:?}", name.trim_end_matches("_id"))))?;
        }
        Ok(Self(ids))
    }
}

/// A query string, whose values are bytes.
pub struct Query(String);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> std::result::Result<Self, Infallible> {
        Ok(Self::of(&parts.uri))
    }
}

impl Query {
    pub fn of(uri: &Uri) -> Self {
        Self(uri.query().unwrap_or_default().replace('+', " "))
    }

    /// Each key, decoded, with its value as it was sent.
    fn pairs(&self) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
        self.0.split('&').filter(|pair| !pair.is_empty()).map(|pair| {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            (percent_decode(key.as_bytes()).decode_utf8_lossy(), value)
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = Cow<'_, str>> {
        self.pairs().map(|(key, _)| key)
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = BytePath> {
        let values = self.pairs().filter(move |(key, _)| key == name);
        values.map(|(_, value)| BytePath::from_bytes(percent_decode(value.as_bytes()).collect()))
    }

    /// An empty value counts as absent.
    pub fn first(&self, name: &str) -> Option<BytePath> {
        self.all(name).find(|value| !value.as_bytes().is_empty())
    }

    /// The first value, parsed. `expected` says what it should have been.
    pub fn get<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let parse = |value: BytePath| {
            value
                .to_str()
                .and_then(|text| text.parse().ok())
                .ok_or_else(|| invalid(name, format_args!("{value:?} is not {expected}")))
        };
        self.first(name).map(parse).transpose()
    }

    pub fn number(&self, name: &str) -> Result<Option<u64>> {
        self.get(name, "a whole number that is not negative")
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        match self.get::<String>(name, "true or false")?.map(|text| text.to_ascii_lowercase()).as_deref() {
            None | Some("false" | "0") => Ok(false),
            Some("true" | "1") => Ok(true),
            Some(other) => Err(invalid(name, format_args!("{other:?} is not true or false"))),
        }
    }
}

/// A JSON object whose keys are paths, in the order written.
pub struct ByPath<T>(pub Vec<(BytePath, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ByPath<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        struct Entries<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
            type Value = ByPath<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an object with paths for keys")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<ByPath<T>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<std::result::Result<_, _>>()
                    .map(ByPath)
            }
        }
        deserializer.deserialize_map(Entries(PhantomData))
    }
}

impl<T: Serialize> IntoResponse for ByPath<T> {
    /// Written by hand, since a key need not be UTF-8.
    fn into_response(self) -> Response {
        let entry = |(path, value): &(BytePath, T)| {
            format!("{}:{}", path.to_json(), serde_json::to_string(value).expect("replies have string keys"))
        };
        json_response(format!("{{{}}}", self.0.iter().map(entry).collect::<Vec<_>>().join(",")).into())
    }
}

/// A time in RFC 3339, to the microsecond.
#[derive(Debug, Clone, Copy, utoipa::ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Timestamp(pub Time);

impl fmt::Display for Timestamp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_micros(self.0.into()).fmt(formatter)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
