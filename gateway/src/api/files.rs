//! The file routes, but for upload and archives.

use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use http_range_header::{EndPosition, StartPosition};
use isoexec_protocol::call;
use isoexec_protocol::{self as protocol, BytePath, Content, FileKind, Kind, Part};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Binary;
use super::error::{ApiError, Result, invalid};
use super::file_calls::{Files, User};
use super::wire::{ByPath, Json, Query, Timestamp, relay_out};

pub const MAX_PATHS: usize = 10_000;
/// Far more than the kernel takes. A longer one is not worth passing on, or quoting.
const MAX_PATH_BYTES: usize = 64 << 10;
const ESCAPED_IN_HEADER: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

#[derive(Serialize, ToSchema)]
pub struct FileInfo {
    #[schema(value_type = String)]
    path: BytePath,
    /// `file`, `directory`, `symlink` or `other`.
    #[serde(rename = "type")]
    #[schema(value_type = String)]
    kind: FileKind,
    size: u64,
    modified_at: Timestamp,
    created_at: Timestamp,
    owner: String,
    group: String,
    /// The octal digits, read as a decimal number.
    mode: u32,
}

impl From<protocol::FileInfo> for FileInfo {
    fn from(
        protocol::FileInfo { path, kind, size, modified_at, created_at, owner, group, mode }: protocol::FileInfo,
    ) -> Self {
        Self {
            path,
            kind,
            size,
            modified_at: Timestamp(modified_at),
            created_at: Timestamp(created_at),
            owner,
            group,
            mode: octal_digits(mode),
        }
    }
}

/// A mode as the API writes it: `0o644` is 644.
pub fn octal_digits(mode: u32) -> u32 {
    (0..4).map(|digit| (mode >> (3 * digit) & 7) * 10_u32.pow(digit)).sum()
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Permissions {
    /// The octal digits, read as a decimal number: 644. Zero is the default.
    pub mode: Option<u32>,
    /// A name or a number.
    pub owner: Option<String>,
    pub group: Option<String>,
}

impl Permissions {
    pub fn checked(self) -> Result<protocol::Permissions> {
        let octal =
            |digits: u32| u32::from_str_radix(&digits.to_string(), 8).ok().filter(|&mode| mode <= 0o7777);
        let mode = self.mode.filter(|&digits| digits > 0).map(|digits| {
            octal(digits).ok_or_else(|| {
                invalid("mode", format_args!("{digits} is not up to four octal digits, such as 644"))
            })
        });
        for (field, name) in [("owner", &self.owner), ("group", &self.group)] {
            if name.as_ref().is_some_and(|name| name.len() > 256) {
                return Err(invalid(field, "is too long"));
            }
        }
        let named = |name: Option<String>| name.filter(|name| !name.is_empty());
        Ok(protocol::Permissions {
            mode: mode.transpose()?,
            owner: named(self.owner),
            group: named(self.group),
        })
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Move {
    #[schema(value_type = String)]
    src: BytePath,
    #[schema(value_type = String)]
    dest: BytePath,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Replacement {
    old: String,
    new: String,
}

#[derive(Serialize, ToSchema)]
pub struct Replaced {
    #[serde(rename = "replacedCount")]
    count: u64,
}

pub fn checked_path(field: &str, path: BytePath) -> Result<BytePath> {
    match path.as_bytes() {
        [] => Err(invalid(field, "is empty")),
        bytes if bytes.len() > MAX_PATH_BYTES => Err(invalid(field, "is too long")),
        bytes if bytes.contains(&0) => Err(invalid(field, format_args!("{path:?} holds a NUL"))),
        _ => Ok(path),
    }
}

/// Checks a whole batch before any of it is done.
fn batch<T, U>(items: impl IntoIterator<Item = T>, check: impl Fn(T) -> Result<U>) -> Result<Vec<U>> {
    match items.into_iter().map(check).collect::<Result<Vec<_>>>()? {
        items if items.len() > MAX_PATHS => {
            Err(invalid("path", format_args!("a request takes at most {MAX_PATHS}")))
        }
        items => Ok(items),
    }
}

fn paths(query: &Query) -> Result<Vec<BytePath>> {
    batch(query.all("path"), |path| checked_path("path", path))
}

pub fn one_path(query: &Query) -> Result<BytePath> {
    checked_path(
        "path",
        query.first("path").ok_or_else(|| ApiError::bad("MISSING_QUERY", "the query needs a path"))?,
    )
}

fn with_permissions(entries: ByPath<Option<Permissions>>) -> Result<Vec<(BytePath, protocol::Permissions)>> {
    batch(entries.0, |(path, given)| {
        Ok((checked_path("path", path)?, given.map(Permissions::checked).transpose()?.unwrap_or_default()))
    })
}

/// Describe files
#[utoipa::path(get, path = "/session/{session_id}/files/info", params(User, ("path" = Vec<String>, Query)), responses((status = 200, body = BTreeMap<String, FileInfo>)))]
pub async fn info(files: Files, query: Query) -> Result<ByPath<FileInfo>> {
    let asked = paths(&query)?;
    let mut found = Vec::new();
    files.each_info(call::file_info(asked.clone()), |info| found.push(info)).await?;
    Ok(ByPath(asked.into_iter().zip(found).collect()))
}

/// Find files by pattern
#[utoipa::path(
    get, path = "/session/{session_id}/files/search",
    params(User, ("path" = String, Query), ("pattern" = Option<String>, Query, description = "Without a slash it matches base names")),
    responses((status = 200, body = Vec<FileInfo>)),
)]
pub async fn search(files: Files, query: Query) -> Result<Response> {
    let pattern = query.get::<String>("pattern", "UTF-8")?.unwrap_or("*".into());
    if pattern.len() > 1024 {
        return Err(invalid("pattern", "is over 1,024 bytes"));
    }
    files.info_array(call::search(one_path(&query)?, pattern)).await
}

/// List a directory
#[utoipa::path(
    get, path = "/session/{session_id}/directories/list",
    params(User, ("path" = String, Query), ("depth" = Option<u64>, Query)), responses((status = 200, body = Vec<FileInfo>)),
)]
pub async fn list_directory(files: Files, query: Query) -> Result<Response> {
    files.info_array(call::list_directory(one_path(&query)?, query.number("depth")?.unwrap_or(1))).await
}

