//! What a private network costs, beside the same client on the Pod's. The server is across a virtual link, so no
//! wire hides the relay's work.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use isoexec_integration::network::{OUTSIDE, TestNetwork};
use isoexec_integration::{Gateway, Session, Value, json, process};

use crate::client::Result;
use crate::footprint::kilobytes;
use crate::report::Samples;
use crate::sessions::cycles_of;
use crate::{Bench, baselines};

const MODES: [&str; 2] = ["shared", "private"];
const DOWNLOAD_MIB: usize = 1024;
/// Prints the median milliseconds from `connect` to the first byte of an answer.
const CONNECT: &str = "import socket, statistics, sys, time
def once():
    with socket.socket() as client:
        start = time.perf_counter(); client.connect((sys.argv[1], 81)); client.send(b'?'); client.recv(1)
        return (time.perf_counter() - start) * 1000
print(statistics.median(once() for _ in range(500)))";

fn on(mode: &str) -> Value {
    json!({"network": {"mode": mode}})
}

/// Answers each request on `port` with this many MiB. Its thread lasts as long as the benchmark.
fn serve(port: u16, mebibytes: usize) -> Result<()> {
    let (listener, piece) = (TcpListener::bind((OUTSIDE, port))?, vec![b'x'; 1 << 20]);
    let answer = move |mut client: std::net::TcpStream| {
        let _request = client.read(&mut [0; 1024])?;
        client.write_all(
            format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", mebibytes << 20).as_bytes(),
        )?;
        (0..mebibytes).try_for_each(|_| client.write_all(&piece))
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(answer(client))));
    Ok(())
}

/// The median for each mode. They take turns, so that the machine's drift falls on both.
fn in_turns<T>(each: &[T; 2], turns: usize, mut sample: impl FnMut(&T) -> Result<f64>) -> Result<[f64; 2]> {
    let pairs = (0..turns).map(|_| Ok([sample(&each[0])?, sample(&each[1])?])).collect::<Result<Vec<_>>>()?;
    Ok([0, 1].map(|mode| Samples::new(pairs.iter().map(|pair| pair[mode]).collect()).p50()))
}

pub fn traffic(bench: &mut Bench) -> Result<()> {
    let network = TestNetwork::enter(true);
    network.outside(|| serve(80, DOWNLOAD_MIB).and_then(|()| serve(81, 0)))?;
    let target = bench.target(&["--spares", "0"])?;
    let gateway = target.own()?;
    let sessions = MODES.map(|mode| gateway.session_with(on(mode)));
    let number = |session: &Session, argv: Value| -> Result<f64> {
        Ok(session.run_with(json!({"argv": argv})).success().trim().parse()?)
    };

    let curl = json!(["curl", "-sSo", "/dev/null", "-w", "%{time_total}", OUTSIDE]);
    let [shared, private] = in_turns(&sessions, 7, |session| Ok(number(session, curl.clone())? * 1000.0))?;
    bench
        .report
        .value("Private network: `curl` of 1 GiB", private, "ms")
        .against("shared", shared)
        .at_most(2.0);

    let connect = json!(["/usr/bin/python3", "-c", CONNECT, OUTSIDE]);
    let [shared, private] = in_turns(&sessions, 5, |session| number(session, connect.clone()))?;
    let row = bench.report.value("Private network: added to a new connection", private - shared, "ms");
    row.against("S", baselines::spawn()?).at_most(0.5);
    Ok(())
}

pub fn cycle(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    let mut connection = target.connect()?;
    let sustained = |mode: &&str| {
        // The first batches use up the spares of the other mode.
        cycles_of(&mut connection, &workspace, 4, &on(mode))?;
        Ok(cycles_of(&mut connection, &workspace, 15, &on(mode))?.p50())
    };
    let (bwrap, [shared, private]) = baselines::bwrap_around(&workspace, || in_turns(&MODES, 3, sustained))?;
    let row = bench.report.value("Private network: added to a sustained cycle", private - shared, "ms");
    row.against("B", bwrap).at_most(0.2);
    Ok(())
}

/// In MiB: of all the gateway's descendants, and of the machine's kernel.
fn memory(gateway: &Gateway) -> Result<[f64; 2]> {
    // The kernel frees the networks of earlier sessions in the background.
    std::thread::sleep(Duration::from_secs(2));
    let processes =
        process::descendants(gateway.pid()).into_iter().map(|pid| kilobytes(pid, "smaps_rollup", "Pss:"));
    let machine = std::fs::read_to_string("/proc/meminfo")?;
    let kernel = machine.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["Slab:" | "Percpu:" | "VmallocUsed:", size, _] => size.parse::<f64>().ok(),
        _ => None,
    });
    Ok([processes.sum::<f64>() / 1024.0, kernel.sum::<f64>() / 1024.0])
}

pub fn idle(bench: &mut Bench) -> Result<()> {
    const SESSIONS: u32 = 200;
    let network = TestNetwork::enter(true);
    network.outside(|| serve(81, 0))?;
    let target = bench.target(&["--spares", "0"])?;
    let (gateway, workspace) = (target.own()?, bench.directory("workspace")?);
    let added = |mode, count| {
        let before = memory(gateway)?;
        for _ in 0..count {
            gateway.session_over(&workspace, on(mode)).sh(&format!("echo >/dev/tcp/{OUTSIDE}/81"));
        }
        memory(gateway).map(|after| [0, 1].map(|kind| (after[kind] - before[kind]) / f64::from(count)))
    };
    // The first sessions bear the pages that all share.
    added("private", 20)?;
    let (shared, private) = (added("shared", SESSIONS)?, added("private", SESSIONS)?);
    bench
        .report
        .value("Private network: added to an idle session (PSS)", private[0] - shared[0], "MiB")
        .at_most(0.25);
    bench.report.value("The same, in the kernel", private[1] - shared[1], "MiB");
    Ok(())
}
