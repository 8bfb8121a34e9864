//! Finding the state that a snapshot is to hold, and having a thread save it.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use isoexec_images::{Limits, Name, Store};
use isoexec_protocol::{
    ChannelError, Context, DeathReason, Kind, NewImage, Reason, Result, SaveAs, SaveStep, is_pending,
};
use rustix::event::PollFlags;

use super::checkpoints::{capture, check_reversible};
use super::guards;
use crate::client::Client;
use crate::image::MountedImage;
use crate::log;
use crate::mount_table::MountTable;
use crate::plan::{Plan, Sources, VolumeId};
use crate::session::{Saved, Session};
use crate::snapshot::{self, Subject};
use crate::storage::{Storage, Volume};
use crate::threads::on_thread;
use crate::tree::Root;
use crate::view::{Container, Layout, Shown, View};

pub async fn take(session: &Session, request: SaveAs, client: &Client) -> Result<NewImage> {
    let SaveAs { name, checkpoint, store_bytes, layer_bytes } = request;
    let name: Name = name.parse()?;
    let store = store_of(session)?;
    check_reversible(session)?;
    let _busy = session.activity.hold();
    let saved = match checkpoint {
        Some(id) => Some(session.checkpoints.borrow().get(id)?),
        None if session.live().is_err() && session.recorder.is_some() => None,
        None => Some(Rc::new(capture(session, client).await?)),
    };
    // A commit or a rollback waits for this, and runs go on.
    let _transfer = guards::begin_transfer(session).await?;
    let (mut subject, warnings) = match &saved {
        Some(saved) => of_saved(session, saved).await?,
        None => of_ended(session).await?,
    };
    if saved.is_some() && checkpoint.is_none() && subject.storage.workspaces().next().is_some() {
        // What others wrote to a workspace until now is a part of what the session has.
        subject.at = subject.storage.store.tick().cannot("read the clock")?;
    }
    let go_on = while_connected(client)?;
    let title = name.to_string();
    let held =
        on_thread(move || subject.save((&store, Limits { store_bytes, layer_bytes }), &name, &go_on)).await?;
    log::event(format!("saved as {title}"));
    let evicted = held.evicted().iter().map(Name::to_string).collect();
    Ok(NewImage { digest: held.image().digest.to_string(), evicted, warnings })
}

/// Ends a step of a build. With the session dead, its top can be a layer of the image as it lies.
pub async fn save_step(session: &Session, request: SaveStep, client: &Client) -> Result<NewImage> {
    let SaveStep { created_by, store_bytes, layer_bytes } = request;
    if session.plan.spec.shape.step().is_none() {
        return Err(Kind::Conflict.because("the session is no step of a build"));
    }
    let (store, go_on) = (store_of(session)?, while_connected(client)?);
    let _alone = guards::alone(session, client).await?;
    session.kill_all(session.live()?, Reason::SessionEnded).await?;
    // A session that has died meanwhile, say of its size, may not have finished its writes.
    session.live()?;
    session.die(DeathReason::SandboxLost, "its step of a build is over".into()).await;
    let root = session.peek(|storage| storage.volume(VolumeId::Root).clone());
    let limits = Limits { store_bytes, layer_bytes };
    let held = on_thread(move || snapshot::save_step(&root, (&store, limits), &created_by, &go_on)).await?;
    let digest = session.saved_step.get_or_init(|| held).image().digest.to_string();
    Ok(NewImage { digest, evicted: Vec::new(), warnings: Vec::new() })
}

fn store_of(session: &Session) -> Result<Store> {
    let no_store = || Kind::Unsupported.because("there is no upper root to hold images");
    session.host.upper_root.as_deref().map(Store::under).ok_or_else(no_store)
}

/// A check, for any thread, that fails once the client has hung up.
fn while_connected(client: &Client) -> Result<impl Fn() -> Result<()> + use<>> {
    let connection = client.channel()?.as_fd().try_clone_to_owned().cannot("watch the connection")?;
    Ok(move || match is_pending(&connection, PollFlags::RDHUP) {
        true => Err(ChannelError::Closed.into()),
        false => Ok(()),
    })
}

