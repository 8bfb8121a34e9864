//! Memory and idle CPU, and speed in a crowd.

use std::time::Duration;

use isoexec_integration::{json, process};

use crate::client::Result;
use crate::sessions::{REST, crowded_first_runs, cycles, first_runs, plain};
use crate::{Bench, Target, runs};

/// Long enough for spares to settle, and for the last measurement of an upper.
const SETTLE: Duration = Duration::from_secs(1);

pub fn kilobytes(pid: u32, file: &str, field: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    text.lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0.0)
}

/// By how many MiB the peak memory of the gateway and its supervisors grows during `work`.
pub fn growth(target: &Target, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let gateway = target.own()?;
    let pids = [vec![gateway.pid()], gateway.supervisors()].concat();
    let total = |field| pids.iter().map(|&pid| kilobytes(pid, "status", field)).sum::<f64>() / 1024.0;
    // This sets each peak to the present.
    pids.iter().for_each(|pid| drop(std::fs::write(format!("/proc/{pid}/clear_refs"), "5")));
    let before = total("VmRSS:");
    work().map(|()| total("VmHWM:") - before)
}

pub fn stalled_reader(bench: &mut Bench) -> Result<()> {
    let target = bench.target(&["--spares", "0"])?;
    let mut connection = target.connect()?;
    let session = connection.create(&bench.directory("workspace")?, json!({}))?;
    let grown = growth(&target, || {
        connection.send("POST", &format!("{session}/run"), Some(json!({"code": runs::lines(500)})))?;
        std::thread::sleep(2 * SETTLE);
        connection.receive(&mut std::io::sink()).map(drop)
    })?;
    bench.report.value("Memory for 500 MB to a stalled reader", grown, "MiB").at_most(32.0);
    Ok(())
}

pub fn many_runs(bench: &mut Bench) -> Result<()> {
    let target = bench.target(&["--spares", "0"])?;
    let mut connection = target.connect()?;
    let session = connection.create(&bench.directory("workspace")?, json!({}))?;
    let mut after = |count| {
        (0..count).try_for_each(|_| connection.run(&session, "true"))?;
        std::thread::sleep(SETTLE);
        let processes = target
            .own()?
            .supervisors()
            .into_iter()
            .flat_map(|pid| [vec![pid], process::descendants(pid)].concat());
        Result::Ok(processes.map(|pid| kilobytes(pid, "status", "RssAnon:")).sum::<f64>() / 1024.0)
    };
    let (early, late) = (after(1000)?, after(99_000)?);
    bench
        .report
        .value("A session's heaps after 100,000 runs", late, "MiB")
        .against("after 1,000", early)
        .at_most(1.1);
    Ok(())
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
    const SESSIONS: usize = 1000;
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    // In a crowd a spare takes longer to make, which the sustained cycle shows.
    let measure =
        || first_runs(&target, &workspace, (80, 2 * REST), "true", plain).map(|[_, with_run]| with_run);
    let (alone, mut connection) = (measure()?.p50(), target.connect()?);
    let sessions = (0..SESSIONS).map(|_| {
        let session = connection.create(&workspace, json!({}))?;
        connection.run(&session, "for n in {1..100}; do echo $n >f$n; done").map(|()| session)
    });
    let sessions = sessions.collect::<Result<Vec<_>>>()?;
    // The pool shrinks, and the kernel writes the files back.
    std::thread::sleep(6 * SETTLE);
    crate::baselines::shell(&workspace, "sync")?;

    if let Ok(gateway) = target.own() {
        let everything = process::descendants(gateway.pid());
        let memory =
            everything.iter().map(|&pid| kilobytes(pid, "smaps_rollup", "Pss:")).sum::<f64>() / 1024.0;
        bench
            .report
            .value("An idle session, all its processes (PSS)", memory / SESSIONS as f64, "MiB")
            .at_most(1.25);
        let everything = [vec![gateway.pid()], everything].concat();
        let before = cpu_ms(&everything);
        std::thread::sleep(3 * SETTLE);
        bench
            .report
            .value("CPU of a gateway and 1,000 idle sessions", (cpu_ms(&everything) - before) / 3.0, "ms/s")
            .at_most(1.0);
    }
    let crowded = measure()?;
    bench
        .report
        .timed("Create and run beside 1,000 sessions and 100,000 files", &crowded)
        .against("none", alone)
        .at_most(1.2)
        .with_clients(crowded_first_runs(&target, &workspace, plain)?[1]);
    let (bwrap, cycle) = (crate::baselines::bwrap(&workspace)?, cycles(&mut connection, &workspace, 10)?);
    bench.report.timed("Sustained create-run-delete beside them", &cycle).against("B", bwrap);
    sessions.iter().try_for_each(|session| connection.delete(session))
}
