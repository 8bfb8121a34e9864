//! Checkpoint, rollback and fork, on an image.

use std::thread::sleep;
use std::time::Duration;

use isoexec_integration::{Value, json};

use crate::baselines::{self, MAKE_VENV};
use crate::client::{Connection, Result, on};
use crate::images::import_small;
use crate::report::{Samples, time};
use crate::sessions::REST;
use crate::{Bench, Target, tasks};

/// Until the gateway has only its usual few spares again.
const POOL_SHRINKS: Duration = Duration::from_millis(5500);

/// The times of a rollback to `checkpoint` plus a run that writes.
pub fn episodes(
    connection: &mut Connection,
    session: &str,
    checkpoint: &Value,
    rest: Duration,
) -> Result<Samples> {
    Samples::take(150, |_| {
        sleep(rest);
        time(|| {
            connection.post(&format!("{session}/rollback"), checkpoint.clone())?;
            connection.run(session, "test ! -e /step && echo >/step")
        })
    })
}

/// The steps of a rollout, one at a time.
pub fn rollout(bench: &mut Bench) -> Result<()> {
    let target = bench.target(&[])?;
    let mut connection = target.connect()?;
    let body = on(&import_small(&target, 1)?[0]);
    let mut forks = Vec::new();
    let steps = || {
        let checkpoints = Samples::take(100, |_| {
            let (session, mut checkpoint) = (connection.create(body.clone())?, json!(null));
            connection.run(&session, "echo >/prepared")?;
            sleep(REST);
            let took = time(|| connection.checkpoint(&session).map(|taken| checkpoint = taken))?;
            sleep(REST);
            let mut fork = String::new();
            forks.push(time(|| {
                fork = connection.fork(&session, checkpoint)?.remove(0);
                connection.run(&fork, "test -e /prepared")
            })?);
            connection.delete(&fork).and_then(|()| connection.delete(&session)).map(|()| took)
        })?;
        let session = connection.create(body.clone())?;
        connection.run(&session, "echo >/prepared")?;
        let checkpoint = connection.checkpoint(&session)?;
        let rested = episodes(&mut connection, &session, &checkpoint, REST)?;
        let sustained = episodes(&mut connection, &session, &checkpoint, Duration::ZERO)?;
        connection.delete(&session).map(|()| [checkpoints, rested, sustained])
    };
    let (bwrap, [checkpoints, episodes, sustained]) = baselines::bwrap_around(bench.scratch.path(), steps)?;
    bench.report.timed("Checkpoint", &checkpoints).against("B", bwrap).at_most(0.4);
    bench
        .report
        .timed("An episode: rollback plus a run that writes", &episodes)
        .against("B", bwrap)
        .at_most(0.4);
    bench.report.timed("The same, back to back", &sustained).against("B", bwrap);
    bench.report.timed("Fork plus first run", &Samples::new(forks)).against("B", bwrap);
    Ok(())
}

/// The times until 100 forks are made, and until each has also had a run.
fn hundreds(target: &Target, parent: &str) -> Result<[Samples; 2]> {
    let (mut connection, mut with_runs) = (target.connect()?, Vec::new());
    let made = Samples::take(3, |_| {
        sleep(POOL_SHRINKS);
        let mut forks = Vec::new();
        let made = time(|| connection.fork(parent, json!({"count": 100})).map(|all| forks = all))?;
        let used =
            time(|| forks.iter().try_for_each(|fork| connection.run(fork, "test -e venv/p100/maa.py")))?;
        with_runs.push(made + used);
        forks.iter().try_for_each(|fork| connection.delete(fork)).map(|()| made)
    })?;
    Ok([made, Samples::new(with_runs)])
}

pub fn forks(bench: &mut Bench) -> Result<()> {
    let target = bench.target(&[])?;
    let mut connection = target.connect()?;
    let parent = connection.create(tasks::import(&target)?)?;
    connection.run(&parent, MAKE_VENV)?;
    baselines::shell(bench.scratch.path(), "sync")?;
    let (bwrap, [made, used]) = baselines::bwrap_around(bench.scratch.path(), || hundreds(&target, &parent))?;
    bench.report.timed("100 forks of a session that wrote 200 MB", &made).against("B", bwrap).at_most(50.0);
    bench.report.timed("The same, and then a run in each one's shell", &used).against("B", bwrap);
    connection.delete(&parent)
}
