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
use rustix::fs::{self, Access, AtFlags, OFlags};
use rustix::io::Errno;

use super::{About, Files, Served, names_a_directory};
use crate::tree::{self, Meta};

/// The entries of `/` that hold the kernel's files. These answer for the process that opens them, which would be the
/// supervisor, so a served root leaves them out.
const KERNEL_DIRECTORIES: [&str; 3] = ["dev", "proc", "sys"];
const IN_THE_KERNELS: &str = "leads into /proc, /sys or /dev, which the file routes do not serve";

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

    /// The session's own directory for large temporary files. An image may lack all but the last.
    pub fn scratch(&self) -> io::Result<OwnedFd> {
        let open = |path| {
            let directory = tree::open(self.root, path, OFlags::PATH | OFlags::DIRECTORY)?;
            fs::accessat(&directory, ".", Access::WRITE_OK, AtFlags::EACCESS)?;
            io::Result::Ok(directory)
        };
        open("var/tmp").or_else(|_| open("tmp")).or_else(|_| open("dev/shm"))
    }

    /// The names in this directory that a walk does not enter.
    pub fn closed_entries(&self) -> &'static [&'static str] {
        if self.is_root() { &KERNEL_DIRECTORIES } else { &[] }
    }

    fn is_root(&self) -> bool {
        self.path.parent().is_none()
    }

    /// Another place on the way to this one.
    pub fn above(&self, path: &Path) -> Self {
        Self { path: path.to_owned(), ..*self }
    }

    /// The directory that holds it, and its name there. The root is `.` in itself.
    pub fn parent(&self) -> io::Result<(OwnedFd, &OsStr)> {
        if self.is_root() {
            return Ok((self.open(OFlags::PATH)?, OsStr::new(".")));
        }
        tree::open_parent(self.root, tree::relative(&self.path))
    }

    /// The same, after making the directories that are missing.
    pub fn made_parent(&self) -> io::Result<(OwnedFd, &OsStr)> {
        if self.is_root() { self.parent() } else { made_parent(self.root, tree::relative(&self.path)) }
    }
}

/// Like [`tree::open_parent`], after making the directories that are missing.
pub fn made_parent<'a>(top: &OwnedFd, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
    match (tree::open_parent(top, path), path.parent()) {
        (Err(error), Some(above)) if error.kind() == io::ErrorKind::NotFound => {
            made_parent(top, above).and_then(|(parent, name)| tree::ensure_dir(parent, name, 0o755))?;
            tree::open_parent(top, path)
        }
        (opened, _) => opened,
    }
}

impl Served {
    fn is_root(&self) -> bool {
        self.dest.parent().is_none()
    }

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
            _ => self.start.join(asked).components().collect(),
        }
    }

    /// Like [`Files::resolve`], for something that is about to be changed.
    pub fn resolve_writable(&self, asked: &Path, last: Last) -> Result<Place<'_>> {
        let place = self.resolve(asked, last)?;
        self.check_writable(&place.path).map(|()| place)
    }

    /// Fails if `path`, which is absolute and taken to hold no link, lies in a read-only mount or in none.
    pub fn check_writable(&self, path: &Path) -> Result<()> {
        match self.holder_of(path) {
            None => Err(Kind::Invalid.because(format!("path {path:?} {}", self.why_unserved()))),
            Some(mount) if mount.is_writable => Ok(()),
            Some(mount) => {
                Err(Kind::Denied.because(format!("cannot change {path:?}: {:?} is read-only", mount.spelt)))
            }
        }
    }

    /// The deepest served mount that holds `path`, which is absolute and taken to hold no link.
    pub fn holder_of(&self, path: &Path) -> Option<&Served> {
        let is_kernels = KERNEL_DIRECTORIES.iter().any(|name| tree::relative(path).starts_with(name));
        let holds = |mount: &&Served| path.starts_with(&mount.dest) && !(is_kernels && mount.is_root());
        self.mounts.iter().filter(holds).max_by_key(|mount| mount.dest.as_os_str().len())
    }

    fn serves_root(&self) -> bool {
        self.mounts.iter().any(Served::is_root)
    }

    fn why_unserved(&self) -> &'static str {
        match self.serves_root() {
            true => IN_THE_KERNELS,
            false => "leads outside the session's workspaces, binds, home and temporary directories",
        }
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
        let mount = self.holder_of(&path).ok_or_else(|| refuse(self.why_unserved()))?;
        let place = Place { root: &self.root, path, mount };
        let is_file = || place.open(OFlags::PATH).and_then(Meta::of).is_ok_and(|meta| !meta.is_dir());
        if names_a_directory(asked) && is_file() {
            return Err(Errno::NOTDIR).about("find", asked);
        }
        Ok(place)
    }

    /// The outermost mount that an absolute path starts in, or else the root, and the rest of the path.
    fn start_of<'a>(&'a self, path: &'a Path) -> (&'a Path, &'a Path) {
        if self.serves_root() {
            return (Path::new("/"), tree::relative(path));
        }
        let starts = self.mounts.iter().filter_map(|mount| Some((mount, mount.strip(path)?)));
        let outermost = starts.min_by_key(|(mount, _)| (mount.is_surrounding, mount.dest.as_os_str().len()));
        outermost.map_or((Path::new("/"), tree::relative(path)), |(mount, rest)| (&mount.dest, rest))
    }

    /// Walks `rest` from `start`, putting each link's target in its place. A link leads wherever it would for the
    /// shell, but a `..` that the caller wrote may not climb out of `start`. In a served root it is as free as the shell's.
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
                if is_written && at == start && !self.serves_root() {
                    return Err("leaves its mount");
                }
                at.pop();
                continue;
            }
            let target = tree::open(&self.root, tree::relative(&at), OFlags::PATH)
                .and_then(|directory| tree::read_link(directory, &name));
            match target {
                Ok(target) if last == Last::Follow || !ahead.is_empty() => {
                    if self.serves_root() && self.holder_of(&at).is_none() {
                        return Err(IN_THE_KERNELS);
                    }
                    links += 1;
                    if links > tree::MAX_LINKS {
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
