//! `/etc/passwd` and `/etc/group`, read directly: libc's lookups do not work in a static executable.

use std::io;
use std::os::fd::AsFd;

use crate::tree;

pub const USERS: &str = "/etc/passwd";
pub const GROUPS: &str = "/etc/group";

#[derive(Default)]
pub struct Database(String);

impl Database {
    /// Reads the file at `path` as seen from `root`. A missing file is empty.
    pub fn read(root: impl AsFd, path: &str) -> io::Result<Self> {
        Ok(Self(tree::read_text(root, path)?.unwrap_or_default()))
    }

    /// The given field of the first line with this id.
    fn field(&self, id: u32, field: usize) -> Option<&str> {
        let has_id = |line: &&str| line.split(':').nth(2).is_some_and(|field| field.parse() == Ok(id));
        self.0.lines().find(has_id)?.split(':').nth(field)
    }

    pub fn name(&self, id: u32) -> Option<&str> {
        self.field(id, 0)
    }

    pub fn home(&self, uid: u32) -> Option<&str> {
        self.field(uid, 5)
    }

    /// The id with this name, or that this number is.
    pub fn id(&self, name: &str) -> Option<u32> {
        let line = self.0.lines().find(|line| line.split(':').next() == Some(name));
        line.map_or(Some(name), |line| line.split(':').nth(2))?.parse().ok().filter(|&id| id != u32::MAX)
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
