//! A directory as a tar, out of a session and into it.

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use isoexec_protocol::call;

use super::Binary;
use super::error::Result;
use super::file_calls::{Files, User};
use super::files::one_path;
use super::wire::{Query, relay_in, relay_out};

/// Read a directory as a tar
#[utoipa::path(
    get, path = "/session/{session_id}/files/archive", params(User, ("path" = String, Query)),
    responses((status = 200, body = Binary, content_type = "application/x-tar")),
)]
pub async fn download_archive(files: Files, query: Query) -> Result<Response> {
    let call = files.signed(call::pack(one_path(&query)?));
    let mut link = files.link().await?;
    link.call(call).await?;
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], relay_out(link)).into_response())
}

/// Unpack a tar into a directory
#[utoipa::path(
    post, path = "/session/{session_id}/files/archive", params(User, ("path" = String, Query)),
    request_body(content((Binary = "application/x-tar"), (Binary = "application/gzip"))), responses((status = 200)),
)]
pub async fn upload_archive(files: Files, query: Query, body: Body) -> Result<()> {
    let call = files.signed(call::unpack(one_path(&query)?));
    relay_in(files.link().await?, call, body).await
}
