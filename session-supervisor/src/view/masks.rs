//! The part of a layout that hides.
//!
//! A mask is an empty mount on a path, and the kernel takes it off when the container replaces that path. So what
//! keeps it there depends on how the session sees the directories on the way:
//!
//! - Read-only: each is *frozen*, which gives the session a listing of its own that the container cannot change.
//! - Through an overlay: the mask is on the overlay's entry, not on the container's.
//! - Writable in place: nothing can. The place is *guarded*: looked at again and again, and masked anew.
//!
//! The first two are guarded as well, for the links and far parents that they leave uncovered.

use std::io;
use std::path::{Path, PathBuf};

use isoexec_protocol::{BytePath, Context, Result};
use rustix::fs::OFlags;

use super::container::Container;
use super::layout::{Layout, Mount, Source, root_of};
use super::secret::{Found, Secret};
use crate::plan::{Access, VolumeId};
use crate::storage::Storage;
use crate::tree::{self, Meta, Root};

/// Each entry of a frozen directory is a mount.
const MAX_FROZEN_ENTRIES: usize = 2000;
/// In these the base mounts show nothing of the container.
const REPLACED: [&str; 4] = ["/dev", "/proc", "/run", "/tmp"];

/// How a session sees a part of the container.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sight {
    ReadOnly,
    Overlay,
    Writable,
}

/// A hidden path that the session can see.
pub struct Exposed {
    pub place: PathBuf,
    is_dir: bool,
}

impl Layout {
    pub(super) fn hide_all(
        &mut self,
        container: &Container,
        storage: &Storage,
        hidden: &[BytePath],
    ) -> Result<()> {
        let follow =
            |path: &BytePath| Secret::follow(&container.root, path).cannot(format_args!("hide {path:?}"));
        let hidden = hidden.iter().map(follow).collect::<Result<Vec<_>>>()?;
        let state = container.state.iter().map(|path| (path, self.places(container, path)));
        // Each mount of a Secret is judged alone, since one may be asked for and another not.
        let volumes = container.secret_volumes.iter().filter(|volume| !self.is_asked_for(volume));
        let volumes = volumes.map(|volume| (volume, self.places_by_path(volume)));
        for (path, places) in state.chain(volumes).collect::<Vec<_>>() {
            let Some(is_dir) = container.is_dir(path).cannot(format_args!("hide {path:?}"))? else {
                continue;
            };
            for (place, _) in places {
                if self.sight(&place).is_some() {
                    self.add_mask(place, is_dir);
                }
            }
        }
        // Freezing all the parents of the daemon's files would cost every session a mount for each entry of `/etc`.
        let own = container.private_files.iter().map(|file| (file, false));
        let secrets: Vec<_> = own.chain(hidden.iter().map(|secret| (secret, true))).collect();
        for &(secret, is_asked) in &secrets {
            self.guard(container, &secret.spelt);
            self.guard(container, &secret.real);
            self.mask(container, storage, secret, is_asked);
        }
        self.drop_masked_submounts();
        for (secret, is_asked) in secrets {
            self.freeze_way(container, secret, is_asked).cannot(format_args!("hide {:?}", secret.spelt))?;
        }
        // The session's `/proc` is a new one, without what the container's runtime masked in its own.
        for path in container.table.masked_in_proc() {
            let is_dir = container.is_dir(path).cannot(format_args!("hide {path:?}"))?;
            self.add_mask(path.to_owned(), is_dir == Some(true));
        }
        Ok(())
    }

    /// Whether the spec names `path`, or something in it, as a workspace or as the source of a bind.
    fn is_asked_for(&self, path: &Path) -> bool {
        let mut asked = self.mounts.iter().filter(|(dest, _)| !self.submounts.contains(dest));
        asked.any(|(_, mount)| mount.origin.as_ref().is_some_and(|origin| origin.starts_with(path)))
    }

    /// How `place` of the session shows the container, if it does.
    fn sight(&self, place: &Path) -> Option<Sight> {
        match self.cover(place) {
            None => REPLACED.iter().all(|own| !place.starts_with(own)).then_some(Sight::ReadOnly),
            Some((_, Mount { origin: None, .. })) => None,
            Some((_, Mount { source: Source::Volume(id @ (VolumeId::Root | VolumeId::Home)), .. }))
                if self.leaves_out(*id, place) =>
            {
                None
            }
            Some((_, Mount { source: Source::Volume(_), .. })) => Some(Sight::Overlay),
            Some((_, Mount { access: Access::Writable, .. })) => Some(Sight::Writable),
            Some(_) => Some(Sight::ReadOnly),
        }
    }

    /// Every place where the session would see `path` of the container.
    fn places(&self, container: &Container, path: &Path) -> Vec<(PathBuf, Sight)> {
        container.table.aliases(path).iter().flat_map(|alias| self.places_by_path(alias)).collect()
    }

