//! Works out every mount of a session from what it was asked to show and to hide.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{BytePath, Context, Result};
use rustix::fs::OFlags;

use super::container::{Blanks, Container, Version};
use super::{Attachment, Content, View};
use crate::layers::LayerStore;
use crate::mounts::lies_in;
use crate::plan::{Access, BindPlan, BindSource, Sources, VolumeId};
use crate::storage::Storage;
use crate::tree;

/// Where pins are mounted, out of everyone's way.
pub(super) const PINS: &str = "/dev/shell/pins";

/// A planned bind with its source open.
#[derive(Debug, Clone)]
pub struct BindMount {
    dest: PathBuf,
    source: Opened,
    /// Where the source lies in the container, if masks can apply to it.
    origin: Option<PathBuf>,
    access: Access,
}

#[derive(Debug, Clone)]
enum Opened {
    Source(Arc<OwnedFd>),
    Blank { is_dir: bool },
}

impl BindMount {
    pub fn open(plan: &BindPlan, sources: &Sources, store: &LayerStore) -> Result<Self> {
        let (source, origin) = match &plan.source {
            BindSource::Host(path) => {
                (sources.open(path), (plan.access != Access::Device).then(|| path.0.clone()))
            }
            BindSource::Text(text) => (store.new_file(text.as_bytes()).map(Arc::new), None),
            BindSource::Stored(path) => (sources.open(path), None),
            BindSource::Empty => (store.new_directory().map(Arc::new), None),
            BindSource::Blank { is_dir } => {
                let source = Opened::Blank { is_dir: *is_dir };
                return Ok(Self { dest: plan.dest.0.clone(), source, origin: None, access: plan.access });
            }
        };
        let source = Opened::Source(source.cannot(format_args!("open the source of {:?}", plan.dest))?);
        Ok(Self { dest: plan.dest.0.clone(), source, origin, access: plan.access })
    }
}

#[derive(Clone)]
pub(super) enum Source {
    /// By its id, since checkpoints replace its mount.
    Volume(VolumeId),
    /// A directory of the root volume, which another mount would cover.
    PartOfRoot(PathBuf),
    Fixed(Arc<OwnedFd>),
}

impl Source {
    /// Where it lies beneath its [`root_of`].
    fn part(&self) -> &Path {
        match self {
            Self::PartOfRoot(part) => part,
            Self::Volume(_) | Self::Fixed(_) => Path::new(""),
        }
    }
}

#[derive(Clone)]
pub(super) struct Mount {
    pub source: Source,
    pub origin: Option<PathBuf>,
    pub access: Access,
    pub is_mask: bool,
}

pub struct Layout {
    /// Paths sort parents first, which is the order of mounting.
    pub(super) mounts: BTreeMap<PathBuf, Mount>,
    /// Each with the container's directory that it shows, and the state that this was in.
    pub(super) frozen: BTreeMap<PathBuf, (PathBuf, Version)>,
    pub(super) guarded: BTreeSet<PathBuf>,
    /// The hidden paths that are only guarded.
    pub loose: BTreeSet<PathBuf>,
    /// The places where a volume shows nothing of its base.
    left_out: Vec<(VolumeId, PathBuf)>,
    /// Directories that must not be renamed, each as a mount's source and a path beneath it.
    pins: Vec<(Source, PathBuf)>,
    pub(super) blanks: Blanks,
    /// Mounts of the container that lie under an overlay, which would hide them. They are shown read-only.
    pub submounts: Vec<PathBuf>,
}

impl Layout {
    pub fn empty(container: &Container) -> Self {
        Self {
            mounts: BTreeMap::new(),
            frozen: BTreeMap::new(),
            guarded: BTreeSet::new(),
            loose: BTreeSet::new(),
            left_out: Vec::new(),
            pins: Vec::new(),
            blanks: container.blanks.clone(),
            submounts: Vec::new(),
        }
    }

    /// Of two `binds` at one place the later wins, and a volume wins over both. The volumes must be mounted.
    pub fn new(
        container: &Container,
        storage: &Storage,
        binds: &[BindMount],
        hidden: &[BytePath],
    ) -> Result<Self> {
        let mut layout = Self::empty(container);
        for BindMount { dest, source, origin, access } in binds.iter().cloned() {
            match source {
                Opened::Blank { is_dir } => layout.add_mask(dest, is_dir),
                Opened::Source(source) => {
                    layout.mounts.insert(
                        dest,
                        Mount { source: Source::Fixed(source), origin, access, is_mask: false },
                    );
                }
            }
        }
        for volume in storage.volumes() {
            let source = Source::Volume(volume.plan.id);
            let origin = volume.plan.base.as_ref().map(|base| base.0.clone());
            layout.left_out.extend(volume.plan.left_out().map(|place| (volume.plan.id, place)));
            let mount = Mount { source, origin, access: Access::Writable, is_mask: false };
            layout.mounts.insert(volume.plan.dest.0.clone(), mount);
        }
        layout.show_submounts(container, storage)?;
        layout.uncover_saved_workspaces(storage);
        layout.hide_all(container, storage, hidden)?;
        layout.pin_parents(storage);
        Ok(layout)
    }

    /// The mount that shows `path`; `None` for a base mount.
    pub(super) fn cover(&self, path: &Path) -> Option<(&PathBuf, &Mount)> {
        let innermost = path.ancestors().find_map(|ancestor| self.mounts.get_key_value(ancestor));
        innermost.filter(|(dest, _)| lies_in(path, dest))
    }

    /// Whether the volume `id` leaves out what its base has at `place`.
    pub(super) fn leaves_out(&self, id: VolumeId, place: &Path) -> bool {
        self.left_out.iter().any(|(volume, covered)| *volume == id && place.starts_with(covered))
    }

