//! A supervisor, or the sandbox beneath it, is killed or stops answering.

use std::fs;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, Session, eventually, host, json, text};

use crate::fixtures::{
    AWAIT_GATE, await_death, await_exit, await_no_state, listed, open_gate, persisted, processes_of,
    without_spares,
};

fn freeze(session: &Session) -> Vec<u32> {
    let processes = processes_of(session);
    process::signal(processes[0], Signal::STOP);
    let stopped = || process::status_field(processes[0], "State").unwrap().starts_with('T');
    eventually("the supervisor stops", stopped);
    processes
}

#[test]
fn a_crash_ends_its_own_session_only() {
    let gateway = Gateway::start();
    let bystander = gateway.session();
    bystander.sh("KEPT=yes");
    // A panic aborts.
    for signal in [Signal::KILL, Signal::ABORT] {
        let victim = gateway.session();
        let mut watched = bystander.stream(json!({"code": format!("echo up; {AWAIT_GATE}; rm /tmp/gate")}));
        watched.until_output("up");
        let mut stream = victim.stream(json!({"code": "setsid sleep 1000 & echo up; sleep 1000"}));
        stream.until_output("up");
        let processes = processes_of(&victim);

        process::signal(processes[0], signal);

        assert_eq!(stream.finish().ending(), (137, "session_ended"));
        await_exit(&processes);
        let state = await_death(&victim);
        assert_eq!(state["reason"], "supervisor_lost");
        assert!(!text(&state["detail"]).is_empty());
        open_gate(&bystander);
        watched.finish().success();
    }
    assert_eq!(bystander.sh("echo $KEPT"), "yes\n");
}

#[test]
fn the_message_of_a_panic_is_shown() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let last_words = gateway.runtime_dir().join(format!("sessions/{}.panic", session.id));
    fs::write(&last_words, "panicked: out of cheese").unwrap();
    process::signal(session.supervisor_pid(), Signal::ABORT);
    assert_eq!(await_death(&session)["detail"], "its supervisor panicked: out of cheese");
    assert!(!last_words.exists());
}

#[test]
fn a_dead_session_stays_until_deleted_and_then_leaves_nothing() {
    let gateway = without_spares().start();
    let session = gateway.session();
    session.sh("echo lost > file");
    process::signal(session.supervisor_pid(), Signal::KILL);
    await_death(&session);

    let sessions = gateway.get("/sessions").expect(200).json();
    assert_eq!(sessions["sessions"][0]["status"], "dead");
    assert_eq!(session.run("true").reason, "session_ended");
    session.download("file").expect_error(409, "SESSION_DEAD");
    session.post("/checkpoints", json!({})).expect_error(409, "SESSION_DEAD");

    session.end();
    session.get("").expect_error(404, "SESSION_NOT_FOUND");
    await_no_state(&gateway);
}

#[test]
fn the_persisted_upper_of_a_killed_supervisor_diffs_and_commits() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    fs::write(workspace.join("old"), "old").unwrap();
    let session = gateway.session_over(&workspace, persisted());
    session.sh("echo early > sealed; rm old");
    session.post("/checkpoints", json!({})).expect(201);
    session.sh("echo late > top");
    process::signal(session.supervisor_pid(), Signal::KILL);
    await_death(&session);

    assert_eq!(session.changes(), ["added sealed", "added top", "deleted old"]);
    fs::write(gateway.root().join("diff.tgz"), session.get("/diff").expect(200).bytes).unwrap();
    assert_eq!(host::sh(gateway.root(), "tar -xOzf diff.tgz top"), "late\n");
    session.post("/commit", json!({})).expect(200);
    assert_eq!(host::sh(&workspace, "ls -A; cat sealed top"), "sealed\ntop\nearly\nlate\n");
}

#[test]
fn a_killed_sandbox_shows_as_lost() {
    let gateway = Gateway::start();
    let session = gateway.session_with(persisted());
    let mut stream = session.stream(json!({"code": "echo kept > file; echo up; sleep 1000"}));
    stream.until_output("up");
    let processes = processes_of(&session);
    let is_init = |pid: &&u32| process::status_field(**pid, "NSpid").is_some_and(|ids| ids.ends_with("\t1"));

    process::signal(*processes.iter().find(is_init).expect("the session has a PID 1"), Signal::KILL);

    assert_eq!(stream.finish().reason, "session_ended");
    await_exit(&processes[1..]);
    assert_eq!(await_death(&session)["reason"], "sandbox_lost");
    assert_eq!(session.changes(), ["added file"]);
    session.end();
    await_exit(&processes);
}

#[test]
fn sigterm_is_a_delete() {
    let gateway = without_spares().start();
    let session = gateway.session();
    session.sh("echo dropped > file; sleep 1000 &");
    let processes = processes_of(&session);

    process::signal(processes[0], Signal::TERM);

    await_exit(&processes);
    eventually("the session is unknown", || session.get("").status == 404);
    assert!(listed(&gateway).is_empty());
    await_no_state(&gateway);
}

#[test]
fn a_stopped_supervisor_holds_up_no_other_request() {
    let gateway = Gateway::start();
    let (stuck, bystander) = (gateway.session(), gateway.session());
    stuck.sh("KEPT=yes");
    let processes = freeze(&stuck);
    let _waiting: Vec<_> = (0..32).map(|_| stuck.raw("GET", "/runs", &[], 0)).collect();

    assert_eq!(bystander.sh("echo served"), "served\n");
    assert!(listed(&gateway).contains(&stuck.id));
    gateway.get("/metrics").expect(200);
    gateway.session().end();

    process::signal(processes[0], Signal::CONT);
    assert_eq!(stuck.sh("echo $KEPT"), "yes\n");
}

#[test]
fn delete_ends_a_stopped_supervisor_and_keeps_its_persisted_upper() {
    let gateway = Gateway::start();
    let session = gateway.session_with(persisted());
    let mut stream = session.stream(json!({"code": "echo kept > file; echo up; sleep 1000"}));
    stream.until_output("up");
    let processes = freeze(&session);

    session.end();

    await_exit(&processes);
    assert_eq!(stream.finish().reason, "session_ended");
    session.get("").expect_error(404, "SESSION_NOT_FOUND");
    assert_eq!(session.changes(), ["added file"]);
}

#[test]
fn a_new_gateway_serves_beside_a_stopped_supervisor_and_can_delete_it() {
    let mut gateway = without_spares().start();
    let (stuck, bystander) = (gateway.session(), gateway.session());
    let processes = freeze(&stuck);

    gateway.restart();

    assert_eq!(gateway.attach(&bystander.id).sh("echo served"), "served\n");
    gateway.attach(&stuck.id).end();
    await_exit(&processes);
    assert_eq!(listed(&gateway), [bystander.id]);
}

#[test]
fn the_command_line_lists_and_kills_a_stopped_supervisor() {
    let mut gateway = without_spares().start();
    let (stuck, bystander) = (gateway.session(), gateway.session());
    let processes = freeze(&stuck);
    gateway.kill();

    let table = host::output(gateway.command().args(["ls", "--json"]));
    assert!(table.contains(&stuck.id) && table.contains(&bystander.id), "{table}");
    host::output(gateway.command().args(["kill", &stuck.id]));
    await_exit(&processes);
}
