//! What a supervisor fails to clean up shows in `isoexec logs`, and in the gateway's log once it has ended.

use std::fs;
use std::process::Command;

use isoexec_integration::{Gateway, Session, eventually, host};

use crate::fixtures::{await_exit, await_nothing_left, cli_output, without_spares};
use crate::trees::{Calls, on_disk};

const COMPLAINT: &str = "cannot remove";

/// Writes a file, makes the layer that holds it impossible for the supervisor to remove, and returns its path.
///
/// A mount point cannot be removed from within its own mount namespace. This mount is in the supervisor's, so it
/// goes when the supervisor does.
fn obstructed_layer(gateway: &Gateway, session: &Session, file: &str) -> String {
    session.sh(&format!("echo text > {file}"));
    let layers = gateway.upper_root().join("layers");
    let mut paths = host::entries(&layers).into_iter().map(|name| layers.join(name));
    let layer = paths.find(|layer| layer.join("upper").join(file).exists()).expect("a layer holds the file");
    let obstacle = layer.join("obstacle");
    fs::create_dir(&obstacle).unwrap();

    let namespace = format!("/proc/{}/ns/mnt", session.supervisor_pid());
    assert_ne!(fs::read_link(&namespace).unwrap(), fs::read_link("/proc/self/ns/mnt").unwrap());
    let mut mount = Command::new("nsenter");
    mount.arg(format!("--mount={namespace}")).args(["mount", "--no-mtab", "-t", "tmpfs", "tmpfs"]);
    host::output(mount.arg(obstacle));
    layer.display().to_string()
}

fn complains_of(log: &str, layer: &str) -> bool {
    log.lines().any(|line| line.contains(COMPLAINT) && line.contains(layer))
}

/// Asserts that the failure to remove `layer` is shown, outlasts many runs, and reaches the gateway's log.
#[track_caller]
fn assert_reported(gateway: &Gateway, session: &Session, layer: &str) {
    let logs = || cli_output(gateway, &["logs", &session.id]);
    eventually("`logs` shows the failure", || complains_of(&logs(), layer));
    for _ in 0..150 {
        session.sh("true");
    }
    assert!(complains_of(&logs(), layer), "runs pushed the failure out:\n{}", logs());

    session.end();
    eventually("the gateway logs the failure", || complains_of(&gateway.log(), layer));
}

#[test]
fn a_layer_that_a_rollback_cannot_remove_is_reported() {
    let gateway = without_spares().start();
    let session = gateway.session_with(on_disk());
    let layer = obstructed_layer(&gateway, &session, "undone");
    session.rollback(None);
    assert_reported(&gateway, &session, &layer);
}

#[test]
fn a_layer_that_a_deleted_checkpoint_leaves_behind_is_reported() {
    let gateway = without_spares().start();
    let session = gateway.session_with(on_disk());
    let layer = obstructed_layer(&gateway, &session, "sealed");
    let checkpoint = session.checkpoint();
    session.rollback(None);
    session.delete(&format!("/checkpoints/{checkpoint}")).expect(200);
    assert_reported(&gateway, &session, &layer);
}

#[test]
fn a_failure_during_the_final_teardown_reaches_the_gateways_log() {
    let gateway = without_spares().start();
    let session = gateway.session_with(on_disk());
    let layer = obstructed_layer(&gateway, &session, "last");
    session.end();
    eventually("the gateway logs the failure", || complains_of(&gateway.log(), &layer));
}

#[test]
fn a_layer_that_a_fork_still_uses_is_no_failure() {
    let gateway = without_spares().start();
    let parent = gateway.session_with(on_disk());
    parent.sh("echo text > shared");
    let fork = parent.fork();
    parent.rollback(None);
    for session in [parent, fork] {
        let logs = cli_output(&gateway, &["logs", &session.id]);
        assert!(!logs.contains(COMPLAINT), "{logs}");
        let supervisor = session.supervisor_pid();
        session.end();
        await_exit(&[supervisor]);
    }
    await_nothing_left(&gateway);
    assert!(!gateway.log().contains(COMPLAINT));
}