    fn show_submounts(&mut self, container: &Container, storage: &Storage) -> Result<()> {
        for point in container.table.points() {
            for plan in storage.volumes().iter().map(|volume| &volume.plan) {
                let Some(inside) = plan.base.as_ref().and_then(|base| point.strip_prefix(&**base).ok())
                else {
                    continue;
                };
                let place = tree::join(&plan.dest, inside);
                let is_under_overlay =
                    self.cover(&place).is_some_and(|(dest, _)| *dest == plan.dest.0 && *dest != place)
                        && !self.leaves_out(plan.id, &place)
                        && !plan.has_own_file(&place);
                if is_under_overlay
                    && let Some(source) = container.open(point).cannot(format_args!("open {point:?}"))?
                {
                    let (source, origin) = (Source::Fixed(Arc::new(source)), Some(point.to_owned()));
                    self.mounts.insert(
                        place.clone(),
                        Mount { source, origin, access: Access::ReadOnly, is_mask: false },
                    );
                    self.submounts.push(place);
                }
            }
        }
        self.submounts.sort();
        Ok(())
    }

    /// A snapshot's workspace is a part of the root, also where the container or a private directory has a mount
    /// around it. What the request has put there stays.
    fn uncover_saved_workspaces(&mut self, storage: &Storage) {
        for place in storage.volumes().iter().flat_map(|volume| volume.plan.saved_workspaces()) {
            let is_covered = self.cover(place).is_some_and(|(dest, mount)| match mount.source {
                Source::Volume(id) => !storage.volume(id).plan.has_changes(),
                _ => self.submounts.contains(dest),
            });
            let source = Source::PartOfRoot(tree::relative(place).into());
            if is_covered && tree::open_dir(root_of(&source, storage), source.part()).is_ok() {
                self.submounts.retain(|point| *point != **place);
                let mount = Mount { source, origin: None, access: Access::Writable, is_mask: false };
                self.mounts.insert(place.0.clone(), mount);
            }
        }
    }

    /// A mount moves with a renamed parent, and the next time that it is mounted, by path, it would miss: a mask
    /// would leave its secret in the open. The kernel refuses to rename a directory that is a mount point
    /// anywhere in the namespace, so each such parent is mounted on in a corner, which leaves it ordinary in place.
    pub(super) fn pin_parents(&mut self, storage: &Storage) {
        let mut pins = BTreeMap::new();
        for (dest, mount) in &self.mounts {
            let Some((above, cover)) = dest.parent().and_then(|parent| self.cover(parent)) else { continue };
            let is_overlay = match cover.source {
                Source::Volume(id) => storage.volume(id).base.is_some(),
                Source::PartOfRoot(_) => true,
                Source::Fixed(_) => false,
            };
            if cover.access != Access::Writable || !(mount.is_mask || is_overlay) {
                continue;
            }
            for parent in dest.ancestors().skip(1).take_while(|parent| parent != above) {
                let part = cover.source.part().join(parent.strip_prefix(above).unwrap_or(parent));
                if tree::open(root_of(&cover.source, storage), &part, OFlags::PATH).is_ok() {
                    pins.insert(parent, (cover.source.clone(), part));
                }
            }
        }
        self.pins = pins.into_values().collect();
    }

    /// Every mount point.
    pub fn dests(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.keys()
    }

    /// Those of [`Layout::dests`] beneath which nothing of the root shows, as a saved workspace does.
    pub fn covering_dests(&self) -> impl Iterator<Item = &PathBuf> {
        let parts = self.mounts.iter().filter(|(_, mount)| matches!(mount.source, Source::PartOfRoot(_)));
        let parts: Vec<_> = parts.map(|(dest, _)| dest).collect();
        let covers = move |(dest, mount): &(&PathBuf, &Mount)| {
            mount.is_mask || !parts.iter().any(|part| part.starts_with(dest))
        };
        self.mounts.iter().filter(covers).map(|(dest, _)| dest)
    }

    /// Every place where the session sees a mount, or is to see a mask as soon as anything is there.
    pub fn covered(&self) -> Vec<PathBuf> {
        self.dests().chain(&self.guarded).cloned().collect()
    }

    /// The view of a state of the storage that the layout was made for.
    pub fn view(&self, storage: &Storage) -> View {
        let mounts = self.mounts.iter().map(|(dest, mount)| {
            let source = root_of(&mount.source, storage).clone();
            let part = matches!(mount.source, Source::PartOfRoot(_)).then(|| mount.source.part().into());
            Attachment { dest: dest.clone(), content: Content::Mount { source, part, access: mount.access } }
        });
        let frozen =
            self.frozen.keys().map(|dest| Attachment { dest: dest.clone(), content: Content::Frozen });
        let mut attachments: Vec<_> = mounts.chain(frozen).collect();
        // The sort is stable, so a directory is frozen after what is mounted there.
        attachments.sort_by(|one, other| one.dest.cmp(&other.dest));
        attachments.extend(self.pins.iter().enumerate().flat_map(|(number, (source, part))| {
            let stacked = [(root_of(source, storage), Some(part.clone())), (&self.blanks.directory, None)];
            stacked.map(|(source, part)| Attachment {
                dest: format!("{PINS}/{number}").into(),
                content: Content::Mount { source: source.clone(), part, access: Access::ReadOnly },
            })
        }));
        View(attachments)
    }
}

pub(super) fn root_of<'a>(source: &'a Source, storage: &'a Storage) -> &'a Arc<OwnedFd> {
    let of_volume = |id| storage.volume(id).root().expect("a volume is mounted before it is shown");
    match source {
        Source::Volume(id) => of_volume(*id),
        Source::PartOfRoot(_) => of_volume(VolumeId::Root),
        Source::Fixed(source) => source,
    }
}
