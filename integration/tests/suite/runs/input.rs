//! A run's code and standard input.

use isoexec_integration::{Reply, Session, eventually, json};

use crate::fixtures::{AWAIT_GATE, interrupt, one_session, open_gate};

fn feed(session: &Session, run_id: &str, query: &str, bytes: &[u8]) -> Reply {
    session.request("POST", &format!("/runs/{run_id}/stdin{query}")).body(bytes).send()
}

#[test]
fn stdin_reaches_its_run_and_no_other() {
    let (_gateway, session) = one_session();
    let stdin = "first\nit's $(not code)\r\n\0é";
    assert_eq!(session.run_with(json!({"code": "cat", "stdin": stdin})).success(), stdin);
    assert_eq!(
        session.run_with(json!({"code": "read -r line; echo $line", "stdin": stdin})).success(),
        "first\n"
    );
    assert_eq!(
        session.run_with(json!({"code": "cat /dev/stdin", "stdin": "reopened"})).success(),
        "reopened"
    );
    assert_eq!(session.sh("cat; readlink /proc/self/fd/0"), "/dev/null\n");
}

#[test]
fn the_largest_stdin_may_be_read_or_ignored() {
    let (_gateway, session) = one_session();
    let stdin = "x".repeat(8 << 20);
    assert!(session.run_with(json!({"code": "cat", "stdin": stdin})).success() == stdin);
    assert_eq!(session.run_with(json!({"code": "echo ignored", "stdin": stdin})).success(), "ignored\n");
}

#[test]
fn a_script_of_megabytes_runs() {
    let (_gateway, session) = one_session();
    let code = format!("wc -c <<'END'\n{}END", "a line of text.\n".repeat(1 << 18));
    assert_eq!(session.sh(&code), format!("{}\n", 16 << 18));
}

#[test]
fn a_repl_is_driven_through_open_stdin() {
    let (_gateway, session) = one_session();
    let repl =
        session.background(json!({"code": "/usr/bin/python3 -qui", "stdin": "x = 6\n", "stdin_open": true}));
    for (line, answer) in [("x * 7\n", "42\n"), ("x * 111\n", "666\n")] {
        feed(&session, &repl, "", line.as_bytes()).expect(200);
        eventually("the REPL answers", || session.logs(&repl).contains(answer));
    }
    assert_eq!(session.run_status(&repl)["running"], true);
    feed(&session, &repl, "?close=true", b"").expect(200);
    assert_eq!(session.wait_for(&repl)["exit_code"], 0);
}

#[test]
fn open_stdin_takes_any_bytes_in_order() {
    let (_gateway, session) = one_session();
    let run = session.background(json!({"code": "cat > copy", "stdin_open": true}));
    let bytes: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    feed(&session, &run, "", &bytes).expect(200);
    feed(&session, &run, "?close=true", b"end").expect(200);
    session.wait_for(&run);
    assert!(session.download("copy").expect(200).bytes == [&bytes[..], b"end"].concat());
}

#[test]
fn stdin_that_is_not_open_is_a_conflict() {
    let (_gateway, session) = one_session();
    let never_open = session.background(json!({"code": "sleep 1000"}));
    let closed = session.background(json!({"code": "sleep 1000", "stdin_open": true}));
    feed(&session, &closed, "?close=true", b"").expect(200);
    let finished = session.background(json!({"code": "true", "stdin_open": true}));
    session.wait_for(&finished);
    for run in [never_open, closed, finished] {
        feed(&session, &run, "", b"late").expect_error(409, "CONFLICT");
    }
}

#[test]
fn base64_carries_any_bytes_to_any_run() {
    let (_gateway, session) = one_session();
    for fresh in [false, true] {
        let body = json!({"code": "cat", "stdin_base64": "AP+A\r\nDQo=\n", "output": "raw", "fresh": fresh});
        assert_eq!(session.run_with(body).bytes("stdout"), b"\0\xff\x80\r\n");
    }
}

#[test]
fn open_stdin_streams_through_a_run_of_either_kind() {
    let (_gateway, session) = one_session();
    let bytes: Vec<u8> = (0..=250).cycle().take(9 << 20).collect();
    for fresh in [false, true] {
        let body =
            json!({"code": "cat", "stdin": "first", "stdin_open": true, "output": "raw", "fresh": fresh});
        let mut stream = session.stream(body);
        let id = stream.run_id();
        let run = std::thread::scope(|scope| {
            scope.spawn(|| feed(&session, &id, "?close=true", &bytes).expect(200));
            stream.finish()
        });
        assert!(run.bytes("stdout") == [b"first", &bytes[..]].concat());
    }
    assert_eq!(session.sh("cat; readlink /proc/self/fd/0"), "/dev/null\n");
}

#[test]
fn a_queued_run_takes_input_and_can_open_it_again_after_its_end() {
    let (_gateway, session) = one_session();
    let _ahead = session.stream(json!({"code": AWAIT_GATE}));
    let mut stream = session.stream(json!({"code": "cat /dev/stdin; cat /dev/stdin", "stdin_open": true}));
    let id = stream.run_id();
    feed(&session, &id, "", b"one ").expect(200);
    feed(&session, &id, "?close=true", b"two").expect(200);
    assert_eq!(session.run_status(&id)["state"], "queued");
    open_gate(&session);
    assert_eq!(stream.finish().success(), "one two");
}

#[test]
fn a_write_waits_for_a_run_that_does_not_read_until_that_ends() {
    let (_gateway, session) = one_session();
    for fresh in [false, true] {
        let code = "head -c 1; echo; sleep 1000";
        let mut stream = session.stream(json!({"code": code, "stdin_open": true, "fresh": fresh}));
        let id = stream.run_id();
        std::thread::scope(|scope| {
            let write = scope.spawn(|| feed(&session, &id, "", &vec![b'x'; 2 << 20]));
            stream.until_output("x");
            assert!(!write.is_finished());
            interrupt(&session, &id, json!({})).expect(200);
            write.join().unwrap().expect_error(409, "CONFLICT");
        });
    }
}
