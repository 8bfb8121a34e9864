//! Passing a request on to another server. The routes that are not ours go to a stock execd, as they came.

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
pub async fn forward(ExecdUrl(address): &ExecdUrl, request: Request) -> Result<Response> {
    let down = |cause: &dyn std::fmt::Display| {
        ApiError::new(
            StatusCode::BAD_GATEWAY,
            "BAD_GATEWAY",
            format!("execd at {address} does not answer: {cause}"),
        )
    };
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    let socket = connected.map_err(|error| down(&error))?.map_err(|error| down(&error))?;
    exchange(socket, request, ()).await.map_err(|error| down(&error))
}

/// Makes `request` over `socket`, and joins the two connections after an upgrade. `kept` lasts as long as the socket.
pub async fn exchange(
    socket: TcpStream,
    mut request: Request,
    kept: impl Send + 'static,
) -> hyper::Result<Response> {
    let _ = socket.set_nodelay(true);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    let connection = tokio::spawn(async { (connection.with_upgrades().await, kept) });

    let caller = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _kept = connection.await;
            if let Ok((caller, server)) = tokio::try_join!(caller, server) {
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(server)).await;
            }
        });
    }
    Ok(response.map(Body::new))
}
