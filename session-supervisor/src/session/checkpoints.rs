//! Checkpoints and rollback.
//!
//! A checkpoint is a chain of sealed layers for each volume, and the shell's state. Taking one seals each top that
//! has been written and mounts a new one above it, so its cost does not depend on what was written. A process
//! that holds the old mount would go on writing into the sealed layer; while there may be one, the tops are
//! copied instead, with every process stopped.

use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use isoexec_protocol::{
    Checkpoint, CheckpointRequest, Context, DeathReason, Kind, Ledger, Mode, Reason, Reply, Result,
    ShellState, Time, Uuid,
};

use super::{Live, Session};
use crate::client::Client;
use crate::init::messages::Call;
use crate::layers::{Layer, Pool, Volume};
use crate::run::{Main, Runner};
use crate::threads::{self, on_thread};
use crate::view::Change;

const MAX_CHECKPOINTS: usize = 4096;

#[derive(Clone, Default)]
pub(super) struct Snapshot {
    /// In the order of the session's volumes.
    pub chains: Vec<Vec<Arc<Layer>>>,
    pub ledgers: Vec<Arc<Ledger>>,
    pub shell: Rc<ShellState>,
}

#[derive(Default)]
pub(super) struct Checkpoints {
    /// Oldest first.
    taken: Vec<(Checkpoint, Rc<Snapshot>)>,
    /// The session as created.
    origin: Rc<Snapshot>,
    /// What forks may borrow.
    pub offers: HashMap<Uuid, Rc<Snapshot>>,
}

impl Checkpoints {
    fn position(&self, id: Uuid) -> Result<usize> {
        let position = self.taken.iter().position(|(checkpoint, _)| checkpoint.id == id);
        position.ok_or_else(|| Kind::NoCheckpoint.because(format!("no checkpoint {id} in this session")))
    }

    pub fn get(&self, id: Uuid) -> Result<Rc<Snapshot>> {
        self.position(id).map(|position| self.taken[position].1.clone())
    }

    /// The layers that are kept for one volume, some more than once.
    pub fn layers(&self, volume: usize) -> Vec<Arc<Layer>> {
        let snapshots = self.taken.iter().map(|(_, snapshot)| snapshot).chain([&self.origin]);
        snapshots.filter_map(|snapshot| snapshot.chains.get(volume)).flatten().cloned().collect()
    }

    /// If `chain` has a layer at which no checkpoint ends, how many of its layers the session began with.
    fn mergeable_above(&self, volume: usize, chain: &[Arc<Layer>]) -> Option<usize> {
        let origin = self.origin.chains.get(volume)?;
        let inherited = chain.iter().zip(origin).take_while(|(a, b)| Arc::ptr_eq(a, b)).count();
        let ends = self.taken.iter().filter_map(|(_, snapshot)| snapshot.chains.get(volume)?.last());
        let is_loose = |layer| !ends.clone().any(|end| Arc::ptr_eq(end, layer));
        chain[inherited..].iter().any(is_loose).then_some(inherited)
    }

    /// A commit has changed what lies beneath `volume`, and so what every checkpoint would show. From now on "as
    /// created" is the workspace as committed, even for a fork.
    pub fn outdate(&mut self, volume: usize, ledger: &Ledger) {
        self.taken.clear();
        self.offers.clear();
        let origin = Rc::make_mut(&mut self.origin);
        if let Some((chain, kept)) = origin.chains.get_mut(volume).zip(origin.ledgers.get_mut(volume)) {
            (*chain, *kept) = (Vec::new(), ledger.for_empty_upper().into());
        }
    }
}

impl Session {
    pub(super) fn remember_origin(&self) {
        if let Some(live) = &self.live {
            let chains = self.volumes.borrow().iter().map(|volume| volume.sealed.clone()).collect();
            self.checkpoints.borrow_mut().origin = self.snapshot_of(live, chains);
        }
    }

    fn snapshot_of(&self, live: &Live, chains: Vec<Vec<Arc<Layer>>>) -> Rc<Snapshot> {
        let ledgers = self.volumes.borrow().iter().map(|volume| volume.ledger.clone()).collect();
        Rc::new(Snapshot { chains, ledgers, shell: live.runner.state() })
    }

