//! Taking a checkpoint, and rolling back to one.
//!
//! Taking one seals each top that has been written and mounts a new one above it, so its cost does not depend on
//! what was written. A process that holds the old mount would go on writing into the sealed layer; while there may
//! be one, the tops are copied instead.

use isoexec_protocol::{Checkpoint, Context, Kind, Mode, Reason, Result, Uuid};

use super::guards;
use crate::client::Client;
use crate::init::messages::Call;
use crate::layers::Pool;
use crate::plan::VolumeId;
use crate::session::{Session, Still};
use crate::storage::{Chain, Manifest, Seal};
use crate::threads::{self, on_thread};
use crate::{log, quota};

pub async fn take(session: &Session, client: &Client) -> Result<Checkpoint> {
    session.checkpoints.borrow().check_room()?;
    let manifest = capture(session, client).await?;
    let checkpoint = session.checkpoints.borrow_mut().add(manifest);
    log::event(format!("checkpoint {}", checkpoint.id));
    Ok(checkpoint)
}

/// Captures the session as it is now.
pub async fn capture(session: &Session, client: &Client) -> Result<Manifest> {
    check_reversible(session)?;
    let mut alone = guards::alone(session, client).await?;
    let capture = async |still: &mut Still<'_>| {
        let written = session.storage(still).written(&still.live.mount_points())?;
        let chains = match still.has_other_users {
            true => copy_tops(session, still, written).await?,
            false => seal_tops(session, still, written).await?,
        };
        Ok(Manifest { plan: session.plan.clone(), chains, shell: still.live.runner.state() })
    };
    session.live()?.hold_still(&mut alone, capture).await
}

async fn copy_tops(session: &Session, still: &Still<'_>, written: Vec<VolumeId>) -> Result<Vec<Chain>> {
    quota::check_room_for_copies(session).await?;
    let storage = session.storage(still);
    on_thread(move || storage.copied_chains(&written)).await
}

async fn seal_tops(session: &Session, still: &mut Still<'_>, written: Vec<VolumeId>) -> Result<Vec<Chain>> {
    let storage = session.storage(still);
    if written.is_empty() {
        return Ok(storage.sealed_chains());
    }
    let mut seals = Vec::new();
    for id in written {
        // Files that only deleted checkpoints could show must not take the session over its limit.
        let volume = storage.volume(id);
        let mut compact_above = session.checkpoints.borrow().mergeable_above(id, &volume.sealed);
        if compact_above.is_some() && !quota::is_half_full(session, &volume.plan).await? {
            compact_above = None;
        }
        seals.push(Seal { volume: id, compact_above });
    }
    let sealed = match storage.would_merge(&seals) {
        true => on_thread(move || storage.sealed(&seals)).await?,
        false => storage.sealed(&seals)?,
    };
    let chains = sealed.sealed_chains();
    let _old = session.switch(still, session.prepare_switch(still, sealed)?).await?;
    still.live.runner.reenter(still.main).await?;
    stock_next_top(session);
    Ok(chains)
}

pub async fn rollback(session: &Session, id: Option<Uuid>, client: &Client) -> Result<()> {
    check_reversible(session)?;
    let mut alone = guards::alone(session, client).await?;
    let manifest = match id {
        Some(id) => session.checkpoints.borrow().get(id)?,
        None => session.checkpoints.borrow().origin(),
    };
    let restore = async |still: &mut Still<'_>| {
        let live = still.live;
        let restored =
            session.storage(still).restored(&manifest.chains, &live.mount_points(), live.shown_at.get());
        let switch = session.prepare_switch(still, restored.cannot("mount the checkpoint")?)?;
        // Nothing is killed until all that can fail has been done.
        session.kill_all(live, Reason::Interrupted).await?;
        let _old = session.switch(still, switch).await?;
        live.sandbox().call(Call::RenewIpc).await?;
        log::event(id.map_or("rolled back to the start".into(), |id| format!("rolled back to {id}")));
        live.runner.restart(still.main, manifest.shell.clone()).await?;
        stock_next_top(session);
        Ok(())
    };
    session.live()?.hold_still(&mut alone, restore).await
}

/// Makes the first workspace's next top in the background, if it may come to need one on disk.
pub fn stock_next_top(session: &Session) {
    let is_on_disk = session.plan.volumes.first().is_some_and(|volume| volume.pool == Pool::Disk);
    if is_on_disk && check_reversible(session).is_ok() {
        let store = session.peek(|storage| storage.store.clone());
        threads::later(move || store.stock());
    }
}

/// Fails if the session writes anywhere that a checkpoint cannot hold.
pub fn check_reversible(session: &Session) -> Result<()> {
    if !session.host.overlay {
        return Err(Kind::Unsupported.because("checkpoints need overlayfs, which is not available here"));
    }
    let spec = &session.plan.spec;
    let workspaces = spec.workspaces.iter().filter(|workspace| workspace.mode == Mode::Rw);
    let binds = spec.binds.iter().filter(|bind| !bind.readonly).map(|bind| &bind.dest);
    match workspaces.map(|workspace| &workspace.path).chain(binds).chain(&spec.extra_writable).next() {
        Some(path) => Err(Kind::Conflict.because(format!(
            "writes to {path:?} go to the real directory and cannot be rolled back; mount it as an overlay or read-only"
        ))),
        None => Ok(()),
    }
}
