//! Holding overlay workspaces to their size limits.

use std::collections::BTreeMap;
use std::time::Duration;

use isoexec_protocol::{DeathReason, Kind, Result};
use tokio::time::{Instant, sleep};

use super::Session;
use super::workspaces::Workspace;
use crate::threads::on_thread;

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// The pause between measurements, in multiples of how long the last one took.
const PAUSE_FACTOR: u32 = 20;

impl Session {
    /// Measures while anything can be writing, and otherwise sleeps without a timer.
    pub(super) async fn enforce_limits(&self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            self.activity.stirred().await;
            loop {
                sleep(pause).await;
                // Asked first, so that the last measurement comes after the last write.
                let (may_grow, started) = (self.may_grow(), Instant::now());
                for index in self.limited() {
                    self.enforce(index).await;
                }
                pause = SHORTEST_PAUSE.max(started.elapsed() * PAUSE_FACTOR);
                if self.workspaces.first().is_some_and(|workspace| workspace.gauge.top_bytes() > 0) {
                    self.expect_checkpoint();
                }
                if !may_grow {
                    crate::process::release_memory();
                    break;
                }
            }
        }
    }

    fn may_grow(&self) -> bool {
        let has_jobs = |live: &super::Live| live.sandbox().procfs.pids().is_ok_and(|pids| pids.len() > 1);
        self.limited().next().is_some()
            && self.live().is_ok_and(|live| self.activity.is_busy() || has_jobs(live))
    }

    fn limited(&self) -> impl Iterator<Item = usize> {
        (0..self.workspaces.len()).filter(|&index| self.workspaces[index].limit > 0)
    }

    /// Catches a run that went over between two measurements, so that its own reason says so. A walk is worth
    /// its time only if the file system has filled by more than the workspace had left.
    pub(super) async fn enforce_after_run(&self) {
        for index in self.limited() {
            let workspace = &self.workspaces[index];
            let filled = workspace.free_bytes.get().saturating_sub(self.volumes.borrow()[index].free_bytes());
            if workspace.gauge.bytes() + filled > workspace.limit {
                self.enforce(index).await;
            }
        }
    }

    /// Whether the volume at `index` is a workspace that has used over half of its limit.
    pub(super) async fn is_half_full(&self, index: usize) -> Result<bool> {
        let half = self.workspaces.get(index).map_or(0, |workspace| workspace.limit / 2);
        Ok(half > 0 && self.is_near(index, half) && self.measure(index).await? > half)
    }

    /// Whether the last measurement is too close to `bytes` to be relied on.
    fn is_near(&self, index: usize, bytes: u64) -> bool {
        const NEAR_BYTES: u64 = 256 << 20;
        self.workspaces[index].gauge.bytes() + NEAR_BYTES > bytes
    }

    /// What may still be written to a workspace.
    pub(super) async fn room(&self, index: usize) -> Result<u64> {
        match self.workspaces[index].limit {
            0 => Ok(u64::MAX),
            limit => Ok(limit.saturating_sub(self.measure(index).await?)),
        }
    }

    /// Before a write that is checked against the last measurement. Far from the limit, that is recent enough.
    pub(super) async fn measure_if_tight(&self) -> Result<()> {
        for index in self.limited() {
            if self.is_near(index, self.workspaces[index].limit) {
                self.measure(index).await?;
            }
        }
        Ok(())
    }

    /// Refuses a copy of the tops that would take a workspace over its limit, and so kill the session.
    pub(super) async fn check_room_for_copies(&self) -> Result<()> {
        for index in self.limited() {
            let Workspace { limit, gauge, .. } = &self.workspaces[index];
            if self.measure(index).await? + gauge.top_bytes() > *limit {
                let path = self.volumes.borrow()[index].dest.clone();
                return Err(Kind::TooLarge.because(format!(
                    "while a process or an open file is left, a checkpoint copies the latest writes, and that \
                     would take {path:?} over its limit of {limit} bytes; end it first"
                )));
            }
        }
        Ok(())
    }

    async fn enforce(&self, index: usize) {
        let top = || self.volumes.borrow()[index].top.name();
        let (limit, measured) = (self.workspaces[index].limit, top());
        let excess = match self.measure(index).await {
            Ok(bytes) if bytes > limit => format!("holds {bytes} bytes, over its limit of {limit}"),
            // What cannot be measured could hold anything.
            Err(failure) if failure.kind == Kind::TooLarge => failure.message,
            _ => return,
        };
        // A commit may go over the limit until it resets the upper. Nothing else can write meanwhile.
        if self.exclusive_work.try_lock().is_err() || top() != measured {
            return;
        }
        let path = self.volumes.borrow()[index].dest.clone();
        self.die(DeathReason::UpperLimit, format!("the upper of {path:?} {excess}")).await;
    }

    /// What a workspace's layers hold, its checkpoints' too.
    pub(super) async fn measure(&self, index: usize) -> Result<u64> {
        let (workspace, volume) = (&self.workspaces[index], self.volumes.borrow()[index].clone());
        let in_checkpoints = self.checkpoints.borrow().layers(index);
        let sealed: BTreeMap<_, _> = in_checkpoints
            .into_iter()
            .chain(volume.sealed.clone())
            .map(|layer| (layer.name(), layer))
            .collect();
        let (gauge, sealed): (_, Vec<_>) = (workspace.gauge.clone(), sealed.into_values().collect());
        workspace.free_bytes.set(volume.free_bytes());
        let top = volume.top;
        on_thread(move || {
            gauge.measure(&sealed, &top).map_err(|error| match error.kind() {
                std::io::ErrorKind::InvalidFilename => {
                    Kind::TooLarge.because("is nested too deeply to measure")
                }
                _ => Kind::of(&error).because(format!("cannot measure the upper: {error}")),
            })
        })
        .await
    }
}
