//! Runs in a session that exists.

use isoexec_integration::json;

use crate::client::Result;
use crate::report::{Samples, time};
use crate::{Bench, baselines};

pub fn back_to_back(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    let runs = |code, count| {
        let mut connection = target.connect()?;
        let session = connection.create(&workspace, json!({}))?;
        let samples = Samples::take(count, |_| time(|| connection.run(&session, code)));
        connection.delete(&session).and(samples)
    };
    let spawn = baselines::spawn()?;
    let row = bench
        .report
        .timed("A run of `true`, back to back", &runs("true", 3000)?)
        .against("S", spawn)
        .at_most(0.75);
    row.crowded(|clients| Ok(Samples::together(clients, |_| runs("true", 6400 / clients))?.p50()))?;
    bench
        .report
        .timed("The same for `n=$((n + 1))`, which changes the state", &runs("n=$((n + 1))", 1000)?)
        .against("S", spawn);
    Ok(())
}

/// Shell text that prints this many megabytes in lines of 100 bytes.
pub fn lines(megabytes: u64) -> String {
    format!("yes {} | head -c {megabytes}000000", "x".repeat(99))
}

pub fn output(bench: &mut Bench) -> Result<()> {
    let (target, workspace, code) = (bench.target(&[])?, bench.directory("workspace")?, lines(100));
    let stream = |code: &str, least: u64, count| {
        let mut connection = target.connect()?;
        let session = connection.create(&workspace, json!({}))?;
        let mut once =
            || match connection.discard("POST", &format!("{session}/run"), Some(json!({"code": code})))? {
                received if received >= least => Ok(()),
                received => Err(format!("only {received} bytes came").into()),
            };
        let samples = Samples::take(count, |_| time(&mut once));
        connection.delete(&session).and(samples)
    };
    let pipe = baselines::piped(&workspace, &code, 7)?;
    let row = bench
        .report
        .timed("100 MB of 100-byte lines", &stream(&code, 100_000_000, 7)?)
        .against("a pipe", pipe)
        .at_most(3.0);
    // Between them the clients get 320 MB; the figure is per 100.
    row.crowded(|clients| {
        let share = 320 / clients as u64;
        Ok(time(|| Samples::together(clients, |_| stream(&lines(share), share * 1_000_000, 1)))? / 3.2)
    })
}
