//! Exchanges of more than one message.

use isoexec_protocol::{
    Change, CheckpointRequest, Committed, Frame, Outcome, Reply, Request, Result, RunEvent, RunRequest,
    RunSpec, Spec, Status, Stream, Uuid,
};

use super::{Link, unexpected};

impl Link {
    pub async fn status(&mut self) -> Result<Status> {
        match self.call(&Request::Status).await? {
            Reply::Status(status) => Ok(*status),
            other => Err(unexpected(&other)),
        }
    }

    /// Carries out a foreground run, and gives `output` each piece that it prints.
    pub async fn run(
        &mut self,
        run: RunSpec,
        mut output: impl FnMut(Stream, &[u8]) -> Result<()>,
    ) -> Result<Outcome> {
        self.call(&Request::Run(RunRequest::Start { run: run.into(), after: 0 })).await?;
        let mut announced = Stream::Stdout;
        loop {
            match self.frame_without_limit().await? {
                Frame::Message(Reply::Event(RunEvent::Output { stream, .. })) => announced = stream,
                Frame::Data(bytes) => output(announced, &bytes)?,
                Frame::Message(Reply::Event(RunEvent::Finished { outcome, .. })) => return Ok(outcome),
                Frame::Message(other) => return Err(unexpected(&other)),
            }
        }
    }

    /// Gathers a list that comes in batches, starting with `first`.
    pub async fn each_batch(mut self, first: Reply, mut take: impl FnMut(Reply) -> Result<()>) -> Result<()> {
        let mut reply = first;
        while reply != Reply::Done {
            take(reply)?;
            reply = self.reply().await?;
        }
        self.finish();
        Ok(())
    }

    /// The changes, and whether the workspace is stale.
    pub async fn changes(mut self, request: &Request) -> Result<(Vec<Change>, bool)> {
        let (mut reply, mut changes) = (self.call(request).await?, Vec::new());
        loop {
            match reply {
                Reply::Changes(batch) => changes.extend(batch),
                Reply::Stale(stale) => {
                    self.finish();
                    return Ok((changes, stale));
                }
                other => return Err(unexpected(&other)),
            }
            reply = self.reply().await?;
        }
    }

    /// Tells `progress` how many changes are staged, and of how many.
    pub async fn commit(
        &mut self,
        request: &Request,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Committed> {
        let mut reply = self.call(request).await?;
        loop {
            match reply {
                Reply::Progress { done, total } => progress(done, total),
                Reply::Committed(committed) => return Ok(committed),
                other => return Err(unexpected(&other)),
            }
            reply = self.reply().await?;
        }
    }

    /// The spec for forks, and the parent and offer that they borrow from for as long as this connection lasts.
    pub async fn offer(&mut self, checkpoint: Option<Uuid>) -> Result<(Spec, (Uuid, Uuid))> {
        let Status { id, spec, .. } = self.status().await?;
        match self.call(&Request::Checkpoint(CheckpointRequest::Offer(checkpoint))).await? {
            Reply::Checkpoint(offer) => Ok((spec, (id, offer.id))),
            other => Err(unexpected(&other)),
        }
    }
}
