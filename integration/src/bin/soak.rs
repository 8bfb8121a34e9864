//! Holds many sessions while others come and go and some are killed, then checks that nothing leaked.

#[path = "../../tests/suite/crashes/chaos/footprint.rs"]
mod footprint;

use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use clap::Parser;
use footprint::{Footprint, tagged};
use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Client, Gateway, Session, TOKEN, eventually, json, write_file};

const SPARES: usize = 4;
/// Of this many cycles, one loses its shell and one its supervisor.
const KILL_PERIOD: u64 = 100;

/// Soaks the gateway at ISOEXEC_BIN (default: target/isoexec). Needs root.
#[derive(Parser)]
struct Options {
    /// Sessions that stay alive throughout
    #[arg(long, default_value_t = 1000)]
    sessions: u64,
    /// Create-run-delete cycles beside them
    #[arg(long, default_value_t = 100_000)]
    cycles: u64,
    /// Clients that share the cycles
    #[arg(long, default_value_t = 4)]
    clients: usize,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let mut gateway = tagged(Gateway::builder()).args(["--spares", &SPARES.to_string()]).start();
    let workspace = gateway.workspace();
    write_file(workspace.join("lower"), "lower\n");
    let before = Footprint::at_rest(&gateway, SPARES);
    let started = Instant::now();

    let residents = settle(&connect(&gateway), &workspace, options.sessions);
    // The gateway is killed early, so that the one measured at the end has served most of the cycles.
    let early = options.cycles / 10;
    let mut kills = churn(&gateway, &workspace, early, options.clients);
    gateway.restart();
    let adopted_kib = resident_kib(&gateway);
    kills += churn(&gateway, &workspace, options.cycles - early, options.clients);
    let (loaded, loaded_kib) = (Footprint::of(&gateway), resident_kib(&gateway));
    check_and_end(&connect(&gateway), &residents);
    let seconds = started.elapsed().as_secs_f64();
    let after = before.await_return(&gateway);

    println!("{} live sessions and {} cycles in {seconds:.0} s", options.sessions, options.cycles);
    println!("killed: {kills} shells and supervisors, and the gateway once");
    println!("gateway RSS: {adopted_kib} KiB after adoption, {loaded_kib} KiB after the last cycle");
    println!("{:8}{:>12}{:>12}{:>12}{:>12}", "", "processes", "mounts", "descriptors", "directories");
    for (label, footprint) in [("before", before), ("loaded", loaded), ("after", after)] {
        let Footprint { processes, mounts, descriptors, directories } = footprint;
        println!("{label:8}{processes:12}{mounts:12}{descriptors:12}{directories:12}");
    }
    println!("{}", if after == before { "ok: nothing leaked" } else { "FAILED: something leaked" });
    ExitCode::from(u8::from(after != before))
}

/// A client of its own, so that its connections close when it is dropped.
fn connect(gateway: &Gateway) -> Client {
    Client::new(gateway.address(), Some(TOKEN))
}

fn resident_kib(gateway: &Gateway) -> String {
    process::status_field(gateway.pid(), "VmRSS").expect("the gateway runs").replace(" kB", "")
}

/// Creates a session that has `number` in a variable and in a file.
fn numbered_session(client: &Client, workspace: &Path, number: u64) -> Session {
    let session = client.create(json!({"workspace": {"path": workspace}}));
    let output = session.sh(&format!("NUMBER={number}; echo $NUMBER > upper; cat lower upper"));
    assert_eq!(output, format!("lower\n{number}\n"));
    session
}

fn assert_numbered(session: &Session, number: u64) {
    assert_eq!(session.sh("echo $NUMBER $(<upper)"), format!("{number} {number}\n"));
}

fn settle(client: &Client, workspace: &Path, count: u64) -> Vec<String> {
    (0..count).map(|number| numbered_session(client, workspace, number).id).collect()
}

fn check_and_end(client: &Client, residents: &[String]) {
    for (number, id) in (0..).zip(residents) {
        let session = client.attach(id);
        assert_numbered(&session, number);
        session.end();
    }
}

/// Runs the cycles and returns how many processes it killed.
fn churn(gateway: &Gateway, workspace: &Path, cycles: u64, clients: usize) -> u64 {
    let (next, kills) = (AtomicU64::new(0), AtomicU64::new(0));
    thread::scope(|scope| {
        for _ in 0..clients {
            scope.spawn(|| {
                let client = connect(gateway);
                while let Some(number) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&n| n < cycles) {
                    kills.fetch_add(cycle(&client, workspace, number).into(), Ordering::Relaxed);
                }
            });
        }
    });
    kills.into_inner()
}

/// Returns whether it killed a process.
fn cycle(client: &Client, workspace: &Path, number: u64) -> bool {
    let session = numbered_session(client, workspace, number);
    let turn = number % KILL_PERIOD;
    if turn == 0 {
        assert_eq!(session.run("sleep 1000 & kill -9 $$").exit_code, 137);
        assert_numbered(&session, number);
    } else if turn == 1 {
        session.sh("sleep 1000 &");
        process::signal(session.supervisor_pid(), Signal::KILL);
        eventually("the session is dead", || session.state()["status"] == "dead");
    }
    session.end();
    turn < 2
}
