//! A directory that absolute paths start from.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// No path or link leads out of it.
#[derive(Debug)]
pub struct Root {
    directory: OwnedFd,
    /// Where this process sees it.
    path: PathBuf,
}

impl Root {
    pub fn open(path: &Path) -> io::Result<Self> {
        let directory = super::open_trusted_dir(path)?;
        Ok(Self { path: std::fs::read_link(super::path_of(&directory))?, directory })
    }

    /// Opens `path`, following links.
    pub fn follow(&self, path: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
        follow_in(&self.directory, path.as_ref(), flags)
    }

    /// Opens `path`, and refuses it if it holds a link.
    pub fn open_link_free(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        super::open(&self.directory, super::relative(path), flags)
    }

    /// The path, free of links, of something that was opened in this root.
    pub fn place_of(&self, fd: impl AsFd) -> io::Result<PathBuf> {
        let outside = std::fs::read_link(super::path_of(&fd))?;
        let inside = outside.strip_prefix(&self.path).map_err(|_| Errno::XDEV)?;
        Ok(super::join(Path::new("/"), inside))
    }

    /// `path` free of links, if it exists.
    pub fn real(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        self.follow(path, OFlags::PATH).and_then(|found| self.place_of(found)).ok()
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

/// Opens `path`, following links, as a process whose root is `root` would.
pub fn follow_in(root: impl AsFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    /// The kernel gives up on `..` if anything on the machine is renamed or mounted during the lookup.
    const TRIES: usize = 1000;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let attempt = || fs::openat2(&root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve);
    let mut attempts = std::iter::repeat_with(attempt).take(TRIES);
    Ok(attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))?)
}

/// Reads a file of settings, as a process whose root is `root` would. `None` if there is no such file.
///
/// Whoever controls the root decides where `path` leads, so a device, a FIFO or anything in `/proc` counts as no file.
pub fn read_text(root: impl AsFd, path: &str) -> io::Result<Option<String>> {
    const MAX_BYTES: u64 = 16 << 20;
    let Some(found) = super::if_present(follow_in(root, Path::new(path), OFlags::PATH))? else {
        return Ok(None);
    };
    if !super::Meta::of(&found)?.is_file() || fs::fstatfs(&found)?.f_type == fs::PROC_SUPER_MAGIC {
        return Ok(None);
    }
    // A lease on the file would otherwise hold the open up.
    let file =
        fs::open(super::path_of(&found), OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    let mut bytes = Vec::with_capacity(4096);
    std::fs::File::from(file).take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
}
