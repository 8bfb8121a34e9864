//! What a run does to the jobs of earlier runs, and what it waits for of its own.

use isoexec_integration::{json, process};

use crate::fixtures::{await_exit, await_process, one_session};

#[test]
fn a_signal_to_the_process_group_spares_earlier_runs_jobs() {
    for code in [
        "bash -c \"trap 'kill 0' EXIT\"",
        "(kill 0)",
        "env kill 0",
        "trap 'kill 0' EXIT",
        "f() { kill -s KILL 0; }; f",
        ": $(kill -- -$$)",
    ] {
        let (_gateway, session) = one_session();
        session.sh("kept=yes; sleep 1000 &");
        let older = await_process(&session, "sleep 1000");
        session.run(code);
        assert_eq!(session.sh("echo $kept"), "yes\n", "{code}");
        assert!(process::is_alive(older), "{code}");
    }
}

#[test]
fn a_signal_to_the_process_group_reaches_the_runs_own_jobs() {
    for earlier in ["true", "sleep 1000 &"] {
        let (_gateway, session) = one_session();
        session.sh(earlier);
        let code = "mkfifo /tmp/go; sleep 1001 & trap 'kill 0' EXIT; read </tmp/go";
        let stream = session.stream(json!({"code": code}));
        let own = await_process(&session, "sleep 1001");
        session.background(json!({"code": "echo >/tmp/go"}));
        stream.finish();
        await_exit(&[own]);
    }
}

#[test]
fn output_through_a_filter_is_the_runs_wherever_the_filter_is_written() {
    let (_gateway, session) = one_session();
    for (file, code) in
        [("exec > >(sort)", ". /tmp/filter; echo last"), ("env echo last > >(sort)", ". /tmp/filter")]
    {
        session.upload("/tmp/filter", file).expect(200);
        assert_eq!(session.sh(code), "last\n", "{file}");
    }
}
