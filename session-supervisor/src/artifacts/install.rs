//! Writing changes into a directory, so that whenever it is cut short each file is old or new.
//!
//! All that is new is first made in a staging directory and synced, so a full disk changes nothing. Then each entry
//! trades places with what it replaces, which can then be checked where no one else can write to it by name. This runs as
//! root over names that the session chose: it follows no link and makes no device.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use isoexec_protocol::{Context, Result};
use rustix::fs::{self, FileType, RenameFlags};
use rustix::io::Errno;

use super::changes::{Change, Changes};
use super::conflicts::{self, Version};
use super::notes::modified;
use crate::log::OrLog;
use crate::tree::{self, Linker, Meta};

/// Commits to a workspace take turns, so one name serves, and the next commit clears what a crash left.
const STAGING: &str = ".isoexec-tmp-commit";
/// Beyond this many entries, one sync of the file system may be quicker than one of each.
const MOST_SYNCED_SINGLY: usize = 32;
/// About what a disk writes in the time that syncing one small file takes.
const BYTES_PER_SYNC: u64 = 256 << 10;

/// What the machine has yet to write to its disks.
fn dirty_bytes() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let field = |name| {
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some((field("Dirty:")? + field("Writeback:")?) << 10)
}

/// Whether a commit to `target` was cut short.
pub fn was_interrupted(target: &OwnedFd) -> bool {
    Meta::at(target, STAGING).is_ok()
}

pub struct Step<'a> {
    pub change: &'a Change,
    /// `None` deletes.
    pub version: Option<Version<'a>>,
    /// If given, nothing else may be replaced.
    pub expected: Option<Fingerprint>,
}

/// Stands for an entry and all beneath it, in what a save changes and a rename does not. The default is for no entry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub fn of(meta: &Meta) -> Self {
        let mut hasher = DefaultHasher::new();
        (!meta.is_dir())
            .then(|| (meta.size, modified(meta), meta.mode, meta.uid, meta.gid))
            .hash(&mut hasher);
        Self(hasher.finish())
    }

    pub fn add(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }

    fn at(directory: &OwnedFd, name: &OsStr) -> io::Result<Self> {
        let Some(meta) = tree::if_present(Meta::at(directory, name))? else { return Ok(Self::default()) };
        let mut whole = Self::of(&meta);
        if meta.is_dir() {
            tree::walk(&tree::open_dir(directory, name)?, &mut |meta| whole.add(Self::of(meta)))?;
        }
        Ok(whole)
    }
}

pub struct Installer<'a> {
    /// Parents before children.
    steps: &'a [Step<'a>],
    target: &'a OwnedFd,
    staging: OwnedFd,
    /// Whether each step has something waiting in the staging directory.
    is_staged: Vec<bool>,
    /// How many steps are in place.
    pub placed: usize,
}

