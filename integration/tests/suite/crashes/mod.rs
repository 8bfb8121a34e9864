//! No single failure takes more than its own session.

mod chaos;
mod container;
mod gateway;
mod supervisor;

use std::net::TcpListener;

use isoexec_integration::{
    Gateway, GatewayBuilder, Session, Value, eventually, eventually_some, host, json, process,
};

pub use container::{crash_inner_gateway, in_container};

/// The fields of a session whose upper outlives it.
pub fn persisted() -> Value {
    json!({"workspace": {"persist": {"enabled": true}}})
}

/// A gateway whose only supervisors are those of the test's sessions.
pub fn without_spares() -> GatewayBuilder {
    Gateway::builder().args(["--spares", "0"])
}

/// A supervisor and all that runs beneath it.
pub fn processes_of(session: &Session) -> Vec<u32> {
    let supervisor = session.supervisor_pid();
    [vec![supervisor], process::descendants(supervisor)].concat()
}

/// Waits until none of these processes runs.
#[track_caller]
pub fn await_exit(pids: &[u32]) {
    eventually("the processes end", || !pids.iter().any(|&pid| process::is_alive(pid)));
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

/// Waits until no socket, layer or record is left.
#[track_caller]
pub fn await_no_state(gateway: &Gateway) {
    let upper_root = gateway.upper_root();
    for path in
        [gateway.runtime_dir().join("sessions"), upper_root.join("layers"), upper_root.join("records")]
    {
        eventually(&format!("{} is empty", path.display()), || {
            host::entries(gateway.reach(&path)).is_empty()
        });
    }
}

/// Keeps one address over restarts. It is below the ephemeral ports, so no other test takes it meanwhile.
fn on_fixed_port(builder: GatewayBuilder) -> GatewayBuilder {
    let free = || TcpListener::bind(("127.0.0.1", fastrand::u16(20_000..32_000))).ok()?.local_addr().ok();
    builder.arg("--listen").arg(eventually_some("a port is free", free).to_string())
}

/// Waits until a session shows as dead, and returns its state.
#[track_caller]
fn await_death(session: &Session) -> Value {
    eventually_some("the session is dead", || Some(session.state()).filter(|state| state["status"] == "dead"))
}
