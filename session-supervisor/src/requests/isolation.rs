//! Keeping a session's workspace as it found it, while others commit to the real one.

use std::time::Duration;

use isoexec_protocol::{Context, Kind, Result, Time};
use tokio::time::timeout;

use super::masks;
use crate::layers::LONGEST_TICK;
use crate::session::{Session, Still};
use crate::storage::Storage;
use crate::threads::on_thread;

/// For the runs and transfers that began before the commit.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);

pub fn is_behind(session: &Session) -> bool {
    session.live().is_ok() && session.peek(Storage::is_behind)
}

/// How many commits of other sessions the workspaces are shown without. Catching up raises it.
pub fn commits_undone(session: &Session) -> usize {
    session.peek(|storage| storage.workspaces().map(|volume| volume.undone.layers.len()).sum())
}

/// Comes before anything reads the session's files, and fails if they are not what the session had.
pub async fn catch_up(session: &Session) -> Result<()> {
    await_beginning(session)?;
    Box::pin(masks::mend(session)).await?;
    if !is_behind(session) {
        return Ok(());
    }
    let busy = |_| {
        Kind::Stale.because("another session has committed to the workspace; try again once this one is idle")
    };
    let alone = timeout(CATCH_UP_TIMEOUT, session.gate.alone()).await.map_err(busy)?;
    let (Some(mut alone), Ok(live)) = (alone, session.live()) else { return Ok(()) };
    live.hold_still(&mut alone, async |still| catch_up_still(session, still).await).await
}

/// A change to the workspace is told from those before the session by its time stamp, so the clock must have moved on
/// before the session sees anything.
pub fn await_beginning(session: &Session) -> Result<()> {
    session.peek(|storage| {
        let began = storage.workspaces().map(|volume| volume.ledger.began).max();
        let recent = began.filter(|began| Time::now() < began.after(LONGEST_TICK));
        recent.map_or(Ok(()), |began| storage.store.await_file_time(began)).cannot("read the clock")
    })
}

pub async fn catch_up_still(session: &Session, still: &mut Still<'_>) -> Result<()> {
    let storage = session.storage(still);
    if !storage.is_behind() {
        return Ok(());
    }
    session.take_notes().await;
    let hidden = still.live.mount_points();
    let present = storage.clone();
    let next = on_thread(move || present.caught_up(&hidden)).await?;
    if next.volumes().iter().all(|volume| volume.root().is_some()) {
        return session.replace_storage(still, next);
    }
    if still.has_other_users {
        return Err(Kind::Stale.because(
            "another session has committed to the workspace, and this one's processes or open files would see that; \
             interrupt its background runs, or roll back",
        ));
    }
    let _old = session.switch(still, session.prepare_switch(still, next)?).await?;
    still.live.runner.reenter(still.main).await
}
