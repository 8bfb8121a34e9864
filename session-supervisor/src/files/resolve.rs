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
        if asked.is_absolute() {
            asked.to_owned()
        } else {
            self.mounts[0].spelt.join(asked).components().collect()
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
        // A path may wander anywhere in the outermost mount that it starts in.
        let bounds = self.mounts.iter().filter_map(|mount| Some((mount, mount.strip(&absolute)?)));
        let (bound, rest) = bounds
            .min_by_key(|(mount, _)| (mount.is_surrounding, mount.dest.as_os_str().len()))
            .ok_or_else(|| refuse("is outside the session's workspaces, binds and /tmp"))?;

        let direct = tree::join(&bound.dest, rest);
        let flags = if last == Last::Keep { OFlags::PATH | OFlags::NOFOLLOW } else { OFlags::PATH };
        let meets_link = || {
            tree::open(&self.root, tree::relative(&direct), flags)
                .is_err_and(|error| tree::has_errno(&error, &[Errno::LOOP]))
        };
        let path = match rest.iter().any(|name| name == "..") || meets_link() {
            true => self.expand(bound, rest, last).map_err(refuse)?,
            false => direct,
        };
        let mount = self.holder_of(&path).unwrap_or(bound);
        Ok(Place { root: &self.root, path, mount })
    }

    /// Walks `rest` from the mount's root, putting each link's target in its place.
    fn expand(&self, bound: &Served, rest: &Path, last: Last) -> Result<PathBuf, &'static str> {
        let names =
            |path: &Path| path.iter().filter(|name| *name != ".").map(OsStr::to_owned).collect::<Vec<_>>();
        let mut ahead = VecDeque::<OsString>::from(names(rest));
        let mut at = bound.dest.clone();
        let mut links = 0;
        while let Some(name) = ahead.pop_front() {
            if name == ".." {
                if at == bound.dest || !at.pop() {
                    return Err("leaves its mount");
                }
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
                        (target, at) = (
                            bound.strip(target).ok_or("leaves its mount through a link")?,
                            bound.dest.clone(),
                        );
                    }
                    names(target).into_iter().rev().for_each(|name| ahead.push_front(name));
                }
                _ => at.push(name),
            }
        }
        Ok(at)
    }
}
