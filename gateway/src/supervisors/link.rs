//! A connection to a supervisor, which carries one call at a time.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bytes::Bytes;
use isoexec_protocol::{
    Answer, AsyncChannel, Call, ChannelError, Failure, Frame, Kind, Outcome, Piece, Reply, Request, Result,
    RunEvent, RunSpec, Stream, call,
};

use super::peer::Peer;

pub struct Link {
    channel: AsyncChannel,
    peer: Arc<Peer>,
    /// Whether a request has been sent, and nothing has come back yet.
    is_unanswered: bool,
    /// Whether the last wait for a reply ended because the supervisor no longer answers at all.
    pub(super) has_hung: bool,
}

impl Link {
    pub(super) fn new(channel: AsyncChannel, peer: Arc<Peer>) -> Self {
        Self { channel, peer, is_unanswered: false, has_hung: false }
    }

    pub async fn to(peer: Arc<Peer>) -> Result<Self> {
        Ok(Self::new(peer.channel().await?, peer))
    }

    /// Sends a request and waits for its first reply.
    pub async fn call<A: Answer>(&mut self, call: Call<A>) -> Result<A> {
        self.send(&call).await?;
        self.reply().await
    }

    /// Makes a call that has only one reply, and is done with the connection.
    pub async fn ask<A: Answer>(mut self, call: Call<A>) -> Result<A> {
        let answer = self.call(call).await?;
        self.finish();
        Ok(answer)
    }

    /// Makes a call whose answer comes in pieces, gives each but the last to `take`, and returns the last.
    pub async fn gather<Item: Answer, End: Answer>(
        mut self,
        call: Call<Piece<Item, End>>,
        mut take: impl FnMut(Item),
    ) -> Result<End> {
        self.send(&call).await?;
        loop {
            match self.reply().await? {
                Piece::More(item) => take(item),
                Piece::Last(end) => {
                    self.finish();
                    return Ok(end);
                }
            }
        }
    }

    /// Carries out a foreground run, and gives `output` each piece that it prints, then its warnings as stderr.
    pub async fn run(
        &mut self,
        run: RunSpec,
        output: impl FnMut(Stream, &[u8]) -> Result<()>,
    ) -> Result<Outcome> {
        self.call(call::start_run(run, 0)).await?;
        self.follow_run(output).await
    }

    /// The same for a run that this connection has started.
    pub async fn follow_run(
        &mut self,
        mut output: impl FnMut(Stream, &[u8]) -> Result<()>,
    ) -> Result<Outcome> {
        let mut announced = Stream::Stdout;
        loop {
            match self.run_event().await? {
                Frame::Message(RunEvent::Output { stream, .. }) => announced = stream,
                Frame::Data(bytes) => output(announced, &bytes)?,
                Frame::Message(RunEvent::Finished { outcome, warnings, .. }) => {
                    for warning in warnings {
                        output(Stream::Stderr, format!("isoexec: warning: {warning}\n").as_bytes())?;
                    }
                    return Ok(outcome);
                }
                Frame::Message(RunEvent::Gap { .. }) => {
                    return Err(Kind::Internal.because("some output was lost"));
                }
            }
        }
    }

    /// A connection to a port of the session, which is good for as long as this link is kept.
    pub async fn connect(&mut self, port: u16) -> Result<OwnedFd> {
        self.call(call::connect(port)).await?;
        Ok(self.channel.take_fd()?)
    }

    /// Resolves when the supervisor has gone, or has ended that connection.
    pub async fn disconnected(&mut self) {
        self.channel.receive::<Reply>().await.ok();
    }

    /// The last reply has been read, so the connection can serve another request.
    pub fn finish(self) {
        self.peer.keep_idle(self.channel);
    }

    /// Lets the session that this connection created outlive it, and returns the connection.
    pub(super) fn keep_session(self) -> Option<AsyncChannel> {
        // Sending fails only if the supervisor has crashed, which its watcher reports.
        self.channel.send_now(&Request::Keep).is_ok().then_some(self.channel)
    }

    /// Starts a call. One that has a body goes on with [`Link::send_data`].
    pub async fn send<A>(&mut self, call: &Call<A>) -> Result<()> {
        self.is_unanswered = true;
        let sent = self.peer.unless_hung(self.channel.send(&call.request)).await;
        self.after_sending(sent).await
    }

