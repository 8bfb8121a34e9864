//! One end of a connection, for a thread ([`Channel`]) or for a task ([`AsyncChannel`]).

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::frame::{self, DATA_FLAG, Decoder, Frame};
use crate::{Failure, Kind, Watched, wait_for};

/// The version of the framing. A message that grows does not raise it.
pub const VERSION: u32 = 1;
/// With the version, the first frame in each direction. Its shape never changes.
const MAGIC: [u8; 4] = *b"isox";
/// The kernel's bound on descriptors in one message.
const MAX_FDS: usize = 253;
/// A frame that lacks more than this is read straight into its own buffer.
const SMALL_READ: usize = 2048;
/// Small enough to stay in the cache on its way through the gateway.
const FILE_FRAME: usize = 256 << 10;

/// Why a connection cannot go on.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ChannelError {
    #[error("the connection closed")]
    Closed,
    #[error("the other end stopped answering")]
    TimedOut,
    #[error("a frame of {0} bytes is over the limit")]
    TooLarge(usize),
    #[error("malformed frame: {0}")]
    Malformed(String),
    #[error("unknown field {0}")]
    UnknownField(String),
    #[error("expected {expected}, got {got}")]
    Unexpected { expected: &'static str, got: &'static str },
    #[error("the other end speaks protocol version {0}, and this one speaks {VERSION}")]
    Version(u32),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Errno> for ChannelError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE | Errno::CONNRESET => Self::Closed,
            other => Self::Io(other.into()),
        }
    }
}

impl From<ChannelError> for Failure {
    fn from(error: ChannelError) -> Self {
        let kind = match &error {
            ChannelError::Closed | ChannelError::TimedOut => Kind::Unavailable,
            ChannelError::TooLarge(_) => Kind::TooLarge,
            ChannelError::Io(error) => Kind::of(error),
            _ => Kind::Internal,
        };
        kind.because(format!("talking to the session: {error}"))
    }
}

type Result<T> = std::result::Result<T, ChannelError>;

impl<M> Frame<M> {
    fn message(self) -> Result<M> {
        match self {
            Self::Message(message) => Ok(message),
            Self::Data(_) => Err(ChannelError::Unexpected { expected: "a message", got: "data" }),
        }
    }

    fn data(self) -> Result<Bytes> {
        match self {
            Self::Data(bytes) => Ok(bytes),
            Self::Message(_) => Err(ChannelError::Unexpected { expected: "data", got: "a message" }),
        }
    }
}

/// An end that blocks.
#[derive(Debug)]
pub struct Channel {
    socket: OwnedFd,
    decoder: Decoder,
    fds: VecDeque<OwnedFd>,
    /// How long the other end may make no progress; `None` is for ever.
    pub stall_timeout: Option<Duration>,
}

