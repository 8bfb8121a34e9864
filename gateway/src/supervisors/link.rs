//! A connection to a supervisor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use isoexec_protocol::{
    AsyncChannel, Channel, ChannelError, Context, Failure, Frame, Kind, Reply, Request, Result, RuntimeDir,
    Uuid,
};
use tokio::time::{sleep, timeout};

use super::table::Entry;

/// A request may rightly take minutes, but a supervisor's event loop never stalls. So a long wait is checked by
/// asking for a greeting on another connection, which has this long to come.
const PATIENCE: Duration = Duration::from_secs(4);
const CHECK_AFTER: Duration = Duration::from_secs(1);

pub struct Link {
    channel: AsyncChannel,
    peer: Peer,
}

/// Who is at the other end.
#[derive(Clone)]
pub(super) struct Peer {
    pub runtime_dir: Arc<RuntimeDir>,
    pub id: Uuid,
    /// Its entry in the gateway's table, which takes the connection back and knows why it may have gone.
    pub entry: Option<Arc<Entry>>,
}

/// The failure of a reply that the request does not allow.
pub fn unexpected(reply: &Reply) -> Failure {
    let debug = format!("{reply:?}");
    let name = debug.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
    Kind::Internal.because(format!("the supervisor gave an unexpected reply: {name}"))
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

/// Resolves only when the supervisor of `id` has stopped answering.
async fn hung(runtime_dir: &RuntimeDir, id: Uuid) {
    loop {
        sleep(CHECK_AFTER).await;
        let socket = runtime_dir.connect(id).ok();
        if let Some(Ok(mut probe)) = socket.map(|socket| AsyncChannel::new(Channel::new(socket)))
            && timeout(PATIENCE, probe.greet_supervisor()).await.is_err()
        {
            return;
        }
    }
}

impl Peer {
    pub async fn connect(self) -> Result<Link> {
        let socket = match self.runtime_dir.connect(self.id) {
            Err(error) if is_absent(&error) => return Err(self.explain(ChannelError::Closed).await),
            socket => socket.cannot("connect to the session's supervisor")?,
        };
        let mut channel = AsyncChannel::new(Channel::new(socket))?;
        match timeout(PATIENCE, channel.greet_supervisor()).await.unwrap_or(Err(ChannelError::TimedOut)) {
            Ok(()) => Ok(Link { channel, peer: self }),
            Err(error) => Err(self.explain(error).await),
        }
    }

    async fn watched<T>(
        &self,
        work: impl Future<Output = Result<T, ChannelError>>,
    ) -> Result<T, ChannelError> {
        tokio::select! {
            biased;
            result = work => result,
            () = hung(&self.runtime_dir, self.id) => Err(ChannelError::TimedOut),
        }
    }

    async fn explain(&self, error: ChannelError) -> Failure {
        match (error, &self.entry) {
            (ChannelError::Closed, Some(entry)) => entry.why_gone().await,
            (ChannelError::Closed, None) => {
                Kind::NoSession.because(format!("the supervisor of session {} has gone", self.id))
            }
            (ChannelError::TimedOut, _) => {
                Kind::Unavailable.because("the session's supervisor does not answer; deleting it still works")
            }
            (other, _) => other.into(),
        }
    }
}

impl Link {
    pub(super) fn new(channel: AsyncChannel, peer: Peer) -> Self {
        Self { channel, peer }
    }

    /// Connects to the supervisor of `id` by its socket.
    pub async fn connect(runtime_dir: &RuntimeDir, id: Uuid) -> Result<Self> {
        Peer { runtime_dir: Arc::new(runtime_dir.clone()), id, entry: None }.connect().await
    }

    /// Sends a request and waits for its first reply.
    pub async fn call(&mut self, request: &Request) -> Result<Reply> {
        self.send(request).await?;
        self.reply().await
    }

    /// Makes a request that has only one reply.
    pub async fn ask(mut self, request: &Request) -> Result<Reply> {
        let reply = self.call(request).await?;
        self.finish();
        Ok(reply)
    }

    /// The last reply has been read, so the connection can serve another request.
    pub fn finish(self) {
        if let Some(entry) = self.peer.entry {
            entry.keep_idle(self.channel);
        }
    }

    pub(super) fn into_channel(self) -> AsyncChannel {
        self.channel
    }

    pub async fn send(&mut self, request: &Request) -> Result<()> {
        let sent = self.peer.watched(self.channel.send(request)).await;
        self.after_sending(sent).await
    }

    /// Sends part of a request's body. It must not be empty.
    pub async fn send_data(&mut self, bytes: &[u8]) -> Result<()> {
        let sent = self.peer.watched(self.channel.send_data(bytes)).await;
        self.after_sending(sent).await
    }

    /// Ends a request's body and waits for the reply.
    pub async fn end_data(&mut self) -> Result<Reply> {
        self.send_data(&[]).await?;
        self.reply().await
    }

    /// A supervisor that refuses a body says why, and closes the connection.
    async fn after_sending(&mut self, sent: Result<(), ChannelError>) -> Result<()> {
        match sent {
            Ok(()) => Ok(()),
            Err(ChannelError::Closed) => {
                Err(self.reply().await.map_or_else(|failure| failure, |reply| unexpected(&reply)))
            }
            Err(error) => Err(self.peer.explain(error).await),
        }
    }

    pub async fn reply(&mut self) -> Result<Reply> {
        match self.frame().await? {
            Frame::Message(reply) => Ok(reply),
            Frame::Data(_) => Err(ChannelError::Unexpected { expected: "a reply", got: "data" }.into()),
        }
    }

    /// The next part of a reply's body, or `None` at its end.
    pub async fn data(&mut self) -> Result<Option<Bytes>> {
        match self.frame().await? {
            Frame::Data(bytes) => Ok(Some(bytes)),
            Frame::Message(Reply::Done) => Ok(None),
            Frame::Message(other) => Err(unexpected(&other)),
        }
    }

    /// The next frame, however long a stopped supervisor takes over it. May be cancelled.
    pub async fn frame_without_limit(&mut self) -> Result<Frame<Reply>> {
        let received = self.channel.receive_frame().await;
        self.judge(received).await
    }

    async fn frame(&mut self) -> Result<Frame<Reply>> {
        let received = self.peer.watched(self.channel.receive_frame()).await;
        self.judge(received).await
    }

    async fn judge(&self, received: Result<Frame<Reply>, ChannelError>) -> Result<Frame<Reply>> {
        match received {
            Ok(Frame::Message(Reply::Failed(failure))) => Err(failure),
            Ok(frame) => Ok(frame),
            Err(error) => Err(self.peer.explain(error).await),
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
