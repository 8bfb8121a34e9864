//! Importing and pulling images, creating sessions on them, and the room that they take.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use isoexec_integration::{Image, Registry, digest, host, json, process};

use crate::client::{Result, route_of};
use crate::footprint::kilobytes;
use crate::report::{Samples, time};
use crate::sessions::{REST, first_runs};
use crate::{Bench, Target, baselines};

const MEGABYTE: usize = 1_000_000;
/// Those of the layers of the large image. The small one has the first.
const LAYER_MEGABYTES: [usize; 5] = [100, 450, 300, 100, 50];

/// A tar of machine code, in files whose sizes are spread as a Linux root's are: half are under 4 KB, the mean is near
/// 40 KB, and a few are very large.
fn files(top: &str, megabytes: usize) -> Result<Vec<u8>> {
    let code = fs::read(host::executable())?;
    let mut rng = fastrand::Rng::with_seed(megabytes as u64);
    let mut tar = tar::Builder::new(Vec::new());
    for number in 0.. {
        let Some(left) = (megabytes * MEGABYTE).checked_sub(tar.get_ref().len()) else { break };
        let directory = format!("{top}/package-{}/module-{}", number / 100, number / 10);
        let mut append = |path: &str, kind, content: &[u8]| {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(0o755);
            header.set_size(content.len() as u64);
            tar.append_data(&mut header, path, content)
        };
        if number % 10 == 0 {
            append(&directory, tar::EntryType::Directory, &[])?;
        }
        // The number of heads in 40 tosses is nearly normal, which makes the sizes nearly log-normal.
        let doublings = rng.u64(..1 << 40).count_ones().saturating_sub(8);
        let size = rng.usize(1 << doublings >> 1..1 << doublings).min(left).min(code.len());
        let start = rng.usize(..=code.len() - size);
        append(&format!("{directory}/file-{number}"), tar::EntryType::Regular, &code[start..start + size])?;
    }
    Ok(tar.into_inner()?)
}

/// A layer as a registry has it, and the digest of its tar.
fn compressed(tar: &[u8]) -> Result<(Vec<u8>, String)> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(2));
    encoder.write_all(tar)?;
    Ok((encoder.finish()?, digest(tar)))
}

fn archive_of(layers: &[(Vec<u8>, String)]) -> Vec<u8> {
    let (layers, diff_ids): (_, Vec<_>) = layers.iter().cloned().unzip();
    Image { layers, overrides: json!({"rootfs": {"diff_ids": diff_ids}}) }.archive()
}

pub fn import(target: &Target, name: &str, archive: &Path) -> Result<()> {
    let mut connection = target.connect()?;
    let mut archive = File::open(archive)?;
    let route = format!("/images/import?name={name}");
    let mut socket = connection.begin("POST", &route, "application/x-tar", archive.metadata()?.len(), &[])?;
    io::copy(&mut archive, &mut socket)?;
    connection.receive(&mut io::sink()).map(drop)
}

/// The most MiB that the process which pulls `name` holds.
fn memory_to_pull(target: &Target, name: &str) -> Result<f64> {
    let gateway = target.own()?.pid();
    let mut connection = target.connect()?;
    thread::scope(|scope| {
        let pull = scope.spawn(|| connection.text("POST", "/images/pull", Some(json!({"name": name}))));
        let is_pulling = |pid: &u32| process::command_line(*pid).contains("image-worker pull");
        let mut worker = None;
        let mut peak = 0.0;
        while !pull.is_finished() {
            worker = worker.or_else(|| process::descendants(gateway).into_iter().find(is_pulling));
            peak = worker.map_or(0.0, |pid| kilobytes(pid, "status", "VmHWM:") / 1024.0).max(peak);
            thread::sleep(Duration::from_millis(5));
        }
        match pull.join().map_err(|_| "the pull panicked")?? {
            events if events.contains("\"complete\"") && peak > 0.0 => Ok(peak),
            events => Err(format!("the pull failed, or its worker was not seen: {events}").into()),
        }
    })
}

