//! Requests about a session's changes.

use std::path::{Path, PathBuf};

use isoexec_protocol::{
    ArtifactRequest, BytePath, Channel, Commit, Committed, Context, Kind, Ledger, Reason, Reply, Result,
};

use super::{files, guards};
use crate::artifacts::{Committing, Overlay, Written, apply, diff};
use crate::client::Client;
use crate::plan::VolumePlan;
use crate::session::{Exclusive, Session, Share, Steady, Still};
use crate::{log, quota};

pub async fn serve(
    session: &Session,
    path: Option<BytePath>,
    request: ArtifactRequest,
    client: &mut Client,
) -> Result<Reply> {
    let workspace = pick(session, path.as_deref())?;
    match request {
        ArtifactRequest::Changes => {
            let prepare = |share: &Share<'_>| {
                let overlay = overlay(session, share, workspace)?;
                Ok(move |client: &mut Channel| overlay.send_changes(client))
            };
            guards::transfer(session, client, prepare).await
        }
        ArtifactRequest::Diff => {
            let limit = session.host.diff_max_bytes;
            let prepare = |share: &Share<'_>| {
                let overlay = overlay(session, share, workspace)?;
                Ok(move |client: &mut Channel| diff::send(&overlay, limit, client))
            };
            guards::transfer(session, client, prepare).await
        }
        ArtifactRequest::Apply => apply(session, workspace, client).await,
        ArtifactRequest::Commit(request) => {
            commit(session, workspace, request, client).await.map(Reply::Committed)
        }
    }
}

/// The overlay workspace at `path`, or the first.
fn pick<'a>(session: &'a Session, path: Option<&Path>) -> Result<&'a VolumePlan> {
    let plan = &session.plan;
    let mut workspaces = plan.volumes.iter().filter(|volume| volume.is_workspace());
    let Some(path) = path else {
        let none =
            || Kind::Invalid.because("the session has no workspace of mode overlay, so it keeps no changes");
        return workspaces.next().ok_or_else(none);
    };
    workspaces
        .find(|volume| *volume.dest == *path || plan.spelt(volume.id).is_some_and(|spelt| spelt == path))
        .ok_or_else(|| Kind::Invalid.because(format!("workspace: the session keeps no overlay at {path:?}")))
}

fn overlay(session: &Session, guard: &impl Steady, workspace: &VolumePlan) -> Result<Overlay> {
    let spec = &session.plan.spec;
    let spellings = [Some(&workspace.dest.0), session.plan.spelt(workspace.id)];
    let inside =
        |dest: &PathBuf| spellings.iter().flatten().find_map(|top| Some(dest.strip_prefix(top).ok()?.into()));
    let dests =
        spec.binds.iter().map(|bind| &bind.dest).chain(spec.workspaces.iter().map(|other| &other.path));
    let volume = session.storage(guard).volume(workspace.id).clone();
    Overlay::new(volume, dests.filter_map(inside).collect(), session.host.commits_dir())
}

async fn apply(session: &Session, workspace: &VolumePlan, client: &mut Client) -> Result<Reply> {
    session.live()?;
    let room = quota::room(session, workspace).await?;
    // The spool's last user must be this thread, because the other will lack the rights to clear it away.
    let spool = session.peek(|storage| storage.store.new_layer(storage.store.roomiest_pool()));
    let spool = spool.cannot("make a place for the archive")?;
    let prepare = |share: &Share<'_>| {
        let overlay = overlay(session, share, workspace)?;
        let files = files::access(session, share)?;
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
        let (result, written) = write(session, &alone, workspace, request, u64::MAX, client).await?;
        if let Some(successor) = written.successor {
            session.replace_storage(&alone, session.storage(&alone).with(successor))?;
        }
        return result;
    };
    let commit = async |still: &mut Still<'_>| {
        let room = quota::room(session, workspace).await?;
        let (result, written) = write(session, still, workspace, request, room, client).await?;
        if let Some(successor) = written.successor {
            let switch = session.prepare_switch(still, session.storage(still).with(successor))?;
            session.kill_all(live, Reason::Interrupted).await?;
            let _old = session.switch(still, switch).await?;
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
    workspace: &VolumePlan,
    request: Commit,
    room: u64,
    client: &mut Client,
) -> Result<(Result<Committed>, Written)> {
    let overlay = overlay(session, guard, workspace)?;
    let storage = session.storage(guard);
    let store = storage.store.clone();
    let writer = session.recorder.as_ref().map(|recorder| recorder.ledger_writer(workspace.id));
    let work = client.on_thread(move |client| {
        let save = |ledger: &Ledger| writer.as_ref().map_or(Ok(()), |write| write(ledger));
        let written = Written::default();
        let mut committing =
            Committing { overlay, request: &request, store: &store, client, room, save: &save, written };
        Ok((committing.run(), committing.overlay, committing.written))
    });
    let (result, Overlay { volume, ledger, .. }, written) = work.await?;
    if written.touched || written.successor.is_some() {
        let ledger = written.successor.as_ref().map_or(&ledger, |successor| &successor.ledger);
        session.checkpoints.borrow_mut().outdate(workspace.id, ledger);
        log::event(format!("committed to {:?}", workspace.dest));
    }
    session.replace_storage(guard, storage.with(volume.with_ledger(ledger)))?;
    Ok((result, written))
}
