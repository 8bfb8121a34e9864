//! Building a task's image from its Dockerfile.

use std::{fs, thread};

use isoexec_integration::{Buildah, DebianTask, new_id};

use crate::client::{Connection, Result};
use crate::images::import;
use crate::report::{Samples, in_turns, time};
use crate::sessions::REST;
use crate::{Bench, baselines};

fn build(connection: &mut Connection, query: &str, context: &[u8]) -> Result<()> {
    let route = format!("/images/build?{query}");
    connection.begin("POST", &route, "application/x-tar", context.len() as u64, context)?;
    let mut events = Vec::new();
    connection.receive(&mut events)?;
    match String::from_utf8(events)? {
        events if events.contains("\"complete\"") => Ok(()),
        events => Err(format!("the build failed: {events}").into()),
    }
}

pub fn task(bench: &mut Bench) -> Result<()> {
    let (target, directory) = (bench.target(&[])?, bench.directory("builds")?);
    let (base, context) = (DebianTask::base(), DebianTask::context());
    fs::write(directory.join("base"), base.archive())?;
    import(&target, "base", &directory.join("base"))?;
    let buildah = Buildah::with_base(&directory, "overlay", &base);
    fs::write(directory.join("context.tar"), &context)?;
    baselines::shell(&directory, "mkdir context && tar -xf context.tar -C context")?;

    let ours = || {
        baselines::shell(&directory, "sync")?;
        let name = format!("cold:{}", new_id());
        time(|| build(&mut target.connect()?, &format!("name={name}&no_cache=1"), &context))
    };
    let theirs = || {
        baselines::shell(&directory, "sync")?;
        time(|| {
            buildah.build(&directory.join("context"), &format!("cold:{}", new_id()), &[]);
            Ok(())
        })
    };
    let (ours, theirs) = in_turns(3, ours, theirs)?;
    bench.report.timed("Cold build of a Debian task", &ours).against("`buildah build`", theirs).at_most(1.0);

    let mut connection = target.connect()?;
    let cached = |number| {
        thread::sleep(REST);
        time(|| build(&mut connection, &format!("name=cached:{number}"), &context))
    };
    let (bwrap, times) = baselines::bwrap_around(&directory, || Samples::take(60, cached))?;
    bench.report.timed("The same, cached", &times).against("B", bwrap).at_most(10.0);
    Ok(fs::remove_dir_all(directory)?)
}
