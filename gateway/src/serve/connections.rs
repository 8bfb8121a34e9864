//! Accepting connections, so that idle and slow ones cannot starve the rest.
//!
//! When there are too many, the one that has kept us waiting longest is closed, and first one that has shown no token.
//! One that waits for us, as on a silent run, never is.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use isoexec_protocol::{Kind, Time};
use rustix::process::{Resource, getrlimit};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::intake::{Intake, MAX_HEAD_BYTES, Socket};
use crate::api::Handler;
use crate::lock;

const MAX_CONNECTIONS: u64 = 16_384;
/// For a request's head, and so for a connection that is kept alive to be used again.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// For the client to take a refusal that ends its connection.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Waiting {
    /// Since when the connection has been waiting for its client; zero while it waits for us.
    since: AtomicU64,
    has_shown_token: AtomicBool,
}

impl Waiting {
    fn set(&self, is_for_client: bool) {
        self.since.store(if is_for_client { Time::now().0 } else { 0 }, Ordering::Relaxed);
    }

    fn is_stranger(&self) -> bool {
        !self.has_shown_token.load(Ordering::Relaxed)
    }
}

type Open = Mutex<HashMap<u64, (Arc<Waiting>, JoinHandle<()>)>>;

/// Serves for ever.
pub async fn accept(listener: TcpListener, handler: Handler) {
    // The rest are for sessions, and for each request's connection to one.
    let most = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 3).min(MAX_CONNECTIONS);
    let open = Arc::<Open>::default();
    // Given up when descriptors run out, so that a caller can be told.
    let mut reserve = File::open("/dev/null").ok();
    for number in 0_u64.. {
        match listener.accept().await {
            Ok((socket, _)) => {
                if lock(&open).len() as u64 >= most {
                    evict(&open).await;
                }
                let waiting = Arc::<Waiting>::default();
                let handler = handler.clone();
                let all = open.clone();
                waiting.set(true);
                let mut entries = lock(&open);
                let its_waiting = waiting.clone();
                let task = tokio::spawn(async move {
                    if let Ok(Ok(intake)) = timeout(HEAD_TIMEOUT, Intake::admit(socket)).await {
                        // Boxed, so that a connection that has sent nothing does not pay for it.
                        Box::pin(serve(intake, handler, its_waiting)).await;
                    }
                    lock(&all).remove(&number);
                });
                entries.insert(number, (waiting, task));
            }
            // `accept` fails for want of a descriptor even when no one is calling.
            Err(error) if Kind::of(&error) == Kind::Unavailable => {
                drop(reserve.take());
                if let Ok(Ok((socket, _))) = timeout(Duration::ZERO, listener.accept()).await {
                    let message = "the gateway has too many open files; try again, or raise its limit";
                    refuse(socket, StatusCode::SERVICE_UNAVAILABLE, "SERVICE_UNAVAILABLE", message).await;
                    evict(&open).await;
                }
                reserve = File::open("/dev/null").ok();
                sleep(ACCEPT_PAUSE).await;
            }
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn evict(open: &Open) {
    let oldest = {
        let mut open = lock(open);
        // Where strangers are few, they are likely to be callers whose first request is on its way.
        let are_strangers_many =
            open.values().filter(|(waiting, _)| waiting.is_stranger()).count() > open.len() / 8;
        open.iter()
            .filter(|(_, (waiting, _))| waiting.is_stranger() || !are_strangers_many)
            .map(|(&number, (waiting, _))| (waiting.since.load(Ordering::Relaxed), number))
            .filter(|&(since, _)| since > 0)
            .min()
            .and_then(|(_, number)| open.remove(&number))
    };
    if let Some((_, task)) = oldest {
        task.abort();
        let _ = task.await;
    }
}

async fn refuse(
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    status: StatusCode,
    code: &str,
    message: &str,
) {
    let body = json!({"code": code, "message": message}).to_string();
    let head = "content-type: application/json\r\nconnection: close\r\ncontent-length";
    let exchange = async {
        socket
            .write_all(format!("HTTP/1.1 {status}\r\n{head}: {}\r\n\r\n{body}", body.len()).as_bytes())
            .await?;
        // Closing with the request unread would reset the connection, and lose the reply.
        while socket.read(&mut [0; 4096]).await? > 0 {}
        std::io::Result::Ok(())
    };
    let _ = timeout(REFUSAL_TIMEOUT, exchange).await;
}

async fn serve(intake: Arc<Intake>, handler: Handler, waiting: Arc<Waiting>) {
    let service = hyper::service::service_fn(|request: hyper::Request<Incoming>| {
        let is_allowed = handler.allows(&request);
        let has_long_head = intake.begin_request(is_allowed);
        waiting.has_shown_token.fetch_or(is_allowed, Ordering::Relaxed);
        waiting.set(false);
        let request = request.map(|inner| {
            Body::new(Watched { inner, waiting: waiting.clone(), is_request: true, ends: None })
        });
        let response = handler.clone().handle(request);
        let (waiting, intake) = (waiting.clone(), intake.clone());
        async move {
            let mut response = response.await;
            waiting.set(true);
            let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
            // A buffer that has grown stays so while its connection lasts.
            if !is_upgrade && (has_long_head || intake.is_hoarding()) {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            let ends = (!is_upgrade).then_some(intake);
            Ok::<_, Infallible>(response.map(|inner| Watched { inner, waiting, is_request: false, ends }))
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_header_size(MAX_HEAD_BYTES);
    let served = tokio::select! {
        biased;
        served = http.serve_connection(TokioIo::new(Socket(intake.clone())), service).with_upgrades() => served,
        () = intake.crowded_out() => return,
    };
    if let Err(error) = served
        && let Some(status) = intake.withheld_refusal()
    {
        intake.begin_request(false);
        let (code, message) = match error.is_parse_too_large() {
            true => (
                "TOO_LARGE",
                format!("{error}; a request's head takes 128 KiB and 100 headers, and its URL 64 KiB"),
            ),
            false => ("INVALID_REQUEST_BODY", format!("malformed request: {error}")),
        };
        refuse(Socket(intake), status, code, &message).await;
    }
}

/// A body that notes whose turn it is. A request's waits for the client when it has nothing; a response's, once
/// it has given something.
struct Watched<B> {
    inner: B,
    waiting: Arc<Waiting>,
    is_request: bool,
    /// The connection whose request is over when this body is.
    ends: Option<Arc<Intake>>,
}

impl<B> Drop for Watched<B> {
    fn drop(&mut self) {
        if let Some(intake) = &self.ends {
            intake.end_request();
        }
    }
}

impl<B: http_body::Body + Unpin> http_body::Body for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let polled = Pin::new(&mut self.inner).poll_frame(context);
        self.waiting.set(polled.is_pending() == self.is_request);
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
