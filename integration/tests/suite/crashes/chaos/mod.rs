//! Clients work and check their results while supervisors, shells, image workers and the gateway are killed at random.
//!
//! `ISOEXEC_CHAOS_SEED` picks other operations and faults; `ISOEXEC_CHAOS_STEPS` sets how many each client does.

mod calls;
mod disk;
mod footprint;
mod memory;
mod saver;
mod worker;

use std::sync::Mutex;
use std::{env, thread};

use footprint::{Footprint, tagged};
use isoexec_integration::{Client, Gateway, Image, TOKEN, Value, eventually, host, json, text};
use saver::Saver;
use worker::Worker;

use super::on_fixed_port;

const CLIENTS: u64 = 3;
const SPARES: usize = 2;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

/// The seed of the first client, and how many steps each takes.
fn settings() -> (u64, u64) {
    (
        setting("ISOEXEC_CHAOS_SEED", 1) * CLIENTS,
        setting("ISOEXEC_CHAOS_STEPS", if host::is_vm() { 25 } else { 120 }),
    )
}

/// Has each client `work` with its number, once `prepare` is done, and checks that nothing is left of all that.
fn assert_nothing_leaks(
    spares: usize,
    prepare: impl Fn(&Gateway),
    work: impl Fn(&Mutex<Gateway>, u64) + Sync,
) {
    let gateway = tagged(on_fixed_port(Gateway::builder())).args(["--spares", &spares.to_string()]).start();
    prepare(&gateway);
    let before = Footprint::at_rest(&gateway, spares);

    let gateway = Mutex::new(gateway);
    thread::scope(|scope| {
        for client in 0..CLIENTS {
            let (gateway, work) = (&gateway, &work);
            scope.spawn(move || work(gateway, client));
        }
    });

    let gateway = gateway.into_inner().unwrap();
    purge_all(&gateway);
    remove_all_images(&gateway);
    assert_eq!(before.await_return(&gateway), before);
}

#[test]
fn nothing_acknowledged_is_lost_and_nothing_leaks() {
    let (seed, steps) = settings();
    assert_nothing_leaks(SPARES, |_| {}, |gateway, client| Worker::new(gateway, seed + client).work(steps));
}

/// It has no spares, since what those are prepared for would depend on which client came last.
#[test]
fn nor_is_a_snapshot_lost_or_leaked() {
    let (seed, steps) = settings();
    let prepare = |gateway: &Gateway| drop(gateway.import("base", Image::busybox().archive()));
    assert_nothing_leaks(0, prepare, |gateway, client| {
        let fields = match client {
            0 => json!({"workspace": {"path": gateway.lock().unwrap().workspace()}}),
            _ => json!({"image": "base"}),
        };
        Saver::new(gateway, seed + client, &fields).work(steps / 6);
    });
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

fn remove_all_images(gateway: &Gateway) {
    for image in gateway.get("/images").expect(200).json()["images"].as_array().unwrap() {
        gateway.request("DELETE", "/images").query("name", text(&image["name"])).send().expect(200);
    }
    let left = || host::sh(gateway.upper_root(), "find images -mindepth 2 -maxdepth 2 2>/dev/null || true");
    eventually("the store is empty", || left().is_empty());
}