/// A checkpoint or the present state, with what its creator should be told.
async fn of_saved(session: &Session, Saved { manifest, at }: &Saved) -> Result<(Subject, Vec<String>)> {
    let (covered, submounts) = {
        let mut shown = session.restorable()?.shown.borrow_mut();
        shown.guard_peers(&session.host, false)?;
        (shown.layout.covered(), shown.layout.submounts.clone())
    };
    let (storage, chains, hidden) = (session.peek(Storage::clone), manifest.chains.clone(), covered.clone());
    let storage = on_thread(move || storage.showing(&chains, &hidden)).await?;
    let mount =
        |storage: Storage, volume: &Volume| volume.clone().mounted(&storage.store).map(|it| storage.with(it));
    let storage = storage.workspaces().try_fold(storage.clone(), mount)?;
    let root = storage.volumes().iter().find(|volume| volume.plan.is_root());
    let image = root.and_then(|root| root.base.as_ref()?.stored().cloned());
    let warnings = warn_of_submounts(&storage, &submounts);
    let (plan, shell) = (manifest.plan.clone(), Some(manifest.shell.clone()));
    let (container, open_files) = (container_root()?, session.host.open_files);
    Ok((Subject { plan, storage, at: *at, shell, covered, image, container, open_files }, warnings))
}

/// What is persisted of a session in which nothing runs any more.
async fn of_ended(session: &Session) -> Result<(Subject, Vec<String>)> {
    let (Some(recorder), Err(_)) = (&session.recorder, session.live()) else {
        return Err(Kind::Conflict.because("the session was rolled back meanwhile; try again"));
    };
    if let Ok(live) = session.restorable() {
        session.kill_all(live, Reason::UpperLimit).await?;
    }
    let (host, record, present) = (&session.host, recorder.record(), session.peek(Storage::clone));
    let container = container_root()?;
    let stored = record.spec().shape.stored();
    let image =
        stored.map(|image| MountedImage::mount(host, &present.store, image).map(Arc::new)).transpose()?;
    let sources = Sources::new(container.clone(), image.clone());
    let plan = Plan::with_hidden_paths(&record.manifest.plan, host, sources)?;

    let mut chains = Vec::new();
    for volume in present.volumes().iter().filter(|volume| volume.plan.is_durable()) {
        // A rollback may yet give a top that holds nothing back to the session.
        let is_written = volume.is_written(&[]).cannot("read the upper")?;
        chains.push(volume.chain_of(if is_written { volume.layers() } else { volume.sealed.clone() }));
    }
    let storage = on_thread(move || present.showing(&chains, &[])).await?.mounted()?;
    let table = MountTable::read().cannot("read the mount table")?;
    let surroundings = Container::new(host, container.clone(), table, &storage.store).cannot("make masks")?;
    let layout = Layout::new(&surroundings, &storage, &[], &plan.hidden)?;
    let mut shown = Shown::new(surroundings, layout, View::default());
    shown.guard_peers(host, true)?;
    let mut covered = shown.layout.covered();
    covered.extend(plan.spec.binds.iter().map(|bind| bind.dest.clone()));
    covered.extend(plan.spec.workspaces.iter().map(|workspace| workspace.path.clone()));

    let kept: Vec<_> = storage.volumes().iter().map(|volume| format!("{:?}", volume.plan.dest)).collect();
    let mut warnings = warn_of_submounts(&storage, &shown.layout.submounts);
    warnings.push(format!(
        "the session has ended, so the snapshot holds only what was persisted ({}), and none of its variables",
        kept.join(", ")
    ));
    let at = record.closed_at.unwrap_or(record.created_at);
    let (plan, open_files) = (Arc::new(plan), host.open_files);
    Ok((Subject { plan, storage, at, shell: None, covered, image, container, open_files }, warnings))
}

fn container_root() -> Result<Arc<Root>> {
    Root::open("/".as_ref()).map(Arc::new).cannot("open the root")
}

fn warn_of_submounts(storage: &Storage, submounts: &[PathBuf]) -> Vec<String> {
    let is_inside =
        |point: &&PathBuf| storage.workspaces().any(|volume| point.starts_with(&*volume.plan.dest));
    let warning =
        |point| format!("{point:?} is another mount, and is saved empty; list it in overlays to save it");
    submounts.iter().filter(is_inside).map(warning).collect()
}
