//! Making a commit's undo layer: a copy of all that it is about to replace, and a whiteout for all that it adds.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::changes::{Change, Changes};
use crate::commits::undo::{Draft, Stamps};
use crate::tree::stack;
use crate::tree::{self, Attributes, Linker, Meta};

/// `is_touched` says of each index whether the commit writes there or beneath it, or removes it.
pub fn keep(changes: &Changes<'_>, is_touched: impl Fn(usize) -> bool, draft: &mut Draft) -> io::Result<()> {
    let was_dir = |change: &Change| change.present.is_some_and(|meta| meta.is_dir());
    let touched = changes.list.iter().enumerate().filter(|(index, _)| *index == 0 || is_touched(*index));
    let entries: Vec<_> =
        touched.map(|(_, change)| change).filter(|change| was_dir(&changes.list[change.parent])).collect();
    let bytes = entries.iter().filter_map(|change| change.present).map(|meta| meta.allocated).sum();
    draft.add_layer(bytes, |layer| fill(changes, &entries, layer))
}

fn fill(changes: &Changes<'_>, entries: &[&Change], layer: &OwnedFd) -> io::Result<Stamps> {
    let mut linker = Linker::default();
    for Change { path, present, .. } in entries.iter().skip(1) {
        let (to, name) = tree::open_parent(layer, path)?;
        match present {
            None => stack::make_whiteout(&to, name)?,
            Some(meta) if meta.is_dir() => drop(tree::ensure_dir(&to, name, 0o700)?),
            Some(Meta { kind: FileType::CharacterDevice | FileType::BlockDevice, .. }) => {}
            Some(meta) if linker.link(meta, layer, path)? => {}
            Some(meta) => {
                let (from, _) = tree::open_parent(&changes.base, path)?;
                tree::copy_entry(
                    (from.as_fd(), name),
                    (to.as_fd(), name),
                    meta,
                    &Attributes::read(&from, name, meta)?,
                )?;
                if Meta::at(&from, name)?.changed != meta.changed {
                    return Err(Errno::STALE.into());
                }
            }
        }
    }
    let mut stamps = Stamps::new();
    for (path, meta) in entries.iter().rev().filter_map(|change| Some((&change.path, change.present?))) {
        if meta.is_dir() {
            Attributes::of_dir(tree::open_dir(&changes.base, path)?)?.give_at(
                layer,
                path,
                FileType::Directory,
            )?;
        }
        stamps.push((path.into(), meta.inode.1, meta.changed));
    }
    Ok(stamps)
}
