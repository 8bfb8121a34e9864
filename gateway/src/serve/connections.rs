//! Accepting connections, so that idle and slow ones cannot starve the rest.
//!
//! When there are too many, the one that has kept us waiting longest is closed. One that waits for us, as on a
//! silent run, never is.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use isoexec_protocol::{Kind, Time};
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::api::Handler;
use crate::lock;

const MAX_CONNECTIONS: u64 = 16_384;
/// For a request's head, and so for a connection that is kept alive to be used again.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// Since when a connection has been waiting for its client; zero while it waits for us.
#[derive(Default)]
struct Waiting(AtomicU64);

impl Waiting {
    fn set(&self, is_for_client: bool) {
        self.0.store(if is_for_client { Time::now().0 } else { 0 }, Ordering::Relaxed);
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
                let served = serve(socket, handler, waiting.clone());
                let task = tokio::spawn(async move {
                    served.await;
                    lock(&all).remove(&number);
                });
                entries.insert(number, (waiting, task));
            }
            // `accept` fails for want of a descriptor even when no one is calling.
            Err(error) if Kind::of(&error) == Kind::Unavailable => {
                drop(reserve.take());
                if let Ok(Ok((socket, _))) = timeout(Duration::ZERO, listener.accept()).await {
                    refuse(socket).await;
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
        let since =
            |(&number, (waiting, _)): (&u64, &(Arc<Waiting>, _))| (waiting.0.load(Ordering::Relaxed), number);
        open.iter()
            .map(since)
            .filter(|&(since, _)| since > 0)
            .min()
            .and_then(|(_, number)| open.remove(&number))
    };
    if let Some((_, task)) = oldest {
        task.abort();
        let _ = task.await;
    }
}

async fn refuse(mut socket: TcpStream) {
    const BODY: &str = r#"{"code":"SERVICE_UNAVAILABLE","message":"the gateway has too many open files; try again, or raise its limit"}"#;
    let head = "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length";
    let exchange = async {
        socket.write_all(format!("{head}: {}\r\n\r\n{BODY}", BODY.len()).as_bytes()).await?;
        // Closing with the request unread would reset the connection, and lose the reply.
        while socket.read(&mut [0; 4096]).await? > 0 {}
        std::io::Result::Ok(())
    };
    let _ = timeout(5 * ACCEPT_PAUSE, exchange).await;
}

async fn serve(socket: TcpStream, handler: Handler, waiting: Arc<Waiting>) {
    let service = hyper::service::service_fn(move |request: hyper::Request<Incoming>| {
        waiting.set(false);
        let request =
            request.map(|inner| Body::new(Watched { inner, waiting: waiting.clone(), is_request: true }));
        let response = handler.clone().handle(request);
        let waiting = waiting.clone();
        async move {
            let response = response.await;
            waiting.set(true);
            Ok::<_, Infallible>(response.map(|inner| Watched { inner, waiting, is_request: false }))
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    let _ = http.serve_connection(TokioIo::new(socket), service).with_upgrades().await;
}

/// A body that notes whose turn it is. A request's waits for the client when it has nothing; a response's, once
/// it has given something.
struct Watched<B> {
    inner: B,
    waiting: Arc<Waiting>,
    is_request: bool,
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
