//! Getting through the gate on behalf of a client.

use std::time::Duration;

use isoexec_protocol::{Channel, ChannelError, Kind, Reply, Result};
use tokio::sync::SemaphorePermit;

use super::isolation;
use crate::client::Client;
use crate::session::{Alone, Busy, MAX_TRANSFERS, Session, Share};
use crate::threads;

/// For the runs and transfers ahead of a request that needs the session alone.
const ALONE_TIMEOUT: Duration = Duration::from_secs(600);

/// Waits to have the session alone, for as long as `client` does.
pub async fn alone<'a>(session: &'a Session, client: &Client) -> Result<Alone<'a>> {
    threads::keep_pace().await;
    isolation::await_beginning(session)?;
    tokio::select! {
        biased;
        alone = session.gate.alone() => {
            alone.ok_or_else(|| Kind::NoSession.because(format!("session {} has ended", session.id)))
        }
        () = client.closed() => Err(ChannelError::Closed.into()),
        () = tokio::time::sleep(ALONE_TIMEOUT) => {
            Err(Kind::Conflict.because("the session is busy; interrupt its run first"))
        }
    }
}

/// What a thread that serves a client holds.
pub struct Transfer<'a> {
    share: Share<'a>,
    _busy: Busy<'a>,
    _permit: SemaphorePermit<'a>,
}

pub async fn begin_transfer(session: &Session) -> Result<Transfer<'_>> {
    let too_many = |_| Kind::TooMany.because(format!("a session serves {MAX_TRANSFERS} file calls at once"));
    let _permit = session.transfers.try_acquire().map_err(too_many)?;
    Ok(Transfer { _permit, _busy: session.activity.hold(), share: session.gate.share().await })
}

/// Shares the session's files with a thread that serves `client`. `prepare` gives the thread's work.
pub async fn transfer<W>(
    session: &Session,
    client: &mut Client,
    prepare: impl FnOnce(&Share<'_>) -> Result<W>,
) -> Result<Reply>
where
    W: FnOnce(&mut Channel) -> Result<Reply> + Send + 'static,
{
    isolation::catch_up(session).await?;
    let transfer = begin_transfer(session).await?;
    session.unpaused().await;
    let reply = client.on_thread(prepare(&transfer.share)?).await;
    session.take_notes().await;
    reply
}
