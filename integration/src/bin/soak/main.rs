//! Holds many sessions while others come and go and processes are killed, then checks that nothing was lost or leaked.

mod cycle;
#[path = "../../../tests/suite/crashes/chaos/footprint.rs"]
mod footprint;

use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use cycle::{Churn, Resident, Tally};
use footprint::{Footprint, tagged};
use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Client, Gateway, Image, TOKEN, host, json};

const SPARES: usize = 4;
/// The gateway is killed once in each of so many equal parts of the cycles.
const ROUNDS: u64 = 5;

/// Soaks the gateway at ISOEXEC_BIN (default: target/isoexec). Needs root.
#[derive(Parser)]
struct Options {
    /// Sessions that stay alive throughout
    #[arg(long, default_value_t = 4000)]
    sessions: usize,
    /// Images that they and the cycles are spread over
    #[arg(long, default_value_t = 200)]
    images: usize,
    /// Each creates or forks a session, runs in it and deletes it
    #[arg(long, default_value_t = 200_000)]
    cycles: u64,
    /// One of so many cycles also takes a snapshot, and resumes that
    #[arg(long, default_value_t = 50)]
    snapshot_every: u32,
    /// Clients that share the cycles
    #[arg(long, default_value_t = 4)]
    clients: usize,
    #[arg(long, default_value = "native")]
    isolator: String,
}

fn main() -> ExitCode {
    let options = Options::parse();
    // Each client has one session at a time, and may have lost one with the last gateway.
    let most = (options.sessions + 2 * options.clients).to_string();
    let flags = ["--spares", &SPARES.to_string(), "--isolator", &options.isolator, "--max-sessions", &most];
    let mut gateway = tagged(Gateway::builder()).args(flags).start();
    let base = Image::busybox().with_bash();
    for number in 0..options.images {
        let image = base.clone().layer(&format!("echo {number} >image"));
        connect(&gateway).import(&format!("task:{number}"), image.archive());
    }
    let stored = store_entries(&gateway);
    calm(&gateway);
    let before = Footprint::at_rest(&gateway, SPARES);
    let started = Instant::now();
    let client = connect(&gateway);
    let residents: Vec<_> =
        (0..options.sessions).map(|number| Resident::new(&client, number, options.images)).collect();
    drop(client);

    let tally = Tally::default();
    for round in 1..=ROUNDS {
        if round > 1 {
            gateway.restart();
            // Their clients lost them with the last gateway.
            connect(&gateway).delete("/sessions?label=cycle").expect(200);
        }
        let (early, late) = churn(&gateway, &options, &residents, &tally, round);
        let (cycles, seconds) = (tally.cycles.load(Relaxed), started.elapsed().as_secs());
        println!("{seconds} s: {cycles} cycles; this gateway's RSS went from {early} to {late}");
    }
    let loaded = Footprint::of(&gateway);
    let client = connect(&gateway);
    residents.iter().for_each(|resident| resident.check_and_end(&client));
    client.request("POST", "/images/prune").send().expect(200);
    for number in 0..options.clients {
        client.request("DELETE", "/images").query("name", format!("saved:{number}")).send();
    }
    assert_eq!(client.get("/sessions").json(), json!({"sessions": []}));
    drop(client);
    calm(&gateway);
    let (after, still_stored) = (before.await_return(&gateway), store_entries(&gateway));

    println!("{} sessions over {} images kept their state through {tally}", options.sessions, options.images);
    println!("{:8}{:>12}{:>12}{:>12}{:>12}", "", "processes", "mounts", "descriptors", "directories");
    for (label, footprint) in [("before", before), ("loaded", loaded), ("after", after)] {
        let Footprint { processes, mounts, descriptors, directories } = footprint;
        println!("{label:8}{processes:12}{mounts:12}{descriptors:12}{directories:12}");
    }
    println!("entries in the image store: {stored} before, {still_stored} after");
    let has_leaked = (after, still_stored) != (before, stored);
    println!("{}", if has_leaked { "FAILED: something leaked" } else { "ok: nothing leaked" });
    ExitCode::from(u8::from(has_leaked))
}

/// A client of its own, so that its connections close when it is dropped.
fn connect(gateway: &Gateway) -> Client {
    Client::new(gateway.address(), Some(TOKEN))
}

fn store_entries(gateway: &Gateway) -> usize {
    host::sh(gateway.upper_root(), "find images").lines().count()
}

/// Has the gateway prepare its spares for a plain workspace, so that they hold the same at the start and at the end.
fn calm(gateway: &Gateway) {
    let (client, workspace) = (connect(gateway), gateway.directory("calm"));
    (0..20).for_each(|_| client.create(json!({"workspace": {"path": workspace}})).end());
}

/// Runs the cycles of a `round`, and ends all but the last by killing the gateway in the midst of them. Returns its
/// resident memory after the first tenth and at the end.
fn churn(
    gateway: &Gateway,
    options: &Options,
    residents: &[Resident],
    tally: &Tally,
    round: u64,
) -> (String, String) {
    let churn = Churn::new(gateway.pid(), residents, options.images, options.snapshot_every, tally);
    thread::scope(|scope| {
        let churn = &churn;
        let clients = (0..options.clients).map(|number| (connect(gateway), number));
        let clients: Vec<_> =
            clients.map(|(client, number)| scope.spawn(move || churn.serve(&client, number))).collect();
        let memory_after = |tenths: u64| {
            let cycles = options.cycles * (10 * (round - 1) + tenths) / (10 * ROUNDS);
            // A client ends early only by a panic, which the scope passes on.
            while tally.cycles.load(Relaxed) < cycles && !clients.iter().any(|client| client.is_finished()) {
                thread::sleep(Duration::from_millis(20));
            }
            process::status_field(gateway.pid(), "VmRSS").unwrap_or_default()
        };
        let memory = (memory_after(1), memory_after(10));
        churn.is_ending.store(true, Relaxed);
        if round < ROUNDS {
            process::signal(gateway.pid(), Signal::KILL);
            tally.gateways_killed.fetch_add(1, Relaxed);
        }
        memory
    })
}
