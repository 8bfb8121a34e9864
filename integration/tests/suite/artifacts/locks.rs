//! Runs, diff and file calls share a session; commit, checkpoint and rollback have it alone.

use std::io::ErrorKind;

use isoexec_integration::{Gateway, RawConnection, Session, json};

use super::edited_session;
use crate::trees::{Calls, Gate, Place, layer, overwrite};

/// Posts to a route of a busy session, and asserts that later requests overtake it.
pub(super) fn waiting_call(session: &Session, route: &str) -> RawConnection {
    let call = session.raw("POST", route, &[], 0);
    for _ in 0..20 {
        assert_eq!(session.state()["status"], "active");
    }
    assert_unanswered(&call, route);
    call
}

/// Asserts that no reply to a call of `route` has begun.
#[track_caller]
pub(super) fn assert_unanswered(call: &RawConnection, route: &str) {
    call.socket.set_nonblocking(true).unwrap();
    let early = call.socket.peek(&mut [0]).map_err(|error| error.kind());
    assert_eq!(early, Err(ErrorKind::WouldBlock), "{route} did not wait");
    call.socket.set_nonblocking(false).unwrap();
}

/// Makes a call during a run that goes on to write the file `late`, and returns the call's status.
fn status_after_run(session: &Session, route: &str) -> u16 {
    let (gate, run) = Gate::busy_run(session, "echo late > late");
    let mut call = waiting_call(session, route);
    drop(gate);
    run.finish().success();
    call.status()
}

#[test]
fn changes_diff_and_apply_do_not_wait_for_a_run() {
    let gateway = Gateway::start();
    let (session, _) = edited_session(&gateway, json!({}));
    let (gate, run) = Gate::busy_run(&session, "cat edited");
    assert!(session.changes().contains(&"modified edited".into()));
    let archive = session.diff();
    assert!(layer::file_names(&archive).contains(&"edited".into()));
    session.apply(&archive).expect(200);
    drop(gate);
    assert_eq!(run.finish().success(), "changed");
}

#[test]
fn commit_checkpoint_and_rollback_wait_for_a_run() {
    let gateway = Gateway::start();
    let session = gateway.session();
    assert_eq!(status_after_run(&session, "/rollback"), 200);
    assert_eq!(session.sh("ls"), "");

    assert_eq!(status_after_run(&session, "/checkpoints"), 201);
    session.sh("rm late");
    session.rollback(Some(&session.checkpoints()[0]));
    assert_eq!(session.sh("cat late; rm late"), "late\n");

    assert_eq!(status_after_run(&session, "/commit"), 200);
    assert_eq!(session.workspace().edit("cat late"), "late\n");
}

#[test]
fn a_run_queued_behind_a_rollback_runs_after_it() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let (gate, _run) = Gate::busy_run(&session, "touch undone");
    let mut rollback = waiting_call(&session, "/rollback");
    let mut queued = session.stream(json!({"code": "echo ran"}));
    queued.run_id();
    drop(gate);
    assert_eq!((rollback.status(), &*queued.finish().success()), (200, "ran\n"));
}

#[test]
fn what_waits_for_a_run_holds_up_no_file_call_diff_or_background_run() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let (gate, _run) = Gate::busy_run(&session, "");
    let mut checkpoint = waiting_call(&session, "/checkpoints");
    session.upload("file", "").expect(200);
    assert_eq!(session.changes(), ["added file"]);
    session.wait_for(&session.background(json!({"code": "true"})));
    drop(gate);
    assert_eq!(checkpoint.status(), 201);
}

#[test]
fn a_waiting_commit_holds_up_neither_interrupt_nor_delete() {
    let gateway = Gateway::start();
    let (session, _) = edited_session(&gateway, json!({}));
    let (_gate, mut run) = Gate::busy_run(&session, "");
    let mut commit = waiting_call(&session, "/commit");
    session.post(&format!("/runs/{}/interrupt", run.run_id()), json!({})).expect(200);
    assert_eq!(commit.status(), 200);

    let (_gate, run) = Gate::busy_run(&session, "");
    let mut commit = waiting_call(&session, "/commit");
    session.end();
    assert_eq!(run.finish().reason, "session_ended");
    let status = commit.status();
    assert!([200, 404, 409].contains(&status), "{status}");
}

#[test]
fn a_diff_whose_reader_leaves_releases_the_session() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.sh("head -c 32M /dev/urandom > noise");
    let mut diff = session.raw("GET", "/diff", &[], 0);
    assert_eq!(diff.status(), 200);
    session.sh("echo shared > file");
    drop(diff);
    session.commit(json!({"paths": ["file"]}));
    assert_eq!(session.workspace().edit("cat *"), "shared\n");
}

#[test]
fn commits_to_one_workspace_take_turns() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let sessions = [(); 4].map(|()| gateway.session_over(&workspace, json!({})));
    for session in &sessions {
        session.sh(&format!("mkdir shared; for n in {{1..100}}; do echo {} > shared/$n; done", session.id));
    }
    std::thread::scope(|scope| {
        for session in &sessions {
            scope.spawn(|| session.commit(overwrite()));
        }
    });
    assert_eq!(workspace.edit("find -type f | wc -l; sort -u shared/* | wc -l"), "100\n1\n");
}
