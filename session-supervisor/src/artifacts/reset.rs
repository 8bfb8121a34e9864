//! Starting a workspace's upper anew after a commit.

use isoexec_protocol::{Context, Ledger, Result};

use super::changes::{Action, Changes};
use super::conflicts::Version;
use super::install::{Installer, Step};
use super::notes::{Directory, Found, Notes, modified};
use super::selection::Fate;
use crate::storage::Volume;

/// Whether each entry is a change that a commit leaves out, or holds one.
pub fn left_over(changes: &Changes<'_>, fates: &[Fate]) -> Vec<bool> {
    let mut is_left = vec![false; fates.len()];
    for (index, change) in changes.list.iter().enumerate().rev() {
        let is_change = match change.action {
            Action::Write(_) => true,
            Action::Keep(_) => change.obstacle.is_some(),
            // What the session never found must not count as found once it begins anew.
            Action::Delete => change.found != Found::Nothing || fates[change.parent] != Fate::Implied,
        };
        is_left[index] |= is_change && !matches!(fates[index], Fate::Taken | Fate::Implied);
        is_left[change.parent] |= is_left[index];
    }
    is_left
}

/// A volume that finds the workspace as it is now, and has just the changes that are left. `notes` are the old volume's.
pub fn successor(changes: &Changes<'_>, is_left: &[bool], volume: &Volume, notes: &Notes) -> Result<Volume> {
    let overlay = changes.survey.overlay;
    let ledger = Ledger::starting(overlay.store.tick().cannot("read the clock")?);
    let successor = volume.clone().with_ledger(ledger.into()).restarted(&overlay.store, Vec::new());
    let successor = overlay.cannot("make a new upper for", successor)?.mounted(&overlay.store)?;
    let left = changes.list.iter().zip(is_left).filter_map(|(change, &is_left)| is_left.then_some(change));
    let mut carried = Notes::default();
    let mut steps = Vec::new();
    for change in left {
        let found = match (notes.get(&change.path).unwrap_or(change.found), change.source()) {
            (Found::Directory(found), source) => {
                let is_dated = matches!(change.action, Action::Write(_));
                let modified =
                    source.filter(|_| !is_dated).map_or(found.modified, |source| modified(&source.meta));
                Found::Directory(Directory { is_listed: false, modified, ..found })
            }
            (found, _) => found,
        };
        carried.set(&change.path, found);
        if changes.list[change.parent].is_dir() {
            let mut version = overlay.cannot("read the changes to", Version::of(changes, change, true))?;
            if let Some(Version { attributes, .. }) = &mut version {
                attributes.owner = attributes.owner.map(|owner| overlay.owners.apply(owner));
                if !changes.survey.has_user_xattrs {
                    attributes.take_user_xattrs();
                }
            }
            steps.push(Step { change, version, expected: None });
        }
    }
    if let Some(root) = successor.root().filter(|_| !steps.is_empty()) {
        let mut installer = Installer::stage(changes, &steps, root, |_| {})?;
        installer.place()?;
        installer.finish()?;
        carried.save(&successor.top).cannot("keep the notes of what is left")?;
    }
    Ok(successor)
}