    /// The same without the other paths by which the container reaches it.
    fn places_by_path(&self, path: &Path) -> Vec<(PathBuf, Sight)> {
        let through_mounts = self.mounts.iter().filter_map(|(dest, mount)| {
            let seen_at = tree::join(dest, path.strip_prefix(mount.origin.as_ref()?).ok()?);
            self.cover(&seen_at).is_some_and(|(top, _)| top == dest).then_some(seen_at)
        });
        let places = through_mounts.chain(self.cover(path).is_none().then(|| path.into()));
        places.filter_map(|place| self.sight(&place).map(|sight| (place, sight))).collect()
    }

    /// With `is_asked`, an overlay gets a mask even where there is nothing yet.
    fn mask(&mut self, container: &Container, storage: &Storage, secret: &Secret, is_asked: bool) {
        for (place, sight) in self.places(container, &secret.real) {
            let is_dir = match (secret.found, sight) {
                (Found::NoParent, _) => None,
                (Found::Nothing, Sight::Overlay) if is_asked => {
                    Some(self.is_dir_shown(storage, &place).unwrap_or(true))
                }
                (Found::Nothing, _) => None,
                // A fork's layers may have another kind of thing there than the container has now.
                (found, Sight::Overlay) => {
                    self.is_dir_shown(storage, &place).or(Some(found == Found::Directory))
                }
                (found, _) => Some(found == Found::Directory),
            };
            if let Some(is_dir) = is_dir {
                self.add_mask(place, is_dir);
            }
        }
    }

    fn is_dir_shown(&self, storage: &Storage, place: &Path) -> Option<bool> {
        let (dest, mount) = self.cover(place)?;
        let shown = tree::open(root_of(&mount.source, storage), place.strip_prefix(dest).ok()?, OFlags::PATH);
        shown.and_then(Meta::of).ok().map(|meta| meta.is_dir())
    }

    pub(super) fn add_mask(&mut self, dest: PathBuf, is_dir: bool) {
        let source = Source::Fixed(if is_dir { &self.blanks.directory } else { &self.blanks.file }.clone());
        self.mounts.insert(dest, Mount { source, origin: None, access: Access::ReadOnly, is_mask: true });
    }

    /// Only what the request names shows through a mask.
    fn drop_masked_submounts(&mut self) {
        // Parents come first, so each is judged by what is left above it.
        for point in std::mem::take(&mut self.submounts) {
            if self.mounts[&point].is_mask {
                continue;
            }
            match point.parent().and_then(|parent| self.cover(parent)) {
                Some((_, above)) if above.is_mask => {
                    self.mounts.remove(&point);
                }
                _ => self.submounts.push(point),
            }
        }
    }

    /// Freezes the directories that hold the entries on the way to `secret`. `with_parents` takes in theirs too, up to
    /// a mount point, which the container cannot replace, or a directory of `/`, which it hardly will.
    fn freeze_way(&mut self, container: &Container, secret: &Secret, with_parents: bool) -> io::Result<()> {
        let points = container.table.points();
        for entry in &secret.entries {
            let replaceable = entry.ancestors().take_while(|path| !points.contains(path));
            for (height, directory) in replaceable.filter_map(Path::parent).enumerate() {
                if height > 0 && (!with_parents || directory == Path::new("/")) {
                    break;
                }
                for (place, sight) in self.places(container, directory) {
                    let version = container.version(directory);
                    match sight {
                        Sight::Overlay => {}
                        Sight::ReadOnly
                            if !container.has_more_entries_than(directory, MAX_FROZEN_ENTRIES)? =>
                        {
                            self.frozen.entry(place).or_insert((directory.into(), version));
                        }
                        _ => drop(self.loose.insert(secret.spelt.clone())),
                    }
                }
            }
        }
        Ok(())
    }

    /// Whether each frozen directory still has the listing that it was frozen with.
    pub fn is_current(&self, container: &Container) -> bool {
        self.frozen.values().all(|(directory, version)| container.version(directory) == *version)
    }

    /// Has [`Layout::exposed`] look wherever the session would see `path` of the container.
    pub fn guard(&mut self, container: &Container, path: &Path) {
        let places = self.places(container, path);
        self.guarded.extend(places.into_iter().map(|(place, _)| place));
    }

    pub fn has_guarded_places(&self) -> bool {
        !self.guarded.is_empty()
    }

    /// The guarded places at which the session, whose root this is, now finds something of the container's.
    pub fn exposed(&self, root: &Root) -> Vec<Exposed> {
        let look = |guarded: &PathBuf| {
            let found = root.follow(guarded, OFlags::PATH).ok()?;
            let meta = Meta::of(&found).ok()?;
            let place = root.place_of(&found).ok()?;
            let is_exposed = match self.mounts.get(&place) {
                Some(mount) if mount.is_mask => !meta.is_mount,
                Some(_) => self.submounts.contains(&place),
                None => place.parent().is_some() && self.sight(&place).is_some(),
            };
            is_exposed.then_some(Exposed { place, is_dir: meta.is_dir() })
        };
        self.guarded.iter().filter_map(look).collect()
    }

    /// Adds a mask for each.
    pub fn mask_exposed(&mut self, exposed: &[Exposed], storage: &Storage) {
        for Exposed { place, is_dir } in exposed {
            self.add_mask(place.clone(), *is_dir);
        }
        self.drop_masked_submounts();
        self.pin_parents(storage);
    }
}
