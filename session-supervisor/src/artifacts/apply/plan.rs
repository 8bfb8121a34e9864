//! Deciding where each member of an archive goes, and refusing an archive that could not be unpacked whole.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Kind, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Destination;
use super::model::{Location, Lookup, Model, NodeKind};
use crate::files::{About, Draft};
use crate::tree;
use crate::tree::members::{self, Convention, EntryKind, Member};

/// The size limit counts whole blocks of the file system, which are nearly always this large.
const DISK_BLOCK_BYTES: u64 = 4096;

/// One member's effect. In a [`Plan`], its paths hold no link.
pub struct Step {
    /// Relative to the workspace.
    pub path: PathBuf,
    pub kind: EntryKind,
}

impl Step {
    fn is_deletion(&self) -> bool {
        matches!(self.kind, EntryKind::Whiteout | EntryKind::Opaque)
    }
}

pub struct Plan {
    /// Wherever they stand in the archive, deletions are of what was there before it, so they come first.
    pub deletions: Vec<Step>,
    /// One for each member, in order; `None` if the member writes nothing.
    pub writes: Vec<Option<Step>>,
}

/// Reads the whole archive and writes nothing. `room` is what the files may take, and `limit` bounds the tar.
pub fn make(destination: &Destination<'_>, archive: &File, mut room: u64, limit: u64) -> Result<Plan> {
    let mut members = Vec::new();
    let mut probe = Probe { destination, owners: HashSet::new() };
    members::for_each(archive, Convention::Layer, limit, |mut member| {
        let bytes = if member.kind == EntryKind::Directory { 1 } else { member.stored };
        room =
            room.checked_sub(bytes.div_ceil(DISK_BLOCK_BYTES).saturating_mul(DISK_BLOCK_BYTES)).ok_or_else(
                || Kind::TooLarge.because("the archive unpacks past the room that the size limit leaves"),
            )?;
        member.check_holes()?;
        probe.check(&member)?;
        members.push(Step { path: member.path, kind: member.kind });
        Ok(())
    })?;

    let Destination { directory, overlay, spelt, files } = destination;
    let top = &overlay.volume.plan.dest;
    let model = Model::new(directory, [top, spelt], files.rights()).about("read", top)?;
    let mut planner = Planner { destination, model };
    let replaced: HashSet<&Path> = members
        .iter()
        .filter(|member| member.kind != EntryKind::Opaque)
        .map(|member| &*member.path)
        .collect();
    let mut deletions = Vec::new();
    for member in members.iter().filter(|member| member.is_deletion()) {
        deletions.extend(planner.delete(member, &replaced)?);
    }
    let writes = members.into_iter().map(|member| planner.write(member)).collect::<Result<_>>()?;
    Ok(Plan { deletions, writes })
}

struct Planner<'a> {
    destination: &'a Destination<'a>,
    model: Model<'a>,
}

