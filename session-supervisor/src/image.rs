//! An image as it is in the store, mounted read-only: the root that a plan is resolved in and changes are told from.

use std::io;
use std::os::fd::OwnedFd;

use isoexec_images::{Held, Store};
use isoexec_protocol::{Context, Host, ImageRef, Kind, Result};

use crate::layers::LayerStore;
use crate::tree::Root;

#[derive(Debug)]
pub struct MountedImage {
    pub held: Held,
    pub root: Root,
}

impl MountedImage {
    pub fn mount(host: &Host, store: &LayerStore, image: &ImageRef) -> Result<Self> {
        let no_store = || Kind::Unsupported.because("image: there is no upper root to hold images");
        let held =
            Store::under(host.upper_root.as_ref().ok_or_else(no_store)?).hold(&image.digest.parse()?)?;
        let mount = || Root::open(&store.mount_read_only(topmost_first(&held)?)?);
        let root = mount().cannot(format_args!("mount the image {}", image.name))?;
        Ok(Self { held, root })
    }

    /// The roots of its layers, topmost first. They are opened when they are needed, since there may be 127.
    pub fn layers(&self) -> io::Result<Vec<OwnedFd>> {
        topmost_first(&self.held)
    }
}

fn topmost_first(held: &Held) -> io::Result<Vec<OwnedFd>> {
    Ok(held.open_layers()?.into_iter().rev().collect())
}
