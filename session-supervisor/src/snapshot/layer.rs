//! What a snapshot's layer holds.

use std::io;
use std::path::Path;
use std::sync::Arc;

use isoexec_images::{NewMembers, Snapshot, failure_in};
use isoexec_protocol::{Kind, Result};
use rustix::fs::OFlags;

use super::Subject;
use crate::layers::{Layer, Pool, merge, stack_of};
use crate::plan::{BindSource, SkeletonEntry, VolumeId, is_kernels};
use crate::run::SavedShell;
use crate::storage::{Beneath, Volume};
use crate::tree::layer::{Source, Treatment};
use crate::tree::stack::Stack;
use crate::tree::{self, Attributes, Meta};

impl Subject {
    /// The names of the root's layers, if they can stay where they are.
    ///
    /// Over the container's root they cannot: a renamed directory there points to what the container has, now and later.
    pub(super) fn borrowed(&self) -> io::Result<Vec<String>> {
        let root = self.storage.volumes().iter().find(|volume| volume.plan.is_root());
        let (Some(root), Some(image)) = (root, &self.image) else { return Ok(Vec::new()) };
        let can_stay = !self.is_over_container()
            && root.plan.pool == Pool::Disk
            && image.held.can_borrow(root.sealed.len())?;
        for layer in &root.sealed {
            // A name in another layer would count among a file's links in the image.
            if !can_stay || merge::shares_files(layer)? {
                return Ok(Vec::new());
            }
        }
        Ok(root.sealed.iter().map(|layer| layer.name()).collect())
    }

    /// Writes all that is not borrowed.
    pub(super) fn write(&self, members: &mut NewMembers, is_root_borrowed: bool) -> Result<()> {
        let written = Writer { subject: self, members, is_root_borrowed }.add_all();
        let written =
            written.map_err(|error| failure_in(&error, Kind::of(&error), "save the session's files"));
        // A workspace that has changed meanwhile is the likelier cause of a failure.
        self.storage.check_unchanged(&self.storage.sealed_chains(), self.at, &self.covered)?;
        if self.storage.is_behind() {
            return Err(
                Kind::Stale.because("another session committed while the workspace was copied; try again")
            );
        }
        written
    }
}

struct Writer<'a> {
    subject: &'a Subject,
    members: &'a mut NewMembers,
    is_root_borrowed: bool,
}

/// All that a volume shows.
pub(super) fn stack(volume: &Volume) -> io::Result<Stack> {
    if let Some(mounted) = volume.root().filter(|_| volume.plan.is_workspace()) {
        // Only a mount shows the owners that `own` gives.
        return Ok(Stack(vec![tree::open_dir(mounted, "")?]));
    }
    let mut stack = stack_of(&volume.layers())?;
    if let Some(base) = &volume.base {
        stack.0.extend(Beneath::of(volume, base)?.stack.0);
    }
    Ok(stack)
}

/// Covers what `layers` of the root have of `/etc/hosts` and its like with what the image has there.
pub(super) fn restore_network_files(
    root: &Volume,
    layers: &[Arc<Layer>],
    members: &mut NewMembers,
) -> io::Result<()> {
    let Some(base) = &root.base else { return Ok(()) };
    let (own, image) = (stack_of(layers)?, Stack(vec![tree::open_dir(&base.directory, "")?]));
    for path in root.plan.network_files() {
        let parent = own.find(path.parent().unwrap_or(path))?;
        if parent.entry(path.file_name().unwrap_or_default())?.is_some() {
            members.add_as_in(&image, path)?;
        }
    }
    Ok(())
}

