//! A session from create to delete.

use std::thread;

use isoexec_integration::{Gateway, git_repository, host, json, new_id, process, snapshot, text};

use crate::fixtures::{assert_has, await_nothing_left, await_process, one_session, read};

#[test]
fn a_session_changes_a_repository_that_stays_untouched() {
    let gateway = Gateway::start();
    let repository = gateway.workspace();
    git_repository(&repository);
    let before = snapshot(&repository);

    let session = gateway.session_over(&repository, json!({}));
    session.sh("echo more >> README.md; git mv docs manual; git commit -qam Rework");
    assert_eq!(session.sh("git log --format=%s"), "Rework\nAdd the calculator\n");
    assert_eq!(snapshot(&repository), before);
    session.end();
    assert_eq!(snapshot(&repository), before);
}

#[test]
fn the_state_and_the_list_describe_a_session() {
    let (gateway, session) = one_session();
    assert_eq!(uuid::Uuid::parse_str(&session.id).unwrap().to_string(), session.id);
    assert_has(&session.created, json!({"artifacts": null, "warnings": []}));
    let created_at = &session.created["created_at"];
    let fresh = json!({"session_id": session.id, "status": "active", "stale": false,
        "created_at": created_at, "last_run_at": created_at, "idle_remaining_seconds": null});
    assert_has(&session.state(), fresh.clone());
    assert_has(&gateway.get("/sessions").expect(200).json()["sessions"][0], fresh);

    session.sh("sleep 0.01");
    assert!(text(&session.state()["last_run_at"]) > text(created_at));
    assert_eq!(process::supervised_session(session.supervisor_pid()), Some(session.id.clone()));
}

#[test]
fn delete_answers_once_the_processes_are_gone_and_leaves_nothing() {
    let (gateway, session) = one_session();
    session.sh("echo data > file; trap '' TERM HUP; setsid sleep 1000 &");
    let job = await_process(&session, "sleep 1000");
    let processes = [job, process::parent(job).unwrap()];

    assert!(session.delete("").expect(200).bytes.is_empty());
    assert!(!processes.into_iter().any(process::is_alive));
    session.delete("").expect_error(404, "SESSION_NOT_FOUND");
    session.get("/diff").expect_error(404, "SESSION_NOT_FOUND");
    await_nothing_left(&gateway);
}

#[test]
fn delete_ends_running_and_queued_runs() {
    let (_gateway, session) = one_session();
    let mut running = session.stream(json!({"code": "echo started; sleep 1000"}));
    running.until_output("started");
    let mut queued = session.stream(json!({"code": "echo never"}));
    queued.run_id();
    session.end();
    assert_eq!(running.finish().ending(), (137, "session_ended"));
    let queued = queued.finish();
    assert_eq!((&*queued.reason, &*queued.stdout), ("session_ended", ""));
}

#[test]
fn unknown_sessions_and_routes_are_404() {
    let gateway = Gateway::start();
    for id in [&new_id(), "not-a-uuid", "..%2Fgateway"] {
        let session = gateway.attach(id);
        for reply in [session.get(""), session.delete(""), session.post("/run", json!({"code": "true"}))] {
            reply.expect_error(404, "SESSION_NOT_FOUND");
        }
    }
    gateway.get("/nothing").expect_error(404, "NOT_FOUND");
}

#[test]
fn a_missing_workspace_is_created_and_holds_nothing_of_ours() {
    let gateway = Gateway::start();
    for mode in ["overlay", "rw", "ro"] {
        let workspace = gateway.root().join(mode).join("not yet/a,b:c\\d");
        let session = gateway.session_over(&workspace, json!({"workspace": {"mode": mode}}));
        session.wait_for(&session.background(json!({"code": "echo logged"})));
        assert_eq!(session.sh("pwd; ls -A"), format!("{}\n", workspace.display()));
        session.end();
        assert!(workspace.is_dir() && host::entries(&workspace).is_empty());
    }
}

#[test]
fn sessions_beyond_the_maximum_are_refused_until_one_ends() {
    let gateway = Gateway::builder().args(["--max-sessions", "2"]).start();
    let (first, _second) = (gateway.session(), gateway.session());
    gateway
        .post("/session", json!({"workspace": {"path": gateway.workspace()}}))
        .expect_error(429, "TOO_MANY");
    first.end();
    assert_eq!(gateway.session().sh("echo room"), "room\n");
}

#[test]
fn concurrent_clients_each_get_a_session_of_their_own() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    isoexec_integration::write_file(workspace.join("log"), "base\n");
    let client = || {
        for _ in 0..8 {
            let session = gateway.session_over(&workspace, json!({}));
            let id = &session.id;
            session.sh(&format!("echo {id} >> log; echo {id} >> /tmp/log; seen+={id}"));
            assert_eq!(session.sh("cat log /tmp/log; echo $seen"), format!("base\n{id}\n{id}\n{id}\n"));
            session.end();
        }
    };
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(client))));
    assert_eq!(read(workspace.join("log")), "base\n");
}
