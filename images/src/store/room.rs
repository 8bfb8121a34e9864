//! What an add may take of the disk and of the store's limits.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use isoexec_protocol::{Context, Failure, Kind, Result};
use isoexec_tree as tree;
use isoexec_tree::space::{Amount, Space};

use super::{Limits, Store};

/// An add looks at the disk again when it has taken this much, since others write to it too.
const BETWEEN_LOOKS: Amount = Amount { bytes: 2 << 20, inodes: 128 };

/// Keeps writes above the disk's floor.
pub struct Disk {
    pub directory: OwnedFd,
    /// What may be taken before the next look.
    allowed: Mutex<Amount>,
}

impl Disk {
    pub fn of(store: &Store) -> Result<Self> {
        let directory = tree::open_trusted_dir(&store.path).cannot("open the image store")?;
        Ok(Self { directory, allowed: Mutex::default() })
    }

    /// Fails if `wanted`, which is about to be written, would leave less than the floor.
    pub fn take(&self, wanted: Amount) -> Result<()> {
        let mut allowed = self.allowed.lock().unwrap_or_else(PoisonError::into_inner);
        if allowed.min(wanted) != wanted {
            let space = Space::of(&self.directory).cannot("measure the disk")?;
            for (supply, wanted, unit) in
                [(space.bytes, wanted.bytes, "bytes"), (space.inodes, wanted.inodes, "inodes")]
            {
                if wanted > supply.spare() {
                    return Err(Kind::Unavailable.because(format!(
                        "the disk of the upper root has no room for the image: its last {} {unit} are kept for sessions",
                        supply.floor
                    )));
                }
            }
            *allowed = Amount { bytes: space.bytes.spare(), inodes: space.inodes.spare() }
                .min(wanted + BETWEEN_LOOKS);
        }
        *allowed = *allowed - wanted;
        Ok(())
    }
}

impl Limits {
    /// Fails if a layer takes more than its limit.
    pub(super) fn check_layer(self, bytes: u64) -> Result<()> {
        match self.layer_bytes {
            limit @ 1.. if bytes > limit => Err(Kind::TooLarge
                .because(format!("the layer unpacks past the {limit} bytes of --image-layer-max-bytes"))),
            _ => Ok(()),
        }
    }

    /// Fails if an image would not fit even in an empty store.
    pub(super) fn check_image(self, bytes: u64) -> Result<()> {
        match self.store_bytes {
            limit @ 1.. if bytes > limit => Err(self.does_not_fit("")),
            _ => Ok(()),
        }
    }

    pub(super) fn does_not_fit(self, detail: &str) -> Failure {
        let limit = self.store_bytes;
        Kind::TooLarge.because(format!(
            "the image does not fit in the {limit} bytes of --image-store-max-bytes{detail}"
        ))
    }
}
