//! Runs with an id of the caller's.

use std::thread;

use isoexec_integration::{Event, Run, Session, json, merged, new_id};

use crate::fixtures::{AWAIT_GATE, interrupt, one_session, open_gate};

fn replay(session: &Session, run_id: &str, after: Option<u64>) -> Run {
    let request = session.request("GET", &format!("/runs/{run_id}/events"));
    after
        .iter()
        .fold(request, |request, id| request.header("Last-Event-ID", &id.to_string()))
        .events()
        .finish()
}

/// The events that can be replayed, less their timestamps, which say when they were sent.
fn numbered(run: &Run) -> Vec<Event> {
    let mut events: Vec<_> = run.events.iter().filter(|event| event.id.is_some()).cloned().collect();
    events.iter_mut().for_each(|event| event.data["timestamp"] = json!(null));
    events
}

#[test]
fn a_durable_run_survives_its_connection_and_resumes_after_the_last_event() {
    let (_gateway, session) = one_session();
    let id = new_id();
    let body =
        json!({"code": format!("echo ran >> count; echo one; {AWAIT_GATE}; echo two; exit 3"), "run_id": id});
    let mut stream = session.stream(body.clone());
    assert_eq!(stream.run_id(), id);
    let last_seen = stream.until_output("one").id;
    drop(stream);

    let retry =
        session.request("POST", "/run").json(&body).header("Last-Event-ID", &last_seen.unwrap().to_string());
    let (resumed, from_the_start) = (retry.events(), session.stream(body));
    open_gate(&session);
    let resumed = resumed.finish();
    assert_eq!((resumed.ending(), &*resumed.stdout), ((3, "exited"), "two\n"));
    assert_eq!(from_the_start.finish().stdout, "one\ntwo\n");
    assert_eq!(numbered(&replay(&session, &id, last_seen)), numbered(&resumed));
    assert_eq!(session.sh("cat count"), "ran\n");
}

#[test]
fn a_replay_from_any_event_gives_the_same_events() {
    let (_gateway, session) = one_session();
    let run = session
        .run_with(json!({"code": "seq 30000; echo problem >&2; printf end; false", "run_id": new_id()}));
    let events = numbered(&run);
    assert_eq!(numbered(&replay(&session, &run.id, None)), events);
    for (index, event) in events[..events.len() - 1].iter().enumerate() {
        assert_eq!(numbered(&replay(&session, &run.id, event.id)), events[index + 1..]);
    }
    let malformed =
        session.request("GET", &format!("/runs/{}/events", run.id)).header("Last-Event-ID", "soon");
    malformed.send().expect_error_naming(400, "INVALID_REQUEST_BODY", "Last-Event-ID");
}

#[test]
fn racing_retries_run_once() {
    let (_gateway, session) = one_session();
    let body =
        json!({"code": "echo $((++count))", "run_id": new_id(), "envs": {"A": "1", "B": "2", "C": "3"}});
    let retry = || assert_eq!(session.run_with(body.clone()).success(), "1\n");
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(retry))));
    retry();
    assert_eq!(session.sh("echo $count"), "1\n");
}

#[test]
fn the_same_id_with_another_request_is_a_conflict() {
    let (gateway, session) = one_session();
    let body = json!({"code": "true", "run_id": new_id()});
    session.run_with(body.clone()).success();
    for change in [
        json!({"code": "false"}),
        json!({"envs": {"A": "1"}}),
        json!({"stdin": "x"}),
        json!({"background": true}),
    ] {
        session.post("/run", merged(body.clone(), change)).expect_error(409, "CONFLICT");
    }
    assert_eq!(gateway.session().run_with(merged(body, json!({"code": "echo own"}))).success(), "own\n");
}

#[test]
fn a_background_retry_starts_nothing_new() {
    let (_gateway, session) = one_session();
    let id = new_id();
    for _ in 0..2 {
        assert_eq!(session.background(json!({"code": "echo ran >> count", "run_id": id})), id);
        session.wait_for(&id);
    }
    assert_eq!(session.sh("cat count"), "ran\n");
}

#[test]
fn a_detached_run_still_ends_by_timeout_or_interrupt() {
    let (_gateway, session) = one_session();
    let detach = |seconds: u32| {
        session.stream(json!({"code": "sleep 1000", "run_id": new_id(), "timeout_seconds": seconds})).run_id()
    };
    assert_eq!(session.wait_for(&detach(1))["reason"], "timeout");
    let endless = detach(0);
    interrupt(&session, &endless, json!({})).expect(200);
    assert_eq!(replay(&session, &endless, None).ending(), (137, "interrupted"));
}

#[test]
fn evicted_output_is_replayed_as_a_gap() {
    let (_gateway, session) = one_session();
    let code = format!("{AWAIT_GATE}; yes $(printf %01000d 0) | head -n 40000; echo last");
    let id = session.stream(json!({"code": code, "run_id": new_id()})).run_id();
    open_gate(&session);
    session.wait_for(&id);

    let run = replay(&session, &id, None);
    assert!(run.stdout.ends_with("0\nlast\n") && run.stdout.len() <= 32 << 20);
    let gap = run.events.iter().position(|event| event.kind == "gap").expect("a gap event");
    let bound = |name: &str| run.events[gap].data[name].as_u64().unwrap();
    assert!(bound("from") <= bound("to"));
    assert_eq!(run.events[gap + 1].id, Some(bound("to") + 1));
}

#[test]
fn a_second_reader_that_has_left_costs_the_first_no_output() {
    let (_gateway, session) = one_session();
    let code = format!("{AWAIT_GATE}; yes $(printf %0999d 0) | head -n 60000");
    let mut first = session.stream(json!({"code": code, "run_id": new_id()}));
    let route = format!("/runs/{}/events", first.run_id());
    assert_eq!(session.raw("GET", &route, &[], 0).status(), 200);
    open_gate(&session);
    assert_eq!(first.finish().success().len(), 60_000_000);
}