    /// Sends part of a request's body. It must not be empty.
    pub async fn send_data(&mut self, bytes: &[u8]) -> Result<()> {
        let sent = self.peer.unless_hung(self.channel.send_data(bytes)).await;
        self.after_sending(sent).await
    }

    /// Ends a request's body and waits until the request is done.
    pub async fn end_data(&mut self) -> Result<()> {
        self.send_data(&[]).await?;
        self.reply().await
    }

    /// A supervisor that refuses a body says why, and closes the connection.
    async fn after_sending(&mut self, sent: Result<(), ChannelError>) -> Result<()> {
        match sent {
            Ok(()) => Ok(()),
            Err(ChannelError::Closed) => self.reply::<()>().await.and(Err(ChannelError::Closed.into())),
            Err(error) => Err(self.peer.explain(error).await),
        }
    }

    pub(super) async fn reply<A: Answer>(&mut self) -> Result<A> {
        match self.frame().await? {
            Frame::Message(answer) => Ok(answer),
            Frame::Data(_) => Err(ChannelError::Unexpected { expected: "a reply", got: "data" }.into()),
        }
    }

    /// The next part of a reply's body, or `None` at its end.
    pub async fn data(&mut self) -> Result<Option<Bytes>> {
        match self.frame().await? {
            Frame::Data(bytes) => Ok(Some(bytes)),
            Frame::Message(()) => Ok(None),
        }
    }

    /// A run's next event or its data, however long a stopped supervisor takes over it. May be cancelled.
    pub async fn run_event(&mut self) -> Result<Frame<RunEvent>> {
        let received = self.channel.receive_frame().await;
        self.typed(received).await
    }

    async fn frame<A: Answer>(&mut self) -> Result<Frame<A>> {
        let received = self.peer.unless_hung(self.channel.receive_frame()).await;
        self.has_hung = matches!(received, Err(ChannelError::TimedOut));
        self.typed(received).await
    }

    async fn typed<A: Answer>(&mut self, received: Result<Frame<Reply>, ChannelError>) -> Result<Frame<A>> {
        let was_unanswered = std::mem::take(&mut self.is_unanswered);
        match received {
            Ok(Frame::Message(reply)) => A::of(reply).map(Frame::Message),
            Ok(Frame::Data(bytes)) => Ok(Frame::Data(bytes)),
            Err(error) => Err(Box::pin(self.explain(error, was_unanswered)).await),
        }
    }

    async fn explain(&self, error: ChannelError, was_unanswered: bool) -> Failure {
        // A supervisor that hangs up on a request without a word, and serves on, could not read that request.
        if was_unanswered && matches!(error, ChannelError::Closed) && self.peer.is_serving().await {
            return Kind::outdated("this request");
        }
        self.peer.explain(error).await
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use isoexec_protocol::{Channel, RuntimeDir, Watched, new_id};
    use rustix::net::{SocketFlags, accept_with};
    use tokio::io::Interest;

    use super::*;

    #[tokio::test]
    async fn a_supervisor_that_cannot_read_a_request_is_a_conflict_that_says_so() {
        let scratch = tempfile::tempdir().unwrap();
        let runtime_dir = Arc::new(RuntimeDir(scratch.path().into()));
        std::fs::create_dir(runtime_dir.sessions()).unwrap();
        let id = new_id();
        let listener = Watched::new(runtime_dir.listen(id).unwrap(), Interest::READABLE).unwrap();
        // Like the first release, it closes a connection whose request it cannot decode.
        tokio::spawn(async move {
            let accept = |listener: &_| Ok(accept_with(listener, SocketFlags::CLOEXEC)?);
            while let Ok(socket) = listener.async_io(Interest::READABLE, accept).await {
                let mut channel = AsyncChannel::new(Channel::new(socket)).unwrap();
                channel.greet_client().await.unwrap();
                channel.receive::<()>().await.unwrap_err();
            }
        });
        let link = Link::to(Peer::unwatched(runtime_dir, id)).await.unwrap();
        let failure = link.ask(call::inspect()).await.unwrap_err();
        assert!(failure.kind == Kind::Conflict && failure.message.contains("earlier release"), "{failure:?}");
    }
}
