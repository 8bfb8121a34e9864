//! A path to be hidden, with all that the container could replace to make it lead somewhere else.

use std::ffi::OsStr;
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use crate::tree::{self, MAX_LINKS, Meta, Root};

#[derive(Debug, Clone, PartialEq)]
pub struct Secret {
    pub spelt: PathBuf,
    /// Where that leads, free of links.
    pub real: PathBuf,
    pub found: Found,
    /// Each link on the way, and then the entry at which the way ends or breaks off.
    pub entries: Vec<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Found {
    Directory,
    File,
    Nothing,
    /// A file is where one of its parents should be.
    NoParent,
}

impl Secret {
    pub fn follow(root: &Root, spelt: &Path) -> io::Result<Self> {
        let mut entries = Vec::new();
        let mut real = PathBuf::from("/");
        let mut found = Found::Directory;
        let mut rest = spelt.to_owned();
        while found == Found::Directory {
            let mut components = rest.components();
            let Some(component) = components.next() else { break };
            let mut after = components.as_path().to_owned();
            match component {
                Component::Normal(name) => {
                    let entry = real.join(name);
                    match look_at(root, &entry)? {
                        Entry::Link(_) if entries.len() == MAX_LINKS => return Err(Errno::LOOP.into()),
                        Entry::Link(target) => {
                            after = tree::join(&target, &after);
                            entries.push(entry);
                        }
                        Entry::Other(kind) => (real, found) = (entry, kind),
                    }
                }
                Component::RootDir => real = "/".into(),
                Component::ParentDir => drop(real.pop()),
                Component::CurDir | Component::Prefix(_) => {}
            }
            rest = after;
        }
        entries.push(real.clone());
        if found == Found::File && rest.components().next().is_some() {
            found = Found::NoParent;
        }
        real.extend(rest.components().filter(|component| matches!(component, Component::Normal(_))));
        Ok(Self { spelt: spelt.into(), real, found, entries })
    }
}

enum Entry {
    Link(PathBuf),
    Other(Found),
}

fn look_at(root: &Root, path: &Path) -> io::Result<Entry> {
    let Some(entry) = tree::if_present(root.open_link_free(path, OFlags::PATH | OFlags::NOFOLLOW))? else {
        return Ok(Entry::Other(Found::Nothing));
    };
    Ok(match Meta::of(&entry)?.kind {
        FileType::Symlink => Entry::Link(tree::read_link(&entry, OsStr::new(""))?),
        FileType::Directory => Entry::Other(Found::Directory),
        _ => Entry::Other(Found::File),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::root_with;

    #[test]
    fn the_way_is_followed_as_the_kernel_would_and_its_links_are_listed() {
        let (_scratch, root) = root_with(
            "mkdir -p v/..1 etc; touch v/..1/key; ln -s ..1 v/..data; ln -s ..data/key v/key
             ln -s ../../v etc/up; ln -s /v/none/x etc/dangling; ln -s loop loop",
        );
        let follow = |path: &str| Secret::follow(&root, path.as_ref());
        for (path, real, found, entries) in [
            ("/etc/up/key", "/v/..1/key", Found::File, "/etc/up /v/key /v/..data /v/..1/key"),
            ("/v/..data/../..1", "/v/..1", Found::Directory, "/v/..data /v/..1"),
            ("/etc/dangling/y", "/v/none/x/y", Found::Nothing, "/etc/dangling /v/none"),
            ("/v/..1/key/x", "/v/..1/key/x", Found::NoParent, "/v/..1/key"),
        ] {
            let entries = entries.split(' ').map(PathBuf::from).collect();
            assert_eq!(
                follow(path).unwrap(),
                Secret { spelt: path.into(), real: real.into(), found, entries }
            );
        }
        assert!(tree::has_errno(&follow("/loop").unwrap_err(), &[Errno::LOOP]));
    }
}
