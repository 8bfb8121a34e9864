//! Putting files into a layer that is being made, by paths that may go through the image's links.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use isoexec_protocol::{Failure, Kind, Result, Time};
use isoexec_tree::archive::{Body, Entry};
use isoexec_tree::{self as tree, Attributes};
use rustix::fs::{Timespec, Timestamps};

use super::files::{self, Files, Node};
use crate::{NewMembers, stream};

/// For something that is made now.
pub fn new_attributes(mode: u32, owner: (u32, u32)) -> Attributes {
    let now = Timespec::try_from(Time::now().since(Time(0))).unwrap_or_default();
    Attributes {
        times: Timestamps { last_access: now, last_modification: now },
        ..Attributes::plain(mode, owner)
    }
}

/// Its paths are relative to the root.
pub struct Destination<'a> {
    base: &'a dyn Files,
    members: &'a mut NewMembers,
    /// Of the directories that are made on the way.
    owner: (u32, u32),
    /// What has been written, and what has been found in `base`.
    known: BTreeMap<PathBuf, Option<Node>>,
    /// Directories that have been replaced, so that nothing of `base` shows beneath them.
    replaced: HashSet<PathBuf>,
}

fn refusal(path: &Path, why: &str) -> Failure {
    Kind::Invalid.because(format!("{:?} {why}", Path::new("/").join(path)))
}

impl<'a> Destination<'a> {
    pub fn new(base: &'a dyn Files, members: &'a mut NewMembers, owner: (u32, u32)) -> Self {
        Self { base, members, owner, known: BTreeMap::new(), replaced: HashSet::new() }
    }

    fn node(&mut self, real: &Path) -> Result<Option<Node>> {
        if let Some(known) = self.known.get(real) {
            return Ok(known.clone());
        }
        if !self.replaced.is_empty() && real.ancestors().any(|above| self.replaced.contains(above)) {
            return Ok(None);
        }
        self.base.node(real).inspect(|found| _ = self.known.insert(real.into(), found.clone()))
    }

    /// `path` free of links, and what is there now.
    pub fn resolve(&mut self, path: &Path) -> Result<(PathBuf, Option<Node>)> {
        files::resolve(path, |real| self.node(real))
    }

    /// Makes what is missing of the directory `path`, and returns that free of links.
    pub fn make_directories(&mut self, path: &Path) -> Result<PathBuf> {
        let (real, _) = self.resolve(path)?;
        let mut missing = Vec::new();
        for path in real.ancestors().filter(|path| path.file_name().is_some()) {
            match self.node(path)? {
                Some(Node::Directory) => break,
                Some(_) => return Err(refusal(path, "is not a directory")),
                None => missing.push(path.into()),
            }
        }
        for path in missing.into_iter().rev() {
            let attributes = new_attributes(0o755, self.owner);
            self.write(&Entry { path, attributes, size: 0, body: Body::Directory }, &mut io::empty())?;
        }
        Ok(real)
    }

    /// Adds an entry whose paths are relative to `top`. Links are followed up to its last name.
    pub fn put(&mut self, top: &Path, entry: Entry, content: &mut dyn Read) -> Result<()> {
        let entry = self.placed(top, entry)?;
        match (self.node(&entry.path)?, Node::of(&entry.body)) {
            (Some(Node::Other), Node::Directory) => {
                Err(refusal(&entry.path, "is a file, and cannot become a directory"))
            }
            (Some(Node::Directory), Node::Other | Node::Symlink(_)) => {
                Err(refusal(&entry.path, "is a directory, and cannot become a file or a link"))
            }
            _ => self.write_over(&entry, content),
        }
    }

    /// The same for a member of an archive, which takes the place of an entry of any kind.
    pub fn replace(&mut self, top: &Path, entry: Entry, content: &mut dyn Read) -> Result<()> {
        let entry = self.placed(top, entry)?;
        self.write_over(&entry, content)
    }

    fn write_over(&mut self, entry: &Entry, content: &mut dyn Read) -> Result<()> {
        match (self.node(&entry.path)?, Node::of(&entry.body)) {
            // As `/bin` mostly is. What the directory holds goes where the link leads.
            (Some(Node::Symlink(_)), Node::Directory) => return self.make_directories(&entry.path).map(drop),
            (Some(Node::Directory), Node::Other | Node::Symlink(_)) => self.forget(&entry.path),
            _ => {}
        }
        self.write(entry, content)
    }

    fn forget(&mut self, directory: &Path) {
        let from_there = self.known.range(directory.to_owned()..).map(|(path, _)| path);
        for path in from_there.take_while(|path| path.starts_with(directory)).cloned().collect::<Vec<_>>() {
            self.known.remove(&path);
        }
        self.replaced.insert(directory.into());
    }

    fn placed(&mut self, top: &Path, mut entry: Entry) -> Result<Entry> {
        entry.path = self.place_for(&tree::join(top, &entry.path))?;
        if let Body::HardLink(first) = &mut entry.body {
            *first = self.place_for(&top.join(&*first))?;
        }
        Ok(entry)
    }

    fn place_for(&mut self, path: &Path) -> Result<PathBuf> {
        let parent = self.make_directories(path.parent().unwrap_or(path))?;
        Ok(parent.join(path.file_name().unwrap_or_default()))
    }

    fn write(&mut self, entry: &Entry, content: &mut dyn Read) -> Result<()> {
        self.known.insert(entry.path.clone(), Some(Node::of(&entry.body)));
        let written = self.members.add_member(entry, content);
        written.map_err(|error| {
            stream::failure_in(&error, Kind::of(&error), format_args!("copy {:?}", entry.path))
        })
    }
}
