//! Finding and opening the host's paths that a spec names. Every rule is checked on the descriptor that will be
//! mounted, so swapping a link afterwards changes nothing.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Failure, Host, Kind, Result};
use rustix::fs::{self, AtFlags, FileType, Gid, OFlags, Uid};

use crate::image::MountedImage;
use crate::log::OrLog;
use crate::mounts::KERNEL_DIRECTORIES;
use crate::tree::{self, Meta, Root};

/// The descriptors behind a plan's host paths.
pub struct Sources {
    /// The container's.
    pub root: Arc<Root>,
    /// The session's root, if that is not the container's.
    pub image: Option<Arc<MountedImage>>,
    /// What lies over the container's root, if anything does.
    pub snapshot: Option<Arc<MountedImage>>,
    checked: HashMap<PathBuf, Arc<OwnedFd>>,
    /// Directories made for a workspace that was absent, each as its parent and its name, outermost first.
    created: Vec<(OwnedFd, PathBuf)>,
}

/// A path followed as far as it exists.
pub(super) struct Found {
    existing: OwnedFd,
    /// The names below `existing` that are not there.
    missing: PathBuf,
    /// The whole path, free of links.
    pub real: PathBuf,
}

impl Found {
    /// `field` is the request's name for `path`.
    pub fn look_up(root: &Root, field: &str, path: &Path) -> Result<Self> {
        for ancestor in path.ancestors() {
            match root.follow(ancestor, OFlags::PATH) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(unsuitable(field, path, &error)),
                Ok(existing) => {
                    let missing = path.strip_prefix(ancestor).unwrap_or(path).to_owned();
                    let real = root.place_of(&existing).cannot(format_args!("resolve {path:?}"))?;
                    return Ok(Self { existing, real: tree::join(&real, &missing), missing });
                }
            }
        }
        Err(Kind::Invalid.because(format!("{field}: {path:?} is not absolute")))
    }

    /// The same, and through links that lead to nothing yet, as Docker follows them in an image.
    pub fn follow(root: &Root, field: &str, path: &Path) -> Result<Self> {
        let mut next = path.to_owned();
        for _ in 0..tree::MAX_LINKS {
            let found = Self::look_up(root, field, &next)?;
            let mut missing = found.missing.iter();
            match missing.next().and_then(|name| tree::read_link(&found.existing, name).ok()) {
                Some(target) => {
                    let directory =
                        root.place_of(&found.existing).cannot(format_args!("resolve {path:?}"))?;
                    next = tree::join(&directory.join(target), missing.as_path());
                }
                None if found.missing.iter().any(|name| name == "..") => break,
                None => return Ok(found),
            }
        }
        Err(Kind::Invalid.because(format!("{field}: {path:?} goes through a link that leads nowhere")))
    }

    pub fn exists(&self) -> bool {
        self.missing.as_os_str().is_empty()
    }

    pub fn is_under(&self, any_of: &[impl AsRef<Path>]) -> bool {
        any_of.iter().any(|prefix| self.real.starts_with(prefix))
    }

    /// Whether what exists of it is a directory.
    pub fn is_dir(&self) -> bool {
        Meta::of(&self.existing).is_ok_and(|meta| meta.is_dir())
    }

    /// Why nothing may be mounted from or on this place of the container, if so.
    pub fn objection(&self, host: &Host) -> Option<&'static str> {
        let is_this = |file: &PathBuf| file.canonicalize().is_ok_and(|real| real == self.real);
        let is_state = || self.is_under(&host.state) || host.private_files.iter().any(is_this);
        self.objection_in_any_root().or_else(|| is_state().then_some("is in the daemon's own state"))
    }

    fn objection_in_any_root(&self) -> Option<&'static str> {
        let is_kernels =
            |kind| [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC, libc::CGROUP2_SUPER_MAGIC].contains(&kind);
        if super::is_root(&self.real) {
            Some("is the root directory")
        } else if (self.is_under(&KERNEL_DIRECTORIES) && !self.is_under(&["/dev/shm"]))
            || fs::fstatfs(&self.existing).is_ok_and(|file_system| is_kernels(file_system.f_type))
        {
            Some("is in a kernel file system")
        } else {
            None
        }
    }
}

pub(super) const NOT_ALLOWED_WORKSPACE: &str = "is not allowed; see --isolation-allowed-workspace";

pub(super) fn is_allowed_workspace(host: &Host, path: &Path) -> bool {
    host.allowed_workspaces.is_empty()
        || host.allowed_workspaces.iter().any(|allowed| path.starts_with(allowed))
}

fn unsuitable(field: &str, path: &Path, error: &io::Error) -> Failure {
    let kind = if Kind::of(error) == Kind::Internal { Kind::Invalid } else { Kind::Unavailable };
    kind.because(format!("{field}: cannot use {path:?}: {error}"))
}

impl Sources {
    pub fn new(root: Arc<Root>, stored: Option<Arc<MountedImage>>) -> Self {
        let snapshot = stored.clone().filter(|stored| stored.is_over_container());
        let image = stored.filter(|_| snapshot.is_none());
        Self { root, image, snapshot, checked: HashMap::new(), created: Vec::new() }
    }

