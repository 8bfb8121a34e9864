//! Requests about files.

use std::path::PathBuf;

use isoexec_protocol::{BytePath, Channel, Context, FileRequest, Reply, Result};

use super::{artifacts, guards};
use crate::artifacts::apply;
use crate::client::Client;
use crate::files::{Actor, Files, Served};
use crate::plan::ServedMount;
use crate::quota;
use crate::session::{Live, Session, Share};

pub async fn serve(
    session: &Session,
    user: Option<&str>,
    request: FileRequest,
    client: &mut Client,
) -> Result<Reply> {
    let _busy = session.activity.hold();
    if request.has_body() || matches!(request, FileRequest::Replace(_)) {
        quota::measure_if_tight(session).await?;
    }
    if let FileRequest::Unpack(path) = request {
        return unpack(session, user, path, client).await;
    }
    let prepare = |share: &Share<'_>| {
        let files = access(session, share, user)?;
        Ok(move |client: &mut Channel| files.serve(request, client))
    };
    guards::transfer(session, client, prepare).await
}

async fn unpack(session: &Session, user: Option<&str>, path: BytePath, client: &mut Client) -> Result<Reply> {
    session.live()?;
    // The spool's last user must be this thread, because the other will lack the rights to clear it away.
    let spool = artifacts::new_spool(session).cannot("make a place for the archive")?;
    let prepare = |share: &Share<'_>| {
        let files = access(session, share, user)?;
        let spool = spool.clone();
        Ok(move |client: &mut Channel| apply::receive_directory(&files, &path, &spool, client))
    };
    guards::transfer(session, client, prepare).await
}

/// One request's access to the session's files, as `user` or else as the session itself.
pub fn access(session: &Session, _share: &Share<'_>, user: Option<&str>) -> Result<Files> {
    let live = session.live()?;
    let served = |mount: &ServedMount| {
        Ok(Served {
            dest: mount.dest.0.clone(),
            spelt: mount.spelt.0.clone(),
            is_writable: mount.is_writable,
            is_surrounding: mount.is_surrounding,
            allowance: quota::allowance(session, mount)?,
        })
    };
    let mounts = session.plan.served.iter().map(served).collect::<Result<_>>()?;
    let start = session.plan.spec.shape.cwd.as_ref().unwrap_or(&session.plan.served[0].spelt.0).clone();
    Ok(Files::new(live.sandbox(), mounts, live.mount_points(), start, actor(live, user)?))
}

fn actor(live: &Live, user: Option<&str>) -> Result<Actor> {
    let plan = &live.runner.launcher.plan;
    let named = user.map(|user| live.act_as(user)).transpose()?;
    let home = named.as_ref().map_or(plan.environment.value("HOME"), |(user, _)| Some(plan.home_of(user)));
    let home = home.map(PathBuf::from).filter(|home| home.is_absolute());
    Ok(Actor { rights: named.map_or_else(|| plan.rights.clone(), |(_, rights)| rights), home })
}
