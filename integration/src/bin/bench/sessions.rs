//! Creating sessions: one at a time, and as fast as they come.

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use isoexec_integration::{Value, json};

use crate::client::{Connection, Result};
use crate::report::{Samples, time};
use crate::{Bench, Target, baselines};

/// Between one client's creates, so that each finds the pool refilled.
pub const REST: Duration = Duration::from_millis(15);
/// How many creates make a figure, and the rest before each.
const PACE: (usize, Duration) = (100, REST);

/// No more fields than the workspace.
pub fn plain(_: usize) -> Value {
    json!({})
}

/// The times of create alone, and of create plus the first run of `code`.
pub fn first_runs(
    target: &Target,
    workspace: &Path,
    (count, rest): (usize, Duration),
    code: &str,
    fields: impl Fn(usize) -> Value,
) -> Result<[Samples; 2]> {
    let (mut connection, mut creates) = (target.connect()?, Vec::new());
    let with_run = Samples::take(count, |index| {
        std::thread::sleep(rest);
        let (mut session, fields) = (String::new(), fields(index));
        let create = time(|| connection.create(workspace, fields).map(|route| session = route))?;
        let run = time(|| connection.run(&session, code))?;
        creates.push(create);
        connection.delete(&session).map(|()| create + run)
    })?;
    Ok([Samples::new(creates), with_run])
}

/// The same with 4 and with 32 clients, as medians. Each rests for longer, so that together they create as often
/// as one did.
pub fn crowded_first_runs(
    target: &Target,
    workspace: &Path,
    fields: impl Fn(usize) -> Value + Sync,
) -> Result<[[f64; 2]; 2]> {
    let with = |clients: usize| {
        let creates = Mutex::new(Vec::new());
        let with_run = Samples::together(clients, |number| {
            std::thread::sleep(REST * u32::try_from(number)?);
            let pace = (96 / clients, REST * u32::try_from(clients)?);
            let [alone, with_run] =
                first_runs(target, workspace, pace, "true", |index| fields(1000 * number + index))?;
            creates.lock().map_err(|_| "a client panicked")?.push(alone);
            Ok(with_run)
        })?;
        Result::Ok([Samples::pooled(creates.into_inner()?).p50(), with_run.p50()])
    };
    let (few, many) = (with(4)?, with(32)?);
    Ok([0, 1].map(|kind| [few[kind], many[kind]]))
}

pub fn create(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    let paced = |code, fields: &dyn Fn(usize) -> Value| {
        baselines::bwrap_around(&workspace, || first_runs(&target, &workspace, PACE, code, fields))
    };
    let (bwrap, [alone, with_run]) = paced("true", &plain)?;
    let crowded = crowded_first_runs(&target, &workspace, plain)?;
    let row = bench.report.timed("Create plus first run, from a spare", &with_run);
    row.against("B", bwrap).at_most(0.25).with_clients(crowded[1]);
    bench.report.timed("Create alone", &alone).at_most(1.0).with_clients(crowded[0]);

    let (bwrap, [_, with_run]) = paced("cd .", &plain)?;
    bench.report.timed("Create plus a first run of `cd .`", &with_run).against("B", bwrap);

    let many = bench.directory("many")?;
    baselines::shell(&many, &format!("mkdir $(seq 0 {})", PACE.0))?;
    let elsewhere = |number: usize| json!({"workspace": {"path": many.join(number.to_string())}});
    let (bwrap, [_, with_run]) = paced("true", &elsewhere)?;
    bench.report.timed("Create plus first run, a new workspace each time", &with_run).against("B", bwrap);

    let stranger = |number| json!({"uid": 10_000 + number});
    let (bwrap, [_, with_run]) = paced("true", &stranger)?;
    let row = bench.report.timed("Create plus first run, a new uid each time", &with_run);
    row.against("B", bwrap).at_most(0.6).with_clients(crowded_first_runs(&target, &workspace, stranger)?[1]);
    Ok(())
}

pub fn create_cold(bench: &mut Bench) -> Result<()> {
    let workspace = bench.directory("workspace")?;
    for isolator in ["bwrap", "native"] {
        let (target, bwrap) =
            (bench.target(&["--spares", "0", "--isolator", isolator])?, baselines::bwrap(&workspace)?);
        let (mut connection, mut total, mut with_run) = (target.connect()?, 0.0, Vec::new());
        // The gateway keeps only a sum, so it is read after each create.
        let mut since_last_read = || {
            let metrics = connection.text("GET", "/metrics", None)?;
            let sum = metrics.lines().find_map(|line| line.strip_prefix("isoexec_namespace_seconds_sum "));
            let before = std::mem::replace(&mut total, sum.ok_or("no metric")?.parse()?);
            Ok((total - before) * 1000.0)
        };
        let namespaces = Samples::take(60, |_| {
            with_run.push(first_runs(&target, &workspace, (1, REST), "true", plain)?[1].p50());
            since_last_read()
        })?;
        let name = format!("Create plus first run, no spare, {isolator}");
        bench.report.timed(name, &Samples::new(with_run)).against("B", bwrap);
        let row = bench.report.timed(format!("Namespace ready from cold, {isolator}"), &namespaces);
        row.against("B", bwrap);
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

/// The time for one create, run and delete, in each of `batches` of ten. Spares come in bursts, so the median of
/// single cycles would flatter.
pub fn cycles(connection: &mut Connection, workspace: &Path, batches: usize) -> Result<Samples> {
    cycles_of(connection, workspace, batches, &json!({}))
}

/// The same with more `fields` in each create.
pub fn cycles_of(
    connection: &mut Connection,
    workspace: &Path,
    batches: usize,
    fields: &Value,
) -> Result<Samples> {
    let mut cycle = |_| {
        let session = connection.create(workspace, fields.clone())?;
        connection.run(&session, "true").and_then(|()| connection.delete(&session))
    };
    Samples::take(batches, |_| Ok(time(|| (0..10).try_for_each(&mut cycle))? / 10.0))
}

fn sustain(bench: &mut Bench, name: &str, flags: &[&str], ratio: f64) -> Result<()> {
    let (target, workspace) = (bench.target(flags)?, bench.directory("workspace")?);
    let mut connection = target.connect()?;
    // The first batches use up the spares that were waiting.
    let sustained =
        || cycles(&mut connection, &workspace, 5).and_then(|_| cycles(&mut connection, &workspace, 50));
    let (bwrap, samples) = baselines::bwrap_around(&workspace, sustained)?;
    bench.report.timed(name, &samples).against("B", bwrap).at_most(ratio).crowded(|clients| {
        let client = |_| cycles(&mut target.connect()?, &workspace, 32 / clients);
        Ok(time(|| Samples::together(clients, client))? / 320.0)
    })
}
