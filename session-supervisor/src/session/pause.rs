//! Stopping a session's processes for a moment, without waiting for its runs to end.

use isoexec_protocol::Result;
use tokio::sync::MutexGuard;

use super::{Live, Session};

/// While it lasts, no process runs, and no run or file call begins. It must be ended.
#[must_use]
pub struct Pause<'a> {
    /// `None` if there was nothing to stop.
    stopped: Option<&'a Live>,
    /// Whether there is any process but an idle shell.
    pub has_writers: bool,
    _lock: MutexGuard<'a, ()>,
}

impl Session {
    /// For a caller that has a share, which keeps this apart from [`Live::hold_still`].
    pub async fn pause(&self) -> Result<Pause<'_>> {
        let mut pause = Pause { stopped: None, has_writers: false, _lock: self.pause.lock().await };
        let Ok(live) = self.live() else { return Ok(pause) };
        pause.has_writers = live.runner.has_other_processes()?
            || self.gate.is_turn_taken()
            || !self.runs.borrow().unfinished().is_empty();
        if pause.has_writers {
            pause.stopped = Some(live);
            if let Err(failure) = live.freeze(None).await {
                pause.end().await;
                return Err(failure);
            }
        }
        Ok(pause)
    }

    pub async fn unpaused(&self) {
        drop(self.pause.lock().await);
    }
}

impl Pause<'_> {
    pub async fn end(self) {
        if let Some(live) = self.stopped {
            live.thaw().await;
        }
    }
}
