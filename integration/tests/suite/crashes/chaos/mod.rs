//! Clients work and check their results while supervisors, shells and the gateway are killed at random.
//!
//! `ISOEXEC_CHAOS_SEED` picks other operations and faults; `ISOEXEC_CHAOS_STEPS` sets how many each client does.

mod disk;
mod footprint;
mod memory;
mod worker;

use std::sync::Mutex;
use std::{env, thread};

use footprint::{Footprint, tagged};
use isoexec_integration::{Client, Gateway, TOKEN, Value, host};
use worker::Worker;

use super::on_fixed_port;

const CLIENTS: u64 = 3;
const SPARES: usize = 2;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

#[test]
fn nothing_acknowledged_is_lost_and_nothing_leaks() {
    let seed = setting("ISOEXEC_CHAOS_SEED", 1);
    let steps = setting("ISOEXEC_CHAOS_STEPS", if host::is_vm() { 25 } else { 120 });
    let gateway = tagged(on_fixed_port(Gateway::builder())).args(["--spares", &SPARES.to_string()]).start();
    let before = Footprint::at_rest(&gateway, SPARES);

    let gateway = Mutex::new(gateway);
    thread::scope(|scope| {
        for client in 0..CLIENTS {
            let gateway = &gateway;
            scope.spawn(move || Worker::new(gateway, seed * CLIENTS + client).work(steps));
        }
    });

    let gateway = gateway.into_inner().unwrap();
    purge_all(&gateway);
    assert_eq!(before.await_return(&gateway), before);
}

/// Also finds the sessions whose create or fork was never answered.
fn purge_all(gateway: &Gateway) {
    let client = Client::new(gateway.address(), Some(TOKEN));
    let sessions: Value =
        serde_json::from_str(&host::output(gateway.command().args(["ls", "--json"]))).unwrap();
    for session in sessions.as_array().unwrap() {
        client.attach(session["session_id"].as_str().unwrap()).delete("?purge=true").expect(200);
    }
}
