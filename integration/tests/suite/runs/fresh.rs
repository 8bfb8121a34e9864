//! Fresh runs: a new process from the session's plan, as `docker exec` gives.

use std::process::{Command, Stdio};

use isoexec_integration::{Gateway, Session, json, merged, new_id};

use crate::fixtures::{AWAIT_GATE, assert_has, await_exit, await_process, interrupt, one_session, open_gate};
use crate::trees::Calls;

fn fresh(session: &Session, code: &str) -> isoexec_integration::Run {
    session.run_with(json!({"code": code, "fresh": true}))
}

#[test]
fn code_does_what_it_does_under_bash_c() {
    let (_gateway, session) = one_session();
    let cases = [
        "echo out; echo error >&2; printf end; exit 3",
        "echo $0 $# $LINENO\necho $LINENO",
        "#!/bin/false\necho after a comment",
        "set -e; trap 'echo bye $?' EXIT; false; echo never",
        "trap 'echo failed' ERR; false",
        "set -x; echo traced",
        "alias say=echo\nsay aliased 2>/dev/null",
        "return 2>/dev/null; echo $?",
        "cat; cat <<END\nhere\nEND",
        "echo a >/dev/stdout; echo b >/dev/stderr",
        "exec sh -c 'exit 7'",
        "declare -F; trap -p; shopt -p; compgen -v __isoexec",
        "[[ ${BASH_SOURCE[0]} == $0 ]]",
    ];
    for code in cases {
        // Whoever started the tests may ignore signals, as `nohup` does, and `trap -p` would list those.
        let mut bash = Command::new("env");
        let plain = bash
            .args(["--default-signal", "bash", "-c", code])
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let run = fresh(&session, code);
        let expected = (plain.status.code().map(i64::from), plain.stdout, plain.stderr);
        assert_eq!(
            (Some(run.exit_code), run.bytes("stdout"), run.bytes("stderr")),
            expected,
            "{code}: {run:?}"
        );
    }
    assert_eq!(fresh(&session, "ls /proc/self/fd").success(), "0\n1\n2\n3\n");
    let long = format!("wc -c <<'END'\n{}END", "a line of text.\n".repeat(1 << 16));
    assert_eq!(fresh(&session, &long).success(), format!("{}\n", 16 << 16));
    assert_eq!(session.sh("ls -A /dev /dev/shell | grep -c -- -; :"), "0\n");
}

#[test]
fn it_neither_sees_nor_changes_the_shells_state() {
    let (_gateway, session) = one_session();
    let describe = "pwd; umask; ulimit -n; echo ${PLAIN-none} ${EXPORTED-none} $PATH; type -t pytest ll; :";
    let pristine = fresh(&session, describe).success();
    assert_eq!(session.sh(describe), pristine);
    let change = |n| {
        format!(
            "mkdir d{n}; cd d{n}; umask 07{n}; ulimit -n 9{n}; PLAIN={n}; export EXPORTED={n} PATH=$PATH:{n}
                 pytest() {{ :; }}; alias ll=ls"
        )
    };
    session.sh(&change(1));
    let changed = session.sh(describe);
    assert_eq!(fresh(&session, describe).success(), pristine);
    fresh(&session, &change(2)).success();
    assert_eq!((session.sh(describe), fresh(&session, describe).success()), (changed, pristine));

    let settings =
        json!({"code": "echo ${PWD##*/} $GIVEN", "fresh": true, "cwd": "d2", "envs": {"GIVEN": "it's"}});
    assert_eq!(session.run_with(settings).success(), "d2 it's\n");
    let confinement = "grep -E '^(Uid|Gid|Groups|Cap...|NoNewPrivs|Seccomp|Sig(Ign|Blk)):' /proc/self/status
                       cat /proc/self/{cgroup,oom_score_adj}";
    assert_eq!(fresh(&session, confinement).success(), session.sh(confinement));
}

#[test]
fn it_overlaps_other_runs_and_ends_alone() {
    let (_gateway, session) = one_session();
    let waiting = [false, true].map(|fresh| {
        let mut stream = session.stream(json!({"code": format!("echo up; {AWAIT_GATE}"), "fresh": fresh}));
        stream.until_output("up");
        stream
    });
    assert_eq!(fresh(&session, "sleep 1000 & echo left").success(), "left\n");
    let left = await_process(&session, "sleep 1000");

    let endless = json!({"code": "setsid sleep 1001 & sleep 1002", "fresh": true});
    let start = || (session.stream(endless.clone()), await_process(&session, "sleep 1001"));
    let (mut stream, child) = start();
    interrupt(&session, &stream.run_id(), json!({})).expect(200);
    assert_eq!(stream.finish().ending(), (137, "interrupted"));
    await_exit(&[child]);
    let (stream, child) = start();
    drop(stream);
    await_exit(&[child]);
    let timed = session.run_with(merged(endless.clone(), json!({"timeout_seconds": 0.05})));
    assert_eq!(timed.ending(), (137, "timeout"));

    open_gate(&session);
    assert_eq!(waiting.map(|stream| stream.finish().success()), ["up\n", "up\n"]);
    assert_eq!(await_process(&session, "sleep 1000"), left);
}

