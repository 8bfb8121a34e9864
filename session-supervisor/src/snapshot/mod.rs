//! Saving a state of a session as an image.
//!
//! The image has one layer more than the session's own, or than the container's root. That layer borrows the sealed
//! layers of an image's root where they lie, and holds a copy of everything else.

mod layer;
mod step;

use std::path::PathBuf;
use std::sync::Arc;

use isoexec_images::oci::Config;
use isoexec_images::{Held, Limits, Name, NewLayer, Origin, Recipe, Snapshot, Store};
use isoexec_protocol::{Context, Result, Shape, ShellState, Time, UidMode};

pub use self::step::save_step;
use crate::image::MountedImage;
use crate::plan::Plan;
use crate::storage::Storage;
use crate::tree::Root;

/// A state to be saved, to which nothing writes.
pub struct Subject {
    pub plan: Arc<Plan>,
    /// The volumes to save, with the state's chains beneath empty tops. The workspaces are mounted.
    pub storage: Storage,
    /// When the workspaces showed through those as they should.
    pub at: Time,
    /// `None` for a session that has ended.
    pub shell: Option<Arc<ShellState>>,
    /// The places where the session sees a mask or another mount.
    pub covered: Vec<PathBuf>,
    /// The image or the snapshot that the session was created from.
    pub image: Option<Arc<MountedImage>>,
    pub container: Arc<Root>,
    /// The soft limit that its shells start with.
    pub open_files: u64,
}

impl Subject {
    /// Makes the image, and returns once it is on the disk. `go_on` may stop the work.
    pub fn save(
        &self,
        (store, limits): (&Store, Limits),
        name: &Name,
        go_on: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<Held> {
        let borrowed = self.borrowed().cannot("open the image's layers")?;
        let is_root_borrowed = !borrowed.is_empty();
        let write = &mut |members: &mut _| self.write(members, is_root_borrowed);
        let recipe = Recipe {
            base: self.image.as_ref().map(|image| &image.held),
            config: self.config()?,
            created_by: "isoexec snapshot",
            author: None,
            layer: Some(NewLayer { borrowed, write, go_on }),
        };
        store.derive((name, Origin::Kept), recipe, limits)
    }

    fn is_over_container(&self) -> bool {
        self.plan.spec.shape.image().is_none()
    }

    /// The image's own, with what the session's create has set.
    fn config(&self) -> Result<Config> {
        let spec = &self.plan.spec;
        let mut config =
            self.image.as_ref().map(|image| image.held.image().config.clone()).unwrap_or_default();
        let user = user_of(&spec.shape);
        if user != "0" || config.user.as_ref().is_some_and(|named| !named.is_empty()) {
            config.user = Some(user);
        }
        for (name, value) in &spec.shape.envs {
            config.set_variable(name, value);
        }
        config.working_dir = Some(self.plan.start().to_string_lossy().into_owned());

        let earlier = self.image.as_ref().and_then(|image| image.snapshot.clone()).unwrap_or_default();
        let mut workspaces = earlier.workspaces;
        let mut hide = spec.hide.clone();
        if self.is_over_container() {
            // A link that led to one of these may be gone by the time the snapshot is resumed.
            hide.extend(self.plan.hidden.iter().map(|path| path.0.clone()));
            workspaces.extend(self.storage.workspaces().map(|volume| volume.plan.dest.clone()));
            workspaces.sort();
            workspaces.dedup();
        }
        hide.sort();
        hide.dedup();
        let snapshot = Snapshot {
            over_container: self.is_over_container(),
            has_shell_state: self.shell.is_some() || earlier.has_shell_state,
            is_mapped: spec.shape.uid_mode == UidMode::Userns,
            hide,
            workspaces,
        };
        snapshot.mark(&mut config).map(|()| config)
    }
}

/// As an image's `USER` spells it.
fn user_of(shape: &Shape) -> String {
    match &shape.user {
        Some(user) => user.clone(),
        None if shape.own_groups => shape.uid.to_string(),
        None => format!("{}:{}", shape.uid, shape.gid),
    }
}
