//! What tests of every kind share.

use std::path::Path;

use isoexec_integration::{
    Gateway, GatewayBuilder, Reply, Session, Value, eventually, eventually_some, host, json, merged, process,
    text,
};

/// A uid and gid with no entry in `/etc/passwd` or `/etc/group`.
pub const STRANGER: u32 = 54_321;

/// Shell text that waits for [`open_gate`].
pub const AWAIT_GATE: &str = "until [ -e /tmp/gate ]; do sleep 0.01; done";

pub fn open_gate(session: &Session) {
    session.upload("/tmp/gate", "").expect(200);
}

/// The fields of a session whose upper outlives it.
pub fn persisted() -> Value {
    json!({"workspace": {"persist": {"enabled": true}}})
}

/// The same with room for 2 MiB.
pub fn limited_to_2_mib() -> Value {
    merged(persisted(), json!({"workspace": {"persist": {"max_size_bytes": 2 << 20}}}))
}

/// A gateway whose only supervisors are those of the test's sessions.
pub fn without_spares() -> GatewayBuilder {
    Gateway::builder().args(["--spares", "0"])
}

/// A session and the gateway that must outlive it.
pub fn one_session() -> (Gateway, Session) {
    let gateway = without_spares().start();
    let session = gateway.session();
    (gateway, session)
}

/// A gateway with an empty `/media` of its own, laid out by `script`. Unlike the scratch directory, which may be
/// beneath a session's private `/tmp`, it is a part of the image that sessions see.
pub fn with_media(script: &str) -> GatewayBuilder {
    Gateway::builder().mounts(&format!("mount -t tmpfs -o mode=755 tmpfs /media; cd /media\n{script}"))
}

/// The create fields for running as `id`, which is given `workspace`.
pub fn owned_by(id: u32, workspace: &Path) -> Value {
    host::sh(workspace, &format!("chown -R {id}:{id} ."));
    json!({"uid": id, "gid": id})
}

/// Waits for a session's process with this command line, and gives its id outside the session.
#[track_caller]
pub fn await_process(session: &Session, command_line: &str) -> u32 {
    let supervisor = session.supervisor_pid();
    eventually_some(&format!("`{command_line}` starts"), || {
        process::descendants(supervisor).into_iter().find(|&pid| process::command_line(pid) == command_line)
    })
}

/// Waits until none of these processes runs.
#[track_caller]
pub fn await_exit(pids: &[u32]) {
    for &pid in pids {
        eventually(&format!("`{}` ends", process::command_line(pid)), || !process::is_alive(pid));
    }
}

/// The standard output of a subcommand that must succeed.
#[track_caller]
pub fn cli_output(gateway: &Gateway, args: &[&str]) -> String {
    host::output(gateway.command().args(args))
}

/// Waits until a session shows as dead, and returns its state.
#[track_caller]
pub fn await_death(session: &Session) -> Value {
    eventually_some("the session is dead", || Some(session.state()).filter(|state| state["status"] == "dead"))
}

/// Waits until no socket, layer or record is left.
#[track_caller]
pub fn await_no_state(gateway: &Gateway) {
    let upper_root = gateway.upper_root();
    for path in
        [gateway.runtime_dir().join("sessions"), upper_root.join("layers"), upper_root.join("records")]
    {
        eventually(&format!("{path:?} is empty"), || host::entries(gateway.reach(&path)).is_empty());
    }
}

/// Waits until a gateway without spares has no session, process or state.
#[track_caller]
pub fn await_nothing_left(gateway: &Gateway) {
    assert_eq!(gateway.get("/sessions").expect(200).json(), json!({"sessions": []}));
    eventually("no process is left", || {
        gateway.supervisors().is_empty() && process::has_nothing_running(gateway.pid())
    });
    await_no_state(gateway);
}

/// Asserts a 429 or 503 whose message names one of `causes`.
#[track_caller]
pub fn assert_shortage(reply: &Reply, causes: &[&str]) {
    let body = reply.json();
    let refusal = (reply.status, text(&body["code"]));
    assert!(matches!(refusal, (429, "TOO_MANY") | (503, "SERVICE_UNAVAILABLE")), "{reply:?}");
    let message = text(&body["message"]).to_lowercase();
    assert!(causes.iter().any(|cause| message.contains(cause)), "the cause is not named: {reply:?}");
}

/// Asks for a persisted session over a new workspace.
pub fn try_create(gateway: &Gateway) -> Reply {
    gateway.post("/session", merged(persisted(), json!({"workspace": {"path": gateway.workspace()}})))
}

/// A supervisor and all that runs beneath it.
pub fn processes_of(session: &Session) -> Vec<u32> {
    let supervisor = session.supervisor_pid();
    [vec![supervisor], process::descendants(supervisor)].concat()
}

/// The sorted ids that `GET /sessions` gives.
#[track_caller]
pub fn listed(gateway: &Gateway) -> Vec<String> {
    let reply = gateway.get("/sessions").expect(200).json();
    let id = |entry: &Value| entry["session_id"].as_str().unwrap().to_owned();
    let mut ids: Vec<_> = reply["sessions"].as_array().unwrap().iter().map(id).collect();
    ids.sort();
    ids
}

pub fn interrupt(session: &Session, run_id: &str, body: Value) -> Reply {
    session.post(&format!("/runs/{run_id}/interrupt"), body)
}

/// Asserts that `code` fails and says `complaint`.
#[track_caller]
pub fn assert_fails(session: &Session, code: &str, complaint: &str) {
    let run = session.run(code);
    assert!(
        run.exit_code != 0 && run.stderr.contains(complaint),
        "`{code}` did not fail with {complaint:?}: {run:?}"
    );
}

#[track_caller]
pub fn assert_read_only(session: &Session, file: impl AsRef<Path>) {
    assert_fails(session, &format!("touch {:?}", file.as_ref()), "Read-only file system");
}

/// Asserts that `actual` has every field of `expected`, at every depth; null stands for an absent field.
#[track_caller]
pub fn assert_has(actual: &Value, expected: Value) {
    fn has(actual: &Value, expected: &Value) -> bool {
        match expected.as_object() {
            Some(fields) => fields.iter().all(|(key, value)| has(&actual[key], value)),
            None => actual == expected,
        }
    }
    assert!(has(actual, &expected), "expected {expected}\nin {actual}");
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{:?}: {error}", path.as_ref()))
}
