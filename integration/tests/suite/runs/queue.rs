//! Foreground runs take turns, and their records are listed.

use isoexec_integration::{EventStream, Session, Value, eventually, json, new_id, short_timeout, text};

use crate::fixtures::{AWAIT_GATE, assert_has, interrupt, one_session, open_gate};

/// Posts a run and waits until the session has taken it.
fn enqueue(session: &Session, body: Value) -> (String, EventStream) {
    let mut stream = session.stream(body);
    (stream.run_id(), stream)
}

fn listed(session: &Session, field: &str) -> Vec<String> {
    let runs = session.get("/runs").expect(200).json();
    runs["runs"].as_array().unwrap().iter().map(|run| text(&run[field]).into()).collect()
}

#[test]
fn runs_queue_in_order_and_are_listed_oldest_first() {
    let (_gateway, session) = one_session();
    let first = enqueue(&session, json!({"code": AWAIT_GATE}));
    let queued = (1..=3).map(|n| enqueue(&session, json!({"code": format!("order+={n}")})));
    let (ids, streams): (Vec<_>, Vec<_>) = [first].into_iter().chain(queued).unzip();
    assert_eq!(listed(&session, "run_id"), ids);
    assert_eq!(listed(&session, "state"), ["running", "queued", "queued", "queued"]);
    assert_has(
        &session.run_status(&ids[1]),
        json!({"running": true, "background": false, "exit_code": null}),
    );

    open_gate(&session);
    streams.into_iter().for_each(|stream| drop(stream.finish().success()));
    assert_eq!(listed(&session, "state"), ["finished"; 4]);
    assert_eq!(session.sh("echo $order"), "123\n");
}

#[test]
fn a_run_keeps_its_place_in_the_list_when_it_starts() {
    let (_gateway, session) = one_session();
    let runs = [AWAIT_GATE, "sleep 1000", "true"].map(|code| enqueue(&session, json!({"code": code})));
    open_gate(&session);
    eventually("the second starts", || session.run_status(&runs[1].0)["state"] == "running");
    assert_eq!(listed(&session, "state"), ["finished", "running", "queued"]);
}

#[test]
fn a_timeout_starts_with_its_run() {
    let (_gateway, session) = one_session();
    let _slow = enqueue(&session, json!({"code": "sleep 1000", "timeout_seconds": short_timeout() + 1}));
    assert_eq!(
        session
            .run_with(json!({"code": "sleep 0.1; echo ran", "timeout_seconds": short_timeout()}))
            .success(),
        "ran\n"
    );
}

#[test]
fn a_queued_run_is_dropped_by_an_interrupt_or_with_its_connection() {
    let (_gateway, session) = one_session();
    let (_, running) = enqueue(&session, json!({"code": AWAIT_GATE}));
    let (interrupted, stream) = enqueue(&session, json!({"code": "touch interrupted"}));
    interrupt(&session, &interrupted, json!({"signal": "SIGTERM"})).expect(200);
    assert_eq!(stream.finish().reason, "interrupted");
    let (abandoned, stream) = enqueue(&session, json!({"code": "touch abandoned"}));
    drop(stream);
    session.wait_for(&abandoned);

    open_gate(&session);
    running.finish().success();
    assert_eq!(session.sh("ls"), "");
}

#[test]
fn the_queue_has_a_limit() {
    let (_gateway, session) = one_session();
    let _running = enqueue(&session, json!({"code": AWAIT_GATE}));
    // Durable, so that each holds its place without a connection.
    for _ in 0..256 {
        enqueue(&session, json!({"code": "((++count))", "run_id": new_id()}));
    }
    session.post("/run", json!({"code": "true"})).expect_error_naming(429, "TOO_MANY", "256");
    open_gate(&session);
    eventually("the queue drains", || listed(&session, "state").iter().all(|state| state == "finished"));
    assert_eq!(session.sh("echo $count"), "256\n");
}

#[test]
fn only_the_last_hundred_ordinary_runs_are_remembered() {
    let (_gateway, session) = one_session();
    let durable = session.run_with(json!({"code": "true", "run_id": new_id()})).id;
    let ordinary: Vec<_> = (0..110).map(|_| session.run("true").id).collect();
    assert_eq!(listed(&session, "run_id"), [&[durable], &ordinary[10..]].concat());
    session.get(&format!("/runs/{}", ordinary[0])).expect(404);
}

#[test]
fn an_unknown_run_is_404_on_every_route() {
    let (gateway, session) = one_session();
    let neighbours = gateway.session().background(json!({"code": "true"}));
    for id in [new_id(), "not-a-uuid".into(), neighbours] {
        for (method, route) in
            [("GET", ""), ("GET", "/logs"), ("GET", "/events"), ("POST", "/interrupt"), ("POST", "/stdin")]
        {
            session
                .request(method, &format!("/runs/{id}{route}"))
                .send()
                .expect_error(404, "SESSION_NOT_FOUND");
        }
    }
}
