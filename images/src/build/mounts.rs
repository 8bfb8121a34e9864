//! Making ready what a RUN mounts. A bind is of a copy, so nothing that the step does to it can last.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Result, StepMount};
use isoexec_tree::space::Amount;

use super::destination::Destination;
use super::files::{Files, Layers, Selected};
use super::plan::{Mount, MountKind};
use crate::store::{Disk, Draft, OpenCache};
use crate::{Limits, NewMembers, Store};

/// The name of a copy in its directory.
const COPY: &str = "source";

pub struct Mounts<'a> {
    store: &'a Store,
    limits: Limits,
    listed: Vec<StepMount>,
    copies: Vec<Draft>,
    caches: Vec<OpenCache>,
}

impl<'a> Mounts<'a> {
    pub fn new(store: &'a Store, limits: Limits) -> Self {
        Self { store, limits, listed: Vec::new(), copies: Vec::new(), caches: Vec::new() }
    }

    pub fn listed(&self) -> Vec<StepMount> {
        self.listed.clone()
    }

    fn add(&mut self, mount: &Mount, source: Option<PathBuf>) {
        let dest = Path::new("/").join(&mount.target);
        self.listed.push(StepMount { dest, source, is_writable: mount.is_writable });
    }

    fn add_written(
        &mut self,
        mount: &Mount,
        write: &mut dyn FnMut(&mut NewMembers) -> Result<()>,
    ) -> Result<()> {
        let copy = self.store.temporary_tree(self.limits, write)?;
        self.add(mount, Some(copy.content().join(COPY)));
        self.copies.push(copy);
        Ok(())
    }

    pub fn add_copy(&mut self, mount: &Mount, files: &dyn Files, source: &Path) -> Result<()> {
        let real = Selected::at(files, source)?.real;
        self.add_written(mount, &mut |members| {
            let nothing = Layers::new(Vec::new());
            let mut to = Destination::new(&nothing, members, (0, 0));
            files.walk(&real, &mut |entry, content| to.put(COPY.as_ref(), entry, content))
        })
    }

    pub fn add_script(&mut self, mount: &Mount, text: &str) -> Result<()> {
        self.add_written(mount, &mut |members| {
            members.add_file(COPY.as_ref(), 0o755, text.as_bytes()).cannot("write the script")
        })
    }

    pub fn add_tmpfs(&mut self, mount: &Mount) {
        self.add(mount, None);
    }

    /// Waits for the caches among `mounts`. Each is opened once, and all builds go in one order, so none can deadlock.
    pub fn add_caches(&mut self, mounts: &[Mount]) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for mount in mounts {
            if let MountKind::Cache(cache) = &mount.kind {
                wanted.entry(cache.identity()).or_insert((cache, Vec::new())).1.push(mount);
            }
        }
        for (cache, places) in wanted.into_values() {
            let opened = self.store.open_cache(cache)?;
            places.into_iter().for_each(|mount| self.add(mount, Some(opened.files())));
            self.caches.push(opened);
        }
        Ok(())
    }

    /// No limit of the session covers what it writes to these, so the disk's floor is watched here.
    pub fn check_room(&self) -> Result<()> {
        match self.listed.iter().any(|mount| mount.is_writable && mount.source.is_some()) {
            true => Disk::of(self.store)?.take(Amount { bytes: 1, inodes: 1 }),
            false => Ok(()),
        }
    }

    pub fn release(self) -> Result<()> {
        let is_disk_full = self.check_room().is_err();
        self.caches.into_iter().try_for_each(|cache| self.store.close_cache(cache, self.limits, is_disk_full))
    }
}
