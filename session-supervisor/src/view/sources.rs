//! Opening what a request names. Every rule is checked on the descriptor that will be mounted, so swapping a
//! link afterwards changes nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Failure, Host, Kind, Result};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Uid};

use super::{Access, Window};
use crate::tree::{self, Meta};

/// Opens an absolute path that is known to hold no links.
pub fn open_link_free(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(fs::openat2(fs::CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// A path followed as far as it exists.
pub struct Found {
    existing: OwnedFd,
    /// The names below `existing` that are not there.
    missing: PathBuf,
    /// The whole path, free of links.
    pub real: PathBuf,
}

impl Found {
    /// `field` is the request's name for `path`.
    pub fn look_up(field: &str, path: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        for ancestor in path.ancestors() {
            match fs::openat2(fs::CWD, ancestor, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS) {
                Err(rustix::io::Errno::NOENT) => {}
                Err(errno) => return Err(unsuitable(field, path, errno.into())),
                Ok(existing) => {
                    let missing = path.strip_prefix(ancestor).unwrap_or(path).to_owned();
                    let real = std::fs::read_link(tree::path_of(&existing))
                        .cannot(format_args!("resolve {path:?}"))?;
                    return Ok(Self { existing, real: tree::join(&real, &missing), missing });
                }
            }
        }
        Err(Kind::Invalid.because(format!("{field}: {path:?} is not absolute")))
    }

    pub fn exists(&self) -> bool {
        self.missing.as_os_str().is_empty()
    }

    fn is_under(&self, any_of: &[PathBuf]) -> bool {
        any_of.iter().any(|prefix| self.real.starts_with(prefix))
    }

    /// Why nothing may be mounted from or on this place, if so.
    pub fn objection(&self, host: &Host) -> Option<&'static str> {
        let is_kernels =
            |kind| [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC, libc::CGROUP2_SUPER_MAGIC].contains(&kind);
        if self.real == Path::new("/") {
            Some("is the root directory")
        } else if (self.is_under(&["/proc", "/sys", "/dev"].map(PathBuf::from))
            && !self.real.starts_with("/dev/shm"))
            || fs::fstatfs(&self.existing).is_ok_and(|file_system| is_kernels(file_system.f_type))
        {
            Some("is in a kernel file system")
        } else if self.is_under(&host.state) {
            Some("is in the daemon's own state")
        } else {
            None
        }
    }
}

fn unsuitable(field: &str, path: &Path, error: io::Error) -> Failure {
    let kind = if Kind::of(&error) == Kind::Internal { Kind::Invalid } else { Kind::Unavailable };
    kind.because(format!("{field}: cannot use {path:?}: {error}"))
}

/// Checks a workspace's path.
pub fn find_workspace(host: &Host, field: &str, path: &Path) -> Result<Found> {
    let found = Found::look_up(field, path)?;
    let objection = if let Some(objection) = found.objection(host) {
        objection
    } else if !host.allowed_workspaces.is_empty() && !found.is_under(&host.allowed_workspaces) {
        "is not allowed; see --isolation-allowed-workspace"
    } else if !Meta::of(&found.existing).is_ok_and(|meta| meta.is_dir()) {
        "is not a directory"
    } else {
        return Ok(found);
    };
    Err(Kind::Invalid.because(format!("{field}: {path:?} {objection}")))
}

/// Directories made for a create, which go again unless it succeeds.
#[derive(Default)]
pub struct Made(Vec<(OwnedFd, PathBuf)>);

impl Made {
    /// Opens a checked workspace, making it for `owner` if it is absent.
    pub fn open_workspace(&mut self, field: &str, found: &Found, (uid, gid): (u32, u32)) -> Result<OwnedFd> {
        let mut open = || {
            let mut directory = tree::open_dir(&found.existing, "")?;
            let mut is_new = false;
            for name in &found.missing {
                is_new = tree::ensure_dir(&directory, name, 0o755)?;
                let child = tree::open_dir(&directory, name)?;
                let parent = std::mem::replace(&mut directory, child);
                self.0.extend(is_new.then(|| (parent, name.into())));
            }
            if is_new {
                fs::fchown(&directory, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
            }
            Ok(directory)
        };
        open().map_err(|error| unsuitable(field, &found.real, error))
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        for (parent, name) in self.0.drain(..).rev() {
            let _ = fs::unlinkat(parent, name, AtFlags::REMOVEDIR);
        }
    }
}

/// Opens the source of a bind or writable path. With no `dest` it is shown in place.
pub fn open_bind(
    host: &Host,
    field: &str,
    source: &Path,
    dest: Option<PathBuf>,
    access: Access,
) -> Result<Window> {
    let found = Found::look_up(field, source)?;
    let objection = if !found.is_under(&host.allowed_writable) {
        "is not allowed; see --isolation-allowed-writable"
    } else if !found.exists() {
        "does not exist"
    } else if let Some(objection) = found.objection(host) {
        objection
    } else {
        let dest = dest.unwrap_or_else(|| found.real.clone());
        return Ok(Window { dest, source: Arc::new(found.existing), origin: Some(found.real), access });
    };
    Err(Kind::NotAllowed.because(format!("{field}: {source:?} {objection}")))
}

/// Where a bind goes.
pub fn find_dest(host: &Host, field: &str, dest: &Path) -> Result<PathBuf> {
    let found = Found::look_up(field, dest)?;
    match found.objection(host) {
        Some(objection) => Err(Kind::Invalid.because(format!("{field}: {dest:?} {objection}"))),
        None => Ok(found.real),
    }
}

/// Opens a device node, to be shown in place.
pub fn open_device(host: &Host, field: &str, path: &Path) -> Result<Window> {
    let found = Found::look_up(field, path)?;
    let is_device = |meta: Meta| matches!(meta.kind, FileType::CharacterDevice | FileType::BlockDevice);
    let objection = if !found.is_under(&host.allowed_devices) {
        "is not allowed; see --isolation-allowed-device"
    } else if !found.exists() || !Meta::of(&found.existing).is_ok_and(is_device) {
        "is not a device"
    } else {
        // The links of the container's `/dev` are not in the session's.
        let dest = if path.starts_with("/dev") && !path.starts_with("/dev/shell") {
            path.into()
        } else {
            found.real
        };
        return Ok(Window { dest, source: Arc::new(found.existing), origin: None, access: Access::Device });
    };
    Err(Kind::Invalid.because(format!("{field}: {path:?} {objection}")))
}
