//! Masking what the container has put in a hidden place since the session began.

use std::time::Duration;

use isoexec_protocol::{DeathReason, Result};

use crate::log::{self, OrLog};
use crate::session::Session;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// Whether [`mend`] has anything to do. If that cannot be told, it has.
pub fn are_off(session: &Session) -> bool {
    let Ok(live) = session.live() else { return false };
    let mut shown = live.shown.borrow_mut();
    let exposed = shown.guard_peers(&session.host, false).and_then(|()| shown.exposed(live.sandbox()));
    !exposed.is_ok_and(|exposed| exposed.is_empty())
}

/// Comes before each run and file call.
pub async fn mend(session: &Session) -> Result<()> {
    if !are_off(session) {
        return Ok(());
    }
    let share = session.gate.share().await;
    let Ok(live) = session.live() else { return Ok(()) };
    live.shown.borrow_mut().guard_peers(&session.host, false)?;
    let pause = session.pause().await?;
    let masked = async {
        let change = live.shown.borrow_mut().mend(live.sandbox(), &session.storage(&share))?;
        change.apply(live.sandbox()).await
    };
    let mended = masked.await.map(|view| live.shown.borrow_mut().view = view);
    match &mended {
        Ok(()) => log::event("masked a hidden path that was made or replaced".into()),
        // Its processes must not go on with a secret in sight.
        Err(failure) => session.die(DeathReason::SandboxLost, failure.message.clone()).await,
    }
    pause.end().await;
    mended
}

/// For another gateway, which waits for this before it writes anything.
pub async fn mask_peers(session: &Session) -> Result<()> {
    let Ok(live) = session.live() else { return Ok(()) };
    live.shown.borrow_mut().guard_peers(&session.host, true)?;
    // This also wakes the watch, which may have had nothing to guard.
    let _busy = session.activity.hold();
    mend(session).await
}

/// Mends while the session has processes at work, and otherwise sleeps without a timer.
pub async fn watch(session: &Session) {
    let has_guarded_places =
        || session.live().is_ok_and(|live| live.shown.borrow().layout.has_guarded_places());
    loop {
        if has_guarded_places() && session.is_at_work() {
            tokio::time::sleep(WATCH_INTERVAL).await;
            mend(session).await.or_log("mask a hidden path");
        } else {
            session.activity.changed().await;
        }
    }
}
