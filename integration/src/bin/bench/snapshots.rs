//! Saving a session as an image.

use std::fs;

use isoexec_integration::{Image, json};

use crate::client::Result;
use crate::images::import;
use crate::report::{in_turns, time};
use crate::{Bench, baselines};

/// Makes 200 MB, which a session then unpacks. What `split` itself writes, ext4 sends to the disk at once.
const PACK: &str =
    "mkdir made; cd made; head -c 200000000 /dev/zero | split -a 4 -b 40000; tar -cf ../files.tar .";

pub fn large(bench: &mut Bench) -> Result<()> {
    let (target, directory) = (bench.target(&[])?, bench.directory("snapshots")?);
    baselines::shell(&directory, PACK)?;
    let image = Image::busybox().with_bash().layer(&format!("cp {:?} .", directory.join("files.tar")));
    fs::write(directory.join("archive"), image.archive())?;
    import(&target, "task", &directory.join("archive"))?;
    let (mut connection, mut number) = (target.connect()?, 0);
    let save = || {
        baselines::shell(&directory, "sync")?;
        let session = connection.create(json!({"image": "task", "cwd": "/work"}))?;
        connection.run(&session, "tar -xf /files.tar")?;
        // Taking a name from an earlier snapshot would add the time of removing that.
        number += 1;
        let took = time(|| {
            connection.post(&format!("{session}/snapshot"), json!({"name": format!("saved:{number}")}))
        });
        connection.delete(&session).and(took)
    };
    let sync = || {
        baselines::shell(&directory, "rm -rf plain; sync; mkdir plain; busybox tar -xf files.tar -C plain")?;
        time(|| baselines::shell(&directory, "sync -f plain"))
    };
    let (saves, sync) = in_turns(5, save, sync)?;
    let row = bench.report.timed("Snapshot of a session that wrote 200 MB in 5,000 files", &saves);
    row.against("`sync` of those bytes", sync).at_most(1.5);
    Ok(fs::remove_dir_all(directory)?)
}
