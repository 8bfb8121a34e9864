//! Layers of sessions that a layer of the store uses where they lie.
//!
//! Hard links to their files would cost less to keep track of. But the files would then show two names, and programs
//! such as gzip and cron refuse those.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_tree::{self as tree, pins};

use super::layout::{Area, LAYER_RECORD, LAYER_ROOT, LayerRecord, read_json};
use super::{DIRECTORY, Store};
use crate::Digest;

impl Store {
    /// The directory of the session's layer that is called `name`.
    pub(super) fn session_layer(&self, name: &str) -> PathBuf {
        pins::pool(self.path.parent().expect("a store lies in an upper root")).join(name)
    }

    /// Keeps a session's layer for as long as the store has the layer `id`, and opens the root of its files.
    pub(super) fn borrow(&self, name: &str, id: &Digest) -> io::Result<OwnedFd> {
        let layer = tree::open_trusted_dir(&self.session_layer(name))?;
        let keeper = Path::new("../..").join(DIRECTORY).join(Area::Layers.name()).join(id.hex());
        pins::pin_to(&layer, id.hex(), &keeper)?;
        tree::open_dir(&layer, pins::FILES)
    }

    /// The names of those that the layer `id` has borrowed, oldest first.
    pub(super) fn borrowed_by(&self, id: &Digest) -> isoexec_protocol::Result<Vec<String>> {
        let record = read_json(&self.path_of(&Area::Layers.piece(id)).join(LAYER_RECORD))?;
        Ok(record.map(|record: LayerRecord| record.borrowed).unwrap_or_default())
    }

    /// The directories that make up a layer which was saved here, oldest first.
    pub(super) fn open_saved(&self, id: &Digest) -> io::Result<Vec<OwnedFd>> {
        let open = |name: &String| tree::open_trusted_dir(&self.session_layer(name).join(pins::FILES));
        let borrowed = self.borrowed_by(id).map_err(io::Error::other)?;
        let mut roots = borrowed.iter().map(open).collect::<io::Result<Vec<_>>>()?;
        let own = tree::open_trusted_dir(&self.path_of(&Area::Layers.piece(id)).join(LAYER_ROOT));
        roots.extend(if roots.is_empty() { Some(own?) } else { tree::if_present(own)? });
        Ok(roots)
    }

    /// Removes a session's layer that the store no longer needs, unless someone else does.
    pub(super) fn give_back(&self, name: &str) -> io::Result<()> {
        pins::remove_if_unused(&self.session_layer(name), |_| true)
    }
}
