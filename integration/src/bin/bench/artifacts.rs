//! Diff and commit.

use isoexec_integration::json;

use crate::Bench;
use crate::baselines::{self, MAKE_VENV};
use crate::client::{Result, over};
use crate::files::make_tree;
use crate::report::{Samples, time};
use crate::sessions::REST;

pub fn diff(bench: &mut Bench) -> Result<()> {
    let (target, plain) = (bench.target(&[])?, bench.directory("plain")?);
    baselines::shell(&plain, MAKE_VENV)?;
    let mut connection = target.connect()?;
    let session = connection.create(over(&bench.directory("workspace")?))?;
    connection.run(&session, &format!("cp -a {}/venv . || ({MAKE_VENV})", plain.display()))?;
    let tar = baselines::piped(&plain, "tar cf - venv | gzip -1", 1)?;
    let samples = Samples::take(1, |_| time(|| connection.discard("GET", &format!("{session}/diff"), None)))?;
    bench
        .report
        .timed("Diff of 200 MB in 5,000 files", &samples)
        .against("`tar` and `gzip -1`", tar)
        .at_most(0.5);
    connection.delete(&session)
}

pub fn commit(bench: &mut Bench) -> Result<()> {
    const CHANGE: &str = "for d in 1 2 3 4 5 6 7 8 9 10; do echo changed >>tree/$d/f1.py; done";
    let (target, workspace) = (bench.target(&[])?, bench.directory("large")?);
    baselines::shell(&workspace, &format!("{} && cp -a tree ../large-copy && sync", make_tree(100_000)))?;
    let mut connection = target.connect()?;
    let commits = Samples::take(15, |_| {
        // Before Linux 6.13, a write in the same tick as a session's start counts as a conflict.
        std::thread::sleep(REST);
        let session = connection.create(over(&workspace))?;
        connection.run(&session, CHANGE)?;
        std::thread::sleep(REST);
        // A commit that writes nothing is fast.
        let took = time(|| match connection.post(&format!("{session}/commit"), json!({}))? {
            reply if reply["committed"].as_u64() >= Some(10) => Ok(()),
            reply => Err(format!("a commit of 10 changes gave {reply}").into()),
        });
        connection.delete(&session).and(took)
    })?;
    let rsync = baselines::piped(&workspace, "rsync -aHAX --delete tree/ ../large-copy/", 1)?;
    bench.report.timed("Commit of 10 files among 100,000", &commits).against("`rsync`", rsync);
    Ok(())
}
