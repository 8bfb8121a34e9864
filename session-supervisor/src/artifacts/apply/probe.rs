//! Trying a member's attributes on the file system that is to hold them.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use isoexec_protocol::{Kind, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Destination;
use crate::files::{About, Draft};
use crate::tree;
use crate::tree::members::{EntryKind, Member};

/// Finds what the file system cannot hold. Owners, extended attributes and lengths have bounds that no call
/// reports, so they are tried on a file with no name.
pub struct Probe<'a> {
    destination: &'a Destination<'a>,
    /// The owners that have been tried.
    owners: HashSet<(u32, u32)>,
}

impl<'a> Probe<'a> {
    pub fn new(destination: &'a Destination<'a>) -> Self {
        Self { destination, owners: HashSet::new() }
    }

    pub fn check(&mut self, member: &Member<'_>) -> Result<()> {
        let checked = match &member.kind {
            EntryKind::Whiteout | EntryKind::Opaque | EntryKind::HardLink(_) => Ok(()),
            _ if member.path.as_os_str().is_empty() && !self.destination.is_new => Ok(()),
            EntryKind::Symlink(target) => check_target(target).and_then(|()| self.try_attributes(member)),
            _ => self.try_attributes(member),
        };
        match checked {
            Err(error)
                if tree::has_errno(&error, &[Errno::NOTSUP, Errno::RANGE, Errno::TOOBIG, Errno::NOSPC]) =>
            {
                let path = &member.path;
                Err(Kind::Invalid
                    .because(format!("the file system cannot hold the attributes of {path:?}: {error}")))
            }
            other => other.about("unpack", &member.path),
        }
    }

    fn try_attributes(&mut self, member: &Member<'_>) -> io::Result<()> {
        let mut attributes = self.destination.attributes_for(member);
        let takes_xattrs = matches!(member.kind, EntryKind::File | EntryKind::Directory);
        // Only a directory can have a default ACL, and the probe is a file.
        let is_directory = member.kind == EntryKind::Directory;
        attributes
            .xattrs
            .retain(|(name, _)| takes_xattrs && !(is_directory && name == "system.posix_acl_default"));
        let is_new_owner = attributes.owner.is_some_and(|owner| self.owners.insert(owner));
        let has_holes = member.size > member.stored;
        if !is_new_owner && !has_holes && attributes.xattrs.is_empty() {
            return Ok(());
        }
        // The outermost directory that the session may write in will do. If it has none, the model refuses the member.
        let holders: Vec<_> = member.path.parent().unwrap_or(&member.path).ancestors().collect();
        for holder in holders.into_iter().rev() {
            let Ok(directory) = tree::open(&self.destination.directory, holder, OFlags::PATH) else { break };
            if let Ok(draft) = Draft::new(&directory) {
                if has_holes {
                    draft.file.set_len(member.size)?;
                }
                return attributes.give(&draft.file);
            }
        }
        Ok(())
    }
}

/// Fails unless a link can hold `target`.
fn check_target(target: &Path) -> io::Result<()> {
    let bytes = target.as_os_str().as_encoded_bytes();
    if bytes.is_empty() || bytes.contains(&0) {
        return Err(Errno::INVAL.into());
    }
    if bytes.len() >= libc::PATH_MAX as usize {
        return Err(Errno::NAMETOOLONG.into());
    }
    Ok(())
}
