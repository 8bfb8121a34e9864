//! The gateway's own files in the runtime directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Host, Kind, Result, RuntimeDir, new_id};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use crate::images::Setup;

const ADDRESS: &str = "address";
const HOST: &str = "host.json";
const IMAGES: &str = "images.json";

/// Claims the directory for as long as the file is open. A child never holds this kind of lock, not even between
/// `fork` and `exec`, so it is free the moment that a gateway is killed.
pub fn lock(runtime_dir: &RuntimeDir) -> Result<File> {
    let path = runtime_dir.0.join("gateway.lock");
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(&path)
        .cannot(format_args!("open {path:?}"))?;
    match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => Err(Kind::Conflict.because(format!(
            "another gateway is already using {:?}; stop it, or pass another --runtime-dir",
            runtime_dir.0
        ))),
        locked => locked.map(|()| file).cannot(format_args!("lock {path:?}")),
    }
}

pub fn token_file(runtime_dir: &RuntimeDir) -> PathBuf {
    runtime_dir.0.join("token")
}

/// The token that the last gateway made, or else a new one.
pub fn token(runtime_dir: &RuntimeDir) -> Result<String> {
    let path = token_file(runtime_dir);
    if let Some(kept) =
        fs::read_to_string(&path).ok().map(|kept| kept.trim().to_owned()).filter(|kept| !kept.is_empty())
    {
        return Ok(kept);
    }
    let token = format!("{}{}", new_id().simple(), new_id().simple());
    write_whole(&path, token.as_bytes()).cannot(format_args!("write {path:?}")).map(|()| token)
}

/// Tells the command line how this gateway makes sessions and keeps images, and scripts where it listens.
pub fn publish(host: &Host, images: &Setup, address: SocketAddr) -> Result<()> {
    let directory = &host.runtime_dir.0;
    let publish = || {
        write_whole(&directory.join(HOST), &serde_json::to_vec(host)?)?;
        write_whole(&directory.join(IMAGES), &serde_json::to_vec(images)?)?;
        write_whole(&directory.join(ADDRESS), address.to_string().as_bytes())
    };
    publish().cannot(format_args!("write in {directory:?}"))
}

pub fn withdraw(runtime_dir: &RuntimeDir) {
    let _ = fs::remove_file(runtime_dir.0.join(ADDRESS));
}

/// How the last gateway here made sessions, if there has been one.
pub fn read_host(runtime_dir: &RuntimeDir) -> Option<Host> {
    serde_json::from_slice(&fs::read(runtime_dir.0.join(HOST)).ok()?).ok()
}

/// How the last gateway here kept images, if there has been one.
pub fn read_image_setup(runtime_dir: &RuntimeDir) -> Option<Setup> {
    serde_json::from_slice(&fs::read(runtime_dir.0.join(IMAGES)).ok()?).ok()
}

fn write_whole(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("draft");
    File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?.write_all(content)?;
    fs::rename(draft, path)
}
