//! Saving what a step of a build did to its root, and nothing else of the session.

use std::path::Path;

use isoexec_images::{Held, Limits, NewLayer, NewMembers, Recipe, Store, failure_in};
use isoexec_protocol::{Context, Kind, Result};

use super::layer::{restore_network_files, stack};
use crate::storage::Volume;
use crate::tree::layer::{Source, Treatment};

/// Makes an image that has no name. Nothing may write to the top of `root` again, since that stays where it lies.
pub fn save_step(
    root: &Volume,
    (store, limits): (&Store, Limits),
    created_by: &str,
    go_on: &(dyn Fn() -> Result<()> + Sync),
) -> Result<Held> {
    let image = root.base.as_ref().and_then(|base| base.image.as_ref());
    let image = &image.ok_or_else(|| Kind::Conflict.because("the session is not on an image"))?.held;
    let layers = root.layers();
    let can_stay = image.can_borrow(layers.len()).cannot("open the image's layers")?;
    let treat = &|path: &Path| {
        if root.plan.network_files().any(|own| own == path) { Treatment::Omit } else { Treatment::Keep }
    };
    let write = &mut |members: &mut NewMembers| {
        let written = match can_stay {
            true => restore_network_files(root, &layers, members),
            false => stack(root).and_then(|stack| {
                members.add(Path::new(""), Source { stack: &stack, own: Some(layers.len()), treat })
            }),
        };
        written.map_err(|error| failure_in(&error, Kind::of(&error), "save the step's files"))
    };
    let borrowed = layers.iter().filter(|_| can_stay).map(|layer| layer.name()).collect();
    store.derive_unnamed(
        Recipe::step(Some(image), created_by, Some(NewLayer { borrowed, write, go_on })),
        limits,
    )
}
