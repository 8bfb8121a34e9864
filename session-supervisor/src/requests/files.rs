//! Requests about files.

use isoexec_protocol::{Channel, FileRequest, Reply, Result};

use super::guards;
use crate::client::Client;
use crate::files::{Files, Served};
use crate::layers::usage::Allowance;
use crate::plan::ServedMount;
use crate::quota;
use crate::session::{Session, Share};

pub async fn serve(session: &Session, request: FileRequest, client: &mut Client) -> Result<Reply> {
    if matches!(request, FileRequest::Upload(..) | FileRequest::Replace(_)) {
        quota::measure_if_tight(session).await?;
    }
    let prepare = |share: &Share<'_>| {
        let files = access(session, share)?;
        Ok(move |client: &mut Channel| files.serve(request, client))
    };
    guards::transfer(session, client, prepare).await
}

/// One request's access to the session's files.
pub fn access(session: &Session, share: &Share<'_>) -> Result<Files> {
    let live = session.live()?;
    let storage = session.storage(share);
    let served = |mount: &ServedMount| {
        let overlay = storage.workspaces().find(|volume| volume.plan.dest == mount.dest);
        Served {
            dest: mount.dest.0.clone(),
            spelt: mount.spelt.0.clone(),
            is_writable: mount.is_writable,
            is_surrounding: mount.is_surrounding,
            allowance: Allowance { limit: mount.limit, used: overlay.map(|volume| volume.gauge.clone()) },
        }
    };
    let mounts = session.plan.served.iter().map(served).collect();
    let home = live.runner.launcher.plan.environment.value("HOME").map(Into::into);
    Ok(Files::new(live.sandbox(), mounts, live.runner.launcher.plan.rights.clone()).with_home(home))
}
