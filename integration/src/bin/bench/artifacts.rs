//! Diff, commit and delete.

use isoexec_integration::json;

use crate::Bench;
use crate::baselines::{self, MAKE_VENV};
use crate::client::Result;
use crate::files::make_tree;
use crate::report::{Samples, time};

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
            let session = connection.create(workspace, json!({}))?;
            connection.run(&session, CHANGE)?;
            let commit = time(|| connection.post(&format!("{session}/commit"), json!({})));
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
