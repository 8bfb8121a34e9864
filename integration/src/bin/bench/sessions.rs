//! Creating sessions: one at a time, and as fast as they come.

use std::time::Duration;

use isoexec_integration::Value;

use crate::client::{Connection, Result, on, over};
use crate::images::import_small;
use crate::report::{Samples, time};
use crate::{Bench, Target, baselines};

/// Between two steps that are timed apart, so that each finds the pool refilled and the CPUs idle.
pub const REST: Duration = Duration::from_millis(15);

/// The times of create plus a first run, with the `body` for each number.
pub fn first_runs(target: &Target, rest: Duration, body: impl Fn(usize) -> Value) -> Result<Samples> {
    let mut connection = target.connect()?;
    Samples::take(150, |number| {
        std::thread::sleep(rest);
        let (mut session, body) = (String::new(), body(number));
        let took = time(|| {
            session = connection.create(body)?;
            connection.run(&session, "true")
        })?;
        connection.delete(&session).map(|()| took)
    })
}

fn report_first_runs(
    bench: &mut Bench,
    target: &Target,
    (name, most): (&str, f64),
    body: impl Fn(usize) -> Value,
) -> Result<()> {
    let (bwrap, samples) = baselines::bwrap_around(bench.scratch.path(), || first_runs(target, REST, body))?;
    bench.report.timed(format!("Create plus first run, {name}"), &samples).against("B", bwrap).at_most(most);
    Ok(())
}

pub fn create_on_images(bench: &mut Bench) -> Result<()> {
    const IMAGES: usize = 50;
    let target = bench.target(&[])?;
    let names = import_small(&target, IMAGES)?;
    report_first_runs(bench, &target, ("cycling through 50 images", 0.6), |number| {
        on(&names[number % IMAGES])
    })?;
    report_first_runs(bench, &target, ("a recurring image", 0.25), |_| on(&names[0]))
}

pub fn create_over_workspace(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    report_first_runs(bench, &target, ("a recurring workspace", 0.25), |_| over(&workspace))
}

pub fn create_cold(bench: &mut Bench) -> Result<()> {
    let target = bench.target(&["--spares", "0", "--isolator", "native"])?;
    let names = import_small(&target, 1)?;
    report_first_runs(bench, &target, ("no spare, native", 0.8), |_| on(&names[0]))
}

/// The time for one create, run and delete, in batches of ten. Spares come in bursts, so the median of single cycles
/// would flatter.
pub fn cycles(connection: &mut Connection, body: &Value) -> Result<Samples> {
    let mut cycle = |_| {
        let session = connection.create(body.clone())?;
        connection.run(&session, "true").and_then(|()| connection.delete(&session))
    };
    // These use up the spares that were waiting.
    (0..50).try_for_each(&mut cycle)?;
    Samples::take(50, |_| Ok(time(|| (0..10).try_for_each(&mut cycle))? / 10.0))
}

pub fn cycle(bench: &mut Bench) -> Result<()> {
    for (isolator, flags, most) in [("bwrap", &[][..], 0.8), ("native", &["--isolator", "native"], 0.6)] {
        let target = bench.target(flags)?;
        let (body, mut connection) = (on(&import_small(&target, 1)?[0]), target.connect()?);
        let (bwrap, samples) =
            baselines::bwrap_around(bench.scratch.path(), || cycles(&mut connection, &body))?;
        let row = bench.report.value(format!("Sustained create-run-delete, {isolator}"), samples.p50(), "ms");
        row.against("B", bwrap).at_most(most);
    }
    Ok(())
}
