//! Sharing a disk: where private directories lie, what counts toward a limit, and the floor that no session may take.

mod floor;
mod leftovers;
mod private;
mod revival;
mod sizes;

use isoexec_integration::{GatewayBuilder, Session, Value, json};

use crate::fixtures::{await_death, without_spares};

/// Shell text that writes 200 MiB. It is paced, so that the outcome does not depend on how soon a
/// loaded machine runs the supervisor.
pub const FLOOD: &str = "for _ in {1..100}; do head -c 2M /dev/zero; sleep 0.01; done";
/// Likewise for empty files in the current directory.
pub const LITTER: &str = "for n in {1..100}; do touch $n-{1..50}; sleep 0.01; done";

/// A gateway whose upper root has 32 MiB and 2,000 inodes to give above its floor of 64 MiB and 2,048 inodes.
pub fn on_small_disk() -> GatewayBuilder {
    without_spares().mounts(
        "mkdir upper; mount -t tmpfs -o size=256m,nr_inodes=8192 tmpfs upper
         mkdir upper/ballast; cd upper/ballast; fallocate -l 160M bytes; touch $(seq 4096)",
    )
}

fn limited_to(mib: u64) -> Value {
    json!({"workspace": {"persist": {"enabled": true, "max_size_bytes": mib << 20}}})
}

/// Runs `code`, for which the session must be stopped with a detail that holds `cause`.
#[track_caller]
pub fn assert_stopped(session: &Session, code: &str, cause: &str) {
    let run = session.run(&format!("{code}; sleep 25"));
    assert_eq!((run.ending(), &*run.stderr), ((137, "upper_limit"), ""), "{code}");
    let state = await_death(session);
    assert!(state["detail"].as_str().unwrap().contains(cause), "{state}");
}