impl Writer<'_> {
    fn add_all(&mut self) -> io::Result<()> {
        let Subject { plan, storage, shell, .. } = self.subject;
        let mut volumes: Vec<_> = storage.volumes().iter().collect();
        volumes.sort_by_key(|volume| &volume.plan.dest);
        volumes.into_iter().try_for_each(|volume| self.add_volume(volume))?;
        // What is hidden in an image stays in that image's layers, but no runtime shows it.
        for bind in &plan.binds {
            match bind.source {
                BindSource::Blank { is_dir: true } => {
                    self.members.add_empty_directory(tree::relative(&bind.dest))?
                }
                BindSource::Blank { is_dir: false } => {
                    self.members.add_file(tree::relative(&bind.dest), 0o644, b"")?
                }
                BindSource::Host(_) | BindSource::Text(_) | BindSource::Stored(_) | BindSource::Empty => {}
            }
        }
        if let Some((state, plan)) = shell.as_ref().zip(plan.shell.as_ref()) {
            self.add_parents(&Path::new("/").join(Snapshot::SHELL_STATE))?;
            let json = serde_json::to_vec(&SavedShell::of(state, plan, self.subject.open_files))?;
            self.members.add_file(Snapshot::SHELL_STATE.as_ref(), 0o600, &json)?;
        }
        Ok(())
    }

    fn add_volume(&mut self, volume: &Volume) -> io::Result<()> {
        let (plan, stack) = (&*volume.plan, &stack(volume)?);
        let place = tree::relative(&plan.dest);
        let is_on_image = !self.subject.is_over_container();
        // The session has seen nothing of what an ordinary image has in `/dev/shm`.
        let starts_empty = plan.id == VolumeId::Shm && is_on_image && !plan.is_resumed;
        if plan.is_workspace() {
            self.add_parents(&plan.dest)?;
            let is_covered = |path: &Path| self.subject.covered.contains(&plan.dest.join(path));
            let treat = &|path: &Path| if is_covered(path) { Treatment::Empty } else { Treatment::Keep };
            return self.members.add(place, Source { stack, own: None, treat });
        } else if plan.is_root() && self.is_root_borrowed {
            restore_network_files(volume, &volume.sealed, self.members)?;
        } else if starts_empty || !volume.sealed.is_empty() {
            self.add_parents(&plan.dest)?;
            if starts_empty {
                self.members.add_empty_directory(place)?;
            }
            // Every session gets these files anew. A private directory has its skeleton in its first layer.
            let is_own = |path: &Path| match plan.is_root() {
                true => plan.network_files().any(|own| own == path),
                false => plan.has_own_file(&plan.dest.join(path)),
            };
            let treat = &|path: &Path| if is_own(path) { Treatment::Omit } else { Treatment::Keep };
            self.members.add(place, Source { stack, own: Some(volume.layers().len()), treat })?;
        }
        if plan.is_root() && is_on_image { self.add_first_directory(volume) } else { Ok(()) }
    }

    /// Adds the directories that the image lacked, and that lie only in the skeleton until they are written to.
    fn add_first_directory(&mut self, root: &Volume) -> io::Result<()> {
        for entry in root.plan.skeleton() {
            let place = Path::new("/").join(&**entry.path());
            if matches!(entry, SkeletonEntry::Directory { .. }) && !is_kernels(&place) {
                self.add_directories(place.ancestors())?;
            }
        }
        Ok(())
    }

    fn add_parents(&mut self, place: &Path) -> io::Result<()> {
        self.add_directories(place.ancestors().skip(1))
    }

    /// Adds each of `places`, which are innermost first, that the session sees as a directory.
    fn add_directories<'p>(&mut self, places: impl Iterator<Item = &'p Path>) -> io::Result<()> {
        for place in places.collect::<Vec<_>>().into_iter().rev() {
            if let Some(attributes) = self.attributes_of(place)? {
                self.members.add_directory(tree::relative(place), attributes)?;
            }
        }
        Ok(())
    }

    fn attributes_of(&self, place: &Path) -> io::Result<Option<Attributes>> {
        let around =
            self.subject.storage.volumes().iter().filter(|volume| place.starts_with(&*volume.plan.dest));
        if let Some(volume) = around.max_by_key(|volume| &volume.plan.dest) {
            let found = stack(volume)?.find(place.strip_prefix(&*volume.plan.dest).unwrap_or(place))?;
            // A root does not reach into the container's other mounts.
            if !found.parts.is_empty() || !volume.plan.is_root() {
                return found.parts.first().map(|part| Attributes::of_dir(&part.directory)).transpose();
            }
        }
        if !self.subject.is_over_container() {
            return Ok(None);
        }
        let found = tree::if_present(self.subject.container.open_link_free(place, OFlags::PATH))?;
        found
            .filter(|found| Meta::of(found).is_ok_and(|meta| meta.is_dir()))
            .map(Attributes::of_dir)
            .transpose()
    }
}
