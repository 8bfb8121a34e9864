//! Comparing a change with what the workspace holds now.

use std::io;

use isoexec_protocol::{BytePath, Failure, FileKind, Kind};

use super::changes::{Action, Change, Changes, Source, locate};
use super::notes::{Found, modified};
use crate::tree::{self, Attributes, Digest, Meta};

const MAX_CONFLICTS_NAMED: usize = 1000;
const SETUID_AND_SETGID: u32 = 0o6000;
const CAPABILITIES: &str = "security.capability";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// The workspace has it already, as after a commit that was cut short.
    InPlace,
    /// The workspace has what the session found.
    Clean,
    /// Writing it would undo something that the session never saw.
    Conflict,
}

/// What is written for a change.
pub struct Version<'a> {
    pub source: &'a Source,
    pub attributes: Attributes,
    /// Whether special bits were taken out of them.
    pub is_cleared: bool,
}

impl<'a> Version<'a> {
    /// `None` for a deletion. A file keeps only the special bits that it has in the workspace under the same owner,
    /// unless all are to be kept.
    pub fn of(
        changes: &Changes<'_>,
        change: &'a Change,
        keeps_special_bits: bool,
    ) -> io::Result<Option<Self>> {
        let Some(source) = change.source() else { return Ok(None) };
        let ours = changes.attributes(change, source)?;
        let mut attributes = ours.clone();
        let is_special =
            ours.mode & SETUID_AND_SETGID != 0 || ours.xattrs.iter().any(|(name, _)| name == CAPABILITIES);
        if is_special && source.meta.is_file() && !keeps_special_bits {
            let was_file = change.present.is_some_and(|meta| meta.is_file());
            let theirs =
                changes.their_attributes(change)?.filter(|theirs| was_file && theirs.owner == ours.owner);
            attributes.mode &= !SETUID_AND_SETGID | theirs.as_ref().map_or(0, |theirs| theirs.mode);
            let had = |xattr: &_| theirs.as_ref().is_some_and(|theirs| theirs.xattrs.contains(xattr));
            attributes.xattrs.retain(|xattr| xattr.0 != CAPABILITIES || had(xattr));
        }
        Ok(Some(Self { source, is_cleared: !attributes.same_access(&ours), attributes }))
    }
}

/// How `change` stands if it is written as `version`. Of a directory that is only a holder, nothing is asked but that it be there.
pub fn standing(
    changes: &Changes<'_>,
    change: &Change,
    version: Option<&Version<'_>>,
    is_holder: bool,
) -> io::Result<Standing> {
    let found_directory = change.found.kind().map(|kind| kind == FileKind::Directory);
    let clean_if = |is_clean| if is_clean { Standing::Clean } else { Standing::Conflict };
    let Some(present) = &change.present else {
        return Ok(match change.action {
            Action::Delete => Standing::InPlace,
            _ => clean_if(is_holder || found_directory != Some(change.is_dir())),
        });
    };
    if present.is_dir() && (is_holder || !change.is_dir()) {
        // Whatever is in a directory that is to go has its own standing.
        return Ok(if is_holder { Standing::InPlace } else { clean_if(found_directory == Some(true)) });
    }
    if matches!(change.found, Found::File(found) if found.is_still(present)) {
        return Ok(Standing::Clean);
    }
    // What has gone since it was listed is found out when the list is checked again.
    Ok(tree::if_present(compare(changes, change, version, present))?.unwrap_or(Standing::Conflict))
}

fn compare(
    changes: &Changes<'_>,
    change: &Change,
    version: Option<&Version<'_>>,
    present: &Meta,
) -> io::Result<Standing> {
    let (parent, name) = locate(&changes.base, &change.path)?;
    let access = changes.survey.their_access(&parent, name, present)?;
    let content = || Digest::of_entry(&parent, name, present);
    let alike = version.filter(|ours| {
        ours.source.meta.kind == present.kind && changes.survey.access(ours.attributes.clone()) == access
    });
    Ok(match (alike.map(|version| version.source), change.found) {
        (Some(ours), Found::Directory(_))
            if present.is_dir() && modified(&ours.meta) != modified(present) =>
        {
            Standing::Clean
        }
        (Some(_), _) if present.is_dir() => Standing::InPlace,
        (Some(ours), _) if ours.meta.size == present.size && changes.digest(ours)? == content()? => {
            // The names of one file are written together.
            if ours.meta.links > 1 { Standing::Clean } else { Standing::InPlace }
        }
        (_, Found::Directory(found)) if present.is_dir() && found.access == Some(access) => Standing::Clean,
        (_, Found::File(found))
            if (found.kind, found.size, found.access) == (present.file_kind(), present.size, access)
                && found.content.is_some()
                && found.content == Some(content()?) =>
        {
            Standing::Clean
        }
        _ => Standing::Conflict,
    })
}

/// `outcome` says what has been written.
pub fn failure(mut paths: Vec<BytePath>, outcome: &str) -> Failure {
    let count = paths.len();
    let first = &paths[..count.min(5)];
    let message = format!(
        "{count} path(s) changed in the workspace as well as in the session, so {outcome}: {first:?}; exclude them, or \
         use the strategy overwrite"
    );
    paths.truncate(MAX_CONFLICTS_NAMED);
    Failure { kind: Kind::Conflict, message, paths }
}
