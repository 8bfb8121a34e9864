//! What a quiet session feels of a neighbour's heavy requests.

use std::thread;
use std::time::Duration;

use isoexec_integration::{Registry, json, process};

use crate::baselines::{self, MAKE_VENV};
use crate::client::{Connection, Result, over};
use crate::files::make_tree;
use crate::report::{Samples, time};
use crate::{Bench, images};

/// Between two runs of the quiet session.
const PAUSE: Duration = Duration::from_millis(2);

/// The p99 of runs of `true` in `session`, for as long as `work` lasts.
fn p99_during(
    connection: &mut Connection,
    session: &str,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<f64> {
    thread::scope(|scope| {
        let (work, mut times) = (scope.spawn(work), Vec::new());
        while !work.is_finished() {
            times.push(time(|| connection.run(session, "true"))?);
            thread::sleep(PAUSE);
        }
        work.join().map_err(|_| "the neighbour panicked")??;
        Ok(Samples::new(times).p99().ok_or("the neighbour was done too soon")?)
    })
}

pub fn quiet_session(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    let (mut quiet, mut loud) = (target.connect()?, target.connect()?);
    let (session, neighbour) = (quiet.create(over(&workspace))?, loud.create(over(&workspace))?);
    loud.run(&neighbour, MAKE_VENV)?;
    let registry = Registry::start();
    let image = registry.push("large", &images::of_megabytes(&[300, 100])?);
    let mut measure = |work: &mut (dyn FnMut() -> Result<()> + Send)| {
        baselines::shell(&workspace, "sync")?;
        p99_during(&mut quiet, &session, work)
    };

    let idle = measure(&mut || {
        thread::sleep(Duration::from_secs(3));
        Ok(())
    })?;
    let diff = measure(&mut || loud.discard("GET", &format!("{neighbour}/diff"), None).map(drop))?;
    let pull = measure(&mut || match loud.text("POST", "/images/pull", Some(json!({"name": image})))? {
        events if events.contains("\"complete\"") => Ok(()),
        events => Err(format!("the pull failed: {events}").into()),
    })?;
    loud.run(&neighbour, &make_tree(100_000))?;
    let state: isoexec_integration::Value = loud.text("GET", &neighbour, None)?.parse()?;
    let supervisor = state["supervisor_pid"].as_u64().ok_or("no supervisor_pid")?.try_into()?;
    let delete = measure(&mut || {
        loud.delete(&neighbour)?;
        // The supervisor removes the files after it has answered.
        while process::is_alive(supervisor) {
            thread::sleep(10 * PAUSE);
        }
        Ok(())
    })?;
    for (what, p99) in
        [("a delete of 100,000 files", delete), ("a diff of 200 MB", diff), ("a pull of 400 MB", pull)]
    {
        bench
            .report
            .value(format!("p99 of a quiet session's runs beside {what}"), p99, "ms")
            .against("idle", idle)
            .at_most(3.0);
    }
    quiet.delete(&session)
}