/// The life of a rollout, step by step, on an image of ten layers that has bash.
pub fn sessions(bench: &mut Bench) -> Result<()> {
    const STEPS: [&str; 4] =
        ["Create plus first run", "Checkpoint", "Fork plus first run", "Rollback plus first run"];
    let (target, directory) = (bench.target(&[])?, bench.directory("images")?);
    let image =
        (0..8).fold(Image::busybox().with_bash(), |image, number| image.layer(&format!("touch {number}")));
    fs::write(directory.join("archive"), image.archive())?;
    import(&target, "task", &directory.join("archive"))?;
    let mut connection = target.connect()?;
    let mut times = STEPS.map(|_| Vec::new());
    let mut rollout = |_| {
        let (mut session, mut fork, mut taken) = (String::new(), String::new(), json!(null));
        let mut steps = times.iter_mut();
        let mut step = |work: &mut dyn FnMut() -> Result<()>| {
            thread::sleep(REST);
            time(work).map(|took| steps.next().into_iter().for_each(|samples| samples.push(took)))
        };
        step(&mut || {
            session = route_of(&connection.post("/session", json!({"image": "task"}))?)?;
            connection.run(&session, "echo > /prepared")
        })?;
        step(&mut || {
            connection.post(&format!("{session}/checkpoints"), json!({})).map(|reply| taken = reply)
        })?;
        let from = json!({"checkpoint_id": taken["checkpoint_id"]});
        step(&mut || {
            fork = route_of(&connection.post(&format!("{session}/fork"), from.clone())?["sessions"][0])?;
            connection.run(&fork, "test -e /prepared")
        })?;
        connection.run(&session, "echo > /step")?;
        step(&mut || {
            connection.post(&format!("{session}/rollback"), from.clone())?;
            connection.run(&session, "test ! -e /step")
        })?;
        connection.delete(&fork).and_then(|()| connection.delete(&session))
    };
    let (bwrap, ()) = baselines::bwrap_around(&directory, || (0..60).try_for_each(&mut rollout))?;
    for (name, samples) in STEPS.into_iter().zip(times) {
        bench
            .report
            .timed(format!("{name}, on an image of ten layers"), &Samples::new(samples))
            .against("B", bwrap);
    }
    Ok(())
}

pub fn large(bench: &mut Bench) -> Result<()> {
    let directory = bench.directory("images")?;
    let mut layers = vec![compressed(&Image::busybox().layers[0])?];
    thread::scope(|scope| {
        let make = |(index, &megabytes)| {
            scope.spawn(move || compressed(&files(&format!("opt/{index}"), megabytes)?))
        };
        for thread in Vec::from_iter(LAYER_MEGABYTES.iter().enumerate().map(make)) {
            layers.push(thread.join().map_err(|_| "making a layer panicked")??);
        }
        Result::Ok(())
    })?;
    fs::write(directory.join("small"), archive_of(&layers[..2]))?;
    fs::write(directory.join("large"), archive_of(&layers))?;
    drop(layers);

    // With a spare, a create would not show what the image costs.
    let target = bench.target(&["--spares", "0"])?;
    baselines::shell(&directory, "mkdir oci && tar -xf large -C oci && sync")?;
    let ours = time(|| import(&target, "large", &directory.join("large")))?;
    let umoci = baselines::piped(&directory, "umoci unpack --image oci:latest bundle", 1)?;
    bench.report.value("Import of a 1 GB image", ours, "ms").against("`umoci unpack`", umoci).at_most(0.66);
    baselines::shell(&directory, "rm -r bundle && sync")?;

    import(&target, "small", &directory.join("small"))?;
    let workspace = bench.directory("workspace")?;
    let creates = |name| first_runs(&target, &workspace, (10, REST), "true", |_| json!({"image": name}));
    // They take turns, so that a drift of the machine falls on both.
    let (mut small, mut large) = (Vec::new(), Vec::new());
    for _ in 0..6 {
        small.push(creates("small")?[1].clone());
        large.push(creates("large")?[1].clone());
    }
    let [small, large] = [small, large].map(Samples::pooled);
    let row = bench.report.timed("Create plus first run on a 1 GB image, no spare", &large);
    row.against("on 100 MB", small.p50()).at_most(1.25);

    let registry = Registry::start();
    let name = registry.copy(&format!("oci:{}/oci", directory.display()), "large", &[]);
    let peak = memory_to_pull(&bench.target(&["--spares", "0"])?, &name)?;
    bench.report.value("Memory of the process that pulls a 1 GB image", peak, "MiB").at_most(64.0);
    Ok(fs::remove_dir_all(directory)?)
}

pub fn crowd(bench: &mut Bench) -> Result<()> {
    const IMAGES: usize = 200;
    let target = bench.target(&["--spares", "0"])?;
    let archive = bench.directory("images")?.join("archive");
    let store = target.own()?.upper_root().join("images");
    let mebibytes = || Result::Ok(host::sh(&store, "du -sk | cut -f1").trim().parse::<f64>()? / 1024.0);
    let base = compressed(&files("base", LAYER_MEGABYTES[0] / 2)?)?;
    let mut first = 0.0;
    for number in 0..IMAGES {
        let own = compressed(&files(&format!("task-{number}"), 0)?)?;
        fs::write(&archive, archive_of(&[base.clone(), own]))?;
        import(&target, &format!("task:{number}"), &archive)?;
        if number == 0 {
            first = mebibytes()?;
        }
    }
    let row = bench.report.value("Room for 200 images on one base of 50 MB", mebibytes()?, "MiB");
    row.against("the first", first).at_most(1.25);
    Ok(())
}
