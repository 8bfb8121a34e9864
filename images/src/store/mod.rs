//! The store: images by their digests and names, with each layer unpacked once.
#![allow(unused, clippy::todo)]

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Result, Time, Uuid};
use serde::{Deserialize, Serialize};

use crate::oci::{Config, Descriptor};
use crate::{Digest, Name};

/// The images under one upper root. Any number of processes may use it at once.
#[derive(Debug, Clone)]
pub struct Store {
    path: PathBuf,
}

/// What an image that is being added may take. Zero is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// For the whole store. Pulled images that nothing uses are evicted to keep to it.
    pub store_bytes: u64,
    /// For one layer, unpacked.
    pub layer_bytes: u64,
}

/// How a name came to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// From a registry, which has it still. It may be evicted.
    Pulled,
    /// By import or tag. It stays until it is removed.
    Kept,
}

/// What the store knows of an image.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// That of its manifest.
    pub digest: Digest,
    /// What its layers hold, unpacked.
    pub size_bytes: u64,
    /// The digests of its layers' tars, oldest first.
    pub layers: Vec<Digest>,
    /// How it is to be run.
    pub config: Config,
    /// When it was added.
    pub added_at: Time,
}

/// An image that stays in the store for as long as this value lives.
#[derive(Debug)]
pub struct Held {
    image: Image,
}

/// Where the blobs of an image that is being added come from.
pub trait Blobs: Sync {
    /// The store checks the size and the digest. An error that wraps a `Failure` is passed on as that.
    fn open(&self, blob: &Descriptor) -> Result<Box<dyn Read + Send + '_>>;
}

/// How far the work on one blob has come.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Progress {
    pub digest: Digest,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

/// What left the store.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Pruned {
    pub names: Vec<Name>,
    pub freed_bytes: u64,
}

impl Store {
    /// Touches nothing. A store that was never written is empty.
    pub fn under(upper_root: &Path) -> Self {
        Self { path: upper_root.join("images") }
    }

    /// Holds the image that has this name now, and counts that as a use. A name with a digest also finds an image
    /// by its own digest, whatever it is called.
    pub fn find(&self, name: &Name) -> Result<Option<Held>> {
        todo!()
    }

    /// Fails with `Kind::NoImage` if it is not here.
    pub fn hold(&self, digest: &Digest) -> Result<Held> {
        todo!()
    }

    /// Every name with its image, in the order of the names.
    pub fn list(&self) -> Result<Vec<(Name, Origin, Image)>> {
        todo!()
    }

    /// The room that it takes on disk, with what is shared counted once.
    pub fn size_bytes(&self) -> Result<u64> {
        todo!()
    }

    /// Adds the image that `manifest` describes, asking `blobs` only for what the store lacks, and names it.
    pub fn add(
        &self,
        (name, origin): (&Name, Origin),
        manifest: &[u8],
        blobs: &dyn Blobs,
        limits: Limits,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Held> {
        todo!()
    }

    /// Adds an OCI archive, a `docker save` archive or a plain root tar, compressed or not. Without `name`, the
    /// archive must have one. Returns the name that it got.
    pub fn import(
        &self,
        name: Option<&Name>,
        archive: &mut (dyn Read + Send),
        limits: Limits,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<(Name, Held)> {
        todo!()
    }

    /// Gives an image one more name, which any other loses.
    pub fn tag(&self, image: &Held, name: &Name) -> Result<()> {
        todo!()
    }

    /// Removes a name, and then whatever has no name and no user. Fails with `Kind::NoImage` if it is unknown.
    pub fn remove(&self, name: &Name) -> Result<Pruned> {
        todo!()
    }

    /// Removes the pulled images that nothing uses, and then does as [`Store::collect`].
    pub fn prune(&self) -> Result<Pruned> {
        todo!()
    }

    /// Removes whatever has no name and no user, and what killed processes left.
    pub fn collect(&self) -> Result<Pruned> {
        todo!()
    }
}

impl Held {
    /// What it is.
    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The roots of its layers in overlayfs's form, oldest first and no two the same.
    pub fn open_layers(&self) -> std::io::Result<Vec<OwnedFd>> {
        todo!()
    }

    /// Keeps the image after this value has gone, for as long as the file `record` exists.
    pub fn pin(&self, session: Uuid, record: &Path) -> std::io::Result<()> {
        todo!()
    }

    /// The bytes of its manifest.
    pub fn manifest(&self) -> Result<Vec<u8>> {
        todo!()
    }

    /// A blob that its manifest names, as it came.
    pub fn open_blob(&self, digest: &Digest) -> Result<File> {
        todo!()
    }

    /// Writes it as an OCI archive.
    pub fn export(&self, name: &Name, to: &mut dyn Write) -> Result<()> {
        todo!()
    }
}
