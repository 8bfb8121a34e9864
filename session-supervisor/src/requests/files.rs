//! Requests about files.

use isoexec_protocol::{Channel, FileRequest, Reply, Result};

use super::guards;
use crate::client::Client;
use crate::files::{Files, Served};
use crate::plan::ServedMount;
use crate::quota;
use crate::session::{Session, Share};

pub async fn serve(session: &Session, request: FileRequest, client: &mut Client) -> Result<Reply> {
    let _busy = session.activity.hold();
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
pub fn access(session: &Session, _share: &Share<'_>) -> Result<Files> {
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
    let home = live.runner.launcher.plan.environment.value("HOME").map(Into::into);
    Ok(Files::new(live.sandbox(), mounts, live.runner.launcher.plan.rights.clone()).with_home(home))
}