fn part(query: &Query, range: Option<&HeaderValue>) -> Result<Part> {
    let count = |name| {
        query.get::<std::num::NonZeroU64>(name, "a whole number from 1").map(|count| count.map(u64::from))
    };
    match (count("offset")?, count("limit")?, range) {
        (None, None, None) => Ok(Part::Whole),
        (offset, limit, None) => {
            Ok(Part::Lines { skip: offset.unwrap_or(1) - 1, limit: limit.unwrap_or(u64::MAX) })
        }
        (None, None, Some(range)) => {
            let ranges =
                range.to_str().ok().and_then(|text| http_range_header::parse_range_header(text).ok());
            match ranges.and_then(|parsed| parsed.ranges.first().map(|range| (range.start, range.end))) {
                Some((StartPosition::FromLast(length), _)) => Ok(Part::Tail(length)),
                Some((StartPosition::Index(first), EndPosition::Index(last))) => {
                    Ok(Part::Bytes { first, last })
                }
                Some((StartPosition::Index(first), EndPosition::LastByte)) => {
                    Ok(Part::Bytes { first, last: u64::MAX })
                }
                None => Err(Kind::BadRange.because("Range: is not bytes=A-B, bytes=A- or bytes=-N").into()),
            }
        }
        _ => Err(invalid("Range", "cannot be combined with offset or limit")),
    }
}

