//! Deciding where each member of an archive goes, and refusing an archive that could not be unpacked whole.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use isoexec_protocol::{Kind, Result};
use rustix::io::Errno;

use super::model::{Location, Lookup, Model, NodeKind};
use super::probe::Probe;
use super::{Destination, Spooled};
use crate::files::About;
use crate::tree;
use crate::tree::members::{EntryKind, Member};

/// The size limit counts whole blocks of the file system, which are nearly always this large.
const DISK_BLOCK_BYTES: u64 = 4096;
/// A plan is held in memory, so these bound its steps, and the names and directories' attributes in them.
const MAX_MEMBERS: usize = 1_000_000;
const MAX_KEPT_BYTES: usize = 256 << 20;

/// One member's effect. In a [`Plan`], its paths hold no link.
pub struct Step {
    /// Relative to the destination.
    pub path: PathBuf,
    pub kind: EntryKind,
    /// The room that it takes on a disk.
    bytes: u64,
    is_changed_top: bool,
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
    /// The room that the writes take, by the place of each served mount.
    pub bytes_by_mount: HashMap<PathBuf, u64>,
}

/// Reads the whole archive and writes nothing.
pub fn make(destination: &Destination<'_>, archive: &Spooled) -> Result<Plan> {
    let members = read(destination, archive)?;
    let Destination { directory, top, spelt, files, .. } = destination;
    let model = Model::new(directory, [top, spelt], files.rights()).about("read", top)?;
    let directories =
        members.iter().filter(|it| it.kind == EntryKind::Directory && it.path.parent().is_some());
    let directories = directories.map(|member| member.path.clone()).collect();
    let mut planner = Planner { destination, model, directories, bytes_by_mount: HashMap::new() };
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
    Ok(Plan { deletions, writes, bytes_by_mount: planner.bytes_by_mount })
}

/// Checks each member by itself, and all of them against the bounds.
fn read(destination: &Destination<'_>, archive: &Spooled) -> Result<Vec<Step>> {
    let mut members = Vec::new();
    let mut probe = Probe::new(destination);
    let mut room = archive.room;
    let mut kept = 0;
    archive.for_each(|mut member| {
        let stored = if member.kind == EntryKind::Directory { 1 } else { member.stored };
        let bytes = stored.div_ceil(DISK_BLOCK_BYTES).saturating_mul(DISK_BLOCK_BYTES);
        room = room.checked_sub(bytes).ok_or_else(|| {
            Kind::TooLarge.because("the archive unpacks past the room that the size limit leaves")
        })?;
        kept += kept_bytes(&member);
        if members.len() == MAX_MEMBERS || kept > MAX_KEPT_BYTES {
            return Err(Kind::TooLarge.because(format!(
                "the archive has over {MAX_MEMBERS} members or {MAX_KEPT_BYTES} bytes of names; send it in parts"
            )));
        }
        member.check_holes()?;
        probe.check(&member)?;
        let Member { path, kind, is_changed_top, .. } = member;
        members.push(Step { path, kind, bytes, is_changed_top });
        Ok(())
    })?;
    Ok(members)
}

/// How much of a member stays in memory until the archive is unpacked.
fn kept_bytes(Member { path, kind, attributes, .. }: &Member<'_>) -> usize {
    let besides = match kind {
        EntryKind::Symlink(target) | EntryKind::HardLink(target) => target.as_os_str().len(),
        EntryKind::Directory => attributes.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum(),
        _ => 0,
    };
    path.as_os_str().len() + besides
}

struct Planner<'a> {
    destination: &'a Destination<'a>,
    model: Model<'a>,
    /// The members that are directories beneath the top.
    directories: HashSet<PathBuf>,
    bytes_by_mount: HashMap<PathBuf, u64>,
}

impl Planner<'_> {
    /// A deletion does not follow a link that the archive replaces: it speaks of a directory that had that name.
    fn delete(&mut self, member: &Step, replaced: &HashSet<&Path>) -> Result<Option<Step>> {
        let is_opaque = member.kind == EntryKind::Opaque;
        let Some(at) = self.locate(&member.path, is_opaque, |link| !replaced.contains(link))? else {
            return Ok(None);
        };
        self.check_mount(&at)?;
        if !is_opaque && member.path.parent().is_some_and(|parent| self.directories.contains(parent)) {
            self.model.unlock(&at.parent());
        }
        let deleted = if is_opaque { self.model.empty(&at) } else { self.model.remove(&at) };
        deleted.about("delete", &member.path)?;
        Ok(Some(Step { path: at.path, kind: member.kind.clone(), ..*member }))
    }

    fn write(&mut self, member: Step) -> Result<Option<Step>> {
        if member.is_deletion() {
            return Ok(None);
        } else if member.path.as_os_str().is_empty() {
            let is_taken = self.destination.is_new || member.is_changed_top && !self.destination.merges();
            return Ok(is_taken.then_some(member));
        }
        let Step { path, mut kind, bytes, .. } = member;
        let Some(at) = self.locate(&path, false, |_| true)? else { return Ok(None) };
        if kind == EntryKind::Directory && self.stays_as_it_is(&at) {
            return Ok(None);
        }
        self.check_mount(&at)?;
        if self.destination.merges()
            && kind != EntryKind::Directory
            && *self.model.kind(&at) == NodeKind::Directory
        {
            return Err(Errno::ISDIR).about("unpack", &path);
        }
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
        if let Some(mount) = self.destination.files.holder_of(&self.destination.absolute(&at.path)) {
            *self.bytes_by_mount.entry(mount.dest.clone()).or_default() += bytes;
        }
        Ok(Some(Step { path: at.path, kind, ..member }))
    }

    /// Whether what is at `at` already serves for a member that is a directory.
    fn stays_as_it_is(&mut self, at: &Location) -> bool {
        match self.model.kind(at) {
            // An archive of a whole root has an empty `proc`, `sys` and `dev`.
            NodeKind::Directory => {
                self.destination.files.holder_of(&self.destination.absolute(&at.path)).is_none()
            }
            // Where `/lib` is a link to `usr/lib`, a directory in its place would leave no program able to start.
            NodeKind::Symlink(_) if self.destination.merges() => matches!(
                self.model.look_up(&at.path, None, |_| true),
                Ok(Lookup::Inside(target)) if *self.model.kind(&target) == NodeKind::Directory
            ),
            _ => false,
        }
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
            Ok(Lookup::Outside) => Err(refusal("leaves its directory through a link")),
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
