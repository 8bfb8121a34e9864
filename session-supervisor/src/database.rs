//! `/etc/passwd` and `/etc/group`, read directly: libc's lookups do not work in a static executable.

use std::io;
use std::os::fd::AsFd;

use crate::tree::{self, parse_id};

pub const USERS: &str = "/etc/passwd";
pub const GROUPS: &str = "/etc/group";

#[derive(Default)]
pub struct Database(String);

impl Database {
    /// Reads the file at `path` as seen from `root`. A missing file is empty.
    pub fn read(root: impl AsFd, path: &str) -> io::Result<Self> {
        Ok(Self(tree::read_text(root, path)?.unwrap_or_default()))
    }

    /// The first line with this id.
    pub fn line_of(&self, id: u32) -> Option<&str> {
        self.0.lines().find(|line| line.split(':').nth(2).is_some_and(|field| field.parse() == Ok(id)))
    }

    pub fn line_named(&self, name: &str) -> Option<&str> {
        self.0.lines().find(|line| !name.is_empty() && line.split(':').next() == Some(name))
    }

    pub fn name(&self, id: u32) -> Option<&str> {
        self.line_of(id)?.split(':').next()
    }

    /// The groups that list `user` as a member.
    pub fn groups_with<'a>(&'a self, user: &'a str) -> impl Iterator<Item = u32> + 'a {
        self.0.lines().filter(|line| !line.starts_with('#')).filter_map(move |line| {
            let mut fields = line.split(':').skip(2);
            let (gid, members) = (fields.next()?, fields.next()?);
            members
                .split(',')
                .any(|member| !user.is_empty() && member.trim() == user)
                .then(|| parse_id(gid))?
        })
    }

    /// The id with this name, or that this number is.
    pub fn id(&self, name: &str) -> Option<u32> {
        parse_id(self.line_named(name).map_or(Some(name), |line| line.split(':').nth(2))?)
    }

    /// A name for an id that has none.
    pub fn new_name(&self, id: u32) -> String {
        match (id, self.id("sandbox")) {
            (0, _) => "root".into(),
            (_, None) => "sandbox".into(),
            (_, Some(_)) => format!("sandbox{id}"),
        }
    }

    /// The file's text with one more line.
    pub fn with_line(&self, line: &str) -> String {
        self.0.lines().chain([line]).flat_map(|line| [line, "\n"]).collect()
    }
}
