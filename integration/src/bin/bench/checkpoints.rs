//! Checkpoint, rollback and fork.

use std::time::Duration;

use isoexec_integration::json;

use crate::Bench;
use crate::baselines::{self, MAKE_VENV};
use crate::client::{Result, route_of};
use crate::report::{Samples, time};
use crate::sessions::REST;

/// Until the gateway has only its usual few spares again.
const POOL_SHRINKS: Duration = Duration::from_millis(5500);
/// Sessions are deleted this many at a time. Removing a large upper takes seconds, and would slow the next sample.
const DELETED_TOGETHER: usize = 10;

pub fn small(bench: &mut Bench) -> Result<()> {
    after(bench, "1 KB", "head -c 1000 /dev/zero >data", 50)
}

pub fn large(bench: &mut Bench) -> Result<()> {
    after(bench, "200 MB", MAKE_VENV, 7)
}

/// Each of `count` new sessions runs `write`, and then takes its first checkpoint.
fn after(bench: &mut Bench, size: &str, write: &str, count: usize) -> Result<()> {
    let (target, workspace, plain) =
        (bench.target(&[])?, bench.directory("workspace")?, bench.directory("plain")?);
    baselines::shell(&plain, &format!("mkdir from && cd from && {write}"))?;
    let copy = baselines::piped(&plain, "cp -a from to$$", 3)?;
    // Or the kernel would write those copies back during the baseline.
    baselines::shell(&plain, "rm -r ./*")?;
    let (mut connection, mut rollbacks, mut used) = (target.connect()?, Vec::new(), Vec::new());
    let sample = |_| {
        let (session, mut taken) = (connection.create(&workspace, json!({}))?, json!(null));
        connection.run(&session, write)?;
        std::thread::sleep(REST);
        let checkpoint = time(|| {
            connection.post(&format!("{session}/checkpoints"), json!({})).map(|reply| taken = reply)
        })?;
        for _ in 0..100 / count {
            connection.run(&session, "echo a bad step >step")?;
            std::thread::sleep(REST / 3);
            rollbacks.push(time(|| {
                connection
                    .post(&format!("{session}/rollback"), json!({"checkpoint_id": taken["checkpoint_id"]}))?;
                connection.run(&session, "test ! -e step")
            })?);
        }
        used.push(session);
        if used.len() == DELETED_TOGETHER {
            used.drain(..).try_for_each(|session| connection.delete(&session))?;
        }
        Ok(checkpoint)
    };
    let (bwrap, checkpoints) = baselines::bwrap_around(&workspace, || Samples::take(count, sample))?;
    bench
        .report
        .timed(format!("Checkpoint after writing {size}"), &checkpoints)
        .against("B", bwrap)
        .at_most(0.4);
    bench.report.timed("The same", &checkpoints).against("`cp -a`", copy);
    bench
        .report
        .timed(format!("Rollback plus first run, {size}"), &Samples::new(rollbacks))
        .against("B", bwrap)
        .at_most(1.0);
    used.iter().try_for_each(|session| connection.delete(session))
}

/// A process that stands in the workspace keeps the overlay from being swapped for a new one.
pub fn beside_server(bench: &mut Bench) -> Result<()> {
    second_checkpoint(bench, "one file", "head -c 200M /dev/urandom >large")?;
    second_checkpoint(bench, "5,000 files", MAKE_VENV)
}

fn second_checkpoint(bench: &mut Bench, shape: &str, write: &str) -> Result<()> {
    let target = bench.target(&[])?;
    let workspace = bench.directory("workspace")?;
    let mut connection = target.connect()?;
    let mut used = Vec::new();
    let sample = |_| {
        let session = connection.create(&workspace, json!({}))?;
        let route = format!("{session}/checkpoints");
        connection.run(&session, &format!("{write}; sleep 1000 >server.log 2>&1 &"))?;
        connection.post(&route, json!({}))?;
        connection.run(&session, "sync; head -c 1000 /dev/zero >data")?;
        used.push(session);
        std::thread::sleep(REST);
        time(|| connection.post(&route, json!({})))
    };
    let (bwrap, samples) = baselines::bwrap_around(&workspace, || Samples::take(5, sample))?;
    bench
        .report
        .timed(format!("Second checkpoint beside a live server: 200 MB in {shape}, then 1 KB"), &samples)
        .against("B", bwrap)
        .at_most(2.0);
    used.iter().try_for_each(|session| connection.delete(session))
}

pub fn fork(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    let mut connection = target.connect()?;
    let parent = connection.create(&workspace, json!({}))?;
    connection.run(&parent, &format!("{MAKE_VENV}; sync"))?;
    let bwrap = baselines::bwrap(&workspace)?;
    let free_mib = || {
        rustix::fs::statvfs(&workspace)
            .map(|space| (space.f_bfree * space.f_frsize) as f64 / f64::from(1 << 20))
    };
    let mut forks = |count: usize, rest: Duration| {
        std::thread::sleep(rest);
        let (mut reply, free) = (json!(null), free_mib()?);
        let took = time(|| {
            connection.post(&format!("{parent}/fork"), json!({"count": count})).map(|forks| reply = forks)
        })?;
        let used = free - free_mib()?;
        for fork in reply["sessions"].as_array().ok_or("no sessions")? {
            connection.run(&route_of(fork)?, "test -e venv/p100/maa.py")?;
            connection.delete(&route_of(fork)?)?;
        }
        Result::Ok((took, used))
    };
    let one = Samples::take(100, |_| Ok(forks(1, REST)?.0))?;
    let mut disk: f64 = 0.0;
    let hundred = Samples::take(3, |_| {
        forks(100, POOL_SHRINKS).inspect(|(_, used)| disk = disk.max(*used)).map(|(took, _)| took)
    })?;
    bench.report.timed("One fork of a session with 200 MB", &one).against("B", bwrap).at_most(1.0);
    bench.report.timed("100 forks of it", &hundred).against("B", bwrap).at_most(100.0);
    bench.report.value("Disk for those", disk, "MiB");
    connection.delete(&parent)
}