    pub async fn serve_checkpoint(&self, request: CheckpointRequest, client: &mut Client) -> Result<Reply> {
        self.live()?;
        let _busy = self.activity.hold();
        match request {
            CheckpointRequest::Take => {
                if self.checkpoints.borrow().taken.len() >= MAX_CHECKPOINTS {
                    return Err(Kind::TooMany
                        .because(format!("a session may have {MAX_CHECKPOINTS} checkpoints; delete some")));
                }
                let snapshot = self.snapshot(client).await?;
                let checkpoint = Checkpoint { id: isoexec_protocol::new_id(), created_at: Time::now() };
                self.checkpoints.borrow_mut().taken.push((checkpoint, snapshot));
                self.note(format!("checkpoint {}", checkpoint.id));
                Ok(Reply::Checkpoint(checkpoint))
            }
            CheckpointRequest::List => Ok(Reply::Checkpoints(
                self.checkpoints.borrow().taken.iter().map(|(checkpoint, _)| *checkpoint).collect(),
            )),
            CheckpointRequest::Delete(id) => {
                let position = self.checkpoints.borrow().position(id)?;
                self.checkpoints.borrow_mut().taken.remove(position);
                Ok(Reply::Done)
            }
            CheckpointRequest::Rollback(id) => self.rollback(id, client).await.map(|()| Reply::Done),
            CheckpointRequest::Offer(id) => self.offer(id, client).await,
            CheckpointRequest::Borrow(id) => self.lend(id, client).await,
        }
    }

    /// Makes the first workspace's next top in the background, if it may come to need one on disk.
    pub(super) fn expect_checkpoint(&self) {
        let is_on_disk = self.volumes.borrow().first().is_some_and(|volume| volume.pool == Pool::Disk);
        if is_on_disk && self.check_reversible().is_ok() {
            let stage = self.stage.clone();
            threads::later(move || stage.stock());
        }
    }

    /// Fails if the session writes anywhere that a checkpoint cannot hold.
    pub(super) fn check_reversible(&self) -> Result<()> {
        if !self.host.overlay {
            return Err(Kind::Unsupported.because("checkpoints need overlayfs, which is not available here"));
        }
        let spec = &self.spec;
        let workspaces = spec
            .workspaces
            .iter()
            .filter(|workspace| workspace.mode == Mode::Rw)
            .map(|workspace| &workspace.path);
        let binds = spec.binds.iter().filter(|bind| !bind.readonly).map(|bind| &bind.dest);
        match workspaces.chain(binds).chain(&spec.extra_writable).next() {
            Some(path) => Err(Kind::Conflict.because(format!(
                "writes to {path:?} go to the real directory and cannot be rolled back; mount it as an overlay or read-only"
            ))),
            None => Ok(()),
        }
    }

    /// Captures the session as it is now.
    pub(super) async fn snapshot(&self, client: &Client) -> Result<Rc<Snapshot>> {
        self.check_reversible()?;
        let _alone = self.alone(client).await?;
        let live = self.live()?;
        let mut main = live.runner.main.lock().await;
        let chains = match live.runner.has_other_users(&main)? {
            true => live.frozen(Runner::shell_pid(&main), self.copy_tops(live)).await?,
            false => self.seal_tops(live, &mut main).await?,
        };
        Ok(self.snapshot_of(live, chains))
    }

    async fn copy_tops(&self, live: &Live) -> Result<Vec<Vec<Arc<Layer>>>> {
        self.check_room_for_copies().await?;
        let (volumes, stage, fixtures) = (self.volumes.borrow().clone(), self.stage.clone(), live.fixtures());
        let chain = move |volume: &Volume| match volume.is_written(&fixtures)? {
            true => volume.chain_with_copy(&stage),
            false => Ok(volume.sealed.clone()),
        };
        on_thread(move || {
            volumes
                .iter()
                .map(|volume| chain(volume).cannot(format_args!("copy {:?}", volume.dest)))
                .collect()
        })
        .await
    }

