//! Keeping a session within its share of the container's memory.

use std::time::Duration;

use isoexec_protocol::{Reason, Request, RunRequest};
use tokio::time::{sleep, timeout};

use crate::cgroup::{Cgroup, Writer};
use crate::log::{self, OrLog};
use crate::run::Run;
use crate::session::{MAX_TRANSFERS, Session};

/// For the runs of an evicted session to end with their own reason.
const RUN_END_TIMEOUT: Duration = Duration::from_secs(2);

fn cgroup_of(session: &Session) -> Option<&Cgroup> {
    session.live().ok()?.runner.launcher.cgroup.as_ref()
}

/// Comes before each request.
pub fn prepare_for(session: &Session, request: &Request) {
    let Some(cgroup) = cgroup_of(session) else { return };
    match request {
        Request::Run(RunRequest::Start { .. }) => cgroup.expect(writer(session)),
        Request::File(request) | Request::FileAs { request, .. } if request.takes_room() => {
            cgroup.expect(Writer::Supervisor)
        }
        Request::Artifact { .. } | Request::Checkpoint(_) | Request::Snapshot(_) | Request::SaveStep(_) => {
            cgroup.expect(Writer::Supervisor)
        }
        _ => {}
    }
}

fn writer(session: &Session) -> Writer {
    let is_writing = session.transfers.available_permits() < MAX_TRANSFERS || session.gate.is_held_alone();
    if is_writing { Writer::Supervisor } else { Writer::Shell }
}

/// Looks at the memory while anything in the session can take more, and otherwise sleeps without a timer.
pub async fn watch(session: &Session) {
    let Some(cgroup) = cgroup_of(session) else { return };
    loop {
        cgroup.stirred().await;
        let mut pause = Writer::Supervisor.pause();
        loop {
            sleep(pause).await;
            // Asked first, so that the last look comes after the last write.
            let may_grow = session.is_at_work();
            cgroup.fit_files(writer(session));
            cgroup.relieve().await;
            if cgroup.is_evicted() {
                return evict(session).await;
            }
            if !may_grow {
                break;
            }
            pause = writer(session).pause();
        }
    }
}

/// A dead session would keep its files, so this one is deleted. What it persisted stays.
async fn evict(session: &Session) {
    log::failure(
        "the session is deleted: the container is out of memory, and killing its processes frees too little"
            .into(),
    );
    let runs = session.runs.borrow().unfinished().to_vec();
    for run in &runs {
        run.stop(libc::SIGKILL, Reason::OutOfMemory);
    }
    for run in &runs {
        timeout(RUN_END_TIMEOUT, run.until(Run::is_finished)).await.or_log("end a run");
    }
    session.delete(false).await.or_log("delete the session");
}
