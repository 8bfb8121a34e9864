//! nitrobox, the nearest rival, beside us on the same Debian root.

use std::collections::HashMap;
use std::process::Command;

use isoexec_integration::host;

use crate::client::Result;
use crate::report::{Samples, time};
use crate::runs::PIPELINE;
use crate::sessions::{REST, cycles, first_runs};
use crate::tasks::{self, Chroot};
use crate::{Bench, checkpoints};

pub fn compare(bench: &mut Bench) -> Result<()> {
    let Some(python) = bench.options.nitrobox.clone() else { return Ok(()) };
    let (target, root) = (bench.target(&[])?, Chroot::new(bench)?);
    // It has loopback alone, and can leave no mount or process behind.
    let mut rival = Command::new("unshare");
    rival.args(["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]).arg(python);
    rival
        .args(["-c", include_str!("nitrobox.py")])
        .arg(&root.0)
        .arg(bench.directory("nitrobox")?)
        .arg(PIPELINE);
    let mut theirs: HashMap<String, Vec<f64>> = serde_json::from_str(&host::output(&mut rival))?;

    let (body, mut connection) = (tasks::import(&target)?, target.connect()?);
    let session = connection.create(body.clone())?;
    let checkpoint = connection.checkpoint(&session)?;
    for (name, ours) in [
        ("create plus first run", first_runs(&target, REST, |_| body.clone())?),
        ("sustained create-run-delete", cycles(&mut connection, &body)?),
        ("an episode", checkpoints::episodes(&mut connection, &session, &checkpoint, REST)?),
        ("a short pipeline", Samples::take(300, |_| time(|| connection.run(&session, PIPELINE)))?),
    ] {
        let theirs = Samples::new(theirs.remove(name).ok_or(name)?).p50();
        bench.report.value(format!("Beside nitrobox: {name}"), ours.p50(), "ms").against("nitrobox", theirs);
    }
    connection.delete(&session)
}
