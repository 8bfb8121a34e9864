//! Comparing a change with what the workspace holds now.

use std::io;
use std::os::fd::OwnedFd;

use isoexec_protocol::Ledger;
use rustix::fs::FileType;

use super::changes::{Action, Change, Changes};
use super::is_foreign;
use crate::layers::stack::{self, ORIGIN};
use crate::tree::{self, Attributes, Meta};

/// Whether the workspace has the change already, as after an earlier commit, whole or cut short.
pub fn is_in_place(changes: &Changes, base: &OwnedFd, change: &Change) -> io::Result<bool> {
    let (Some(source), Some(present)) = (change.source(), &change.present) else {
        return Ok(change.source().is_none() && change.present.is_none());
    };
    let ours = &source.meta;
    if ours.kind != present.kind
        || !ours.is_dir() && (ours.size, ours.modified) != (present.size, present.modified)
    {
        return Ok(false);
    }
    let (our_parent, our_name) = changes.locate(source)?;
    let (parent, name) = match change.path.file_name() {
        Some(_) => tree::open_parent(base, &change.path)?,
        None => (base.try_clone()?, "".as_ref()),
    };
    Ok(changes.attributes(source)?.same_access(&Attributes::read(&parent, name, present)?)
        && match ours.kind {
            FileType::RegularFile => {
                tree::same_content(tree::open_file(our_parent, our_name)?, tree::open_file(parent, name)?)?
            }
            FileType::Symlink => tree::read_link(our_parent, our_name)? == tree::read_link(parent, name)?,
            _ => true,
        })
}

/// Whether carrying out `change`, which is not in place, would undo something that was done to the workspace after
/// the session began.
pub fn is_conflict(changes: &Changes, base: &OwnedFd, ledger: &Ledger, change: &Change) -> io::Result<bool> {
    let is_theirs = |meta: &Meta| is_foreign(ledger, meta.changed);
    match (&change.action, &change.present) {
        // Only its attributes are at stake, and they differ.
        (Action::Directory { .. }, Some(present)) if present.is_dir() => Ok(is_theirs(present)),
        (_, Some(present)) if present.is_dir() => {
            let mut found = is_theirs(present);
            tree::walk(&tree::open_dir(base, &change.path)?, &mut |meta| found |= is_theirs(meta))?;
            Ok(found)
        }
        (_, Some(present)) => Ok(is_theirs(present)),
        // A file that was copied up, and is gone from a directory that someone else has changed, was deleted there,
        // unless the session moved it here from somewhere else.
        (Action::Put(source), None)
            if change.is_in_merged && source.meta.is_file() && source.meta.links == 1 =>
        {
            let (directory, name) = changes.locate(source)?;
            if stack::mark(tree::open_file(directory, name)?, ORIGIN)?.is_none() {
                return Ok(false);
            }
            let is_its_source = |other: &Change| {
                let is_alike =
                    |old: Meta| (old.size, old.modified) == (source.meta.size, source.meta.modified);
                matches!(other.action, Action::Delete { .. })
                    && (other.path.file_name() == Some(name) || other.present.is_some_and(is_alike))
            };
            let nearest = change.path.ancestors().find_map(|path| tree::open_dir(base, path).ok());
            let nearest = nearest.map(Meta::of).transpose()?;
            Ok(nearest.is_some_and(|meta| is_theirs(&meta)) && !changes.list.iter().any(is_its_source))
        }
        (_, None) => Ok(false),
    }
}
