//! A list asks only the sessions that have changed, and is as true as if it had asked all.

use isoexec_integration::{Gateway, Image, Session, Value, eventually, json, process};

use crate::fixtures::{assert_has, cli_output, limited_to_2_mib, without_spares};
use crate::trees::Calls;

/// The session's entry in the list, or null.
fn entry(gateway: &Gateway, session: &Session) -> Value {
    let list = gateway.get("/sessions").expect(200).json();
    let mut entries = list["sessions"].as_array().unwrap().iter();
    entries.find(|entry| entry["session_id"] == session.id).cloned().unwrap_or_default()
}

fn assert_lists_leave_asleep(gateway: &Gateway, session: &Session, meanwhile: impl Fn()) {
    let supervisor = session.supervisor_pid();
    let wakings = || process::status_field(supervisor, "voluntary_ctxt_switches");
    eventually("lists leave the supervisor asleep", || {
        let before = wakings();
        meanwhile();
        (0..5).for_each(|_| assert_eq!(entry(gateway, session)["status"], "active"));
        wakings() == before
    });
}

#[test]
fn a_list_does_not_wake_an_idle_session() {
    let gateway = without_spares().start();
    assert_lists_leave_asleep(&gateway, &gateway.session(), || {});
}

#[test]
fn a_commit_does_not_have_a_list_wake_a_session_with_only_an_image() {
    let gateway = without_spares().start();
    gateway.import("task", Image::busybox().archive());
    let (session, committer) = (gateway.create(json!({"image": "task"})), gateway.session());
    assert_lists_leave_asleep(&gateway, &session, || {
        committer.sh("echo >>file");
        committer.commit(json!({}));
    });
}

#[test]
fn a_list_shows_each_change_whoever_made_it() {
    let gateway = without_spares().start();
    let workspace = gateway.workspace();
    let session = gateway.session_over(&workspace, limited_to_2_mib());
    let mut last = entry(&gateway, &session);
    let mut assert_changed = |field: &str| {
        let now = entry(&gateway, &session);
        assert_ne!(now[field], last[field], "{field}");
        assert_has(&session.state(), json!({field: now[field]}));
        last = entry(&gateway, &session);
    };

    cli_output(&gateway, &["exec", &session.id, "--", "sleep 0.01"]);
    assert_changed("last_run_at");
    let rival = gateway.session_over(&workspace, json!({}));
    rival.sh("touch file");
    rival.commit(json!({}));
    assert_changed("stale");
    session.background(json!({"code": "head -c 20M /dev/zero >large; sleep 100"}));
    eventually("the list shows the session's death", || entry(&gateway, &session)["status"] == "dead");
    cli_output(&gateway, &["rm", &rival.id]);
    assert_eq!(entry(&gateway, &rival), Value::Null);
}

#[test]
fn a_list_shows_a_commit_among_sessions_of_another_upper_root() {
    let gateway = without_spares().start();
    let (workspace, elsewhere) = (gateway.workspace(), gateway.directory("elsewhere"));
    let [workspace, elsewhere] = [&workspace, &elsewhere].map(|path| path.to_str().unwrap());
    let [session, rival] = [(); 2].map(|()| {
        let id = cli_output(&gateway, &["create", "-w", workspace, "--isolation-upper-root", elsewhere]);
        gateway.attach(id.trim())
    });
    rival.sh("touch file");
    assert_ne!(entry(&gateway, &session)["stale"], true);
    rival.commit(json!({}));
    assert_eq!(entry(&gateway, &session)["stale"], true);
}
