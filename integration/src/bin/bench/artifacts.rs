//! Diff, commit and delete.

use isoexec_integration::{Value, json};

use crate::Bench;
use crate::baselines::{self, MAKE_VENV};
use crate::client::{Connection, Result};
use crate::files::make_tree;
use crate::report::{Samples, time};
use crate::sessions::REST;

pub fn diff(bench: &mut Bench) -> Result<()> {
    let (target, plain) = (bench.target(&[])?, bench.directory("plain")?);
    baselines::shell(&plain, MAKE_VENV)?;
    let mut connection = target.connect()?;
    let session = connection.create(&bench.directory("workspace")?, json!({}))?;
    connection.run(&session, &format!("cp -a {}/venv . || ({MAKE_VENV})", plain.display()))?;
    let tar = baselines::piped(&plain, "tar czf - venv", 1)?;
    let samples = Samples::take(1, |_| time(|| connection.discard("GET", &format!("{session}/diff"), None)))?;
    bench.report.timed("Diff of 200 MB in 5,000 files", &samples).against("`tar czf`", tar).at_most(0.5);
    connection.delete(&session)
}

pub fn commit(bench: &mut Bench) -> Result<()> {
    const CHANGE: &str = "for d in 1 2 3 4 5 6 7 8 9 10; do echo changed >>tree/$d/f1.py; done";
    let (target, small, large) = (bench.target(&[])?, bench.directory("small")?, bench.directory("large")?);
    baselines::shell(&small, &make_tree(1000))?;
    baselines::shell(&large, &format!("{} && cp -al tree ../large-copy && sync", make_tree(100_000)))?;
    let mut connection = target.connect()?;
    let mut commits = |workspace| {
        Samples::take(15, |_| {
            // Before Linux 6.13, a write in the same tick as a session's start counts as a conflict.
            std::thread::sleep(REST);
            let session = connection.create(workspace, json!({}))?;
            connection.run(&session, CHANGE)?;
            let commit = timed_commit(&mut connection, &session, json!({}), 10);
            connection.delete(&session).and(commit)
        })
    };
    let (in_small, in_large) = (commits(&small)?, commits(&large)?);
    let rsync = baselines::piped(&large, "rsync -aHAX --delete tree/ ../large-copy/", 1)?;
    bench
        .report
        .timed("Commit of 10 files among 100,000", &in_large)
        .against("among 1,000", in_small.p50())
        .at_most(2.0);
    bench.report.timed("The same", &in_large).against("`rsync`", rsync);
    Ok(())
}

pub fn commit_paths(bench: &mut Bench) -> Result<()> {
    let target = bench.target(&[])?;
    let mut connection = target.connect()?;
    let mut commits = |changes: usize| {
        // Every tenth file of the tree.
        let paths: Vec<_> =
            (0..changes / 10).map(|n| format!("tree/{}/f{}.py", n / 10 + 1, n % 10 * 10 + 1)).collect();
        Samples::take(3, |_| {
            let session = connection.create(&bench.directory("workspace")?, json!({}))?;
            connection.run(&session, &format!("{}; sync", make_tree(changes)))?;
            let commit = timed_commit(&mut connection, &session, json!({"paths": paths}), paths.len());
            connection.delete(&session).and(commit)
        })
    };
    let few = commits(5000)?;
    let many = commits(50_000)?;
    bench
        .report
        .timed("Commit of 5,000 paths among 50,000 changes", &many)
        .against("500 among 5,000", few.p50())
        .at_most(15.0);
    Ok(())
}

/// Fails unless the commit writes at least `expected` changes, since one that writes nothing is fast.
fn timed_commit(connection: &mut Connection, session: &str, options: Value, expected: usize) -> Result<f64> {
    time(|| match connection.post(&format!("{session}/commit"), options)? {
        reply if reply["committed"].as_u64() >= Some(expected as u64) => Ok(()),
        reply => Err(format!("a commit of {expected} changes gave {reply}").into()),
    })
}

pub fn delete(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    let mut connection = target.connect()?;
    let samples = Samples::take(3, |_| {
        let session = connection.create(&workspace, json!({}))?;
        connection.run(&session, &make_tree(20_000))?;
        time(|| connection.delete(&session))
    })?;
    bench.report.timed("DELETE with 20,000 files in the upper", &samples).at_most(10.0);
    Ok(())
}
