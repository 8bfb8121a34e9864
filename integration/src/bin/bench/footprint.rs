//! Memory and idle CPU, and speed in a crowd.

use std::time::Duration;

use isoexec_integration::process;

use crate::client::{Result, on};
use crate::images::import_small;
use crate::report::{Samples, time};
use crate::sessions::cycles;
use crate::{Bench, baselines};

/// Long enough for the pool of spares to shrink, and for the last measurement of an upper.
const SETTLE: Duration = Duration::from_secs(6);
const WATCHED: Duration = Duration::from_secs(3);

fn proportional_mebibytes(pid: u32) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let field =
        text.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok());
    field.unwrap_or(0.0) / 1024.0
}

fn cpu_ms(pids: &[u32]) -> f64 {
    let threads = pids
        .iter()
        .flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten());
    let nanoseconds = threads.filter_map(|thread| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    });
    nanoseconds.sum::<f64>() / 1e6
}

pub fn crowd(bench: &mut Bench) -> Result<()> {
    const SESSIONS: u32 = 1000;
    let target = bench.target(&[])?;
    let gateway = target.own()?.pid();
    let (body, mut connection) = (on(&import_small(&target, 1)?[0]), target.connect()?);
    let alone = cycles(&mut connection, &body)?.p50();
    let sessions = (0..SESSIONS).map(|_| {
        let session = connection.create(body.clone())?;
        connection.run(&session, "for n in {1..100}; do echo $n >f$n; done").map(|()| session)
    });
    let sessions = sessions.collect::<Result<Vec<_>>>()?;
    std::thread::sleep(SETTLE);
    baselines::shell(bench.scratch.path(), "sync")?;

    let mut processes = process::descendants(gateway);
    let memory = processes.iter().copied().map(proportional_mebibytes).sum::<f64>() / f64::from(SESSIONS);
    bench
        .report
        .value("An idle session with its network, all its processes (PSS)", memory, "MiB")
        .at_most(0.75);
    processes.push(gateway);
    let before = cpu_ms(&processes);
    std::thread::sleep(WATCHED);
    let rate = (cpu_ms(&processes) - before) / WATCHED.as_secs_f64();
    bench.report.value("CPU of a gateway and 1,000 idle sessions", rate, "ms/s").at_most(1.0);

    let mut list = |_| time(|| connection.discard("GET", "/sessions", None));
    let first = list(0)?;
    let row = bench.report.timed("A list of them, if none has changed", &Samples::take(21, list)?);
    row.against("if all have", first);
    let crowded = cycles(&mut connection, &body)?.p50();
    bench.report.value("Sustained create-run-delete beside them", crowded, "ms").against("alone", alone);
    sessions.iter().try_for_each(|session| connection.delete(session))
}
