//! Timeouts, interrupts and dropped connections, and what a run leaves behind.

use isoexec_integration::{
    EventStream, Session, Value, eventually, host, json, merged, process, short_timeout,
};

use crate::fixtures::{AWAIT_GATE, assert_has, await_exit, await_process, interrupt, one_session, open_gate};

/// Children that would escape a signal to the process group, a walk of the tree, or a mark in the environment.
const FAMILY: &str =
    "trap '' TERM INT HUP; sleep 1001 & (setsid sleep 1002 &); (env -i setsid sleep 1003 >&- 2>&- &)";

/// Starts `last` after [`FAMILY`], has `end` stop it, and checks that exactly that run's processes went.
fn assert_ends_only_its_own(last: &str, fields: Value, end: impl FnOnce(&Session, EventStream)) {
    let (_gateway, session) = one_session();
    session.sh("kept=before; sleep 1000 &");
    let background = session.background(json!({"code": "sleep 999; true"}));
    let older = ["sleep 1000", "sleep 999"].map(|line| await_process(&session, line));

    let code = format!("kept=during; {FAMILY}; echo started; {last}");
    let mut stream = session.stream(merged(json!({"code": code}), fields));
    stream.until_output("started");
    let family = ["sleep 1001", "sleep 1002", "sleep 1003"].map(|line| await_process(&session, line));
    end(&session, stream);

    await_exit(&family);
    assert_eq!(session.sh("echo $kept"), "before\n");
    assert!(older.into_iter().all(process::is_alive));
    assert_eq!(session.run_status(&background)["running"], true);
}

fn assert_times_out(last: &str) {
    assert_ends_only_its_own(last, json!({"timeout_seconds": short_timeout()}), |_, stream| {
        let run = stream.finish();
        assert_eq!((run.ending(), &*run.stdout), ((137, "timeout"), "started\n"));
        assert!(run.events.iter().any(|event| event.data["error"]["evalue"] == "137"));
    });
}

#[test]
fn a_timeout_ends_a_sleep() {
    assert_times_out("sleep 1004; echo after");
}

#[test]
fn a_timeout_ends_a_loop_in_the_shell() {
    assert_times_out("while :; do :; done");
}

#[test]
fn a_dropped_connection_ends_its_run() {
    assert_ends_only_its_own("sleep 1004", json!({}), |_, stream| drop(stream));
}

#[test]
fn an_interrupt_ends_its_run() {
    assert_ends_only_its_own("sleep 1004", json!({"timeout_seconds": 0}), |session, mut stream| {
        let route = format!("/runs/{}/interrupt", stream.run_id());
        assert!(session.request("POST", &route).send().expect(200).bytes.is_empty());
        assert_eq!(stream.finish().ending(), (137, "interrupted"));
    });
}

#[test]
fn an_interrupt_spares_what_an_older_job_starts_meanwhile() {
    let (_gateway, session) = one_session();
    session.sh(&format!("({AWAIT_GATE}; sleep 1000; true) &"));
    let mut stream = session.stream(json!({"code": "echo started; sleep 1001"}));
    stream.until_output("started");
    open_gate(&session);
    let younger_child = await_process(&session, "sleep 1000");
    interrupt(&session, &stream.run_id(), json!({})).expect(200);
    stream.finish();
    session.sh("true");
    assert!(process::is_alive(younger_child));
}

#[test]
fn an_interrupt_may_name_a_signal_that_the_run_handles() {
    let (_gateway, session) = one_session();
    for signal in [json!("SIGINT"), json!("INT"), json!(2)] {
        let code = "exec perl -e '$| = 1; $SIG{INT} = sub { print \"caught\\n\"; exit 5 }; print \"ready\\n\"; sleep 1 while 1'";
        let mut stream = session.stream(json!({"code": code}));
        stream.until_output("ready");
        interrupt(&session, &stream.run_id(), json!({"signal": signal})).expect(200);
        let run = stream.finish();
        assert_eq!((run.exit_code, &*run.stdout), (5, "ready\ncaught\n"));
    }
}

#[test]
fn sigint_stops_a_script_as_ctrl_c_would() {
    let (_gateway, session) = one_session();
    session.sh("kept=yes");
    let mut stream = session.stream(json!({"code": "sleep 1000; echo after"}));
    await_process(&session, "sleep 1000");
    interrupt(&session, &stream.run_id(), json!({"signal": "SIGINT"})).expect(200);
    let run = stream.finish();
    assert_eq!((run.ending(), &*run.stdout), ((130, "interrupted"), ""));
    assert_eq!(session.sh("echo $kept"), "yes\n");
}

#[test]
fn interrupting_a_finished_run_or_with_a_bad_signal_harms_nothing() {
    let (_gateway, session) = one_session();
    let finished = session.run("true").id;
    let mut stream = session.stream(json!({"code": format!("echo started; {AWAIT_GATE}")}));
    stream.until_output("started");
    interrupt(&session, &finished, json!({})).expect(200);
    for signal in [json!("SIGNOPE"), json!(0), json!(-9), json!(1000)] {
        let reply = interrupt(&session, &stream.run_id(), json!({"signal": signal}));
        reply.expect_error_naming(400, "INVALID_REQUEST_BODY", "signal");
    }
    open_gate(&session);
    stream.finish().success();
    assert_has(&session.run_status(&finished), json!({"exit_code": 0, "reason": "exited"}));
}

#[test]
fn a_server_outlives_its_run_never_blocks_and_reaches_no_later_run() {
    for ending in ["true", "exit 0"] {
        let (_gateway, session) = one_session();
        let server =
            format!("({AWAIT_GATE}; seq 200000 && seq 200000 >&2 && touch /tmp/served; sleep 1000) &");
        assert_eq!(session.sh(&format!("{server} printf launched; {ending}")), "launched");
        let later = session.run("touch /tmp/gate; until [ -e /tmp/served ]; do sleep 0.01; done; echo mine");
        assert_eq!((&*later.stdout, &*later.stderr), ("mine\n", ""));
        await_process(&session, "sleep 1000");
    }
}

#[test]
fn a_run_ends_although_its_job_writes_without_pause() {
    let (_gateway, session) = one_session();
    assert_eq!(session.run("yes & job=$!").exit_code, 0);
    assert_eq!(session.sh("echo mine; kill $job"), "mine\n");
}

#[test]
fn orphans_are_reaped() {
    let (_gateway, session) = one_session();
    session.sh("for n in {1..20}; do (true &); done");
    eventually("no zombie is left", || {
        !session.sh("cat /proc/[0-9]*/stat 2>/dev/null; true").contains(") Z ")
    });
}

#[test]
fn many_runs_leave_no_descriptors_behind() {
    let (_gateway, session) = one_session();
    let descriptors = || host::entries(format!("/proc/{}/fd", session.supervisor_pid())).len();
    let round = || {
        for code in ["true", "exit 1", "sleep 0.01 &", "kill -9 $$"] {
            session.run_with(json!({"code": code, "stdin": "input"}));
        }
    };
    round();
    let before = descriptors();
    (0..25).for_each(|_| round());
    eventually("the descriptors are closed", || descriptors() <= before + 4);
}
