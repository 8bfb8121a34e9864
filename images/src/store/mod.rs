//! The store: images by their digests and names, with each layer unpacked once.
//!
//! `layout.rs` shows what lies where. Three rules let any number of processes share it:
//!
//! - Every piece is made as a *draft* under `work/`, and is renamed into place when it is whole and synced.
//! - A piece stays while an image that has a name, a holder or a pin needs it, or an add's *lease* lists it.
//! - Names and leases are written, and pieces taken out, under one lock, which is held only for that.

mod add;
mod blueprint;
mod borrowed;
mod caches;
mod collect;
mod derive;
mod draft;
mod evict;
mod export;
mod held;
mod import;
mod layout;
mod names;
mod pack;
mod room;
mod steps;
#[cfg(test)]
mod tests;
mod writer;

use std::io::Read;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Result, Time};
use serde::{Deserialize, Serialize};

pub(crate) use self::blueprint::MAX_LAYERS;
pub(crate) use self::caches::{Cache, OpenCache, Sharing};
pub use self::derive::{NewLayer, NewMembers, Recipe};
pub(crate) use self::draft::Draft;
pub use self::held::{Held, Lookup};
pub use self::names::NameRecord;
pub use self::pack::Packed;
pub(crate) use self::room::Disk;
pub(crate) use self::steps::Turn;
use crate::oci::{Config, Descriptor};
use crate::{Digest, Name};

/// In the upper root.
const DIRECTORY: &str = "images";

/// The images under one upper root. Any number of processes may use it at once.
#[derive(Debug, Clone)]
pub struct Store {
    path: PathBuf,
}

/// What an image that is being added may take. Zero is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// For the whole store. Pulled images and build cache that nothing uses are evicted to keep to it.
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
    /// By import, tag, snapshot or build. It stays until it is removed.
    Kept,
    /// By a build that was given no name, and whose Dockerfile can make it again. It may be evicted.
    Built,
}

/// What the store knows of an image.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// That of its manifest.
    pub digest: Digest,
    /// What its layers hold, unpacked.
    pub size_bytes: u64,
    /// The digests of its layers' tars, oldest first. A layer that was saved here has an id in place of that.
    pub layers: Vec<Digest>,
    /// How it is to be run.
    pub config: Config,
    /// When it was added.
    pub added_at: Time,
    /// Whether it was made in this store, and did not come by pull or import.
    #[serde(default)]
    pub is_made_here: bool,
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
        Self { path: upper_root.join(DIRECTORY) }
    }
}
