//! Requests about a session's changes.

use std::path::Path;
use std::sync::Arc;

use isoexec_protocol::{
    ArtifactRequest, BytePath, Channel, Commit, Committed, Context, Filter, Kind, Reason, Reply, Result,
};
use rustix::io::Errno;
use tokio::sync::oneshot;

use super::{files, guards, isolation};
use crate::artifacts::diff::Diff;
use crate::artifacts::patch::{Patch, Surroundings};
use crate::artifacts::{Committing, Earlier, Overlay, Scope, Witness, Written, apply};
use crate::client::Client;
use crate::files::WholeFiles;
use crate::layers::Layer;
use crate::plan::{VolumeId, VolumePlan};
use crate::session::{Exclusive, Live, Session, Share, Still, Witnesses};
use crate::transfer::Batches;
use crate::{log, quota, tree};

pub async fn serve(
    session: &Session,
    path: Option<BytePath>,
    request: ArtifactRequest,
    filter: Filter,
    client: &mut Client,
) -> Result<Reply> {
    let path = path.or_else(|| overlay_around(session, filter.paths.as_ref()?.first()?));
    let workspace = pick(session, path.as_deref())?;
    let limit = session.host.diff_max_bytes;
    let spool = || session.live().is_ok().then(|| new_spool(session));
    match request {
        ArtifactRequest::Changes => read(session, workspace.id, filter, client, send_changes).await,
        ArtifactRequest::Diff => {
            let spool = spool();
            let send = move |reading, client: &Channel| {
                crate::process::give_way();
                send_diff(reading, limit, spool, client)
            };
            read(session, workspace.id, filter, client, send).await
        }
        ArtifactRequest::Patch => {
            let spool = spool();
            let send = move |reading, client: &Channel| {
                crate::process::give_way();
                send_patch(reading, limit, spool, client)
            };
            read(session, workspace.id, filter, client, send).await
        }
        ArtifactRequest::Apply => apply(session, workspace, client).await,
        ArtifactRequest::Commit(_) if workspace.is_root() => Err(Kind::Invalid.because(
            "workspace: nothing can be committed to \"/\"; download the diff, or name another overlay",
        )),
        ArtifactRequest::Commit(request) => {
            commit(session, workspace, request, client).await.map(Reply::Committed)
        }
    }
}

/// The place of the innermost overlay that an absolute `path` lies in.
fn overlay_around(session: &Session, path: &Path) -> Option<BytePath> {
    let plan = &session.plan;
    let overlays = plan.volumes.iter().filter(|volume| volume.has_changes());
    let places = overlays.flat_map(|volume| [Some(&volume.dest.0), plan.spelt(volume.id)]).flatten();
    places.filter(|place| path.starts_with(place)).max_by_key(|place| place.iter().count()).map(Into::into)
}

/// The overlay workspace or writable root at `path`, or the first.
fn pick<'a>(session: &'a Session, path: Option<&Path>) -> Result<&'a VolumePlan> {
    let plan = &session.plan;
    let mut workspaces = plan.volumes.iter().filter(|volume| volume.has_changes());
    let Some(path) = path else {
        let none = || match session.host.overlay {
            true => {
                Kind::Invalid.because("the session has no workspace of mode overlay, so it keeps no changes")
            }
            false => {
                Kind::Unsupported.because("overlayfs is not available here, so no session keeps changes")
            }
        };
        return workspaces.next().ok_or_else(none);
    };
    workspaces
        .find(|volume| *volume.dest == *path || plan.spelt(volume.id).is_some_and(|spelt| spelt == path))
        .ok_or_else(|| Kind::Invalid.because(format!("workspace: the session keeps no overlay at {path:?}")))
}

pub(super) fn new_spool(session: &Session) -> std::io::Result<Arc<Layer>> {
    session.peek(|storage| storage.store.new_layer(storage.store.roomiest_pool()))
}

/// A workspace whose session is paused until `moment` is dropped.
struct Reading {
    overlay: Overlay,
    scope: Scope,
    surroundings: Surroundings,
    moment: Moment,
}