    async fn seal_tops(&self, live: &Live, main: &mut Main) -> Result<Vec<Vec<Arc<Layer>>>> {
        let (mut volumes, fixtures, mut is_changed) = (self.volumes.borrow().clone(), live.fixtures(), false);
        for (index, volume) in volumes.iter_mut().enumerate() {
            if !volume.is_written(&fixtures).cannot(format_args!("read {:?}", volume.dest))? {
                continue;
            }
            // Files that only deleted checkpoints could show must not take the session over its limit.
            let mergeable = self.checkpoints.borrow().mergeable_above(index, &volume.sealed);
            let keep = if mergeable.is_some() && self.is_half_full(index).await? { mergeable } else { None };
            let (old, stage) = (volume.clone(), self.stage.clone());
            let seal = move || {
                keep.map_or_else(|| old.chain_with_top(&stage), |keep| old.compacted_chain(&stage, keep))
                    .and_then(|chain| old.restarted(&stage, chain))
                    .cannot(format_args!("seal {:?}", old.dest))
            };
            *volume = if volume.is_long() || keep.is_some() { on_thread(seal).await? } else { seal()? };
            is_changed = true;
        }
        let chains = volumes.iter().map(|volume| volume.sealed.clone()).collect();
        if is_changed {
            let _old = self.switch(live, self.prepare_switch(live, &volumes)?, volumes).await?;
            live.runner.reenter(main).await?;
            self.expect_checkpoint();
        }
        Ok(chains)
    }

    async fn rollback(&self, id: Option<Uuid>, client: &Client) -> Result<()> {
        self.check_reversible()?;
        let _alone = self.alone(client).await?;
        let snapshot = match id {
            Some(id) => self.checkpoints.borrow().get(id)?,
            None => self.checkpoints.borrow().origin.clone(),
        };
        let live = self.live()?;
        let mut main = live.runner.main.lock().await;
        // Nothing is killed until all that can fail has been done.
        let prepare = async {
            let volumes = self.volumes_at(live, &snapshot).cannot("mount the checkpoint")?;
            let change = self.prepare_switch(live, &volumes)?;
            self.kill_all(live, Reason::Interrupted).await.map(|()| (change, volumes))
        };
        let (change, volumes) = match live.runner.has_other_users(&main)? {
            true => live.frozen(Runner::shell_pid(&main), prepare).await?,
            false => prepare.await?,
        };
        let _old = self.switch(live, change, volumes).await?;
        live.sandbox().call(Call::RenewIpc).await?;
        self.note(id.map_or("rolled back to the start".into(), |id| format!("rolled back to {id}")));
        live.runner.restart(&mut main, snapshot.shell.clone()).await.map(|()| self.expect_checkpoint())
    }

    fn volumes_at(&self, live: &Live, snapshot: &Snapshot) -> io::Result<Vec<Volume>> {
        let fixtures = live.fixtures();
        let at = |(volume, chain): (&Volume, &Vec<Arc<Layer>>)| {
            let is_same = volume.sealed.iter().map(Arc::as_ptr).eq(chain.iter().map(Arc::as_ptr));
            // A fixture is not worth a checkpoint, but one that was removed or filled must be made anew.
            if is_same && !volume.is_written(&fixtures)? && volume.has_intact_fixtures(live.shown_at.get())? {
                return Ok(volume.clone());
            }
            live.furniture.restarted(volume, &self.stage, chain.clone())
        };
        let mut volumes: Vec<_> =
            self.volumes.borrow().iter().zip(&snapshot.chains).map(at).collect::<io::Result<_>>()?;
        volumes.iter_mut().zip(&snapshot.ledgers).for_each(|(volume, ledger)| volume.ledger = ledger.clone());
        Ok(volumes)
    }

    /// The last step that may fail and leave the session as it was.
    pub(super) fn prepare_switch(&self, live: &Live, volumes: &[Volume]) -> Result<Change> {
        let change = live.view.borrow().plan(live.layout.view(volumes))?;
        self.record(volumes).map(|()| change)
    }

    /// Shows the session `volumes` in place of the ones it has, and returns those. They must be kept until the
    /// shell has left them: whoever lets go of an overlay last pays for its teardown.
    pub(super) async fn switch(
        &self,
        live: &Live,
        change: Change,
        volumes: Vec<Volume>,
    ) -> Result<Vec<Volume>> {
        let old = self.volumes.replace(volumes);
        match change.apply(live.sandbox()).await {
            Ok(view) => {
                live.view.replace(view);
                live.shown_at.set(self.stage.file_time().unwrap_or_default());
                Ok(old)
            }
            Err(failure) => {
                // With a mount missing, it might see what should be hidden.
                self.die(DeathReason::SandboxLost, failure.message.clone()).await;
                Err(failure)
            }
        }
    }
}
