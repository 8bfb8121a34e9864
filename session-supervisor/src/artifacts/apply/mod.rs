//! Taking an archive of changes into a live session, through its own tree and with its own rights.

mod model;
mod plan;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Channel, Context, Kind, Reply, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use self::plan::Step;
use super::Overlay;
use crate::files::{About, Draft, Files, Last};
use crate::layers::Layer;
use crate::transfer::Inflow;
use crate::tree::members::{self, Convention, EntryKind, Member};
use crate::tree::{self, Attributes, Meta};

/// Tar's headers and padding take some room beyond the files.
const SLACK_BYTES: u64 = 64 << 10;

/// Receives an archive into `spool`, checks all of it, and only then unpacks it. `room` is what may still be written.
pub fn receive(
    overlay: &Overlay,
    files: &Files,
    spool: &Layer,
    room: u64,
    client: &mut Channel,
) -> Result<Reply> {
    let limit = room.saturating_add(SLACK_BYTES);
    let mut archive = tree::create_file(spool.directory(), "archive", 0o600).cannot("keep the archive")?;
    let mut inflow = io::BufReader::with_capacity(tree::CHUNK_BYTES, Inflow::new(client).take(limit));
    if io::copy(&mut inflow, &mut archive).cannot("keep the archive")? == limit {
        return Err(Kind::TooLarge.because(format!(
            "the archive is larger than the {room} bytes that the size limit and the disk leave"
        )));
    }
    files.assume_rights()?;
    let top = &overlay.volume.plan.dest;
    let workspace = files.resolve(top, Last::Keep)?;
    let directory = workspace.open(OFlags::PATH).about("open", top)?;
    let destination = Destination { overlay, files, directory, spelt: &workspace.mount.spelt };
    let plan = plan::make(&destination, &archive, room, limit)?;

    let mut unpacker = Unpacker { destination, directories: BTreeMap::new() };
    plan.deletions.iter().try_for_each(|step| unpacker.delete(step))?;
    let mut writes = plan.writes.into_iter();
    members::for_each(&archive, Convention::Layer, limit, |member| match writes.next().flatten() {
        Some(step) => unpacker.unpack(step, member),
        None => Ok(()),
    })?;
    unpacker.finish().map(|()| Reply::Done)
}

/// The workspace as the session sees it.
struct Destination<'a> {
    overlay: &'a Overlay,
    files: &'a Files,
    directory: OwnedFd,
    /// Its path as the request that made the session spelt it.
    spelt: &'a Path,
}

impl Destination<'_> {
    fn absolute(&self, path: &Path) -> PathBuf {
        tree::join(&self.overlay.volume.plan.dest, path)
    }

    /// The attributes that a member gets here. As with tar, only root gets the archive's owners.
    fn attributes_for(&self, member: &Member<'_>) -> Attributes {
        let mut attributes = member.attributes.clone();
        let owner = attributes.owner.filter(|_| self.files.rights().may_chown());
        attributes.owner = owner.map(|owner| self.overlay.owners.apply(owner));
        attributes.xattrs.retain(|(name, _)| {
            !["security.", "trusted."].iter().any(|space| name.to_string_lossy().starts_with(space))
        });
        attributes
    }
}

struct Unpacker<'a> {
    destination: Destination<'a>,
    /// These get their attributes last, or a read-only one could not be filled.
    directories: BTreeMap<PathBuf, Attributes>,
}

impl Unpacker<'_> {
    fn delete(&self, Step { path, kind }: &Step) -> Result<()> {
        let workspace = &self.destination.directory;
        let delete = || {
            if *kind == EntryKind::Whiteout {
                return tree::open_parent(workspace, path)
                    .and_then(|(parent, name)| tree::remove_all(parent, name));
            }
            let directory = tree::open_dir(workspace, path)?;
            tree::entries(&directory)?.iter().try_for_each(|(name, _)| tree::remove_all(&directory, name))
        };
        tree::if_present(delete()).map(drop).about("delete", path)
    }

    fn unpack(&mut self, Step { path, kind }: Step, mut member: Member<'_>) -> Result<()> {
        let destination = &self.destination;
        let place = destination.files.resolve_writable(&destination.absolute(&path), Last::Keep)?;
        let (parent, name) = place.made_parent().about("unpack", &path)?;
        let attributes = destination.attributes_for(&member);
        let unpacked = match kind {
            EntryKind::Directory => {
                self.directories.insert(path.clone(), attributes);
                make_directory(&parent, name)
            }
            EntryKind::File => Draft::new(&parent).and_then(|draft| {
                member.write_to(&draft.file)?;
                attributes.give(&draft.file)?;
                if tree::if_present(Meta::at(&parent, name))?.is_some_and(|old| old.is_dir()) {
                    tree::remove_all(&parent, name)?;
                }
                draft.publish(name)
            }),
            EntryKind::HardLink(target) => {
                let (from, old_name) =
                    tree::open_parent(&destination.directory, &target).about("link to", &target)?;
                tree::remove_all(&parent, name)
                    .and_then(|()| Ok(fs::linkat(from, old_name, &parent, name, AtFlags::empty())?))
            }
            EntryKind::Symlink(target) => tree::remove_all(&parent, name)
                .and_then(|()| Ok(fs::symlinkat(target, &parent, name)?))
                .and_then(|()| attributes.give_at(&parent, name, FileType::Symlink)),
            _ => tree::remove_all(&parent, name)
                .and_then(|()| Ok(fs::mknodat(&parent, name, FileType::Fifo, Mode::empty(), 0)?))
                .and_then(|()| attributes.give_at(&parent, name, FileType::Fifo)),
        };
        unpacked.about("unpack", &path)
    }

    fn finish(self) -> Result<()> {
        for (path, attributes) in self.directories.iter().rev() {
            let directory = tree::open_dir(&self.destination.directory, path);
            match tree::if_present(directory.and_then(|directory| attributes.give(&directory.into()))) {
                // A session may write in a directory that is not its own to change.
                Err(error) if tree::has_errno(&error, &[Errno::PERM, Errno::ACCESS, Errno::ROFS]) => {}
                given => given.map(drop).about("set the attributes of", path)?,
            }
        }
        Ok(())
    }
}

/// Leaves a directory that its owner can fill.
fn make_directory(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match tree::if_present(Meta::at(parent, name))? {
        Some(old) if old.is_dir() && old.mode & 0o700 == 0o700 => Ok(()),
        Some(old) if old.is_dir() => {
            // If the directory is not the session's to change, writing in it will say so.
            let _ = fs::chmod(
                tree::path_of(&tree::open(parent, name, OFlags::PATH)?),
                Mode::from_raw_mode(old.mode | 0o700),
            );
            Ok(())
        }
        _ => tree::remove_all(parent, name).and_then(|()| tree::ensure_dir(parent, name, 0o700)).map(drop),
    }
}
