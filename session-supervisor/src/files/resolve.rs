//! From the path that a caller wrote to one that holds no link and lies in a served mount.
//!
//! Links are read here and never followed by the kernel. Whatever is then done with the result refuses links, so
//! a session that swaps a directory for one meanwhile gets an error, not an escape.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Kind, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Files, Served};
use crate::tree;

/// The kernel's own bound.
const MAX_LINKS: usize = 40;

/// What to do with a link at the end of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Last {
    Follow,
    Keep,
}

pub struct Place<'a> {
    root: &'a OwnedFd,
    /// Absolute in the session.
    pub path: PathBuf,
    /// The deepest served mount that holds it.
    pub mount: &'a Served,
}

impl Place<'_> {
    pub fn open(&self, flags: OFlags) -> io::Result<OwnedFd> {
        tree::open(self.root, tree::relative(&self.path), flags)
    }

    /// The session's own directory for large temporary files.
    pub fn scratch(&self) -> io::Result<OwnedFd> {
        let open = |path| tree::open(self.root, path, OFlags::PATH | OFlags::DIRECTORY);
        open("var/tmp").or_else(|_| open("tmp"))
    }

    /// The directory that holds it, and its name there.
    pub fn parent(&self) -> io::Result<(OwnedFd, &OsStr)> {
        tree::open_parent(self.root, tree::relative(&self.path))
    }

    /// The same, after making the directories that are missing.
    pub fn made_parent(&self) -> io::Result<(OwnedFd, &OsStr)> {
        match self.parent() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let above = Place { path: self.path.parent().unwrap_or(&self.path).to_owned(), ..*self };
                above.made_parent().and_then(|(parent, name)| tree::ensure_dir(parent, name, 0o755))?;
                self.parent()
            }
            other => other,
        }
    }
}

impl Served {
    /// What follows this mount in an absolute path.
    fn strip<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.strip_prefix(&self.dest).or_else(|_| path.strip_prefix(&self.spelt)).ok()
    }
}

impl Files {
    /// `asked` as an absolute path, for a reply.
    pub(super) fn absolute(&self, asked: &Path) -> PathBuf {
        match (asked.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => tree::join(home, rest),
            _ if asked.is_absolute() => asked.to_owned(),
            _ => self.mounts[0].spelt.join(asked).components().collect(),
        }
    }

    /// Like [`Files::resolve`], for something that is about to be changed.
    pub fn resolve_writable(&self, asked: &Path, last: Last) -> Result<Place<'_>> {
        let place = self.resolve(asked, last)?;
        self.check_writable(&place.path).map(|()| place)
    }

    /// Fails if `path`, which is absolute and taken to hold no link, lies in a read-only mount.
    pub fn check_writable(&self, path: &Path) -> Result<()> {
        match self.holder_of(path).filter(|mount| !mount.is_writable) {
            None => Ok(()),
            Some(mount) => {
                Err(Kind::Denied.because(format!("cannot change {path:?}: {:?} is read-only", mount.spelt)))
            }
        }
    }

    fn holder_of(&self, path: &Path) -> Option<&Served> {
        let holders = self.mounts.iter().filter(|mount| path.starts_with(&mount.dest));
        holders.max_by_key(|mount| mount.dest.as_os_str().len())
    }

    pub fn resolve(&self, asked: &Path, last: Last) -> Result<Place<'_>> {
        let refuse = |why: &str| Kind::Invalid.because(format!("path {asked:?} {why}"));
        let absolute = self.absolute(asked);
        if absolute.as_os_str().len() >= libc::PATH_MAX as usize {
            return Err(refuse("is too long"));
        }
        let (start, rest) = self.start_of(&absolute);
        let direct = tree::join(start, rest);
        let flags = if last == Last::Keep { OFlags::PATH | OFlags::NOFOLLOW } else { OFlags::PATH };
        let meets_link = || {
            tree::open(&self.root, tree::relative(&direct), flags)
                .is_err_and(|error| tree::has_errno(&error, &[Errno::LOOP]))
        };
        let path = match rest.iter().any(|name| name == "..") || meets_link() {
            true => self.expand(start, rest, last).map_err(refuse)?,
            false => direct,
        };
        let mount = self.holder_of(&path);
        let mount = mount.ok_or_else(|| {
            refuse("leads outside the session's workspaces, binds, home and temporary directories")
        })?;
        Ok(Place { root: &self.root, path, mount })
    }

    /// The outermost mount that an absolute path starts in, or else the root, and the rest of the path.
    fn start_of<'a>(&'a self, path: &'a Path) -> (&'a Path, &'a Path) {
        let starts = self.mounts.iter().filter_map(|mount| Some((mount, mount.strip(path)?)));
        let outermost = starts.min_by_key(|(mount, _)| (mount.is_surrounding, mount.dest.as_os_str().len()));
        outermost.map_or((Path::new("/"), tree::relative(path)), |(mount, rest)| (&mount.dest, rest))
    }

    /// Walks `rest` from `start`, putting each link's target in its place. A link leads wherever it would for the
    /// shell, but a `..` that the caller wrote may not climb out of `start`.
    fn expand(&self, start: &Path, rest: &Path, last: Last) -> Result<PathBuf, &'static str> {
        let names =
            |path: &Path| path.iter().filter(|name| *name != ".").map(OsStr::to_owned).collect::<Vec<_>>();
        let mut ahead = VecDeque::<OsString>::from(names(rest));
        // How many of the names ahead are the caller's. They are the last ones.
        let mut written = ahead.len();
        let mut at = start.to_owned();
        let mut links = 0;
        while let Some(name) = ahead.pop_front() {
            let is_written = ahead.len() < written;
            written = written.min(ahead.len());
            if name == ".." {
                if is_written && at == start {
                    return Err("leaves its mount");
                }
                at.pop();
                continue;
            }
            let target = tree::open(&self.root, tree::relative(&at), OFlags::PATH)
                .and_then(|directory| tree::read_link(directory, &name));
            match target {
                Ok(target) if last == Last::Follow || !ahead.is_empty() => {
                    links += 1;
                    if links > MAX_LINKS {
                        return Err("has too many links");
                    }
                    let mut target = target.as_path();
                    if target.is_absolute() {
                        let (mount, rest) = self.start_of(target);
                        (at, target) = (mount.to_owned(), rest);
                    }
                    names(target).into_iter().rev().for_each(|name| ahead.push_front(name));
                }
                _ => at.push(name),
            }
        }
        Ok(at)
    }
}
