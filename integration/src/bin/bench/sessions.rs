//! Creating sessions: one at a time, and as fast as they come.

use std::path::Path;
use std::time::Duration;

use isoexec_integration::{Value, json};

use crate::client::Result;
use crate::report::{Samples, time};
use crate::{Bench, Target, baselines};

/// Between one client's creates, so that each finds the pool refilled.
pub const REST: Duration = Duration::from_millis(15);

/// The times of create alone, and of create plus the first run.
pub fn first_runs(
    target: &Target,
    workspace: &Path,
    count: usize,
    rest: Duration,
    fields: impl Fn(usize) -> Value,
) -> Result<[Samples; 2]> {
    let (mut connection, mut creates) = (target.connect()?, Vec::new());
    let with_run = Samples::take(count, |index| {
        std::thread::sleep(rest);
        let mut session = String::new();
        let create = time(|| connection.create(workspace, fields(index)).map(|route| session = route))?;
        let run = time(|| connection.run(&session, "true"))?;
        creates.push(create);
        connection.delete(&session).map(|()| create + run)
    })?;
    Ok([Samples::new(creates), with_run])
}

pub fn create(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    let cases = [
        ("Create plus first run, from a spare", (|_| json!({})) as fn(usize) -> Value, 0.25),
        ("The same with a different uid each time", |number| json!({"uid": 10_000 + number}), 0.6),
    ];
    for (index, (name, fields, ratio)) in cases.into_iter().enumerate() {
        let bwrap = baselines::bwrap(&workspace)?;
        let [alone, with_run] = first_runs(&target, &workspace, 200, REST, fields)?;
        // Each client rests for longer, so that together they create as often as one did.
        let client = |clients: usize, number: usize| {
            let rest = REST * u32::try_from(clients)?;
            std::thread::sleep(REST * u32::try_from(number)?);
            first_runs(&target, &workspace, 128 / clients, rest, |index| fields(1000 * number + index))
                .map(|[_, with_run]| with_run)
        };
        let row = bench.report.timed(name, &with_run).against("B", bwrap).at_most(ratio);
        row.crowded(|clients| Ok(Samples::together(clients, |number| client(clients, number))?.p50()))?;
        if index == 0 {
            bench.report.timed("Create alone", &alone).at_most(1.0);
        }
    }
    Ok(())
}

pub fn create_cold(bench: &mut Bench) -> Result<()> {
    let workspace = bench.directory("workspace")?;
    for isolator in ["bwrap", "native"] {
        let (target, bwrap) =
            (bench.target(&["--spares", "0", "--isolator", isolator])?, baselines::bwrap(&workspace)?);
        let (mut connection, mut total) = (target.connect()?, 0.0);
        let mut with_run = Vec::new();
        // The gateway keeps only a sum, so it is read after each create.
        let namespaces = Samples::take(100, |_| {
            with_run.push(first_runs(&target, &workspace, 1, REST, |_| json!({}))?[1].p50());
            let metrics = connection.text("GET", "/metrics", None)?;
            let sum = metrics
                .lines()
                .find_map(|line| line.strip_prefix("isoexec_namespace_seconds_sum "))
                .ok_or("no metric")?;
            let before = std::mem::replace(&mut total, sum.parse()?);
            Ok((total - before) * 1000.0)
        })?;
        bench
            .report
            .timed(format!("Create plus first run, no spare, {isolator}"), &Samples::new(with_run))
            .against("B", bwrap);
        let row = bench
            .report
            .timed(format!("Namespace ready from cold, {isolator}"), &namespaces)
            .against("B", bwrap);
        if isolator == "native" {
            row.at_most(0.15);
        }
    }
    Ok(())
}

pub fn cycle(bench: &mut Bench) -> Result<()> {
    sustain(bench, "Sustained create-run-delete, per cycle", &[], 1.0)
}

pub fn cycle_native(bench: &mut Bench) -> Result<()> {
    sustain(bench, "The same, native", &["--isolator", "native"], 0.5)
}

fn sustain(bench: &mut Bench, name: &str, flags: &[&str], ratio: f64) -> Result<()> {
    const BATCH: usize = 10;
    let (target, workspace) = (bench.target(flags)?, bench.directory("workspace")?);
    let bwrap = baselines::bwrap(&workspace)?;
    let cycles = |connection: &mut crate::Connection, count| {
        (0..count).try_for_each(|_| {
            let session = connection.create(&workspace, json!({}))?;
            connection.run(&session, "true").and_then(|()| connection.delete(&session))
        })
    };
    let mut connection = target.connect()?;
    cycles(&mut connection, 100)?;
    // Spares come in bursts, so the median of single cycles would flatter. That of batches does not.
    let samples = Samples::take(60, |_| Ok(time(|| cycles(&mut connection, BATCH))? / BATCH as f64))?;
    bench.report.timed(name, &samples).against("B", bwrap).at_most(ratio).crowded(|clients| {
        let client = |_| Samples::take(1, |_| time(|| cycles(&mut target.connect()?, 384 / clients)));
        Ok(time(|| Samples::together(clients, client))? / 384.0)
    })
}
