//! A user as Docker names one: a name or a uid, and then perhaps `:` and a group or a gid.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use isoexec_protocol::{Context, Kind, Result};

use crate::database::{Database, GROUPS, USERS};

/// The kernel's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 1 << 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
    /// These two are `None` for a uid that the root does not know.
    pub name: Option<String>,
    pub home: Option<String>,
}

impl User {
    /// Looks `text` up in the passwd and group files of `root`.
    pub fn find(root: impl AsFd, text: &str) -> Result<Self> {
        let read = |path| Database::read(&root, path).cannot(format_args!("read {path}"));
        Self::parse(text, &read(USERS)?, &read(GROUPS)?)
    }

    pub fn parse(text: &str, users: &Database, groups: &Database) -> Result<Self> {
        let unknown = |name: &str, file| {
            Kind::Invalid.because(format!("user: {name:?} is not in the session's {file}"))
        };
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let uid = if user.is_empty() { 0 } else { users.id(user).ok_or_else(|| unknown(user, USERS))? };
        // Several names may share a uid, each with a home and groups of its own.
        let line = users.line_named(user).or_else(|| users.line_of(uid));
        let found = Self::of_line(uid, line, 0, groups);
        match group {
            "" => Ok(found),
            _ => {
                let gid = groups.id(group).ok_or_else(|| unknown(group, GROUPS))?;
                Ok(Self { gid, groups: Vec::new(), ..found })
            }
        }
    }

    /// With the groups that a login would give it, or just `gid` if it has no line in `users`.
    pub fn with_own_groups(uid: u32, gid: u32, users: &Database, groups: &Database) -> Self {
        Self::of_line(uid, users.line_of(uid), gid, groups)
    }

    fn of_line(uid: u32, line: Option<&str>, gid: u32, groups: &Database) -> Self {
        let field = |index| line?.split(':').nth(index);
        let own_gid = field(3).and_then(crate::tree::parse_id);
        let listed = field(0)
            .zip(own_gid)
            .into_iter()
            .flat_map(|(name, own)| groups.groups_with(name).take(MAX_GROUPS - 1).chain([own]));
        Self {
            uid,
            gid: own_gid.unwrap_or(gid),
            groups: listed.collect::<BTreeSet<_>>().into_iter().collect(),
            name: field(0).map(Into::into),
            home: field(5).filter(|home| home.starts_with('/')).map(Into::into),
        }
    }
}
