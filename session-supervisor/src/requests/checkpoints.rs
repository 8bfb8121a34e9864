//! Taking a checkpoint, and rolling back to one.
//!
//! Taking one seals each top that has been written and mounts a new one above it, so its cost does not depend on
//! what was written. A process that holds the old mount would go on writing into the sealed layer; while there may
//! be one, what has changed in the tops is copied instead.

use isoexec_protocol::{Checkpoint, Context, DeathReason, Kind, Mode, Reason, Result, Uuid};

use super::{guards, isolation};
use crate::client::Client;
use crate::init::messages::Call;
use crate::layers::Pool;
use crate::session::{Saved, Session, Still};
use crate::storage::{Chain, Manifest, Seal, Storage, Volume};
use crate::threads::{self, on_thread};
use crate::{log, quota};

pub async fn take(session: &Session, client: &Client) -> Result<Checkpoint> {
    session.checkpoints.borrow().check_room()?;
    let saved = capture(session, client).await?;
    let checkpoint = session.checkpoints.borrow_mut().add(saved)?;
    log::event(format!("checkpoint {}", checkpoint.id));
    Ok(checkpoint)
}

/// Captures the session as it is now.
pub async fn capture(session: &Session, client: &Client) -> Result<Saved> {
    session.live()?;
    check_reversible(session)?;
    let mut alone = guards::alone(session, client).await?;
    let capture = async |still: &mut Still<'_>| {
        // A copy leaves the mounts alone, and whoever starts from it catches up then.
        if !still.has_other_users {
            isolation::catch_up_still(session, still).await?;
        }
        session.take_notes().await;
        let storage = session.storage(still);
        let at = storage.store.file_time().cannot("read the clock")?;
        let mut seals = Vec::new();
        for volume in storage.written(&still.live.covering_points())? {
            seals.push(seal_of(session, still, storage.volume(volume)).await?);
        }
        let chains = match still.has_other_users {
            true => copy_tops(session, storage, seals).await?,
            false => seal_tops(session, still, storage, seals).await?,
        };
        Ok(Saved {
            manifest: Manifest { plan: session.plan.clone(), chains, shell: still.live.runner.state() },
            at,
        })
    };
    session.live()?.hold_still(&mut alone, capture).await
}

/// Files that only deleted checkpoints could show must not take the session over its limit.
async fn seal_of(session: &Session, still: &Still<'_>, volume: &Volume) -> Result<Seal> {
    let copied = volume.copied_chain().filter(|_| still.has_other_users);
    let id = volume.plan.id;
    let mut compact_above =
        session.checkpoints.borrow().mergeable_above(id, copied.as_ref().unwrap_or(&volume.sealed));
    if compact_above.is_some() && !quota::is_half_full(session, &volume.plan).await? {
        compact_above = None;
    }
    Ok(Seal { volume: id, compact_above })
}

async fn copy_tops(session: &Session, storage: Storage, seals: Vec<Seal>) -> Result<Vec<Chain>> {
    let copy = async |rooms: Vec<u64>| {
        let storage = storage.clone();
        let copies: Vec<_> = seals.iter().copied().zip(rooms).collect();
        on_thread(move || storage.copied_chains(&copies)).await
    };
    let volumes = || seals.iter().map(|seal| storage.volume(seal.volume));
    // Measuring the room takes a walk of every layer, so a cheap lower bound is tried first.
    match copy(volumes().map(|volume| quota::least_room(session, &volume.plan)).collect()).await {
        Err(failure) if failure.kind == Kind::TooLarge => {
            let mut rooms = Vec::new();
            for volume in volumes() {
                rooms.push(quota::room(session, &volume.plan).await?);
            }
            copy(rooms).await
        }
        copied => copied,
    }
}

async fn seal_tops(
    session: &Session,
    still: &mut Still<'_>,
    storage: Storage,
    seals: Vec<Seal>,
) -> Result<Vec<Chain>> {
    if seals.is_empty() {
        return Ok(storage.sealed_chains());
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
    let saved = match id {
        Some(id) => session.checkpoints.borrow().get(id)?,
        None => session.checkpoints.borrow().origin(),
    };
    check_unchanged(session, &saved).await?;
    let manifest = &saved.manifest;
    let restore = async |still: &mut Still<'_>| {
        let live = still.live;
        live.network.prepare(live.sandbox());
        let hidden = live.mount_points();
        let restored = session.storage(still).restored(&manifest.chains, &hidden, live.shown_at.get());
        let mut restored = restored.cannot("mount the checkpoint")?;
        if restored.is_behind() {
            restored = on_thread(move || restored.caught_up(&hidden)).await?;
        }
        let switch = session.prepare_switch(still, restored)?;
        // Nothing is killed until the checkpoint is known to mount.
        session.kill_all(live, Reason::Interrupted).await?;
        let _old = session.switch(still, switch).await?;
        live.sandbox().call(Call::RenewIpc).await?;
        if let Err(failure) = live.network.renew(live.sandbox()).await {
            // A session that went on would take its lack of a network for that of its hosts.
            session.die(DeathReason::SandboxLost, failure.message.clone()).await;
            return Err(failure);
        }
        session.revive(still);
        log::event(id.map_or("rolled back to the start".into(), |id| format!("rolled back to {id}")));
        // A session that is rolled back once will be again.
        live.network.prepare(live.sandbox());
        live.runner.restart(still.main, manifest.shell.clone()).await?;
        stock_next_top(session);
        Ok(())
    };
    session.restorable()?.hold_still(&mut alone, restore).await
}

/// Fails unless what `saved` takes from the workspaces is still as it was.
pub async fn check_unchanged(session: &Session, Saved { manifest, at }: &Saved) -> Result<()> {
    let (storage, live) = (session.peek(Storage::clone), session.restorable()?);
    if storage.workspaces().next().is_none() {
        return Ok(());
    }
    let (chains, at, hidden) = (manifest.chains.clone(), *at, live.covering_points());
    on_thread(move || storage.check_unchanged(&chains, at, &hidden)).await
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
    if spec.shape.step().is_some() {
        return Err(Kind::Conflict.because("the session is a step of a build, and cannot be copied"));
    }
    let workspaces = spec.workspaces.iter().filter(|workspace| workspace.mode == Mode::Rw);
    let binds = spec.binds.iter().filter(|bind| !bind.readonly).map(|bind| &bind.dest);
    match workspaces.map(|workspace| &workspace.path).chain(binds).chain(&spec.extra_writable).next() {
        Some(path) => Err(Kind::Conflict.because(format!(
            "writes to {path:?} go to the real directory and cannot be rolled back; mount it as an overlay or read-only"
        ))),
        None => Ok(()),
    }
}
