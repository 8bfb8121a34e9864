//! An image as it is in the store, mounted read-only: the root that a plan is resolved in and changes are told from.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use isoexec_images::{Held, Snapshot, Store};
use isoexec_protocol::{Context, Host, ImageRef, Kind, Result};
use rustix::fs::OFlags;

use crate::layers::LayerStore;
use crate::run::SavedShell;
use crate::tree::stack::Stack;
use crate::tree::{self, Meta, Root};

/// A state has at most 27 MiB, and JSON makes little of it longer.
const MAX_SHELL_STATE_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub struct MountedImage {
    pub held: Held,
    /// Of a snapshot over the container's root, this shows only the snapshot's own files.
    pub root: Root,
    /// If it is a saved session.
    pub snapshot: Option<Snapshot>,
}

impl MountedImage {
    pub fn mount(host: &Host, store: &LayerStore, image: &ImageRef) -> Result<Self> {
        let no_store = || Kind::Unsupported.because("image: there is no upper root to hold images");
        let held =
            Store::under(host.upper_root.as_ref().ok_or_else(no_store)?).hold(&image.digest.parse()?)?;
        let mount = || Root::open(&store.mount_read_only(topmost_first(&held)?)?);
        let root = mount().cannot(format_args!("mount the image {}", image.name))?;
        Ok(Self { snapshot: Snapshot::of(&held.image().config)?, held, root })
    }

    /// Whether it is no whole root, but changes to the container's.
    pub fn is_over_container(&self) -> bool {
        self.snapshot.as_ref().is_some_and(|snapshot| snapshot.over_container)
    }

    /// The roots of its layers, topmost first. They are opened when they are needed, since there may be 127.
    pub fn layers(&self) -> io::Result<Vec<OwnedFd>> {
        topmost_first(&self.held)
    }

    /// What its layers have at `place`, each as a layer of its own and topmost first. None if that is nothing.
    pub fn layers_at(&self, place: &Path) -> io::Result<Vec<OwnedFd>> {
        let found = Stack(self.layers()?).find(tree::relative(place))?;
        let is_wanted = place.parent().is_none() || !found.names()?.is_empty();
        Ok(found.parts.into_iter().filter(|_| is_wanted).map(|part| part.directory).collect())
    }

    /// Whether it has anything at `place`, which is free of links.
    pub fn has(&self, place: impl AsRef<Path>) -> bool {
        self.root.open_link_free(place.as_ref(), OFlags::PATH | OFlags::NOFOLLOW).is_ok()
    }

    /// The state of the shell that was saved in it, if any was.
    pub fn saved_shell(&self) -> Result<Option<SavedShell>> {
        if !self.snapshot.as_ref().is_some_and(|snapshot| snapshot.has_shell_state) {
            return Ok(None);
        }
        let read = || {
            let file = tree::open_file(&self.root, Snapshot::SHELL_STATE)?;
            if !Meta::of(&file).is_ok_and(|meta| meta.is_file() && meta.size <= MAX_SHELL_STATE_BYTES) {
                return Err(io::Error::other(format!(
                    "it is no file of at most {MAX_SHELL_STATE_BYTES} bytes"
                )));
            }
            let mut json = Vec::new();
            (&file).read_to_end(&mut json)?;
            Ok(serde_json::from_slice(&json)?)
        };
        read().map(Some).map_err(|error: io::Error| {
            let kind = if Kind::of(&error) == Kind::Internal { Kind::Invalid } else { Kind::of(&error) };
            kind.because(format!(
                "image: cannot read the snapshot's /{}: {:.300}",
                Snapshot::SHELL_STATE,
                error.to_string()
            ))
        })
    }
}

fn topmost_first(held: &Held) -> io::Result<Vec<OwnedFd>> {
    Ok(held.open_layers()?.into_iter().rev().collect())
}
