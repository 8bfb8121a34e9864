//! Background runs and their logs.

use isoexec_integration::{Gateway, Reply, Session, eventually, json, process};

use crate::fixtures::{
    AWAIT_GATE, STRANGER, assert_has, await_exit, await_process, interrupt, one_session, open_gate,
};

const CURSOR: &str = "EXECD-ISOLATED-TAIL-CURSOR";

fn logs_from(session: &Session, run_id: &str, cursor: impl ToString) -> Reply {
    session.request("GET", &format!("/runs/{run_id}/logs")).query("cursor", cursor.to_string()).send()
}

fn number(reply: &Reply, header: &str) -> usize {
    reply.header(header).map_or(0, |value| value.parse().unwrap())
}

#[test]
fn a_background_run_has_a_status_and_a_log_with_a_cursor() {
    let (_gateway, session) = one_session();
    let code = format!(r"printf 'half'; {AWAIT_GATE}; echo ' error' >&2; printf '\xff'; exit 3");
    let started = session.post("/run", json!({"code": code, "background": true})).expect(202).json();
    let id = started["run_id"].as_str().unwrap();
    assert!(started["session_id"] == session.id && started["started_at"].is_string());
    eventually("the first output is logged", || session.logs(id) == "half");
    let running = json!({"state": "running", "running": true, "background": true, "exit_code": null, "finished_at": null});
    assert_has(&session.run_status(id), running);
    assert_eq!(session.sh("echo foreground"), "foreground\n");

    open_gate(&session);
    let status = session.wait_for(id);
    assert_has(
        &status,
        json!({"state": "finished", "exit_code": 3, "error": null, "reason": "exited", "log_truncated": false}),
    );
    assert!(status["finished_at"].is_string() && status["usage"]["wall_ms"].is_u64());
    let rest = logs_from(&session, id, 4).expect(200);
    assert_eq!((&rest.bytes[..], number(&rest, CURSOR)), (&b" error\n\xff"[..], 12));
    for end in [12, 1000] {
        assert!(logs_from(&session, id, end).expect(200).bytes.is_empty());
    }
    for bad in ["-1", "soon"] {
        logs_from(&session, id, bad).expect_error_naming(400, "INVALID_REQUEST_BODY", "cursor");
    }
}

#[test]
fn it_works_in_every_workspace_mode_and_for_any_uid() {
    let gateway = Gateway::start();
    for workspace in
        [json!({"mode": "rw"}), json!({"mode": "ro"}), json!({"persist": true}), json!({"persist": false})]
    {
        let session = gateway.session_with(json!({"workspace": workspace, "uid": STRANGER}));
        let run = session.background(json!({"code": "id -u > /dev/stdout; ls -A"}));
        assert_eq!(session.wait_for(&run)["exit_code"], 0);
        assert_eq!(session.logs(&run), format!("{STRANGER}\n"));
    }
}

#[test]
fn it_starts_from_the_sessions_state_and_changes_nothing_in_it() {
    let (_gateway, session) = one_session();
    session.sh("mkdir sub other; cd sub; value=session; show() { echo $value $GIVEN ${PWD##*/}; }");
    let cases = [
        (
            json!({"code": "show; cat; value=background; cd /", "envs": {"GIVEN": "given"}}),
            "session given sub\n",
        ),
        (json!({"code": "show; cat", "cwd": "other", "stdin": "input"}), "session other\ninput"),
    ];
    for (body, expected) in cases {
        let run = session.background(body);
        session.wait_for(&run);
        assert_eq!(session.logs(&run), expected);
    }
    session.run("kill -9 $$");
    assert_eq!(session.sh("show"), "session sub\n");
}

#[test]
fn it_neither_waits_for_the_queue_nor_times_out() {
    let (_gateway, session) = one_session();
    let mut busy = session.stream(json!({"code": format!("echo started; {AWAIT_GATE}")}));
    busy.until_output("started");
    let run = session.background(json!({"code": "sleep 1.5; touch /tmp/gate", "timeout_seconds": 1}));
    assert_eq!(session.wait_for(&run)["exit_code"], 0);
    busy.finish().success();
}

#[test]
fn an_interrupt_ends_one_background_run_whole() {
    let (_gateway, session) = one_session();
    let doomed = session.background(json!({"code": "(setsid sleep 1000 &); sleep 1001"}));
    let other = session.background(json!({"code": "sleep 1002"}));
    session.sh("sleep 1003 &");
    let [orphan, child, others, job] =
        [1000, 1001, 1002, 1003].map(|n| await_process(&session, &format!("sleep {n}")));

    interrupt(&session, &doomed, json!({})).expect(200);
    assert_has(&session.wait_for(&doomed), json!({"exit_code": 137, "reason": "interrupted"}));
    await_exit(&[orphan, child]);
    assert!(process::is_alive(others) && process::is_alive(job));
    interrupt(&session, &other, json!({"signal": "TERM"})).expect(200);
    assert_eq!(session.wait_for(&other)["exit_code"], 143);
}

#[test]
fn a_long_log_keeps_its_start_and_its_end_and_says_what_it_skipped() {
    let (_gateway, session) = one_session();
    let run = session.background(json!({"code": "echo start; head -c 50000000 /dev/zero; echo end"}));
    assert_has(&session.wait_for(&run), json!({"exit_code": 0, "log_truncated": true}));

    let (mut kept, mut skipped, mut cursor) = (Vec::new(), 0, 0);
    loop {
        let reply = logs_from(&session, &run, cursor).expect(200);
        if reply.bytes.is_empty() {
            break;
        }
        skipped += number(&reply, "EXECD-ISOLATED-LOG-SKIPPED");
        cursor = number(&reply, CURSOR);
        kept.extend(reply.bytes);
        assert_eq!(cursor, kept.len() + skipped);
    }
    assert_eq!(cursor, 50_000_010);
    assert!(
        kept.starts_with(b"start\n")
            && kept.ends_with(b"end\n")
            && (16 << 20..=32 << 20).contains(&kept.len())
    );
    assert!(session.changes().is_empty());
}

#[test]
fn live_background_runs_have_a_limit() {
    let (_gateway, session) = one_session();
    let runs: Vec<_> = (0..64).map(|_| session.background(json!({"code": "exec sleep 1000"}))).collect();
    session
        .post("/run", json!({"code": "true", "background": true}))
        .expect_error_naming(429, "TOO_MANY", "64");
    interrupt(&session, &runs[0], json!({})).expect(200);
    session.wait_for(&runs[0]);
    assert_eq!(session.wait_for(&session.background(json!({"code": "true"})))["exit_code"], 0);
}

#[test]
fn the_log_waits_for_output_that_goes_through_a_process() {
    let (_gateway, session) = one_session();
    // That wait is short, so on a busy machine a try may miss it.
    eventually("the end of the output is logged", || {
        let run = session.background(json!({"code": "exec > >(sleep 0.05; cat); echo last"}));
        session.wait_for(&run);
        session.logs(&run) == "last\n"
    });
}
