//! The images that are measured on, and importing a large one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::thread;

use flate2::Compression;
use flate2::write::GzEncoder;
use isoexec_integration::{Image, digest, host, json};

use crate::client::Result;
use crate::report::time;
use crate::{Bench, Target, baselines};

const MEGABYTE: usize = 1_000_000;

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

/// An image with a layer of each of these sizes.
pub fn of_megabytes(sizes: &[usize]) -> Result<Image> {
    let layers = thread::scope(|scope| {
        let make = |(index, &size)| scope.spawn(move || compressed(&files(&format!("opt/{index}"), size)?));
        let threads = Vec::from_iter(sizes.iter().enumerate().map(make));
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| "making a layer panicked")?)
            .collect::<Result<Vec<_>>>()
    })?;
    let (layers, diff_ids): (_, Vec<_>) = layers.into_iter().unzip();
    Ok(Image { layers, overrides: json!({"rootfs": {"diff_ids": diff_ids}}) })
}

pub fn import(target: &Target, name: &str, archive: &Path) -> Result<()> {
    let mut connection = target.connect()?;
    let mut archive = File::open(archive)?;
    let route = format!("/images/import?name={name}");
    let mut socket = connection.begin("POST", &route, "application/x-tar", archive.metadata()?.len(), &[])?;
    io::copy(&mut archive, &mut socket)?;
    connection.receive(&mut io::sink()).map(drop)
}

/// Imports `count` images of ten layers, and returns their names. They share BusyBox and this machine's bash.
pub fn import_small(target: &Target, count: usize) -> Result<Vec<String>> {
    let (base, archive) = (Image::busybox().with_bash(), tempfile::NamedTempFile::new()?);
    let import = |number| {
        let add =
            |image: Image, layer| image.layer(&format!("mkdir usr etc lib; touch etc/{number}.{layer}"));
        fs::write(&archive, (base.layers.len()..10).fold(base.clone(), add).archive())?;
        let name = format!("small:{number}");
        import(target, &name, archive.path()).map(|()| name)
    };
    (0..count).map(import).collect()
}

pub fn large(bench: &mut Bench) -> Result<()> {
    let (target, directory) = (bench.target(&[])?, bench.directory("images")?);
    fs::write(directory.join("large"), of_megabytes(&[100, 450, 300, 100, 50])?.archive())?;
    baselines::shell(&directory, "mkdir oci && tar -xf large -C oci && sync")?;
    let ours = time(|| import(&target, "large", &directory.join("large")))?;
    let umoci = baselines::piped(&directory, "umoci unpack --image oci:latest bundle", 1)?;
    bench.report.value("Import of a 1 GB image", ours, "ms").against("`umoci unpack`", umoci).at_most(0.66);
    Ok(fs::remove_dir_all(directory)?)
}
