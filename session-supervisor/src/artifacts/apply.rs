//! Taking an archive of changes into a live session, through its own tree and with its own rights.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Channel, Context, Kind, Reply, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::Overlay;
use super::members::{self, EntryKind, Member};
use crate::files::{About, Draft, Files, Last};
use crate::layers::Layer;
use crate::transfer::Inflow;
use crate::tree::{self, Attributes, Meta};

/// Tar's headers and padding take some room beyond the files.
const SLACK_BYTES: u64 = 64 << 10;
/// The size limit counts whole blocks of the file system, which are nearly always this large.
const DISK_BLOCK_BYTES: u64 = 4096;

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
    let mut inflow =
        io::BufReader::with_capacity(crate::transfer::CHUNK_BYTES, Inflow::new(client).take(limit));
    if io::copy(&mut inflow, &mut archive).cannot("keep the archive")? == limit {
        return Err(Kind::TooLarge
            .because(format!("the archive is larger than the {room} bytes that the size limit leaves")));
    }
    files.assume_rights()?;
    let mut unpacker = Unpacker { overlay, files, directories: Vec::new() };
    // Wherever they stand in the archive, deletions are of what was there before it.
    for (path, what) in unpacker.check(&archive, room, limit)? {
        unpacker.delete(&path, &what)?;
    }
    members::for_each(&archive, limit, |member| unpacker.unpack(member))?;
    unpacker.finish().map(|()| Reply::Done)
}

struct Unpacker<'a> {
    overlay: &'a Overlay,
    files: &'a Files,
    /// These get their attributes last, or a read-only one could not be filled.
    directories: Vec<(PathBuf, Attributes)>,
}

impl Unpacker<'_> {
    fn absolute(&self, path: &Path) -> PathBuf {
        tree::join(&self.overlay.volume.plan.dest, path)
    }

    /// Refuses members that would leave the workspace through a link, meet a read-only mount or outgrow `room`.
    /// Returns the deletions.
    fn check(&self, archive: &File, mut room: u64, limit: u64) -> Result<Vec<(PathBuf, EntryKind)>> {
        let mut deletions = Vec::new();
        let mut is_link = HashMap::new();
        members::for_each(archive, limit, |member| {
            let bytes = if member.kind == EntryKind::Directory { 1 } else { member.stored };
            room = room
                .checked_sub(bytes.div_ceil(DISK_BLOCK_BYTES).saturating_mul(DISK_BLOCK_BYTES))
                .ok_or_else(|| {
                    Kind::TooLarge.because("the archive unpacks past the room that the size limit leaves")
                })?;
            self.files.check_writable(&self.absolute(&member.path))?;
            let target = if let EntryKind::HardLink(target) = &member.kind { target.parent() } else { None };
            let holder = if member.kind == EntryKind::Opaque { &member.path } else { member.parent() };
            for directory in [Some(holder), target].into_iter().flatten() {
                if directory.ancestors().any(|ancestor| is_link.get(ancestor) == Some(&true)) {
                    let path = &member.path;
                    return Err(Kind::Invalid.because(format!(
                        "the archive has a member that leaves the workspace through a link: {path:?}"
                    )));
                }
                // A directory of the archive's own replaces whatever link has its name now.
                if !is_link.contains_key(directory) {
                    self.files.resolve_writable(&self.absolute(directory), Last::Follow)?;
                }
            }
            match member.kind {
                EntryKind::Whiteout | EntryKind::Opaque => deletions.push((member.path, member.kind)),
                EntryKind::Directory => {
                    is_link.insert(member.path, false);
                }
                EntryKind::Symlink(_) => {
                    is_link.insert(member.path, true);
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(deletions)
    }

    fn delete(&self, path: &Path, what: &EntryKind) -> Result<()> {
        let workspace = self.files.resolve(&self.absolute(Path::new("")), Last::Keep)?;
        let delete = || {
            let workspace = workspace.open(OFlags::PATH)?;
            if *what == EntryKind::Whiteout {
                return tree::open_parent(workspace, path)
                    .and_then(|(parent, name)| tree::remove_all(parent, name));
            }
            let directory = tree::open_dir(workspace, path)?;
            tree::entries(&directory)?.iter().try_for_each(|(name, _)| tree::remove_all(&directory, name))
        };
        tree::if_present(delete()).map(drop).about("delete", path)
    }

    fn unpack(&mut self, mut member: Member<'_>) -> Result<()> {
        // The workspace keeps its own mode, whatever directory the archive was made from.
        if matches!(member.kind, EntryKind::Whiteout | EntryKind::Opaque)
            || member.path.as_os_str().is_empty()
        {
            return Ok(());
        }
        let path = member.path.clone();
        let rights = self.files.rights();
        let place = self.files.resolve_writable(&self.absolute(&path), Last::Keep)?;
        let (parent, name) = place.made_parent().about("unpack", &path)?;
        // As with tar, only root gets the archive's owners.
        let mut attributes = member.attributes.clone();
        attributes.owner =
            attributes.owner.filter(|_| rights.may_chown()).map(|owner| self.overlay.owners.apply(owner));
        attributes.xattrs.retain(|(name, _)| {
            !["security.", "trusted."].iter().any(|space| name.to_string_lossy().starts_with(space))
        });
        let unpacked = match member.kind.clone() {
            EntryKind::Directory => {
                self.directories.push((place.path.clone(), attributes));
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
            EntryKind::HardLink(target) if target == path => Ok(()),
            EntryKind::HardLink(target) => {
                let target = self.files.resolve(&self.absolute(&target), Last::Keep)?;
                let (from, old_name) = target.parent().about("link to", &target.path)?;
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
            let directory = self.files.resolve(path, Last::Keep)?.open(OFlags::RDONLY | OFlags::DIRECTORY);
            match tree::if_present(directory.and_then(|directory| attributes.give(&directory.into()))) {
                // A session may write in a directory that is not its own to change.
                Err(error) if tree::has_errno(&error, &[Errno::PERM]) => {}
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
