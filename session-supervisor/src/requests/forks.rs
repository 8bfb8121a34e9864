//! A parent's part in a fork: it keeps a manifest on offer, and lends that to each new supervisor.

use std::rc::Rc;

use isoexec_protocol::{Checkpoint, Context, Kind, Reply, Result, Time, Uuid, new_id};

use super::checkpoints::{capture, check_reversible, check_unchanged};
use crate::client::Client;
use crate::loan;
use crate::session::Session;

/// Answers, and then keeps the offer until the connection closes.
pub async fn offer(session: &Session, checkpoint: Option<Uuid>, client: &Client) -> Result<()> {
    check_reversible(session)?;
    check_workspaces_in_place(session)?;
    let saved = match checkpoint {
        Some(id) => {
            let saved = session.checkpoints.borrow().get(id)?;
            check_unchanged(session, &saved).await.map(|()| saved)?
        }
        None => Rc::new(capture(session, client).await?),
    };
    let id = new_id();
    session.checkpoints.borrow_mut().offers.insert(id, saved);
    let told = client.channel()?.send(&Reply::Checkpoint(Checkpoint { id, created_at: Time::now() })).await;
    tokio::select! {
        () = session.closed() => {}
        () = client.closed() => {}
    }
    session.checkpoints.borrow_mut().offers.remove(&id);
    Ok(told?)
}

/// A fork looks each path up anew, and must find the directory that the layers were written over.
fn check_workspaces_in_place(session: &Session) -> Result<()> {
    session.peek(|storage| {
        for volume in storage.workspaces() {
            if let Some((base, path)) = volume.base.as_ref().zip(session.plan.spelt(volume.plan.id))
                && !base.is_reached_by(path).cannot(format_args!("find {path:?}"))?
            {
                return Err(
                    Kind::Stale.because(format!("the workspace {path:?} was removed, moved or replaced"))
                );
            }
        }
        Ok(())
    })
}

pub async fn lend(session: &Session, offer: Uuid, client: &Client) -> Result<()> {
    let saved = session.checkpoints.borrow().offers.get(&offer).cloned();
    let saved =
        saved.ok_or_else(|| Kind::Conflict.because("the session committed while it was being forked"))?;
    loan::lend(&saved.manifest, client.channel()?).await
}
