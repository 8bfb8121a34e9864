//! Works out every mount of a session from what it was asked to show and to hide.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{BytePath, Context, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Attachment, View};
use crate::layers::LayerStore;
use crate::mount_table::MountTable;
use crate::plan::{Access, BindPlan, BindSource, Sources, VolumeId};
use crate::storage::Storage;
use crate::tree::{self, Meta, Root};

/// Where pins are mounted, out of everyone's way.
const PINS: &str = "/dev/shell/pins";

/// A planned bind with its source open.
#[derive(Debug, Clone)]
pub struct BindMount {
    dest: PathBuf,
    source: Arc<OwnedFd>,
    /// Where the source lies in the container, if masks can apply to it.
    origin: Option<PathBuf>,
    access: Access,
}

impl BindMount {
    pub fn open(plan: &BindPlan, sources: &Sources, store: &LayerStore) -> Result<Self> {
        let (source, origin) = match &plan.source {
            BindSource::Host(path) => {
                (sources.open(path), (plan.access != Access::Device).then(|| path.0.clone()))
            }
            BindSource::Text(text) => (store.new_file(text.as_bytes()).map(Arc::new), None),
        };
        let source = source.cannot(format_args!("open the source of {:?}", plan.dest))?;
        Ok(Self { dest: plan.dest.0.clone(), source, origin, access: plan.access })
    }
}

/// The container's tree, as far as every layout over it must know.
pub struct Container {
    root: Arc<Root>,
    table: MountTable,
    /// The daemon's own state, which is masked in every session.
    state: Vec<PathBuf>,
    blanks: Blanks,
}

impl Container {
    pub fn new(
        root: Arc<Root>,
        table: MountTable,
        state: Vec<PathBuf>,
        store: &LayerStore,
    ) -> io::Result<Self> {
        tree::ensure_dir(&store.directory, "blank", 0o555)?;
        let directory = Arc::new(tree::open_dir(&store.directory, "blank")?);
        Ok(Self { root, table, state, blanks: Blanks { directory, file: Arc::new(store.new_file(b"")?) } })
    }

    /// `None` if nothing is there, as when a later mount has covered the place.
    fn open(&self, path: &Path) -> io::Result<Option<OwnedFd>> {
        tree::if_present(self.root.open_link_free(path, OFlags::PATH))
    }

    /// Fails if a link has taken the place of part of `path`, since a mask would then miss.
    fn is_dir(&self, path: &Path) -> io::Result<Option<bool>> {
        match self.root.open_link_free(path, OFlags::PATH).and_then(Meta::of) {
            Err(error) if tree::has_errno(&error, &[Errno::NOENT, Errno::NOTDIR]) => Ok(None),
            meta => Ok(Some(meta?.is_dir())),
        }
    }
}

/// What masks are made of.
#[derive(Clone)]
struct Blanks {
    directory: Arc<OwnedFd>,
    file: Arc<OwnedFd>,
}

#[derive(Clone)]
enum Source {
    /// By its id, since checkpoints replace its mount.
    Volume(VolumeId),
    Fixed(Arc<OwnedFd>),
}

#[derive(Clone)]
struct Mount {
    source: Source,
    origin: Option<PathBuf>,
    access: Access,
    is_mask: bool,
}

pub struct Layout {
    /// Paths sort parents first, which is the order of mounting.
    mounts: BTreeMap<PathBuf, Mount>,
    /// Directories that must not be renamed, each as a mount's source and a path beneath it.
    pins: Vec<(Source, PathBuf)>,
    blanks: Blanks,
    /// Mounts of the container that lie under an overlay, which would hide them. They are shown read-only.
    pub submounts: Vec<PathBuf>,
}

impl Layout {
    /// Of two `binds` at one place the later wins, and a volume wins over both. The volumes must be mounted.
    pub fn new(
        container: &Container,
        storage: &Storage,
        binds: &[BindMount],
        hidden: &[BytePath],
    ) -> Result<Self> {
        let blanks = container.blanks.clone();
        let mut layout = Self { mounts: BTreeMap::new(), pins: Vec::new(), blanks, submounts: Vec::new() };
        for BindMount { dest, source, origin, access } in binds.iter().cloned() {
            layout
                .mounts
                .insert(dest, Mount { source: Source::Fixed(source), origin, access, is_mask: false });
        }
        for volume in storage.volumes() {
            let source = Source::Volume(volume.plan.id);
            let origin = volume.base.as_ref().map(|base| base.path.clone());
            let mount = Mount { source, origin, access: Access::Writable, is_mask: false };
            layout.mounts.insert(volume.plan.dest.0.clone(), mount);
        }
        layout.show_submounts(container)?;
        for path in hidden.iter().map(|path| &path.0).chain(&container.state) {
            layout.mask(path, container).cannot(format_args!("hide {path:?}"))?;
        }
        layout.drop_masked_submounts();
        // The session's `/proc` is a new one, without what the container's runtime masked in its own.
        for path in container.table.masked_in_proc() {
            let is_dir = container.is_dir(path).cannot(format_args!("hide {path:?}"))?;
            layout.add_mask(path.to_owned(), is_dir == Some(true));
        }
        layout.pin_parents(storage);
        Ok(layout)
    }

