//! Passing the routes that are not ours to a stock execd, as they came.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::error::{ApiError, Result};
use crate::settings::ExecdUrl;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Each request gets a connection of its own, which closes when the caller's does.
pub async fn forward(ExecdUrl(address): &ExecdUrl, mut request: Request) -> Result<Response> {
    let down = |cause: &dyn std::fmt::Display| {
        ApiError::new(
            StatusCode::BAD_GATEWAY,
            "BAD_GATEWAY",
            format!("execd at {address} does not answer: {cause}"),
        )
    };
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    let socket = connected.map_err(|error| down(&error))?.map_err(|error| down(&error))?;
    let _ = socket.set_nodelay(true);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.map_err(|error| down(&error))?;
    tokio::spawn(connection.with_upgrades());

    let caller = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(|error| down(&error))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let execd = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((caller, execd)) = tokio::try_join!(caller, execd) {
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(execd)).await;
            }
        });
    }
    Ok(response.map(Body::new))
}
