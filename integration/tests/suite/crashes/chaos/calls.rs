//! Calls that outlast a restart of the gateway.

use isoexec_integration::{Reply, Request, Run, Session, Value, eventually_some, json, new_id};

/// Repeats a request until some gateway answers it.
#[track_caller]
pub fn answer(request: impl Fn() -> Request) -> Reply {
    eventually_some("a gateway answers", || request().try_send().ok())
}

pub fn state(session: &Session) -> Value {
    answer(|| session.request("GET", "")).expect(200).json()
}

pub fn purge(session: &Session) {
    // 404 follows a first attempt whose reply was lost.
    let reply = answer(|| session.request("DELETE", "?purge=true"));
    assert!(matches!(reply.status, 200 | 404), "{reply:?}");
}

/// A durable run, posted again until its end is seen.
pub fn durable_run(session: &Session, code: &str) -> Result<Run, String> {
    let body = json!({"code": code, "run_id": new_id()});
    let run = eventually_some("the run ends", || {
        match session.request("POST", "/run").json(&body).try_events().ok()? {
            Ok(stream) => stream.try_finish().ok().map(Ok),
            Err(refusal) => Some(Err(format!("{refusal:?}"))),
        }
    })?;
    if run.ending() == (0, "exited") { Ok(run) } else { Err(format!("{run:?}")) }
}