    /// The mount that shows `path`; `None` for a base mount.
    fn cover(&self, path: &Path) -> Option<(&PathBuf, &Mount)> {
        path.ancestors().find_map(|ancestor| self.mounts.get_key_value(ancestor))
    }

    fn show_submounts(&mut self, container: &Container) -> Result<()> {
        for point in container.table.points() {
            let is_under_overlay = self.cover(point).is_some_and(|(dest, mount)| {
                dest != point && matches!(mount.source, Source::Volume(_)) && mount.origin.is_some()
            });
            if is_under_overlay
                && let Some(source) = container.open(point).cannot(format_args!("open {point:?}"))?
            {
                let source = Source::Fixed(Arc::new(source));
                let origin = Some(point.to_owned());
                self.mounts.insert(
                    point.to_owned(),
                    Mount { source, origin, access: Access::ReadOnly, is_mask: false },
                );
                self.submounts.push(point.to_owned());
            }
        }
        Ok(())
    }

    /// Masks `path` in every place where the session would see it.
    fn mask(&mut self, path: &Path, container: &Container) -> io::Result<()> {
        let Some(is_dir) = container.is_dir(path)? else { return Ok(()) };
        for alias in container.table.aliases(path) {
            let through_mounts = self.mounts.iter().filter_map(|(dest, mount)| {
                let seen_at = tree::join(dest, alias.strip_prefix(mount.origin.as_ref()?).ok()?);
                self.cover(&seen_at).is_some_and(|(top, _)| top == dest).then_some(seen_at)
            });
            let in_base_mount = self.cover(&alias).is_none() && !alias.starts_with("/dev");
            let places: Vec<_> = through_mounts.chain(in_base_mount.then(|| alias.clone())).collect();
            places.into_iter().for_each(|place| self.add_mask(place, is_dir));
        }
        Ok(())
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

    fn add_mask(&mut self, dest: PathBuf, is_dir: bool) {
        let source = Source::Fixed(if is_dir { &self.blanks.directory } else { &self.blanks.file }.clone());
        self.mounts.insert(dest, Mount { source, origin: None, access: Access::ReadOnly, is_mask: true });
    }

    /// A mount moves with a renamed parent, and the next time that it is mounted, by path, it would miss: a mask
    /// would leave its secret in the open. The kernel refuses to rename a directory that is a mount point
    /// anywhere in the namespace, so each such parent is mounted on in a corner, which leaves it ordinary in place.
    fn pin_parents(&mut self, storage: &Storage) {
        let mut pins = BTreeMap::new();
        for (dest, mount) in &self.mounts {
            let Some((above, cover)) = dest.parent().and_then(|parent| self.cover(parent)) else { continue };
            let is_overlay = matches!(cover.source, Source::Volume(_)) && cover.origin.is_some();
            if cover.access != Access::Writable || !(mount.is_mask || is_overlay) {
                continue;
            }
            for parent in dest.ancestors().skip(1).take_while(|parent| parent != above) {
                let part = parent.strip_prefix(above).unwrap_or(parent);
                if mount.is_mask || tree::open(root_of(&cover.source, storage), part, OFlags::PATH).is_ok() {
                    pins.insert(parent, (cover.source.clone(), part.to_owned()));
                }
            }
        }
        self.pins = pins.into_values().collect();
    }

    /// Every mount point.
    pub fn dests(&self) -> impl Iterator<Item = &PathBuf> {
        self.mounts.keys()
    }

    /// The view of a state of the storage that the layout was made for.
    pub fn view(&self, storage: &Storage) -> View {
        let mounts = self.mounts.iter().map(|(dest, mount)| Attachment {
            dest: dest.clone(),
            source: root_of(&mount.source, storage).clone(),
            part: None,
            access: mount.access,
        });
        let pins = self.pins.iter().enumerate().flat_map(|(number, (source, part))| {
            let stacked = [(root_of(source, storage), Some(part.clone())), (&self.blanks.directory, None)];
            stacked.map(|(source, part)| Attachment {
                dest: format!("{PINS}/{number}").into(),
                source: source.clone(),
                part,
                access: Access::ReadOnly,
            })
        });
        View(mounts.chain(pins).collect())
    }
}

fn root_of<'a>(source: &'a Source, storage: &'a Storage) -> &'a Arc<OwnedFd> {
    match source {
        Source::Volume(id) => storage.volume(*id).root().expect("a volume is mounted before it is shown"),
        Source::Fixed(source) => source,
    }
}