struct Moment {
    workspace: VolumeId,
    witnesses: tokio::sync::OwnedMutexGuard<Witnesses>,
    /// Whether any process was stopped for it, other than an idle shell.
    has_writers: bool,
    _whole_files: WholeFiles,
    _over: oneshot::Sender<()>,
}

impl Moment {
    fn witness(&mut self) -> &mut Witness {
        self.witnesses.entry(self.workspace).or_default()
    }

    /// Lets the session go on, once `copy` has put in `spool` whatever that could change.
    fn end_with_copy(self, spool: Spool, copy: impl FnOnce(&Layer) -> std::io::Result<()>) -> Result<()> {
        match spool.map_or(Ok(()), |spool| copy(&*spool?)) {
            // A full disk must not keep anyone from saving their work.
            Err(error) if tree::has_errno(&error, &[Errno::NOSPC, Errno::DQUOT]) && !self.has_writers => {
                Ok(())
            }
            copied => copied.cannot("take a copy of the changed files"),
        }
    }
}

/// Has a thread read the workspace at one moment, and then answer `client` while the session goes on.
async fn read(
    session: &Session,
    workspace: VolumeId,
    Filter { paths, exclude, since }: Filter,
    client: &mut Client,
    work: impl FnOnce(Reading, &Channel) -> Result<Reply> + Send + 'static,
) -> Result<Reply> {
    isolation::await_beginning(session)?;
    let _transfer = guards::begin_transfer(session).await?;
    let saved = since.map(|since| session.checkpoints.borrow().since(since, workspace)).transpose()?;
    let earlier = saved.map(|saved| Earlier { chains: saved.manifest.chains.clone(), at: saved.at });
    let scope = Scope { paths, exclude, earlier };
    let overlay = session.masked_overlay(workspace)?;
    let mut surroundings = surroundings(session, &overlay)?;
    let pause = session.pause().await?;
    let (over, is_over) = oneshot::channel();
    let moment = Moment {
        workspace,
        witnesses: session.witnesses().await,
        has_writers: pause.has_writers,
        _whole_files: WholeFiles::wait().await,
        _over: over,
    };
    let mount_points = session.live().ok().map(Live::mount_points);
    let work = move |client: &mut Channel| {
        let overlay = match mount_points {
            Some(hidden) => overlay.with_commits_undone(&hidden),
            None => overlay,
        };
        surroundings.overlays.push(overlay.clone());
        work(Reading { overlay, scope, surroundings, moment }, client)
    };
    let resume = async {
        is_over.await.unwrap_or_default();
        pause.end().await;
    };
    tokio::join!(client.on_thread(work), resume).0
}

/// All that the session sees but `overlay` itself.
fn surroundings(session: &Session, overlay: &Overlay) -> Result<Surroundings> {
    let own = &overlay.volume;
    let others =
        session.plan.volumes.iter().filter(|volume| volume.has_changes() && volume.id != own.plan.id);
    let base = own.base.as_ref().filter(|_| session.plan.spec.shape.image().is_none());
    Ok(Surroundings {
        overlays: others.map(|volume| session.overlay(volume.id)).collect::<Result<_>>()?,
        container: base.map(|base| base.host_root.clone()),
    })
}

fn send_changes(Reading { overlay, scope, mut moment, .. }: Reading, client: &Channel) -> Result<Reply> {
    let changes = overlay.list(moment.witness(), &scope)?;
    drop(moment);
    let mut batches = Batches::new(client, Reply::Changes);
    changes.into_iter().try_for_each(|change| batches.push(change))?;
    batches.finish().map(|_| Reply::Stale(overlay.is_stale()))
}

/// A place for a copy of what is to be sent. A session in which nothing can run needs none.
type Spool = Option<std::io::Result<Arc<Layer>>>;