#[test]
fn it_can_be_durable_merged_or_in_the_background() {
    let (_gateway, session) = one_session();
    let code = format!("echo once >> count; echo up; {AWAIT_GATE}; cat count >&2");
    let body = json!({"code": code, "fresh": true, "run_id": new_id(), "merge_stderr": true});
    session.stream(body.clone()).until_output("up");
    open_gate(&session);
    for _ in 0..2 {
        let run = session.run_with(body.clone());
        assert!(run.completion["usage"]["peak_memory_bytes"].as_u64() > Some(0), "{}", run.completion);
        assert_eq!(run.success(), "up\nonce\n");
    }
    session.sh("KEPT=yes");
    let job =
        session.background(json!({"code": "echo ${KEPT-unseen}; echo error >&2; exit 4", "fresh": true}));
    assert_has(&session.wait_for(&job), json!({"exit_code": 4, "background": true}));
    assert_eq!(session.logs(&job), "unseen\nerror\n");
}

#[test]
fn a_checkpoint_passes_it_and_a_rollback_or_commit_ends_it() {
    let (_gateway, session) = one_session();
    let writer = |last: &str| {
        let code = format!("exec 3>file; echo before >&3; echo up; {last}");
        let mut stream = session.stream(json!({"code": code, "fresh": true}));
        stream.until_output("up");
        stream
    };
    let stream = writer(&format!("{AWAIT_GATE}; echo after >&3"));
    let checkpoint = session.checkpoint();
    session.get("/diff").expect(200);
    open_gate(&session);
    stream.finish().success();
    assert_eq!(session.sh("cat file"), "before\nafter\n");

    let stream = writer("echo other >&3; sleep 1000");
    session.rollback(Some(&checkpoint));
    assert_eq!(stream.finish().ending(), (137, "interrupted"));
    assert_eq!(fresh(&session, "cat file").success(), "before\n");

    let stream = writer("sleep 1000");
    session.commit(json!({"reset_upper_after": true}));
    assert_eq!(stream.finish().ending(), (137, "interrupted"));
    assert_eq!(crate::fixtures::read(session.workspace().join("file")), "before\n");

    let stream = writer("sleep 1000");
    session.end();
    assert_eq!(stream.finish().ending(), (137, "session_ended"));
}

#[test]
fn it_is_told_of_another_sessions_commit() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let rival = gateway.session_over(&session.workspace(), json!({}));
    let mut stream = session.stream(json!({"argv": ["sh", "-c", "echo up; cat"], "stdin_open": true}));
    stream.until_output("up");
    rival.sh("touch theirs");
    rival.post("/commit", json!({})).expect(200);
    session.request("POST", &format!("/runs/{}/stdin?close=true", stream.run_id())).send().expect(200);
    let completion = stream.finish().completion;
    assert!(completion["warnings"].to_string().contains("another session committed"), "{completion}");
    assert_eq!(fresh(&session, "ls").success(), "");
}

#[test]
fn only_so_many_run_at_once() {
    let (_gateway, session) = one_session();
    let body = json!({"argv": ["sleep", "1000"]});
    let mut streams: Vec<_> = (0..64).map(|_| session.stream(body.clone())).collect();
    let refused = session.post("/run", body);
    assert!(refused.status == 429 && refused.text().contains("64 fresh runs"), "{}", refused.text());
    assert_eq!(session.sh("echo served"), "served\n");
    interrupt(&session, &streams[0].run_id(), json!({})).expect(200);
    assert_eq!(fresh(&session, "echo served").success(), "served\n");
}

#[test]
fn a_timeout_may_be_any_fraction() {
    let gateway = Gateway::start();
    let session = gateway.session();
    for (seconds, fresh) in [(0.0001, false), (0.0001, true), (1e-12, false), (1e-12, true), (0.1, false)] {
        let run = session.run_with(json!({"code": "sleep 1000", "timeout_seconds": seconds, "fresh": fresh}));
        assert_eq!(run.ending(), (137, "timeout"), "{seconds}");
    }
    assert_eq!(session.run_with(json!({"code": "echo ran", "timeout_seconds": 600.5})).success(), "ran\n");
}
