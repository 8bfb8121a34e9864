//! Saving a session as an image, and resuming that.

use std::{fs, thread};

use isoexec_integration::{Image, json};

use crate::client::{Result, route_of};
use crate::images::import;
use crate::report::{Samples, time};
use crate::sessions::REST;
use crate::{Bench, baselines};

/// Each makes 200 MB, which a session then unpacks. What `split` itself writes, ext4 sends to the disk at once.
const FILES: [(&str, &str); 2] = [
    ("in one file", "head -c 200000000 /dev/zero > file"),
    ("in 5,000 files", "head -c 200000000 /dev/zero | split -a 4 -b 40000"),
];

pub fn large(bench: &mut Bench) -> Result<()> {
    let (target, directory) = (bench.target(&[])?, bench.directory("snapshots")?);
    let mut connection = target.connect()?;
    let mut number = 0;
    for (shape, make) in FILES {
        let pack = format!("mkdir made; cd made; {make}; tar -cf ../files.tar .; cd ..; rm -r made");
        baselines::shell(&directory, &pack)?;
        let image = Image::busybox().with_bash().layer(&format!("cp {:?} .", directory.join("files.tar")));
        fs::write(directory.join("archive"), image.archive())?;
        import(&target, "task", &directory.join("archive"))?;
        let (mut saves, mut syncs) = (Vec::new(), Vec::new());
        // They take turns, so that a drift of the disk falls on both.
        for _ in 0..5 {
            baselines::shell(
                &directory,
                "rm -rf plain; sync; mkdir plain; busybox tar -xf files.tar -C plain",
            )?;
            syncs.push(time(|| baselines::shell(&directory, "sync -f plain"))?);
            let session = route_of(&connection.post("/session", json!({"image": "task", "cwd": "/work"}))?)?;
            connection.run(&session, "tar -xf /files.tar")?;
            // Taking a name from an earlier snapshot would add the time of removing that.
            number += 1;
            let name = json!({"name": format!("saved:{number}")});
            saves.push(time(|| connection.post(&format!("{session}/snapshot"), name).map(drop))?);
            connection.delete(&session)?;
        }
        let row = bench
            .report
            .timed(format!("Snapshot of an image session that wrote 200 MB {shape}"), &Samples::new(saves));
        row.against("`sync` of those bytes", Samples::new(syncs).p50()).at_most(1.5);
    }
    let resume = |_| {
        thread::sleep(REST);
        let mut session = String::new();
        let took = time(|| {
            session = route_of(&connection.post("/session", json!({"image": format!("saved:{number}")}))?)?;
            connection.run(&session, "true")
        })?;
        connection.delete(&session).map(|()| took)
    };
    let (bwrap, times) = baselines::bwrap_around(&directory, || Samples::take(60, resume))?;
    bench.report.timed("Create plus first run, from a snapshot", &times).against("B", bwrap);
    Ok(fs::remove_dir_all(directory)?)
}