fn send_diff(reading: Reading, limit: u64, spool: Spool, client: &Channel) -> Result<Reply> {
    let Reading { overlay, scope, mut moment, .. } = reading;
    let mut diff = Diff::of(&overlay, moment.witness(), &scope, limit)?;
    moment.end_with_copy(spool, |layer| diff.spool(layer))?;
    diff.send(client)
}

fn send_patch(reading: Reading, limit: u64, spool: Spool, client: &Channel) -> Result<Reply> {
    let Reading { overlay, scope, surroundings, mut moment } = reading;
    let mut patch = Patch::of(&overlay, moment.witness(), &scope, &surroundings, limit)?;
    moment.end_with_copy(spool, |layer| patch.spool(layer))?;
    patch.send(client)
}

async fn apply(session: &Session, workspace: &VolumePlan, client: &mut Client) -> Result<Reply> {
    session.live()?;
    let room = quota::room(session, workspace).await?;
    // The spool's last user must be this thread, because the other will lack the rights to clear it away.
    let spool = new_spool(session).cannot("make a place for the archive")?;
    let prepare = |share: &Share<'_>| {
        let overlay = session.overlay(workspace.id)?;
        let files = files::access(session, share, None)?;
        let spool = spool.clone();
        Ok(move |client: &mut Channel| apply::receive(&overlay, &files, &spool, room, client))
    };
    guards::transfer(session, client, prepare).await
}

async fn commit(
    session: &Session,
    workspace: &VolumePlan,
    request: Commit,
    client: &mut Client,
) -> Result<Committed> {
    let _busy = session.activity.hold();
    let mut alone = guards::alone(session, client).await?;
    let Ok(live) = session.live() else {
        let (result, written) = write(session, &alone, workspace.id, request, u64::MAX, client).await?;
        if let Some(successor) = written.successor {
            session.replace_storage(&alone, session.storage(&alone).with(successor))?;
        }
        return result;
    };
    let commit = async |still: &mut Still<'_>| {
        // As with reading them, changes can be committed without this.
        isolation::catch_up_still(session, still).await.unwrap_or_default();
        let room = quota::room(session, workspace).await?;
        let (result, written) = write(session, still, workspace.id, request, room, client).await?;
        if let Some(successor) = written.successor {
            let (base, ledger) = (successor.base.clone(), successor.ledger.clone());
            let switch = session.prepare_switch(still, session.storage(still).with(successor))?;
            session.kill_all(live, Reason::Interrupted).await?;
            let _old = session.switch(still, switch).await?;
            base.inspect(|base| base.read_since(Some(ledger.began)));
            live.runner.restart(still.main, live.runner.state()).await?;
        } else if written.rebuilt {
            live.runner.reenter(still.main).await?;
        }
        result
    };
    live.hold_still(&mut alone, commit).await
}

/// Writes to the workspace, and puts what that did on record, even if it failed half-way.
async fn write(
    session: &Session,
    guard: &impl Exclusive,
    workspace: VolumeId,
    request: Commit,
    room: u64,
    client: &mut Client,
) -> Result<(Result<Committed>, Written)> {
    let mut witnesses = session.witnesses().await;
    let overlay = session.overlay(workspace)?;
    let work = client.on_thread(move |client| {
        let witness = witnesses.entry(workspace).or_default();
        let written = Written::nothing(overlay.volume.clone());
        let mut committing =
            Committing { overlay: &overlay, witness, request: &request, client, room, written };
        Ok((committing.run(), committing.written))
    });
    let (result, written) = work.await?;
    let mut checkpoints = session.checkpoints.borrow_mut();
    match written.successor.as_ref().map(|successor| &successor.ledger).or(written.fresh_ledger.as_ref()) {
        Some(ledger) => {
            checkpoints.outdate(workspace, ledger);
            session.recorder.iter().for_each(|recorder| recorder.forget_origin(workspace));
            log::event(format!("committed to {:?}", written.volume.plan.dest));
        }
        None => checkpoints.share_commits(workspace, &written.volume.ledger),
    }
    session.replace_storage(guard, session.storage(guard).with(written.volume.clone()))?;
    Ok((result, written))
}