/// Read a file
#[utoipa::path(
    get, path = "/session/{session_id}/files/download",
    params(
        User,
        ("path" = String, Query),
        ("offset" = Option<u64>, Query, minimum = 1, description = "The first line"),
        ("limit" = Option<u64>, Query, minimum = 1, description = "How many lines"),
        ("Range" = Option<String>, Header),
    ),
    responses(
        (status = 200, content((Binary = "application/octet-stream"), (String = "text/plain"))),
        (status = 206, body = Binary, content_type = "application/octet-stream"),
    ),
)]
pub async fn download(files: Files, query: Query, headers: HeaderMap) -> Result<Response> {
    let path = one_path(&query)?;
    let part = part(&query, headers.get(header::RANGE))?;
    let name = percent_encode(path.file_name().unwrap_or_default().as_encoded_bytes(), ESCAPED_IN_HEADER)
        .to_string();
    let mut link = files.link().await?;
    let Content { size, range: Some((first, length)) } =
        link.call(files.signed(call::download(path, part))).await?
    else {
        return Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], relay_out(link)).into_response());
    };
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_LENGTH, length.to_string()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\"; filename*=UTF-8''{name}")),
        (header::ACCEPT_RANGES, "bytes".into()),
    ];
    let range = (part != Part::Whole)
        .then(|| [(header::CONTENT_RANGE, format!("bytes {first}-{}/{size}", first + length - 1))]);
    let status = if range.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    Ok((status, headers, range, relay_out(link)).into_response())
}

/// Remove files
#[utoipa::path(delete, path = "/session/{session_id}/files", params(User, ("path" = Vec<String>, Query)), responses((status = 200)))]
pub async fn remove_files(files: Files, query: Query) -> Result<()> {
    files.ask(call::remove_files(paths(&query)?)).await
}

/// Move files or directories
#[utoipa::path(post, path = "/session/{session_id}/files/mv", params(User), request_body = Vec<Move>, responses((status = 200)))]
pub async fn move_files(files: Files, Json(moves): Json<Vec<Move>>) -> Result<()> {
    let moves =
        batch(moves, |Move { src, dest }| Ok((checked_path("src", src)?, checked_path("dest", dest)?)))?;
    files.ask(call::move_files(moves)).await
}

/// Set modes and owners
#[utoipa::path(post, path = "/session/{session_id}/files/permissions", params(User), request_body = BTreeMap<String, Permissions>, responses((status = 200)))]
pub async fn set_permissions(files: Files, Json(entries): Json<ByPath<Option<Permissions>>>) -> Result<()> {
    files.ask(call::set_permissions(with_permissions(entries)?)).await
}

/// Replace every occurrence of a text
#[utoipa::path(
    post, path = "/session/{session_id}/files/replace", request_body = BTreeMap<String, Replacement>,
    params(User, ("verbose" = Option<bool>, Query, description = "Has no effect: the counts are always sent")),
    responses((status = 200, body = BTreeMap<String, Replaced>)),
)]
pub async fn replace(files: Files, Json(entries): Json<ByPath<Replacement>>) -> Result<ByPath<Replaced>> {
    let entries = batch(entries.0, |(path, Replacement { old, new })| match old.is_empty() {
        true => Err(invalid("old", format_args!("is empty for {path:?}"))),
        false => Ok((checked_path("path", path)?, protocol::Replacement { old, new })),
    })?;
    let paths: Vec<_> = entries.iter().map(|(path, _)| path.clone()).collect();
    let counts = files.ask(call::replace(entries)).await?;
    Ok(ByPath(paths.into_iter().zip(counts.into_iter().map(|count| Replaced { count })).collect()))
}

/// Make directories, with their parents
#[utoipa::path(post, path = "/session/{session_id}/directories", params(User), request_body = BTreeMap<String, Permissions>, responses((status = 200)))]
pub async fn make_directories(files: Files, Json(entries): Json<ByPath<Option<Permissions>>>) -> Result<()> {
    files.ask(call::make_directories(with_permissions(entries)?)).await
}

/// Remove directories, with their contents
#[utoipa::path(delete, path = "/session/{session_id}/directories", params(User, ("path" = Vec<String>, Query)), responses((status = 200)))]
pub async fn remove_directories(files: Files, query: Query) -> Result<()> {
    files.ask(call::remove_directories(paths(&query)?)).await
}
