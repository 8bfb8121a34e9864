//! Resolving the paths of `hide`, which may name a part of the container or of an image.

use std::path::{Path, PathBuf};

use isoexec_protocol::{Failure, Host, Kind, Result};

use super::sources::Found;
use super::{Access, BindPlan, BindSource, Plan, Resolved, is_root};
use crate::tree;

/// One entry of `hide`.
struct Asked<'a> {
    field: &'a str,
    path: &'a Path,
}

impl Asked<'_> {
    fn refusal(&self, why: &str) -> Failure {
        Kind::Invalid.because(format!("{}: {:?} {why}", self.field, self.path))
    }

    fn check_can_be_hidden(&self, found: &Found) -> Result<()> {
        let is_needed =
            is_root(&found.real) || found.is_under(&["/proc", "/dev"]) && !found.is_under(&["/dev/shm"]);
        if is_needed { Err(self.refusal("cannot be hidden")) } else { Ok(()) }
    }

    fn check_not_mounted(&self, plan: &Plan, place: &Path) -> Result<()> {
        let is_mounted = plan.served.iter().any(|mount| *mount.dest == *place);
        if is_mounted { Err(self.refusal("is also asked to be mounted")) } else { Ok(()) }
    }
}

impl Plan {
    fn add_blank(&mut self, is_dir: bool, place: PathBuf) {
        let source = BindSource::Blank { is_dir };
        self.binds.push(BindPlan { dest: place.into(), source, access: Access::ReadOnly });
    }

    fn is_in_requested_mount(&self, place: &Path) -> bool {
        self.served.iter().any(|mount| !mount.is_surrounding && place.starts_with(&*mount.dest))
    }

    /// Each bind and overlay of the container's, as where the session sees it and where the container has it.
    fn host_mounts(&self) -> impl Iterator<Item = (&Path, &Path)> {
        let binds = self.binds.iter().filter_map(|bind| match &bind.source {
            BindSource::Host(source) => Some((&*bind.dest, &**source)),
            _ => None,
        });
        binds.chain(self.volumes.iter().filter_map(|volume| Some((&*volume.dest, &**volume.base.as_ref()?))))
    }

    /// What the session would see at `place`, as a path of the container, if a bind or a workspace shows it there.
    fn source_of(&self, place: &Path) -> Option<PathBuf> {
        let around = self.host_mounts().filter(|(dest, _)| place.starts_with(dest));
        let (dest, source) = around.max_by_key(|(dest, _)| dest.as_os_str().len())?;
        Some(tree::join(source, place.strip_prefix(dest).ok()?))
    }
}

impl Resolved {
    pub(super) fn hide_all(&mut self, host: &Host) -> Result<()> {
        let paths = self.plan.spec.hide.clone();
        let label = self.sources.snapshot.as_ref().and_then(|it| it.snapshot.clone()).unwrap_or_default();
        let requested = paths.strip_suffix(&label.hide[..]).unwrap_or(&paths).len();
        for (index, path) in paths.iter().enumerate() {
            let field = &format!("hide[{index}]");
            // What the container has now in the place of a saved workspace is not what was hidden. A label is not
            // trusted, so it has no say in the request's own paths.
            let is_saved = label.workspaces.iter().any(|workspace| path.starts_with(&**workspace));
            if index >= requested && is_saved && !self.plan.is_in_requested_mount(path) {
                self.hide_in_snapshot(host, &Asked { field, path }, path)?;
            } else {
                self.hide(host, field, path)?;
            }
        }
        Ok(())
    }

    fn hide(&mut self, host: &Host, field: &str, path: &Path) -> Result<()> {
        let asked = Asked { field, path };
        let exists = match self.sources.image {
            Some(_) => self.hide_on_image(host, &asked)?,
            None => {
                let spelt = self.plan.source_of(path).unwrap_or_else(|| path.into());
                let found = Found::look_up(&self.sources.root, field, &spelt)?;
                asked.check_can_be_hidden(&found)?;
                asked.check_not_mounted(&self.plan, &found.real)?;
                let is_in_snapshot = self.hide_in_snapshot(host, &asked, &found.real)?;
                self.hide_in_container(host, &spelt, found) || is_in_snapshot
            }
        };
        let warning = || format!("{field}: {path:?} does not exist, and is hidden if it is made later");
        self.warnings.extend((!exists).then(warning));
        Ok(())
    }

    /// Says whether it exists.
    fn hide_in_container(&mut self, host: &Host, spelt: &Path, found: Found) -> bool {
        let exists = found.exists();
        if !found.is_under(&host.state) {
            self.plan.hidden.extend((spelt != found.real).then(|| spelt.into()));
            self.plan.hidden.push(found.real.into());
        }
        exists
    }

    /// Hides what a snapshot over the container's root has at the path, which the container resolves to `real`. Says
    /// whether it has anything.
    fn hide_in_snapshot(&mut self, host: &Host, asked: &Asked<'_>, real: &Path) -> Result<bool> {
        let Some(snapshot) = self.sources.snapshot.clone() else { return Ok(false) };
        let mut exists = false;
        for path in [asked.path, real] {
            let found = Found::follow(&snapshot.root, asked.field, path)?;
            asked.check_can_be_hidden(&found)?;
            if found.real != path {
                // One of the snapshot's links may lead to something of the container's.
                let target = Found::look_up(&self.sources.root, asked.field, &found.real)?;
                exists |= self.hide_in_container(host, &found.real, target);
            }
            if found.exists() && !self.plan.is_in_requested_mount(&found.real) {
                self.plan.add_blank(found.is_dir(), found.real);
                exists = true;
            }
        }
        Ok(exists)
    }

    /// Hides what the session would see at the path, and what the container has there if a mount shows that
    /// elsewhere. Says whether either exists.
    fn hide_on_image(&mut self, host: &Host, asked: &Asked<'_>) -> Result<bool> {
        let Asked { field, path } = *asked;
        let is_shown =
            |found: &Found| self.plan.host_mounts().any(|(_, source)| found.real.starts_with(source));
        let as_spelt = Found::look_up(&self.sources.root, field, path).ok().filter(is_shown);
        let exists = as_spelt.is_some_and(|found| self.hide_in_container(host, path, found));

        // The image's links count only until the path enters a mount, which covers the rest of them.
        let mut outermost_first: Vec<_> = path.ancestors().collect();
        outermost_first.reverse();
        for start in outermost_first {
            let entered = Found::follow(self.sources.session_root(), field, start)?.real;
            if self.plan.source_of(&entered).is_some() {
                let place = tree::join(&entered, path.strip_prefix(start).unwrap_or(path));
                asked.check_not_mounted(&self.plan, &place)?;
                let spelt = self.plan.source_of(&place).unwrap_or(place);
                let found = Found::look_up(&self.sources.root, field, &spelt)?;
                asked.check_can_be_hidden(&found)?;
                return Ok(self.hide_in_container(host, &spelt, found) || exists);
            }
        }
        let found = Found::follow(self.sources.session_root(), field, path)?;
        asked.check_can_be_hidden(&found)?;
        let is_own_file = self.plan.volumes.iter().any(|volume| volume.has_own_file(&found.real));
        let is_in_image = is_own_file || found.exists();
        if is_in_image || !exists {
            self.plan.add_blank(!is_own_file && found.is_dir(), found.real);
        }
        Ok(is_in_image || exists)
    }
}
