//! Unpacking a plain tar into any directory that the file routes serve.

use std::io;
use std::path::Path;

use isoexec_protocol::{Channel, Context, Reply, Result};
use rustix::fs::{self, AtFlags, OFlags};
use rustix::io::Errno;

use super::plan::{self, Plan};
use super::{Destination, Spooled, unpack};
use crate::files::{About, Files, Last, Place, Served};
use crate::id_map::IdMap;
use crate::layers::Layer;
use crate::layers::allowance::Claim;
use crate::tree;
use crate::tree::members::Convention;
use crate::tree::space::Space;

/// Receives a tar into `spool`, and unpacks it at `path`, which is made if it is missing.
pub fn receive_directory(files: &Files, path: &Path, spool: &Layer, client: &mut Channel) -> Result<Reply> {
    let file = Spooled::new_file(spool)?;
    files.assume_rights()?;
    let place = files.resolve_writable(path, Last::Follow)?;
    let missing = count_missing(&place).about("unpack into", path)?;
    let disk_room = Space::of(&file).cannot("keep the archive")?.bytes.room();
    let archive =
        Spooled::receive(file, Convention::Plain, size_limit(files, &place).min(disk_room), client)?;

    let spelt =
        tree::join(&place.mount.spelt, place.path.strip_prefix(&place.mount.dest).unwrap_or(&place.path));
    let prepare = || -> Result<_> {
        let (parent, name) = place.made_parent().about("make the directory", path)?;
        let destination = Destination {
            files,
            is_new: tree::ensure_dir(parent, name, 0o755).about("make the directory", path)?,
            directory: place.open(OFlags::PATH | OFlags::DIRECTORY).about("unpack into", path)?,
            top: &place.path,
            spelt: &spelt,
            owners: IdMap::default(),
            convention: Convention::Plain,
        };
        let plan = plan::make(&destination, &archive)?;
        let claims = files.mounts().iter().filter_map(|mount| claim(&destination, &plan, mount).transpose());
        let claims = claims.collect::<Result<Vec<_>>>()?;
        Ok((destination, plan, claims))
    };
    let (destination, plan, claims) = prepare().inspect_err(|_| remove_made(&place, missing))?;
    let unpacked = unpack::carry_out(&destination, &archive, plan);
    claims.into_iter().for_each(Claim::keep);
    unpacked.map(|()| Reply::Done)
}

/// How many of the last names in the path of `place` do not exist yet.
fn count_missing(place: &Place<'_>) -> io::Result<usize> {
    for (count, path) in place.path.ancestors().enumerate() {
        match place.above(path).open(OFlags::PATH | OFlags::DIRECTORY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            opened => return opened.map(|_| count),
        }
    }
    Err(Errno::NOENT.into())
}

/// Removes the `count` directories that were made for an archive which was then refused.
fn remove_made(place: &Place<'_>, count: usize) {
    for path in place.path.ancestors().take(count) {
        if let Ok((parent, name)) = place.above(path).parent() {
            // One that the session has filled meanwhile stays.
            let _ = fs::unlinkat(parent, name, AtFlags::REMOVEDIR);
        }
    }
}

/// The most that all the mounts at and beneath `place` could take together.
fn size_limit(files: &Files, place: &Place<'_>) -> u64 {
    let beneath = files.mounts().iter().filter(|mount| mount.dest.starts_with(&place.path));
    let mounts = beneath.filter(|mount| mount.dest != place.mount.dest).chain([place.mount]);
    let limits =
        mounts.map(|mount| Some(mount.allowance.limit).filter(|&limit| limit != 0).unwrap_or(u64::MAX));
    limits.fold(0, u64::saturating_add)
}

/// Sets aside the room for all that `plan` writes to `mount`.
fn claim<'a>(destination: &Destination<'_>, plan: &Plan, mount: &'a Served) -> Result<Option<Claim<'a>>> {
    let Some(&bytes) = plan.bytes_by_mount.get(&mount.dest) else { return Ok(None) };
    let place = destination.files.resolve(&mount.dest, Last::Keep)?;
    let mut claim = mount.allowance.claim(Path::new(""));
    let mut reserve = || {
        claim.extend(bytes)?;
        let free = Space::of(place.open(OFlags::PATH)?)?.bytes.free;
        if bytes > free { Err(Errno::NOSPC.into()) } else { io::Result::Ok(()) }
    };
    reserve().about("unpack the archive in", &mount.spelt)?;
    Ok(Some(claim))
}
