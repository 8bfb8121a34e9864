//! Runs in a session that exists.

use std::process::Command;

use isoexec_integration::json;

use crate::client::{Result, over};
use crate::report::{Samples, in_turns, time};
use crate::{Bench, baselines};

pub const PIPELINE: &str = "cd . && ls | head";

pub fn pipeline(bench: &mut Bench) -> Result<()> {
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    baselines::shell(&workspace, "touch $(seq 20)")?;
    let mut connection = target.connect()?;
    let session = connection.create(over(&workspace))?;
    let mut bash = Command::new("/bin/bash");
    // It gets the variables that the benchmark's gateways have.
    let variables =
        std::env::vars_os().filter(|(name, _)| ["PATH", "HOME", "LANG"].iter().any(|it| name == it));
    bash.args(["-c", PIPELINE]).current_dir(&workspace).env_clear().envs(variables);
    for (name, body, most) in [
        ("in the shell", json!({"code": PIPELINE}), 0.8),
        ("`fresh`", json!({"code": PIPELINE, "fresh": true}), 1.2),
    ] {
        let ours = || time(|| connection.run_with(&session, body.clone()));
        let (ours, plain) = in_turns(500, ours, || baselines::timed(&mut bash))?;
        bench
            .report
            .timed(format!("`cd . && ls \\| head`, {name}"), &ours)
            .against("`bash -c`", plain)
            .at_most(most);
    }
    connection.delete(&session)
}

pub fn output(bench: &mut Bench) -> Result<()> {
    const BYTES: u64 = 100_000_000;
    let (target, workspace) = (bench.target(&[])?, bench.directory("workspace")?);
    let code = format!("yes {} | head -c {BYTES}", "x".repeat(99));
    let mut connection = target.connect()?;
    let session = connection.create(over(&workspace))?;
    let mut stream =
        || match connection.discard("POST", &format!("{session}/run"), Some(json!({"code": code})))? {
            BYTES.. => Ok(()),
            received => Err(format!("only {received} bytes came").into()),
        };
    let samples = Samples::take(7, |_| time(&mut stream))?;
    let pipe = baselines::piped(&workspace, &code, 7)?;
    bench.report.timed("Output of 100 MB in 100-byte lines", &samples).against("a pipe", pipe).at_most(3.0);
    connection.delete(&session)
}
