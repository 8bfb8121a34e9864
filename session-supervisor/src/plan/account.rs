//! Who the session is: its ids, its name and its home.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Host, Result, Shape};
use rustix::fs::OFlags;

use super::Sources;
use crate::database::{Database, GROUPS, USERS};
use crate::rights::Rights;
use crate::tree::{Meta, Root};
use crate::user::User;

/// The home of a uid that has none in the root.
pub const FALLBACK_HOME: &str = "/run/home";
/// Some service accounts have one of these for a home. An overlay on it would show what is meant to be private.
const NEVER_A_HOME: [&str; 5] = ["/", "/tmp", "/run", "/dev", "/var/tmp"];

pub struct Account {
    pub rights: Rights,
    pub name: String,
    /// Its home in the root, if it has one and an overlay can cover it.
    pub own_home: Option<PathBuf>,
    /// Files that the session gets in place of the root's, so that its ids have names.
    pub databases: Vec<(&'static str, String)>,
}

impl Account {
    pub fn resolve(
        host: &Host,
        sources: &Sources,
        shape: &Shape,
        daemon_home: Option<&OsStr>,
    ) -> Result<Self> {
        let users = Database::read(sources.root_with(USERS), USERS).cannot(format_args!("read {USERS}"))?;
        let groups =
            Database::read(sources.root_with(GROUPS), GROUPS).cannot(format_args!("read {GROUPS}"))?;
        let user = user_of(shape, &users, &groups)?;
        let rights @ Rights { uid, gid, .. } = Rights::of(shape).for_user(&user);
        if shape.image().is_some() {
            // As in Docker, an unknown uid stays unknown.
            let own_home = Some(user.home.map_or("/".into(), PathBuf::from));
            return Ok(Self {
                rights,
                name: user.name.unwrap_or_else(|| uid.to_string()),
                own_home,
                databases: Vec::new(),
            });
        }
        let candidates = [daemon_home.map(Path::new), user.home.as_deref().map(Path::new)];
        let own_home = candidates
            .into_iter()
            .flatten()
            .find_map(|home| own_home(host, sources.root_with(home), &rights, home));
        let name = user.name.unwrap_or_else(|| users.new_name(uid));

        let mut account = Self { rights, name, own_home, databases: Vec::new() };
        if users.name(uid).is_none() {
            let home = account.home().to_str().filter(|home| !home.contains([':', '\n']));
            let line = format!("{}:x:{uid}:{gid}::{}:/bin/sh", account.name, home.unwrap_or(FALLBACK_HOME));
            account.databases.push((USERS, users.with_line(&line)));
        }
        if groups.name(gid).is_none() {
            account.databases.push((GROUPS, groups.with_line(&format!("{}:x:{gid}:", groups.new_name(gid)))));
        }
        Ok(account)
    }

    pub fn home(&self) -> &Path {
        self.own_home.as_deref().unwrap_or(Path::new(FALLBACK_HOME))
    }
}

/// A user whose group was left open has those that a login would give it.
fn user_of(shape: &Shape, users: &Database, groups: &Database) -> Result<User> {
    let login = || User::with_own_groups(shape.uid, shape.gid, users, groups);
    match &shape.user {
        Some(text) => User::parse(text, users, groups),
        None if shape.own_groups => Ok(login()),
        None => Ok(User { gid: shape.gid, groups: Vec::new(), ..login() }),
    }
}

/// `candidate` free of links, if it can be the home. Another uid's may hold what its mode keeps from this one.
fn own_home(host: &Host, root: &Root, rights: &Rights, candidate: &Path) -> Option<PathBuf> {
    let directory = root.follow(candidate, OFlags::PATH | OFlags::DIRECTORY).ok()?;
    let home = root.place_of(&directory).ok()?;
    let is_usable = host.overlay
        && Meta::of(&directory).is_ok_and(|meta| meta.uid == rights.real_ids().0)
        && !host.state.iter().any(|state| home.starts_with(state))
        && !NEVER_A_HOME.iter().any(|shared| home == Path::new(shared));
    is_usable.then_some(home)
}
