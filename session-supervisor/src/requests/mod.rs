//! What a session does for each request, with a file for each kind, and what it does unasked.

mod artifacts;
mod checkpoints;
mod files;
mod forks;
mod guards;
mod isolation;
mod masks;
mod memory;
mod network;
mod run_io;
mod runs;
mod snapshots;

use std::rc::Rc;

use isoexec_protocol::{CheckpointRequest, Context, Inspection, Kind, Reply, Request, Result, Status};

use crate::client::Client;
use crate::commits::stamps;
use crate::log::{self, OrLog};
use crate::quota;
use crate::session::Session;

/// Returns the last reply. The futures are boxed so that an idle connection does not hold room for the largest.
pub async fn serve(session: &Rc<Session>, request: Request, client: &mut Client) -> Result<Reply> {
    memory::prepare_for(session, &request);
    match request {
        Request::Create(_) | Request::Keep => {
            Err(Kind::Conflict.because("this supervisor has a session already"))
        }
        Request::Status => Ok(Reply::Status(status(session).into())),
        Request::Inspect => Ok(Reply::Inspection(Box::pin(inspect(session)).await?.into())),
        Request::Delete { purge } => session.delete(purge).await.map(|()| Reply::Done),
        Request::KeepAlive => {
            session.activity.keep_alive();
            Ok(Reply::Done)
        }
        Request::MaskPeers => Box::pin(masks::mask_peers(session)).await.map(|()| Reply::Done),
        Request::Allow(entries) => {
            session.activity.beacon.withdraw();
            network::allow(session, entries).map(|()| Reply::Done)
        }
        Request::Connect { port } => {
            Box::pin(network::connect(session, port, client)).await.map(|()| Reply::Done)
        }
        Request::Run(request) => Box::pin(runs::serve(session, request, client)).await,
        Request::File(request) => Box::pin(files::serve(session, None, request, client)).await,
        Request::FileAs { user, request } => {
            Box::pin(files::serve(session, Some(&user), request, client)).await
        }
        Request::Artifact { workspace, request, filter } => {
            Box::pin(artifacts::serve(session, workspace, request, filter, client)).await
        }
        Request::Checkpoint(request) => Box::pin(serve_checkpoint(session, request, client)).await,
        Request::Snapshot(request) => {
            Box::pin(snapshots::take(session, *request, client)).await.map(Reply::NewImage)
        }
        Request::SaveStep(request) => {
            Box::pin(snapshots::save_step(session, request, client)).await.map(Reply::NewImage)
        }
    }
}

async fn serve_checkpoint(session: &Session, request: CheckpointRequest, client: &Client) -> Result<Reply> {
    session.restorable()?;
    let _busy = session.activity.hold();
    match request {
        CheckpointRequest::Take => checkpoints::take(session, client).await.map(Reply::Checkpoint),
        CheckpointRequest::List => Ok(Reply::Checkpoints(session.checkpoints.borrow().list())),
        CheckpointRequest::Delete(id) => session.checkpoints.borrow_mut().remove(id).map(|()| Reply::Done),
        CheckpointRequest::Rollback(id) => {
            checkpoints::rollback(session, id, client).await.map(|()| Reply::Done)
        }
        CheckpointRequest::Offer(id) => forks::offer(session, id, client).await.map(|()| Reply::Done),
        CheckpointRequest::Borrow(id) => forks::lend(session, id, client).await.map(|()| Reply::Done),
    }
}

fn status(session: &Session) -> Status {
    let directory = session.host.commits_dir();
    let stale = session.peek(|storage| {
        let mut based =
            storage.workspaces().filter_map(|volume| Some((volume.base.as_ref()?, &volume.ledger)));
        based.any(|(base, ledger)| stamps::read(&directory, &base.path).is_stale(ledger))
    });
    let can_be_stale = session.peek(|storage| storage.workspaces().next().is_some());
    let commits_dir = can_be_stale.then(|| directory.into());
    Status { stale, commits_dir, socket_time: session.activity.beacon.promise(), ..session.status() }
}

async fn inspect(session: &Session) -> Result<Inspection> {
    let upper_bytes = quota::measure_all(session).await?;
    let procfs = session.live().ok().map(|live| &live.sandbox().procfs);
    let processes = procfs.map_or(Ok(Vec::new()), |procfs| procfs.describe());
    let runs = session.runs.borrow();
    Ok(Inspection {
        status: status(session),
        processes: processes.cannot("list the session's processes")?,
        queue: runs.unfinished().iter().map(|run| run.status()).collect(),
        upper_bytes,
        runs: runs.total,
        // The kernel's count is in whole ticks, and is gone with the session's processes.
        cpu_ms: procfs.map_or(0, |procfs| procfs.cpu_ms()).max(runs.cpu_ms),
        events: log::events(),
        failures: log::failures(),
    })
}

/// Watches a new session's `init`, its idle time, its size, its memory and its masks, until it has been deleted.
pub async fn watch(session: &Session) {
    let lost = async {
        if let Ok(live) = session.live() {
            live.sandbox().lost().await;
            session.note_sandbox_lost().await;
        }
    };
    let idle = async {
        session.activity.expired(&session.plan.spec).await;
        session.delete(false).await.or_log("delete the idle session");
    };
    let size = quota::watch(session, || {
        if session.peek(|storage| {
            storage
                .volumes()
                .first()
                .is_some_and(|first| first.plan.has_changes() && first.gauge.top_bytes() > 0)
        }) {
            checkpoints::stock_next_top(session);
        }
    });
    tokio::select! {
        () = session.closed() => {}
        _ = async { tokio::join!(lost, idle, size, memory::watch(session), Box::pin(masks::watch(session))) } => {}
    }
}