impl<'a> Installer<'a> {
    /// Makes everything that `steps` write, beside its place. `progress` is told how many are done.
    pub fn stage(
        changes: &Changes<'_>,
        steps: &'a [Step<'a>],
        target: &'a OwnedFd,
        mut progress: impl FnMut(usize),
    ) -> Result<Self> {
        let make_staging = || {
            tree::remove_all(target, STAGING)?;
            tree::ensure_dir(target, STAGING, 0o700)?;
            tree::open_dir(target, STAGING)
        };
        let staging = make_staging().cannot("make a staging directory in the workspace")?;
        let mut installer = Self { steps, target, staging, is_staged: Vec::new(), placed: 0 };
        let mut linker = Linker::default();
        for (number, step) in steps.iter().enumerate() {
            let staged = installer.stage_one(changes, step, &number.to_string(), &mut linker);
            installer
                .is_staged
                .push(staged.cannot(format_args!("write {:?}, so nothing was changed", step.change.path))?);
            progress(number + 1);
        }
        Ok(installer)
    }

    fn stage_one(
        &self,
        changes: &Changes<'_>,
        step: &Step<'_>,
        name: &str,
        linker: &mut Linker,
    ) -> io::Result<bool> {
        let Some(Version { source, attributes, .. }) = &step.version else { return Ok(false) };
        if source.meta.is_dir() {
            if tree::if_present(tree::open_dir(self.target, &step.change.path))?.is_some() {
                return Ok(false);
            }
            tree::ensure_dir(&self.staging, name, 0o700)?;
            attributes.give_at(&self.staging, name, FileType::Directory)?;
        } else if !linker.link(&source.meta, &self.staging, Path::new(name))? {
            let (directory, old_name) = changes.locate(source)?;
            let to = (self.staging.as_fd(), OsStr::new(name));
            tree::copy_entry((directory.as_fd(), old_name), to, &source.meta, attributes)?;
        }
        Ok(true)
    }

    /// Puts what is staged on the disk.
    pub fn sync_staged(&self) -> io::Result<()> {
        let is_file =
            |(_, step): &(usize, &Step<'_>)| step.version.as_ref().is_some_and(|it| it.source.meta.is_file());
        self.sync(
            &self.staging,
            self.steps.iter().enumerate().filter(is_file).map(|(number, _)| number.to_string()).collect(),
        )
    }

    /// Puts the new names on the disk.
    pub fn sync_placed(&self) -> io::Result<()> {
        let changes = self.steps.iter().map(|step| step.change);
        let directories =
            changes.clone().filter(|change| change.is_dir()).map(|change| change.path.as_path());
        self.sync(self.target, directories.chain(changes.filter_map(|change| change.path.parent())).collect())
    }

    fn sync(&self, root: &OwnedFd, paths: BTreeSet<impl AsRef<Path>>) -> io::Result<()> {
        // One call for the whole file system is the quicker way only while it has little else to write.
        let affordable = paths.len() as u64 * BYTES_PER_SYNC;
        if paths.len() > MOST_SYNCED_SINGLY && dirty_bytes().is_some_and(|dirty| dirty <= affordable) {
            return Ok(fs::syncfs(&self.staging)?);
        }
        let files =
            || paths.iter().filter_map(|path| tree::if_present(tree::open_file(root, path)).transpose());
        // With all their writes under way, the first sync's journal commit serves the rest.
        for file in files().flatten() {
            // SAFETY: takes no pointer. It is only a hint, and the sync below reports any failure.
            unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
        }
        files().try_for_each(|file| file?.sync_all())
    }

    /// Whether a step replaces or removes an entry, and does not just set a directory's attributes.
    fn moves(&self, number: usize) -> bool {
        self.is_staged[number] || self.steps[number].version.is_none()
    }

    /// Fails if anything that is to be replaced has changed while the files were staged.
    pub fn check(&self) -> Result<()> {
        let mut conflicts = Vec::new();
        for (_, Step { change, expected, .. }) in
            self.steps.iter().enumerate().filter(|(number, _)| self.moves(*number))
        {
            let Some(expected) = *expected else { continue };
            let now = tree::open_parent(self.target, &change.path)
                .and_then(|(parent, name)| Fingerprint::at(&parent, name));
            if tree::if_present(now).cannot(format_args!("read {:?}", change.path))?.unwrap_or_default()
                != expected
            {
                conflicts.push(change.name());
            }
        }
        if conflicts.is_empty() { Ok(()) } else { Err(conflicts::failure(conflicts, "nothing was written")) }
    }

    /// Renames everything into place.
    pub fn place(&mut self) -> Result<()> {
        for (number, step) in self.steps.iter().enumerate() {
            let staged = number.to_string();
            let is_placed = match &step.version {
                _ if !self.moves(number) => Ok(true),
                Some(_) => self.put(step, staged.as_ref()),
                None => {
                    tree::if_present(self.displace(step, staged.as_ref())).map(|done| done.unwrap_or(true))
                }
            };
            if !is_placed
                .cannot(format_args!("replace {:?}; commit again to complete it", step.change.path))?
            {
                return Err(conflicts::failure(
                    vec![step.change.name()],
                    "only the paths before it were written",
                ));
            }
            self.placed += 1;
        }
        Ok(())
    }

    /// Gives directories their attributes, which must wait until their entries stop changing. The staging
    /// directory goes just before the root has its turn, so that it is there while anything is left to do.
    pub fn finish(&self) -> Result<()> {
        let directories = self.steps.iter().rev().filter(|step| step.change.is_dir());
        let (others, root): (Vec<_>, Vec<_>) =
            directories.partition(|step| step.change.path.file_name().is_some());
        let give = |Step { change, version, .. }: &Step<'_>| {
            let give = |version: &Version<'_>| {
                version.attributes.give(&tree::open_dir(self.target, &change.path)?.into())
            };
            version
                .iter()
                .try_for_each(give)
                .cannot(format_args!("set the attributes of {:?}", change.name()))
        };
        others.into_iter().try_for_each(give)?;
        tree::remove_all(self.target, STAGING).cannot("remove the staging directory")?;
        root.into_iter().try_for_each(give)
    }

    fn is_expected(step: &Step<'_>, directory: &OwnedFd, name: &OsStr) -> io::Result<bool> {
        step.expected.map_or(Ok(true), |expected| Ok(Fingerprint::at(directory, name)? == expected))
    }

    /// Moves what is at the step's path to `staged`. False if that was not what was expected, and is back in place.
    fn displace(&self, step: &Step<'_>, staged: &OsStr) -> io::Result<bool> {
        let (parent, name) = tree::open_parent(self.target, &step.change.path)?;
        match fs::renameat(&parent, name, &self.staging, staged) {
            // A workspace that is itself in an overlay may not rename its directories.
            Err(Errno::XDEV) if Self::is_expected(step, &parent, name)? => {
                return tree::remove_all(parent, name).map(|()| true);
            }
            Err(Errno::XDEV) => return Ok(false),
            moved => moved?,
        }
        let is_expected = Self::is_expected(step, &self.staging, staged)?;
        if !is_expected {
            self.rename_if_free(staged, &parent, name)?;
        }
        Ok(is_expected)
    }

    fn rename_if_free(&self, staged: &OsStr, parent: &OwnedFd, name: &OsStr) -> io::Result<bool> {
        match fs::renameat_with(&self.staging, staged, parent, name, RenameFlags::NOREPLACE) {
            Err(Errno::EXIST) => Ok(false),
            // Some network file systems take no flags.
            Err(Errno::INVAL) if Meta::at(parent, name).is_ok() => Ok(false),
            Err(Errno::INVAL) => Ok(fs::renameat(&self.staging, staged, parent, name).map(|()| true)?),
            renamed => Ok(renamed.map(|()| true)?),
        }
    }

    /// Puts `staged` at the step's path. False if what is there was not expected, and has been left there.
    fn put(&self, step: &Step<'_>, staged: &OsStr) -> io::Result<bool> {
        let (parent, name) = tree::open_parent(self.target, &step.change.path)?;
        if self.rename_if_free(staged, &parent, name)? {
            return Ok(true);
        }
        let was_dir = Meta::at(&parent, name)?.is_dir();
        if was_dir && step.change.is_dir() {
            return Ok(true);
        }
        // In this order, a watcher of the name is told last that something has arrived.
        let exchange = || fs::renameat_with(&parent, name, &self.staging, staged, RenameFlags::EXCHANGE);
        match exchange() {
            Ok(()) if Self::is_expected(step, &self.staging, staged)? => Ok(true),
            Ok(()) => Ok(exchange().map(|()| false)?),
            Err(Errno::INVAL | Errno::XDEV) if was_dir || step.change.is_dir() => {
                let old = [OsStr::new("old"), staged].join("-".as_ref());
                Ok(self.displace(step, &old)? && self.rename_if_free(staged, &parent, name)?)
            }
            Err(Errno::INVAL) if Self::is_expected(step, &parent, name)? => {
                Ok(fs::renameat(&self.staging, staged, parent, name).map(|()| true)?)
            }
            Err(Errno::INVAL) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Drop for Installer<'_> {
    fn drop(&mut self) {
        tree::remove_all(self.target, STAGING).or_log("remove a commit's staging directory");
    }
}
