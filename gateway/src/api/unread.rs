//! What a handler leaves unread of a request's body.
//!
//! Many clients hear no reply until they have sent it all, and then use the connection again. hyper would close it
//! without notice. So the rest is read and dropped, or else the reply says that the connection is over.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;

use crate::lock;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// A second handle on a request's body.
pub struct Unread(Arc<Mutex<Shared>>);

struct Shared {
    body: Body,
    /// Whether the client sends nothing until the first read asks for it.
    is_withheld: bool,
}

impl Unread {
    pub fn of(request: &mut Request) -> Self {
        let is_withheld = request.headers().contains_key(header::EXPECT);
        let shared = Arc::new(Mutex::new(Shared { body: std::mem::take(request.body_mut()), is_withheld }));
        *request.body_mut() = Body::new(Self(shared.clone()));
        Self(shared)
    }

    /// Leaves alone a body that is still in use, as one being forwarded is.
    pub async fn settle(self, response: &mut Response) {
        let returned = Arc::into_inner(self.0).and_then(|shared| shared.into_inner().ok());
        let Some(Shared { mut body, is_withheld }) = returned else { return };
        let drain = async { while let Some(Ok(_)) = body.frame().await {} };
        if is_withheld || tokio::time::timeout(DRAIN_TIMEOUT, drain).await.is_err() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
    }
}

impl http_body::Body for Unread {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let mut shared = lock(&self.0);
        shared.is_withheld = false;
        Pin::new(&mut shared.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.0).body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0).body.size_hint()
    }
}
