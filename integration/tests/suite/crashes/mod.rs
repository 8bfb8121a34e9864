//! No single failure takes more than its own session.

mod chaos;
mod container;
mod gateway;
mod supervisor;

use std::net::TcpListener;

use isoexec_integration::{GatewayBuilder, eventually_some};

pub use container::{crash_inner_gateway, in_container};

/// Keeps one address over restarts. It is below the ephemeral ports, so no other test takes it meanwhile.
pub fn on_fixed_port(builder: GatewayBuilder) -> GatewayBuilder {
    let free = || TcpListener::bind(("127.0.0.1", fastrand::u16(20_000..32_000))).ok()?.local_addr().ok();
    builder.arg("--listen").arg(eventually_some("a port is free", free).to_string())
}
