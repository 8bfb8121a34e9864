//! Writing changes into a directory, so that whenever it is cut short each file is old or new.
//!
//! All that is new is first made in a staging directory and synced, so a full disk changes nothing. Then each
//! entry is renamed into place, and what it displaces ends up in the staging directory. This runs as root over
//! names that the session chose: it follows no link and makes no device.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use isoexec_protocol::{Context, Result};
use rustix::fs::{self, FileType, RenameFlags};
use rustix::io::Errno;

use super::changes::{Action, Change, Changes};
use crate::log::OrLog;
use crate::tree::{self, Linker, Meta};

/// Commits to a workspace take turns, so one name serves, and the next commit clears what a crash left.
const STAGING: &str = ".isoexec-tmp-commit";
/// Beyond this many entries, one sync of the file system is quicker than one of each.
const MOST_SYNCED_SINGLY: usize = 32;

/// Whether a commit to `target` was cut short.
pub fn was_interrupted(target: &OwnedFd) -> bool {
    Meta::at(target, STAGING).is_ok()
}

pub struct Installer<'a> {
    changes: &'a Changes,
    /// Parents before children.
    steps: &'a [&'a Change],
    target: &'a OwnedFd,
    staging: OwnedFd,
    /// Whether each step has something waiting in the staging directory.
    is_staged: Vec<bool>,
}

impl<'a> Installer<'a> {
    /// Makes everything that `steps` put, beside its place. `progress` is told how many are done.
    pub fn stage(
        changes: &'a Changes,
        steps: &'a [&'a Change],
        target: &'a OwnedFd,
        mut progress: impl FnMut(usize),
    ) -> Result<Self> {
        let make_staging = || {
            tree::remove_all(target, STAGING)?;
            tree::ensure_dir(target, STAGING, 0o700)?;
            tree::open_dir(target, STAGING)
        };
        let staging = make_staging().cannot("make a staging directory in the workspace")?;
        let mut installer = Self { changes, steps, target, staging, is_staged: Vec::new() };
        let mut linker = Linker::default();
        for (number, step) in steps.iter().enumerate() {
            let staged = installer.stage_one(step, &number.to_string(), &mut linker);
            installer
                .is_staged
                .push(staged.cannot(format_args!("write {:?}, so nothing was changed", step.path))?);
            progress(number + 1);
        }
        Ok(installer)
    }

    fn stage_one(&self, step: &Change, name: &str, linker: &mut Linker) -> io::Result<bool> {
        match &step.action {
            Action::Delete { .. } => return Ok(false),
            Action::Directory { .. }
                if tree::if_present(tree::open_dir(self.target, &step.path))?.is_some() =>
            {
                return Ok(false);
            }
            Action::Directory { source, .. } => {
                tree::ensure_dir(&self.staging, name, 0o700)?;
                self.changes.attributes(source)?.give_at(&self.staging, name, FileType::Directory)?;
            }
            Action::Put(source) if linker.link(&source.meta, &self.staging, Path::new(name))? => {}
            Action::Put(source) => {
                let ((directory, old_name), attributes) =
                    (self.changes.locate(source)?, self.changes.attributes(source)?);
                let to = (self.staging.as_fd(), OsStr::new(name));
                tree::copy_entry((directory.as_fd(), old_name), to, &source.meta, &attributes)?;
            }
        }
        Ok(true)
    }

    /// Puts what is staged on the disk.
    pub fn sync_staged(&self) -> io::Result<()> {
        let is_file = |(_, step): &(usize, &&Change)| matches!(&step.action, Action::Put(source) if source.meta.is_file());
        self.sync(
            &self.staging,
            self.steps.iter().enumerate().filter(is_file).map(|(number, _)| number.to_string()).collect(),
        )
    }

    /// Puts the new names on the disk.
    pub fn sync_placed(&self) -> io::Result<()> {
        let directories = self.steps.iter().filter(|step| matches!(step.action, Action::Directory { .. }));
        let parents = self.steps.iter().filter_map(|step| step.path.parent());
        self.sync(self.target, directories.map(|step| step.path.as_path()).chain(parents).collect())
    }

    fn sync(&self, root: &OwnedFd, paths: BTreeSet<impl AsRef<Path>>) -> io::Result<()> {
        if paths.len() > MOST_SYNCED_SINGLY {
            return Ok(fs::syncfs(&self.staging)?);
        }
        paths.iter().try_for_each(|path| {
            tree::if_present(tree::open_file(root, path))?.map_or(Ok(()), |file| file.sync_all())
        })
    }

    /// Renames everything into place.
    pub fn place(&self) -> Result<()> {
        for (number, step) in
            self.steps.iter().enumerate().filter(|(_, step)| step.path.file_name().is_some())
        {
            let placed = match step.action {
                Action::Delete { .. } => {
                    tree::if_present(self.displace(&step.path, &number.to_string())).map(drop)
                }
                _ if self.is_staged[number] => self.put(step, &number.to_string()),
                _ => Ok(()),
            };
            placed.cannot(format_args!("replace {:?}; commit again to complete it", step.path))?;
        }
        Ok(())
    }

    /// Gives directories their attributes, which must wait until their entries stop changing. The staging
    /// directory goes just before the root has its turn, so that it is there while anything is left to do.
    pub fn finish(&self, wanted: impl Fn(&Change) -> bool) -> Result<()> {
        for (step, &is_new) in self.steps.iter().zip(&self.is_staged).rev() {
            if step.path.file_name().is_none() {
                tree::remove_all(self.target, STAGING).cannot("remove the staging directory")?;
            }
            if let Action::Directory { source, .. } = &step.action
                && (is_new || wanted(step))
            {
                let give = || {
                    self.changes.attributes(source)?.give(&tree::open_dir(self.target, &step.path)?.into())
                };
                give().cannot(format_args!("set the attributes of {:?}", step.path))?;
            }
        }
        Ok(())
    }

    fn displace(&self, path: &Path, staged: &str) -> io::Result<()> {
        let (parent, name) = tree::open_parent(self.target, path)?;
        match fs::renameat(&parent, name, &self.staging, staged) {
            // A workspace that is itself in an overlay may not rename its directories.
            Err(Errno::XDEV) => tree::remove_all(parent, name),
            moved => Ok(moved?),
        }
    }

    fn put(&self, step: &Change, staged: &str) -> io::Result<()> {
        let (parent, name) = tree::open_parent(self.target, &step.path)?;
        let is_dir = matches!(step.action, Action::Directory { .. });
        match tree::if_present(Meta::at(&parent, name))?.map(|old| old.is_dir()) {
            Some(true) if is_dir => return Ok(()),
            // A plain rename cannot turn a file into a directory, or back.
            Some(was_dir) if was_dir != is_dir => {
                if fs::renameat_with(&self.staging, staged, &parent, name, RenameFlags::EXCHANGE).is_ok() {
                    return Ok(());
                }
                self.displace(&step.path, &format!("old-{staged}"))?;
            }
            _ => {}
        }
        Ok(fs::renameat(&self.staging, staged, parent, name)?)
    }
}

impl Drop for Installer<'_> {
    fn drop(&mut self) {
        tree::remove_all(self.target, STAGING).or_log("remove a commit's staging directory");
    }
}
