//! No single failure takes more than its own session.

mod chaos;
mod container;
mod gateway;
mod supervisor;

use std::net::TcpListener;

use isoexec_integration::{Gateway, GatewayBuilder, Session, Value, eventually_some, process};

pub use container::{crash_inner_gateway, in_container};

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

/// Keeps one address over restarts. It is below the ephemeral ports, so no other test takes it meanwhile.
fn on_fixed_port(builder: GatewayBuilder) -> GatewayBuilder {
    let free = || TcpListener::bind(("127.0.0.1", fastrand::u16(20_000..32_000))).ok()?.local_addr().ok();
    builder.arg("--listen").arg(eventually_some("a port is free", free).to_string())
}
