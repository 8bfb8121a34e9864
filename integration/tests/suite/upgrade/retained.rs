//! Uppers that a released executable recorded, served with no supervisor of that release left.

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Session, json};

use super::{EDITS, PROJECT, assert_all_can_be_purged, released_gateway, upgrade};
use crate::cli::{json_of, ls};
use crate::fixtures::{assert_has, await_death, await_exit, cli_output, persisted};
use crate::trees::{Calls, Place, layer, workspace_with};

/// Has a released session do `work` and then `end`, and asserts that its upper is served whole after the upgrade.
fn assert_served(work: fn(&Session), end: fn(&Session), status: &str) {
    let mut gateway = released_gateway();
    let workspace = workspace_with(&gateway, PROJECT);
    let session = gateway.session_over(&workspace, persisted());
    session.edit(EDITS);
    work(&session);
    session.edit("put edited last; put top");
    let view = session.tree();
    let is_committed = workspace.join("new").exists();
    let changes =
        if is_committed { vec!["added top".into(), "modified edited".into()] } else { session.changes() };
    let supervisor = session.supervisor_pid();
    end(&session);
    await_exit(&[supervisor]);

    upgrade(&mut gateway);

    let [row] = &ls(&gateway)[..] else { panic!("expected one session") };
    assert_has(row, json!({"session_id": session.id, "status": status, "workspace": workspace}));
    assert_has(&json_of(gateway.command().args(["inspect", &session.id])), json!({"status": status}));
    cli_output(&gateway, &["logs", &session.id]);
    assert!(cli_output(&gateway, &["changes", &session.id]).contains("top"));

    let session = gateway.attach(&session.id);
    assert_eq!(session.changes(), changes);
    layer::applied(&gateway, &workspace, &session.diff()).tree().assert_is(&view, "the diff");
    session.commit(json!({}));
    workspace.tree().assert_is(&view, "the workspace");

    // The commit rewrote the record, which the next gateway must be able to read.
    gateway.restart();
    gateway.attach(&session.id).assert_unchanged();
    assert_all_can_be_purged(gateway);
}

fn seal_a_layer(session: &Session) {
    session.checkpoint();
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn the_upper_of_a_deleted_session_is_served() {
    assert_served(seal_a_layer, Session::end, "retained");
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn the_upper_of_a_killed_supervisor_is_served() {
    let kill = |session: &Session| {
        process::signal(session.supervisor_pid(), Signal::KILL);
        await_death(session);
    };
    assert_served(seal_a_layer, kill, "dead");
}

#[test]
#[ignore = "needs a released executable, so only `make test-upgrade` runs it"]
fn an_upper_that_has_committed_before_is_served() {
    let commit = |session: &Session| {
        session.commit(json!({}));
    };
    assert_served(commit, Session::end, "retained");
}