impl Planner<'_> {
    /// A deletion does not follow a link that the archive replaces: it speaks of a directory that had that name.
    fn delete(&mut self, member: &Step, replaced: &HashSet<&Path>) -> Result<Option<Step>> {
        let is_opaque = member.kind == EntryKind::Opaque;
        let Some(at) = self.locate(&member.path, is_opaque, |link| !replaced.contains(link))? else {
            return Ok(None);
        };
        self.check_mount(&at)?;
        let deleted = if is_opaque { self.model.empty(&at) } else { self.model.remove(&at) };
        deleted.about("delete", &member.path)?;
        Ok(Some(Step { path: at.path, kind: member.kind.clone() }))
    }

    fn write(&mut self, member: Step) -> Result<Option<Step>> {
        // The workspace keeps its own mode, whatever directory the archive was made from.
        if member.is_deletion() || member.path.as_os_str().is_empty() {
            return Ok(None);
        }
        let Step { path, mut kind } = member;
        let Some(at) = self.locate(&path, false, |_| true)? else { return Ok(None) };
        self.check_mount(&at)?;
        let written = match &mut kind {
            EntryKind::HardLink(target) => {
                let found = self.locate(target, false, |_| true)?;
                let Some(found) = found.filter(|found| *self.model.kind(found) != NodeKind::Absent) else {
                    return Err(Kind::Invalid
                        .because(format!("the archive links {path:?} to {target:?}, which does not exist")));
                };
                if found.path == at.path {
                    return Ok(None);
                }
                target.clone_from(&found.path);
                self.model.link(&at, &found)
            }
            EntryKind::Directory => self.model.put(&at, NodeKind::Directory),
            EntryKind::Symlink(target) => self.model.put(&at, NodeKind::Symlink(target.clone())),
            _ => self.model.put(&at, NodeKind::Leaf),
        };
        written.about("unpack", &path)?;
        Ok(Some(Step { path: at.path, kind }))
    }

    /// Finds `path`. `None` if it lies behind a link that `follows` declines.
    fn locate(
        &mut self,
        path: &Path,
        follows_last: bool,
        follows: impl Fn(&Path) -> bool,
    ) -> Result<Option<Location>> {
        let lookup = match path.parent().filter(|_| !follows_last) {
            Some(parent) => self.model.look_up(parent, path.file_name(), follows),
            None => self.model.look_up(path, None, follows),
        };
        let refusal = |why| Kind::Invalid.because(format!("the archive has a member that {why}: {path:?}"));
        match lookup {
            Ok(Lookup::Inside(at)) => Ok(Some(at)),
            Ok(Lookup::Stopped) => Ok(None),
            Ok(Lookup::Outside) => Err(refusal("leaves the workspace through a link")),
            Err(error) if tree::has_errno(&error, &[Errno::LOOP]) => {
                Err(refusal("lies behind too many links"))
            }
            Err(error) => Err(error).about("unpack", path),
        }
    }

    fn check_mount(&self, at: &Location) -> Result<()> {
        self.destination.files.check_writable(&self.destination.absolute(&at.path))
    }
}

/// Finds what the file system cannot hold. Owners, extended attributes and lengths have bounds that no call
/// reports, so they are tried on a file with no name.
struct Probe<'a> {
    destination: &'a Destination<'a>,
    /// The owners that have been tried.
    owners: HashSet<(u32, u32)>,
}

impl Probe<'_> {
    fn check(&mut self, member: &Member<'_>) -> Result<()> {
        let checked = match &member.kind {
            EntryKind::Whiteout | EntryKind::Opaque | EntryKind::HardLink(_) => Ok(()),
            _ if member.path.as_os_str().is_empty() => Ok(()),
            EntryKind::Symlink(target) => check_target(target).and_then(|()| self.try_attributes(member)),
            _ => self.try_attributes(member),
        };
        match checked {
            Err(error)
                if tree::has_errno(&error, &[Errno::NOTSUP, Errno::RANGE, Errno::TOOBIG, Errno::NOSPC]) =>
            {
                let path = &member.path;
                Err(Kind::Invalid
                    .because(format!("the workspace cannot hold the attributes of {path:?}: {error}")))
            }
            other => other.about("unpack", &member.path),
        }
    }

    fn try_attributes(&mut self, member: &Member<'_>) -> io::Result<()> {
        let mut attributes = self.destination.attributes_for(member);
        let takes_xattrs = matches!(member.kind, EntryKind::File | EntryKind::Directory);
        // Only a directory can have a default ACL, and the probe is a file.
        let is_directory = member.kind == EntryKind::Directory;
        attributes
            .xattrs
            .retain(|(name, _)| takes_xattrs && !(is_directory && name == "system.posix_acl_default"));
        let is_new_owner = attributes.owner.is_some_and(|owner| self.owners.insert(owner));
        let has_holes = member.size > member.stored;
        if !is_new_owner && !has_holes && attributes.xattrs.is_empty() {
            return Ok(());
        }
        // The outermost directory that the session may write in will do. If it has none, the model refuses the member.
        let holders: Vec<_> = member.path.ancestors().skip(1).collect();
        for holder in holders.into_iter().rev() {
            let Ok(directory) = tree::open(&self.destination.directory, holder, OFlags::PATH) else { break };
            if let Ok(draft) = Draft::new(&directory) {
                if has_holes {
                    draft.file.set_len(member.size)?;
                }
                return attributes.give(&draft.file);
            }
        }
        Ok(())
    }
}

/// Fails unless a link can hold `target`.
fn check_target(target: &Path) -> io::Result<()> {
    let bytes = target.as_os_str().as_encoded_bytes();
    if bytes.is_empty() || bytes.contains(&0) {
        return Err(Errno::INVAL.into());
    }
    if bytes.len() >= libc::PATH_MAX as usize {
        return Err(Errno::NAMETOOLONG.into());
    }
    Ok(())
}
