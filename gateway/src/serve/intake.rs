//! What one connection may have the HTTP library buffer.
//!
//! The library's read buffer grows with an unfinished head, and with each read that fills it. So the socket that it is
//! given reads only as much as the connection has room for in the [budget](crate::budget).

use std::future::pending;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::sleep;

use crate::budget::{LONG_HEADS, Lease, STRANGERS, Share, WIDE_BUFFERS};
use crate::lock;

pub const MAX_HEAD_BYTES: usize = 128 << 10;
/// Reads of this size keep the buffer at 16 KiB, since they never fill it.
const NARROW_READ_BYTES: usize = (16 << 10) - 1;
const STRANGER_BYTES: u32 = 32 << 10;
/// The buffer doubles as it grows.
const LONG_HEAD_BYTES: u32 = 256 << 10;
/// For the largest buffer, and a chunk from it that is being passed on.
const WIDE_BUFFER_BYTES: u32 = 1 << 20;
/// How long a connection without a token may keep room that another waits for.
const PATIENCE: Duration = Duration::from_millis(250);

pub struct Intake {
    state: Mutex<State>,
    /// Told when a head cannot go on without more room.
    head_is_long: Notify,
}

struct State {
    socket: TcpStream,
    phase: Phase,
    head_bytes: usize,
    stranger: Option<Lease>,
    long_head: Option<Lease>,
    wide_buffer: Option<Lease>,
    withheld_refusal: Option<StatusCode>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Nothing is left to write, and the next head has not come whole.
    Head,
    Serving,
    /// The response is whole, but may not all have been written.
    Answered,
}

impl Intake {
    /// Waits for the client's first byte, before which a connection needs no buffer, and then for room.
    pub async fn admit(socket: TcpStream) -> io::Result<Arc<Self>> {
        socket.readable().await?;
        let state = State {
            socket,
            phase: Phase::Head,
            head_bytes: 0,
            stranger: Some(STRANGERS.take(STRANGER_BYTES).await),
            long_head: None,
            wide_buffer: None,
            withheld_refusal: None,
        };
        Ok(Arc::new(Self { state: Mutex::new(state), head_is_long: Notify::new() }))
    }

    /// Notes that a head has come whole, and says whether it was a long one.
    pub fn begin_request(&self, has_token: bool) -> bool {
        let mut state = lock(&self.state);
        let is_long = state.long_head.is_some();
        (state.phase, state.head_bytes) = (Phase::Serving, 0);
        if has_token {
            (state.stranger, state.long_head) = (None, None);
        }
        is_long
    }

    pub fn end_request(&self) {
        lock(&self.state).phase = Phase::Answered;
    }

    /// Whether it has a wide buffer while those are scarce. Only closing the connection frees that.
    pub fn is_hoarding(&self) -> bool {
        lock(&self.state).wide_buffer.is_some() && !WIDE_BUFFERS.is_half_empty()
    }

    /// The status with which the library refused a head, if it did. Its reply names no cause, so it was not sent.
    pub fn withheld_refusal(&self) -> Option<StatusCode> {
        lock(&self.state).withheld_refusal
    }

    /// Finds room for a long head, and resolves when the connection must give way to others. It must be polled by the
    /// task that reads the socket, and after that.
    pub async fn crowded_out(&self) {
        let long_head = async {
            self.head_is_long.notified().await;
            let lease = LONG_HEADS.take(LONG_HEAD_BYTES).await;
            lock(&self.state).long_head = Some(lease);
            // This has the task read again.
            yield_now().await;
            self.overstays(&LONG_HEADS, |state| state.long_head.is_some()).await;
        };
        tokio::select! {
            () = long_head => {}
            () = self.overstays(&STRANGERS, |state| state.stranger.is_some()) => {}
        }
    }

    async fn overstays(&self, share: &Share, is_holder: fn(&State) -> bool) {
        if is_holder(&lock(&self.state)) {
            sleep(PATIENCE).await;
            share.wanted().await;
        }
        if !is_holder(&lock(&self.state)) {
            pending().await
        }
    }
}

/// The connection's socket, under the rules of its [`Intake`].
pub struct Socket(pub Arc<Intake>);

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *lock(&self.0.state);
        let is_head = state.phase != Phase::Serving;
        if is_head && state.head_bytes >= NARROW_READ_BYTES && state.long_head.is_none() {
            self.0.head_is_long.notify_one();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        let socket = Pin::new(&mut state.socket);
        if buffer.remaining() <= NARROW_READ_BYTES || (state.wide_buffer.is_some() && !is_head) {
            ready!(socket.poll_read(context, buffer))?;
        } else {
            let mut narrow = ReadBuf::new(buffer.initialize_unfilled_to(NARROW_READ_BYTES));
            ready!(socket.poll_read(context, &mut narrow))?;
            let length = narrow.filled().len();
            buffer.advance(length);
        }
        let length = buffer.filled().len() - before;
        if is_head {
            state.head_bytes += length;
        } else if length == NARROW_READ_BYTES && state.stranger.is_none() && state.wide_buffer.is_none() {
            state.wide_buffer = WIDE_BUFFERS.try_take(WIDE_BUFFER_BYTES);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = lock(&self.0.state);
        if state.phase == Phase::Head {
            let status = slices
                .first()
                .and_then(|line| StatusCode::from_bytes(line.split(|&byte| byte == b' ').nth(1)?).ok());
            state.withheld_refusal = Some(status.unwrap_or(StatusCode::BAD_REQUEST));
            return Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()));
        }
        Pin::new(&mut state.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// The library flushes only once it has written all that it has. A TCP socket has nothing to flush.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = lock(&self.0.state);
        if state.phase == Phase::Answered {
            state.phase = Phase::Head;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = lock(&self.0.state);
        match state.withheld_refusal.is_some() {
            true => Poll::Ready(Ok(())),
            false => Pin::new(&mut state.socket).poll_shutdown(context),
        }
    }
}
