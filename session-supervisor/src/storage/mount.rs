//! Mounting a volume in the layer store, from where a session gets a copy of the mount.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use isoexec_protocol::{Context, Kind, Result};
use rustix::fs::{OFlags, StatVfsMountFlags};
use rustix::mount::MountFlags;

use super::Volume;
use crate::layers::{Layer, LayerStore};
use crate::log::OrLog;
use crate::{mounts, threads, tree};

#[derive(Debug, Clone)]
pub(super) struct Mount {
    /// With nothing mounted beneath it.
    pub root: Arc<OwnedFd>,
    /// `None` if the volume is only its top, which needs no overlay.
    _overlay: Option<Arc<Overlay>>,
}

/// Unmounts in the background: an overlay that has seen many files takes milliseconds to go.
#[derive(Debug)]
struct Overlay {
    mount_point: PathBuf,
    layers: Vec<Arc<Layer>>,
}

impl Drop for Overlay {
    fn drop(&mut self) {
        let mount_point = std::mem::take(&mut self.mount_point);
        let layers = std::mem::take(&mut self.layers);
        if !threads::is_exiting() {
            threads::later(move || {
                mounts::remove(&mount_point).or_log(format_args!("unmount {mount_point:?}"));
                drop(layers);
            });
        }
    }
}

impl Volume {
    /// Its root in the layer store, if it is mounted.
    pub fn root(&self) -> Option<&Arc<OwnedFd>> {
        self.mount.as_ref().map(|mount| &mount.root)
    }

    /// Mounts it, unless it is mounted already.
    pub fn mounted(mut self, store: &LayerStore) -> Result<Self> {
        if self.mount.is_none() {
            let image = self.base.as_ref().and_then(|base| base.image.as_ref());
            let image = image.map(|image| image.layers()).transpose().cannot("open the image's layers")?;
            let mut lower = Vec::new();
            for undo in &self.undone.layers {
                lower.push(self.lower(store, &undo.root, &undo.id_mapped)?);
            }
            if let Some(base) = &self.base {
                lower.extend(base.resumed.iter().chain(&base.skeleton));
                match &image {
                    // These serve better than their own overlay, through which every lookup would go twice.
                    Some(layers) => lower.extend(layers),
                    None => lower.push(self.lower(store, &base.directory, &base.id_mapped)?),
                }
            }
            let mount = self.mount_over(store, lower);
            self.mount = Some(mount.cannot(format_args!("mount an overlay on {:?}", self.plan.dest))?);
        }
        Ok(self)
    }

    /// The base or an undo layer, with the owners that the session is to see.
    fn lower<'a>(
        &self,
        store: &LayerStore,
        directory: &'a OwnedFd,
        id_mapped: &'a OnceLock<OwnedFd>,
    ) -> Result<&'a OwnedFd> {
        let owners = self.plan.owners();
        if owners.is_identity() {
            return Ok(directory);
        }
        if let Some(mapped) = id_mapped.get() {
            return Ok(mapped);
        }
        let mapped = store.new_mount_point().and_then(|point| owners.mount(directory, &point));
        let mapped = mapped.map_err(|error| {
            Kind::Unsupported
                .because(format!("own: cannot make an id-mapped mount of {:?}: {error}", self.plan.dest))
        })?;
        Ok(id_mapped.get_or_init(|| mapped))
    }

    fn mount_over(&self, store: &LayerStore, base: Vec<&OwnedFd>) -> io::Result<Mount> {
        let upper = self.top.upper()?;
        let sealed: Vec<_> =
            self.sealed.iter().rev().map(|layer| layer.upper()).collect::<io::Result<_>>()?;
        let lower: Vec<_> = sealed.iter().chain(base).collect();
        if lower.is_empty() {
            return Ok(Mount { root: Arc::new(upper), _overlay: None });
        }
        tree::ensure_dir(self.top.directory()?, "work", 0o700)?;
        let work = tree::open(self.top.directory()?, "work", OFlags::PATH)?;
        // Without `redirect_dir`, renaming a lower directory fails. The others are pinned because a kernel's
        // defaults could leave a file's data outside the layer that lists it. Without `xino`, files on another file
        // system than the top's show a device of their own, and `du -x` or `find -xdev` pass them over.
        let options = format!(
            "upperdir={},workdir={},redirect_dir=on,index=off,metacopy=off,xino=on{}",
            tree::path_of(&upper),
            tree::path_of(&work),
            if self.plan.is_durable() { "" } else { ",volatile" },
        );
        let overlay = Overlay { mount_point: store.new_mount_point()?, layers: self.layers() };
        let is_image = self.base.as_ref().is_some_and(|base| base.image.is_some());
        let flags = if is_image { MountFlags::empty() } else { MountFlags::NOSUID };
        mounts::overlay(&lower, &overlay.mount_point, flags, &options)?;
        let root = tree::open_trusted_dir(&overlay.mount_point)?;
        // With no room for its work directory, overlayfs does not fail but mounts read-only.
        if rustix::fs::fstatvfs(&root)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        Ok(Mount { root: Arc::new(root), _overlay: Some(Arc::new(overlay)) })
    }
}