impl Channel {
    /// Wraps a connected Unix stream socket.
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: socket.into(), decoder: Decoder::default(), fds: VecDeque::new(), stall_timeout: None }
    }

    /// Sends a message.
    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_with(message, &[])
    }

    /// Sends a message, and descriptors that are there to take once it has been received.
    pub fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.write_all(&mut [IoSlice::new(&frame::encode(message)?)], fds)
    }

    /// Sends a piece of a byte stream, or with no bytes its end.
    pub fn send_data(&self, bytes: &[u8]) -> Result<()> {
        self.write_all(&mut [IoSlice::new(&frame::header(bytes.len(), DATA_FLAG)?), IoSlice::new(bytes)], &[])
    }

    /// Sends part of a file as data, without copying it. If the file has shrunk, the connection cannot go on.
    pub fn send_file(&self, file: impl AsFd, range: Range<u64>) -> Result<()> {
        rustix::io::ioctl_fionbio(&self.socket, true)?;
        let mut offset = range.start;
        while offset < range.end {
            let mut left =
                usize::try_from(range.end - offset).map_or(FILE_FRAME, |left| left.min(FILE_FRAME));
            self.write_all(&mut [IoSlice::new(&frame::header(left, DATA_FLAG)?)], &[])?;
            while left > 0 {
                match rustix::fs::sendfile(&self.socket, &file, Some(&mut offset), left) {
                    Ok(sent @ 1..) => left -= sent,
                    Err(Errno::AGAIN) => self.wait(PollFlags::OUT)?,
                    Ok(0) | Err(_) => {
                        net::shutdown(&self.socket, net::Shutdown::Both)?;
                        return Err(ChannelError::Closed);
                    }
                }
            }
        }
        Ok(())
    }

    /// Receives a message.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<M> {
        self.receive_frame()?.message()
    }

    /// Receives a piece of a byte stream, which is empty at its end.
    pub fn receive_data(&mut self) -> Result<Bytes> {
        self.receive_frame::<()>()?.data()
    }

    /// Takes the next descriptor that came with a message.
    pub fn take_fd(&mut self) -> Result<OwnedFd> {
        self.fds.pop_front().ok_or(ChannelError::Unexpected { expected: "a descriptor", got: "none" })
    }

    fn receive_frame<M: DeserializeOwned>(&mut self) -> Result<Frame<M>> {
        loop {
            if let Some(frame) = self.decoder.take()? {
                return Ok(frame);
            }
            if !self.try_fill()? {
                self.wait(PollFlags::IN)?;
            }
        }
    }

    fn write_all(&self, mut parts: &mut [IoSlice<'_>], mut fds: &[BorrowedFd<'_>]) -> Result<()> {
        while !self.try_write(&mut parts, &mut fds)? {
            self.wait(PollFlags::OUT)?;
        }
        Ok(())
    }

    fn wait(&self, event: PollFlags) -> Result<()> {
        let deadline = self.stall_timeout.map(|timeout| Instant::now() + timeout);
        match wait_for(&self.socket, event, deadline)?.is_empty() {
            true => Err(ChannelError::TimedOut),
            false => Ok(()),
        }
    }

    /// Writes what the socket will take, and says whether that was all.
    fn try_write(&self, parts: &mut &mut [IoSlice<'_>], fds: &mut &[BorrowedFd<'_>]) -> Result<bool> {
        while !parts.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
                return Err(Errno::TOOMANYREFS.into());
            }
            match net::sendmsg(&self.socket, parts, &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => return Ok(false),
                written => IoSlice::advance_slices(parts, written?),
            }
            *fds = &[];
        }
        Ok(true)
    }

    /// Reads once, and says whether anything was there.
    fn try_fill(&mut self) -> Result<bool> {
        let announced = self.decoder.announced()?.map_or(0, |(size, _)| size);
        let read = match announced.saturating_sub(self.decoder.buffer.len()) {
            // Descriptors come with a frame's first byte, so the rest of one needs no room for them.
            lacking if lacking > SMALL_READ => {
                self.decoder.buffer.reserve_exact(lacking);
                net::recv(&self.socket, spare_capacity(&mut self.decoder.buffer), RecvFlags::DONTWAIT)
                    .map(|(read, _)| read)
            }
            _ => self.read_with_fds(),
        };
        match read {
            Ok(0) => Err(ChannelError::Closed),
            Ok(_) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    fn read_with_fds(&mut self) -> rustix::io::Result<usize> {
        let mut bytes = [0; SMALL_READ];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.fds.extend(fds);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE);
        }
        self.decoder.extend(&bytes[..received.bytes]);
        Ok(received.bytes)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

/// An end that waits in the event loop. Receiving may be cancelled; sending may not.
#[derive(Debug)]
pub struct AsyncChannel(AsyncFd<Channel>);

impl AsyncChannel {
    /// Brings `channel` into the event loop.
    pub fn new(channel: Channel) -> Result<Self> {
        // Watching for room too would wake this process each time that the other one reads.
        // SAFETY: a `Channel` owns its socket, and nothing replaces it.
        let watched = unsafe { AsyncFd::register_with_interest(channel, Interest::READABLE) };
        Ok(Self(watched.map_err(io::Error::from)?))
    }

    /// Takes it out of the event loop, for a thread.
    pub fn into_blocking(self) -> Channel {
        self.0.into_inner()
    }

    /// The supervisor's half of the handshake. From here on, a message with an unknown field is an error.
    pub async fn greet_client(&mut self) -> Result<()> {
        self.0.get_mut().decoder.refuses_unknown_fields = true;
        self.send(&(MAGIC, VERSION)).await?;
        self.expect_version().await
    }

    /// The client's half.
    pub async fn greet_supervisor(&mut self) -> Result<()> {
        self.expect_version().await?;
        self.send(&(MAGIC, VERSION)).await
    }

    async fn expect_version(&mut self) -> Result<()> {
        match self.receive::<([u8; 4], u32)>().await? {
            (MAGIC, VERSION) => Ok(()),
            (MAGIC, other) => Err(ChannelError::Version(other)),
            _ => Err(ChannelError::Unexpected { expected: "a greeting", got: "another message" }),
        }
    }

    /// Sends a message.
    pub async fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_with(message, &[]).await
    }

    /// Sends a message, and descriptors that are there to take once it has been received.
    pub async fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let frame = frame::encode(message)?;
        self.write_all(&mut [IoSlice::new(&frame)], fds).await
    }

    /// Sends a short message without waiting. The other end must have read all that came before.
    pub fn send_now(&self, message: &impl Serialize) -> Result<()> {
        let frame = frame::encode(message)?;
        match self.0.get_ref().try_write(&mut &mut [IoSlice::new(&frame)][..], &mut &[][..])? {
            true => Ok(()),
            false => Err(ChannelError::TimedOut),
        }
    }

    /// Sends a piece of a byte stream, or with no bytes its end.
    pub async fn send_data(&self, bytes: &[u8]) -> Result<()> {
        self.write_all(&mut [IoSlice::new(&frame::header(bytes.len(), DATA_FLAG)?), IoSlice::new(bytes)], &[])
            .await
    }

    /// Sends a message and the data that it announces, in one write.
    pub async fn send_announced(&self, message: &impl Serialize, bytes: &[u8]) -> Result<()> {
        let message = frame::encode(message)?;
        let header = frame::header(bytes.len(), DATA_FLAG)?;
        self.write_all(&mut [IoSlice::new(&message), IoSlice::new(&header), IoSlice::new(bytes)], &[]).await
    }

    /// Receives a message.
    pub async fn receive<M: DeserializeOwned>(&mut self) -> Result<M> {
        self.receive_frame().await?.message()
    }

    /// Receives a piece of a byte stream, which is empty at its end.
    pub async fn receive_data(&mut self) -> Result<Bytes> {
        self.receive_frame::<()>().await?.data()
    }

    /// Receives whatever comes next.
    pub async fn receive_frame<M: DeserializeOwned>(&mut self) -> Result<Frame<M>> {
        loop {
            if let Some(frame) = self.0.get_mut().decoder.take()? {
                return Ok(frame);
            }
            let mut ready = self.0.readable_mut().await?;
            if !ready.get_inner_mut().try_fill()? {
                ready.clear_ready();
            }
        }
    }

    /// Takes the next descriptor that came with a message.
    pub fn take_fd(&mut self) -> Result<OwnedFd> {
        self.0.get_mut().take_fd()
    }

    /// Resolves when the other end goes. Never resolves if that end has sent something unread.
    pub async fn closed(&self) {
        while let Ok(mut ready) = self.0.readable().await {
            match net::recv(self.0.get_ref(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => ready.clear_ready(),
                Ok((0, _)) | Err(_) => return,
                Ok(_) => std::future::pending().await,
            }
        }
    }

    async fn write_all(&self, mut parts: &mut [IoSlice<'_>], mut fds: &[BorrowedFd<'_>]) -> Result<()> {
        let channel = self.0.get_ref();
        if channel.try_write(&mut parts, &mut fds)? {
            return Ok(());
        }
        let room = Watched::new(channel.socket.try_clone()?, Interest::WRITABLE)?;
        while !channel.try_write(&mut parts, &mut fds)? {
            room.writable().await?.clear_ready();
        }
        Ok(())
    }
}

impl AsFd for AsyncChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}
