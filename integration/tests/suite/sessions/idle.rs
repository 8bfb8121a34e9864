//! The idle timer. A neighbour that expires is the clock: it shows that the timeout has gone by.

use std::time::Instant;

use isoexec_integration::{API, Gateway, Session, eventually, json, short_timeout};

use crate::fixtures::{AWAIT_GATE, await_nothing_left, open_gate, without_spares};

fn expiring(gateway: &Gateway) -> Session {
    gateway.session_with(json!({"idle_timeout_seconds": short_timeout()}))
}

fn await_expiry(session: &Session) {
    eventually("the session expires", || session.get("").status == 404);
}

#[test]
fn an_idle_session_is_deleted_in_spite_of_file_calls_and_leftover_processes() {
    let gateway = without_spares().start();
    let session = expiring(&gateway);
    session.sh("touch file; sleep 1000 &");
    eventually("the session expires", || session.download("file").status == 404);
    await_expiry(&session);
    await_nothing_left(&gateway);
}

#[test]
fn the_timer_rests_while_anything_runs_and_zero_means_never() {
    let gateway = Gateway::start();
    let timeless = gateway.session_with(json!({"idle_timeout_seconds": 0}));
    let foreground = expiring(&gateway);
    let stream = foreground.stream(json!({"code": AWAIT_GATE}));
    let background = expiring(&gateway);
    background.background(json!({"code": AWAIT_GATE}));

    await_expiry(&expiring(&gateway));
    for session in [&foreground, &background] {
        assert_eq!(session.state()["status"], "active");
        open_gate(session);
    }
    stream.finish().success();
    await_expiry(&foreground);
    await_expiry(&background);
    assert_eq!(timeless.state()["status"], "active");
}

#[test]
fn a_run_resets_the_timer() {
    let gateway = Gateway::start();
    let session = gateway.session_with(json!({"idle_timeout_seconds": 1000}));
    let remaining = || session.state()["idle_remaining_seconds"].as_u64().unwrap();
    eventually("the timer counts down", || remaining() <= 997);
    let ran = Instant::now();
    session.sh("true");
    let left = remaining();
    assert!((999 - ran.elapsed().as_secs()..=1000).contains(&left), "{left}");
}

#[test]
fn a_session_that_needs_keepalives_lives_on_them_and_on_no_run() {
    let gateway = Gateway::start();
    let session =
        gateway.session_with(json!({"idle_timeout_seconds": 2 * short_timeout(), "keepalive": true}));
    session.background(json!({"code": "sleep 1000"}));
    for _ in 0..3 {
        let clock = expiring(&gateway);
        eventually("a neighbour expires", || {
            session.post("/keepalive", json!({})).expect(200);
            clock.get("").status == 404
        });
    }
    assert_eq!(session.state()["keepalive"], true);
    await_expiry(&session);

    let timeless = json!({"workspace": {"path": gateway.workspace()}, "keepalive": true});
    gateway.at(API).post("/session", timeless).expect_error_naming(400, "INVALID_REQUEST_BODY", "keepalive");
}
