//! Two sockets joined so that their peers see one connection: its bytes, its urgent data, a half-close and a reset.
//!
//! The bytes go through a pipe and are never copied. No more is read from one side than that pipe holds, so a peer
//! that stops reading stops the other.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use isoexec_protocol::Watched;
use rustix::io::Errno;
use rustix::ioctl::{self, Getter, Opcode};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::Interest;
use tokio::sync::Notify;

use super::sockets;

const PIPE_BYTES: usize = 256 << 10;
/// What a slow peer leaves here counts against the daemon's memory, not the session's. So a socket holds few unsent
/// bytes, and once this many pipes wait for such peers, the rest are filled with no more than that.
const MAX_FULL_PIPES: usize = 16;
const FEW_BYTES: u16 = 32 << 10;
/// For what a peer had sent before it went, if the other is slow to take that.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A peer that has gone without a word would otherwise keep its place for good.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));
const SIOCATMARK: Opcode = 0x8905;

/// Gives a socket, or the listener that it will come from, the options that it needs here.
pub fn prepare(socket: &OwnedFd) -> io::Result<()> {
    let socket = SockRef::from(socket);
    // The sender has done whatever waiting it wanted.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(FEW_BYTES.into())?;
    socket.set_out_of_band_inline(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    // Closing it is then a reset, so a stream that is cut short never looks complete, even if this process is killed.
    socket.set_linger(Some(Duration::ZERO))
}

/// Joins two connected TCP sockets that do not block, until the connection is over.
pub async fn join_sockets(one: OwnedFd, other: OwnedFd) -> io::Result<()> {
    prepare(&one).and_then(|()| prepare(&other))?;
    between(one, sockets::watch(other)?, || ()).await;
    Ok(())
}

/// Returns when the connection is over. How it ended is for the peers to see. Calls `has_sent` once all that came
/// from `inner`, and its end, have been passed on.
pub async fn between(inner: OwnedFd, outer: Watched, has_sent: impl FnOnce()) {
    let Ok(inner) = sockets::watch(inner) else { return };
    let (inner, outer) = (End::new(inner), End::new(outer));
    let outward = async { inner.pour_into(&outer).await.map(|()| has_sent()) };
    let drained = async {
        tokio::select! {
            () = inner.broken() => {}
            () = outer.broken() => {}
        }
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        _ = async { tokio::try_join!(outward, outer.pour_into(&inner)) } => {}
        () = drained => {}
    }
    SPARE_PIPE.take();
}

struct End {
    socket: Watched,
    /// Whether a write has been told of a reset. The kernel tells it once, so a read then finds an ordinary end.
    was_reset: Cell<bool>,
    write_failed: Notify,
}

enum Piece {
    /// A pipe with this many bytes.
    Bytes(Pipe, usize),
    Urgent(u8),
    End,
}

impl End {
    fn new(socket: Watched) -> Self {
        Self { socket, was_reset: Cell::new(false), write_failed: Notify::new() }
    }

    async fn broken(&self) {
        tokio::select! {
            _ = self.socket.ready(Interest::ERROR) => {}
            () = self.write_failed.notified() => {}
        }
    }

    /// Fails if this peer has reset the connection. If the other has, what it sent before may still be on its way.
    async fn pour_into(&self, to: &Self) -> io::Result<()> {
        loop {
            let piece = self.socket.async_io(Interest::READABLE, read).await?;
            let is_last = matches!(piece, Piece::End);
            if is_last && self.was_reset.get() {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            if let Err(error) = to.write(piece).await {
                // A broken pipe is a reset after an ordinary end.
                to.was_reset
                    .set(matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::TimedOut));
                to.write_failed.notify_one();
                return Ok(());
            } else if is_last {
                return Ok(());
            }
        }
    }

    async fn write(&self, piece: Piece) -> io::Result<()> {
        match piece {
            Piece::Bytes(pipe, mut left) => {
                while left > 0 {
                    left -= self
                        .socket
                        .async_io(Interest::WRITABLE, |to| Ok(splice(&pipe.out, to, left)?))
                        .await?;
                }
                SPARE_PIPE.set(Some(pipe));
            }
            Piece::Urgent(byte) => {
                self.socket
                    .async_io(Interest::WRITABLE, |to| Ok(net::send(to, &[byte], SendFlags::OOB)?))
                    .await?;
            }
            Piece::End => {
                SockRef::from(self.socket.get_ref()).set_linger(None)?;
                net::shutdown(self.socket.get_ref(), Shutdown::Write)?;
            }
        }
        Ok(())
    }
}

fn read(socket: &OwnedFd) -> io::Result<Piece> {
    let pipe = SPARE_PIPE.take().map_or_else(Pipe::new, Ok)?;
    let most = if PIPES.get() <= MAX_FULL_PIPES { PIPE_BYTES } else { FEW_BYTES.into() };
    let nothing = match splice(socket, &pipe.into, most) {
        Ok(0) => Ok(Piece::End),
        Ok(length) => return Ok(Piece::Bytes(pipe, length)),
        Err(Errno::AGAIN) => Err(io::ErrorKind::WouldBlock.into()),
        Err(errno) => return Err(errno.into()),
    };
    SPARE_PIPE.set(Some(pipe));
    // `splice` never goes past an urgent byte.
    // SAFETY: this request writes one `int`.
    if unsafe { ioctl::ioctl(socket, Getter::<SIOCATMARK, libc::c_int>::new()) }? == 0 {
        return nothing;
    }
    let mut byte = [0];
    let (length, _) = net::recv(socket, &mut byte, RecvFlags::empty())?;
    Ok(if length == 0 { Piece::End } else { Piece::Urgent(byte[0]) })
}

fn splice(from: impl AsFd, to: impl AsFd, most: usize) -> rustix::io::Result<usize> {
    pipe::splice(from, None, to, None, most, SpliceFlags::NONBLOCK)
}

struct Pipe {
    out: OwnedFd,
    into: OwnedFd,
}

thread_local! {
    /// An empty pipe, which all connections take turns with. One keeps it only while its peer is slow.
    static SPARE_PIPE: Cell<Option<Pipe>> = const { Cell::new(None) };
    /// How many there are.
    static PIPES: Cell<usize> = const { Cell::new(0) };
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (out, into) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
        // A smaller pipe is only slower.
        let _ = pipe::fcntl_setpipe_size(&into, PIPE_BYTES);
        PIPES.set(PIPES.get() + 1);
        Ok(Self { out, into })
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPES.set(PIPES.get() - 1);
    }
}