    /// The image or the snapshot.
    pub fn stored(&self) -> Option<&Arc<MountedImage>> {
        self.image.as_ref().or(self.snapshot.as_ref())
    }

    /// The root from which the session gets `path`.
    pub(super) fn root_with(&self, path: impl AsRef<Path>) -> &Root {
        let snapshot = self.snapshot.as_ref().filter(|snapshot| snapshot.has(path));
        snapshot.map_or(self.session_root(), |snapshot| &snapshot.root)
    }

    /// The root that the session starts from.
    pub fn session_root(&self) -> &Root {
        self.image.as_ref().map_or(&self.root, |image| &image.root)
    }

    /// Checks a place in the session's root that is to be mounted on.
    pub(super) fn find_dest(&self, host: &Host, field: &str, path: &Path) -> Result<PathBuf> {
        let found = Found::follow(self.session_root(), field, path)?;
        let objection =
            if self.image.is_some() { found.objection_in_any_root() } else { found.objection(host) };
        objection.map_or(Ok(found.real), |why| Err(Kind::Invalid.because(format!("{field}: {path:?} {why}"))))
    }

    /// The descriptor that was checked for `path`. A path of our own choosing, such as a home, is opened now.
    pub fn open(&self, path: &Path) -> io::Result<Arc<OwnedFd>> {
        match self.checked.get(path) {
            Some(checked) => Ok(checked.clone()),
            None => self.root.open_link_free(path, OFlags::PATH).map(Arc::new),
        }
    }

    pub fn has_created_any(&self) -> bool {
        !self.created.is_empty()
    }

    /// Leaves the directories that were made. Otherwise they go again, as after a create that failed.
    pub fn keep_created(mut self) {
        self.created.clear();
    }

    fn accept(&mut self, real: PathBuf, opened: OwnedFd) -> PathBuf {
        self.checked.insert(real.clone(), Arc::new(opened));
        real
    }

    /// Checks a workspace's path.
    pub(super) fn find_workspace(&self, host: &Host, field: &str, path: &Path) -> Result<Found> {
        let found = Found::look_up(&self.root, field, path)?;
        let objection = if let Some(objection) = found.objection(host) {
            objection
        } else if !is_allowed_workspace(host, &found.real) {
            NOT_ALLOWED_WORKSPACE
        } else if !found.is_dir() {
            "is not a directory"
        } else {
            return Ok(found);
        };
        Err(Kind::Invalid.because(format!("{field}: {path:?} {objection}")))
    }

    /// Opens a checked workspace, making it for `owner` if it is absent. Returns its path.
    pub(super) fn add_workspace(&mut self, field: &str, found: Found, owner: (u32, u32)) -> Result<PathBuf> {
        match self.make_missing(&found, owner) {
            Ok(directory) => Ok(self.accept(found.real, directory)),
            Err(error) => Err(unsuitable(field, &found.real, &error)),
        }
    }

    fn make_missing(&mut self, found: &Found, (uid, gid): (u32, u32)) -> io::Result<OwnedFd> {
        let mut directory = tree::open_dir(&found.existing, "")?;
        let mut is_new = false;
        for name in &found.missing {
            is_new = tree::ensure_dir(&directory, name, 0o755)?;
            let child = tree::open_dir(&directory, name)?;
            let parent = std::mem::replace(&mut directory, child);
            if is_new {
                self.created.push((parent, name.into()));
            }
        }
        if is_new {
            fs::fchown(&directory, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
        }
        Ok(directory)
    }

    /// Checks and opens the source of a bind or a writable path. Returns its path.
    pub(super) fn add_bind(&mut self, host: &Host, field: &str, source: &Path) -> Result<PathBuf> {
        let found = Found::look_up(&self.root, field, source)?;
        let objection = if !found.is_under(&host.allowed_writable) {
            "is not allowed: it is not on the allowlist; see --isolation-allowed-writable"
        } else if !found.exists() {
            "does not exist"
        } else if let Some(objection) = found.objection(host) {
            objection
        } else {
            return Ok(self.accept(found.real, found.existing));
        };
        Err(Kind::NotAllowed.because(format!("{field}: {source:?} {objection}")))
    }

    /// Checks and opens a device node. Returns its path.
    pub(super) fn add_device(&mut self, host: &Host, field: &str, path: &Path) -> Result<PathBuf> {
        let found = Found::look_up(&self.root, field, path)?;
        let is_device = |meta: Meta| matches!(meta.kind, FileType::CharacterDevice | FileType::BlockDevice);
        let objection = if !found.is_under(&host.allowed_devices) {
            "is not allowed; see --isolation-allowed-device"
        } else if !found.exists() || !Meta::of(&found.existing).is_ok_and(is_device) {
            "is not a device"
        } else {
            return Ok(self.accept(found.real, found.existing));
        };
        Err(Kind::Invalid.because(format!("{field}: {path:?} {objection}")))
    }
}

impl Drop for Sources {
    fn drop(&mut self) {
        for (parent, name) in self.created.drain(..).rev() {
            fs::unlinkat(parent, &name, AtFlags::REMOVEDIR)
                .or_log(format_args!("remove the new directory {name:?}"));
        }
    }
}
