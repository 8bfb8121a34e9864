//! What a live session is shown, and keeping it true to its layout while the container changes.

use std::path::PathBuf;

use isoexec_protocol::{Context, Host, Result, Time};

use super::masks::Exposed;
use super::{Change, Container, Layout, View};
use crate::sandbox::Sandbox;
use crate::storage::Storage;
use crate::tree::{self, Meta, Root};

pub struct Shown {
    container: Container,
    pub layout: Layout,
    pub view: View,
    /// When the list of gateways had last changed, as it was read.
    peers_changed: Option<Time>,
}

impl Shown {
    pub fn new(container: Container, layout: Layout, view: View) -> Self {
        Self { container, layout, view, peers_changed: None }
    }

    /// Guards the paths of the container's other gateways. Unless `is_sure` that there are new ones, it goes by
    /// the time of their list.
    pub fn guard_peers(&mut self, host: &Host, is_sure: bool) -> Result<()> {
        let Some(peers) = &host.peers else { return Ok(()) };
        let changed = Meta::at(rustix::fs::CWD, &peers.0).ok().map(|meta| meta.changed);
        if is_sure || changed != self.peers_changed {
            let is_foreign = |directory: &PathBuf| {
                !host.state.contains(directory) && !host.private_files.contains(directory)
            };
            for directory in peers.paths().cannot("list the other gateways")?.into_iter().filter(is_foreign) {
                self.layout.guard(&self.container, &directory);
            }
            self.peers_changed = changed;
        }
        Ok(())
    }

    pub fn exposed(&self, sandbox: &Sandbox) -> Result<Vec<Exposed>> {
        if !self.layout.has_guarded_places() {
            return Ok(Vec::new());
        }
        let root = Root::open(tree::path_of(&sandbox.root()).as_ref()).cannot("open the session's root")?;
        Ok(self.layout.exposed(&root))
    }

    /// The change that masks whatever is exposed now.
    pub fn mend(&mut self, sandbox: &Sandbox, storage: &Storage) -> Result<Change> {
        let exposed = self.exposed(sandbox)?;
        exposed.iter().for_each(|each| self.view.forget(&each.place));
        self.layout.mask_exposed(&exposed, storage);
        self.view.change_to_with_new_pins(self.layout.view(storage))
    }
}
