//! `max_output_bytes`, and waiting for a log.

use isoexec_integration::{Value, json, merged};

use crate::fixtures::{AWAIT_GATE, assert_has, one_session, open_gate};

#[test]
fn output_past_the_limit_is_dropped_and_the_run_goes_on() {
    let (_gateway, session) = one_session();
    for fresh in [false, true] {
        let run =
            |code: &str, fields| session.run_with(merged(json!({"code": code, "fresh": fresh}), fields));
        let flood = run(
            "yes | head -c 5000000; yes | head -c 5000000 >&2; exit 3",
            json!({"max_output_bytes": 1000}),
        );
        assert_eq!((flood.ending(), flood.stdout.len() + flood.stderr.len()), ((3, "exited"), 1000));
        assert_eq!(flood.completion["truncated"], true);
        assert_eq!(session.run_status(&flood.id)["truncated"], true);

        let cases: [(_, _, &[u8], _); 5] = [
            (0, "text", b"", json!(true)),
            (3, "text", b"a", json!(true)),
            (3, "raw", b"a\xe2\x82", json!(true)),
            (4, "text", "a€".as_bytes(), json!(true)),
            (5, "text", "a€b".as_bytes(), Value::Null),
        ];
        for (most, output, kept, truncated) in cases {
            let run = run("printf a€b", json!({"max_output_bytes": most, "output": output}));
            assert_eq!(
                (&run.bytes("stdout")[..], &run.completion["truncated"]),
                (kept, &truncated),
                "{most}"
            );
        }
    }
    let job = session.background(json!({"code": "printf a€b; seq 100000; exit 3", "max_output_bytes": 3}));
    assert_has(&session.wait_for(&job), json!({"exit_code": 3, "truncated": true, "log_truncated": false}));
    assert_eq!(session.logs(&job), "a");
}

#[test]
fn a_read_of_the_log_waits_for_more_or_for_the_end() {
    let (_gateway, session) = one_session();
    let job =
        session.background(json!({"code": format!("{AWAIT_GATE}; echo late; cat"), "stdin_open": true}));
    let logs = format!("/runs/{job}/logs");
    assert_eq!(session.get(&format!("{logs}?wait=0.05")).expect(200).text(), "");
    std::thread::scope(|scope| {
        let [first, last] = [0, 5].map(|cursor| {
            let request = session.request("GET", &format!("{logs}?wait=600&cursor={cursor}"));
            scope.spawn(|| request.send().expect(200).text())
        });
        open_gate(&session);
        assert_eq!(first.join().unwrap(), "late\n");
        assert!(!last.is_finished());
        session.request("POST", &format!("/runs/{job}/stdin?close=true")).send().expect(200);
        assert_eq!(last.join().unwrap(), "");
    });
    assert_eq!(session.run_status(&job)["running"], false);
    for wait in ["-1", "601", "NaN", "inf", "soon"] {
        session.get(&format!("{logs}?wait={wait}")).expect_error_naming(400, "INVALID_REQUEST_BODY", "wait");
    }
}
