//! Works out every mount of a session from what it was asked to show and to hide.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Result};
use rustix::fs::{self, OFlags};

use super::{Access, Attachment, MountTable, View};
use crate::layers::{Stage, Volume};
use crate::tree::{self, Meta};

/// Where pins are mounted, out of everyone's way.
const PINS: &str = "/dev/shell/pins";

/// A file or directory that the session is to see at `dest`.
#[derive(Debug, Clone)]
pub struct Window {
    pub dest: PathBuf,
    pub source: Arc<OwnedFd>,
    /// Where the source lies in the container, unless it is of our making.
    pub origin: Option<PathBuf>,
    pub access: Access,
}

/// What masks are made of.
#[derive(Clone)]
pub struct Blanks {
    directory: Arc<OwnedFd>,
    file: Arc<OwnedFd>,
}

impl Blanks {
    pub fn new(stage: &Stage) -> io::Result<Self> {
        tree::ensure_dir(&stage.directory, "blank", 0o555)?;
        let directory = Arc::new(tree::open_dir(&stage.directory, "blank")?);
        Ok(Self { directory, file: Arc::new(stage.new_file(b"")?) })
    }
}

#[derive(Clone)]
enum Source {
    /// By its place among the session's volumes, since checkpoints replace its mount.
    Volume(usize),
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
    /// Of two `windows` at one place the later wins, and a volume wins over both. `hidden` paths are free of links.
    pub fn new(
        volumes: &[Volume],
        windows: &[Window],
        hidden: &[PathBuf],
        table: &MountTable,
        blanks: &Blanks,
    ) -> Result<Self> {
        let mut layout =
            Self { mounts: BTreeMap::new(), pins: Vec::new(), blanks: blanks.clone(), submounts: Vec::new() };
        for Window { dest, source, origin, access } in windows.iter().cloned() {
            layout
                .mounts
                .insert(dest, Mount { source: Source::Fixed(source), origin, access, is_mask: false });
        }
        for (index, volume) in volumes.iter().enumerate() {
            let (source, origin) = (Source::Volume(index), volume.base.as_ref().map(|_| volume.dest.clone()));
            layout.mounts.insert(
                volume.dest.clone(),
                Mount { source, origin, access: Access::Writable, is_mask: false },
            );
        }
        layout.show_submounts(table)?;
        for path in hidden {
            layout.mask(path, table).cannot(format_args!("hide {path:?}"))?;
        }
        layout.drop_masked_submounts();
        // The session's `/proc` is a new one, without what the container's runtime masked in its own.
        for path in table.masked_in_proc() {
            layout.add_mask(path.to_owned(), path.is_dir());
        }
        layout.pin_parents(volumes);
        Ok(layout)
    }

    /// The mount that shows `path`; `None` for the base plan's.
    fn cover(&self, path: &Path) -> Option<(&PathBuf, &Mount)> {
        path.ancestors().find_map(|ancestor| self.mounts.get_key_value(ancestor))
    }

    fn show_submounts(&mut self, table: &MountTable) -> Result<()> {
        for point in table.points() {
            let is_under_overlay = self.cover(point).is_some_and(|(dest, mount)| {
                dest != point && matches!(mount.source, Source::Volume(_)) && mount.origin.is_some()
            });
            if is_under_overlay
                && let Some(source) = open_unmasked(point).cannot(format_args!("open {point:?}"))?
            {
                let (source, origin) = (Source::Fixed(Arc::new(source)), Some(point.to_owned()));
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
    fn mask(&mut self, path: &Path, table: &MountTable) -> io::Result<()> {
        let Some(is_dir) = tree::if_present(Meta::at(fs::CWD, path))?.map(|meta| meta.is_dir()) else {
            return Ok(());
        };
        for alias in table.aliases(path) {
            let through_mounts = self.mounts.iter().filter_map(|(dest, mount)| {
                let seen_at = tree::join(dest, alias.strip_prefix(mount.origin.as_ref()?).ok()?);
                self.cover(&seen_at).is_some_and(|(top, _)| top == dest).then_some(seen_at)
            });
            let in_base_plan = self.cover(&alias).is_none() && !alias.starts_with("/dev");
            let places: Vec<_> = through_mounts.chain(in_base_plan.then(|| alias.clone())).collect();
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
                Some((_, above)) if above.is_mask => drop(self.mounts.remove(&point)),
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
    fn pin_parents(&mut self, volumes: &[Volume]) {
        let mut pins = BTreeMap::new();
        for (dest, mount) in &self.mounts {
            let Some((above, cover)) = dest.parent().and_then(|parent| self.cover(parent)) else { continue };
            let is_overlay = matches!(cover.source, Source::Volume(_)) && cover.origin.is_some();
            if cover.access != Access::Writable || !(mount.is_mask || is_overlay) {
                continue;
            }
            for parent in dest.ancestors().skip(1).take_while(|parent| parent != above) {
                let part = parent.strip_prefix(above).unwrap_or(parent);
                if mount.is_mask || tree::open(root_of(&cover.source, volumes), part, OFlags::PATH).is_ok() {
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

    /// The view of these `volumes`, which stand in the order that the layout was made with.
    pub fn view(&self, volumes: &[Volume]) -> View {
        let mounts = self.mounts.iter().map(|(dest, mount)| Attachment {
            dest: dest.clone(),
            source: root_of(&mount.source, volumes).clone(),
            part: None,
            access: mount.access,
        });
        let pins = self.pins.iter().enumerate().flat_map(|(number, (source, part))| {
            let stacked = [(root_of(source, volumes), Some(part.clone())), (&self.blanks.directory, None)];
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

fn root_of<'a>(source: &'a Source, volumes: &'a [Volume]) -> &'a Arc<OwnedFd> {
    match source {
        Source::Volume(index) => volumes[*index].root().expect("a live session's volumes are mounted"),
        Source::Fixed(source) => source,
    }
}

/// `None` if a later mount has covered the place.
fn open_unmasked(point: &Path) -> io::Result<Option<OwnedFd>> {
    tree::if_present(super::sources::open_link_free(point, OFlags::PATH))
}
