//! Work on directory trees through descriptors. Nothing here follows a link, since sessions and images write these trees.
#![allow(missing_docs)]

pub mod archive;
mod attributes;
mod compression;
mod copy;
mod digest;
mod gzip;
pub mod layer;
pub mod members;
pub mod pins;
mod remove;
mod root;
pub mod space;
pub mod stack;
mod users;
mod walk;

use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use isoexec_protocol::{FileKind, Time, new_id};
use rustix::fs::{
    self, AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, SeekFrom, StatxFlags, Timespec,
};
use rustix::io::Errno;

pub use attributes::{Attributes, is_carried};
pub use compression::Compression;
pub use copy::{Linker, copy_entry, data_ranges};
pub use digest::Digest;
pub use gzip::Gunzip;
pub use remove::remove_all;
pub use root::{Root, follow_in, read_text};
pub use users::{claim_unused, join_users, lock_dir, try_join_users};
pub use walk::{walk, walk_named};

/// Starts the name of anything half-made that we put in a workspace. Such names are never changes.
pub const TEMPORARY_PREFIX: &str = ".isoexec-tmp-";
/// How much of a file or a stream is moved at once.
pub const CHUNK_BYTES: usize = 256 << 10;
/// The kernel takes no path this long.
pub const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize;
/// As many links as the kernel follows in one path.
pub const MAX_LINKS: usize = 40;
/// Walks that recurse stop here. No path that the kernel accepts is deeper.
pub const MAX_DEPTH: usize = 2048;
/// A stack with room for a walk that deep. Only what is touched costs memory.
pub const WALK_STACK_BYTES: usize = 32 << 20;

/// The error for a path of [`MAX_PATH_BYTES`] or more.
pub fn too_long(path: &Path) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidFilename, format!("the path {path:?} is too long"))
}

pub fn temporary_name() -> String {
    format!("{TEMPORARY_PREFIX}{}", new_id().simple())
}

/// Opens `path` beneath `directory`, refusing every link on the way. An empty path is the directory.
pub fn open(directory: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
    create(directory, path, flags, 0)
}

/// Like [`open`], with the mode for a new file.
pub fn create(directory: impl AsFd, path: impl AsRef<Path>, flags: OFlags, mode: u32) -> io::Result<OwnedFd> {
    let path = path.as_ref();
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(fs::openat2(directory, path, flags | OFlags::CLOEXEC, Mode::from_raw_mode(mode), resolve)?)
}

/// Opens a directory for listing.
pub fn open_dir(directory: impl AsFd, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    open(directory, path, OFlags::RDONLY | OFlags::DIRECTORY)
}

/// Opens a file for reading. If a FIFO has taken its place, that does not block.
pub fn open_file(directory: impl AsFd, path: impl AsRef<Path>) -> io::Result<std::fs::File> {
    Ok(open(directory, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?.into())
}

/// Makes a file that did not exist.
pub fn create_file(directory: impl AsFd, path: impl AsRef<Path>, mode: u32) -> io::Result<std::fs::File> {
    Ok(create(directory, path, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, mode)?.into())
}

/// Makes a directory unless something has that name, and says whether it did.
pub fn ensure_dir(directory: impl AsFd, name: impl AsRef<Path>, mode: u32) -> io::Result<bool> {
    match fs::mkdirat(directory, name.as_ref(), Mode::from_raw_mode(mode)) {
        Err(Errno::EXIST) => Ok(false),
        made => Ok(made.map(|()| true)?),
    }
}

/// Opens a directory of the daemon's own, by a path that may hold links.
pub fn open_trusted_dir(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// The directory that holds `path`, and the last name.
pub fn open_parent(directory: impl AsFd, path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(Errno::INVAL.into());
    };
    Ok((open(directory, parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
}

/// An absolute path as one beneath the root's descriptor.
pub fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// `path` as an absolute one with no `..`, which stops at the root. No link is looked at.
pub fn from_root(path: &Path) -> PathBuf {
    let mut absolute = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => absolute.push(name),
            Component::ParentDir => drop(absolute.pop()),
            _ => {}
        }
    }
    absolute
}

/// A uid or gid. To the kernel the highest number is no id, but a request to keep the present one.
pub fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// `base` and then `rest`, without the trailing slash that `Path::join` gives for an empty `rest`.
pub fn join(base: &Path, rest: &Path) -> PathBuf {
    base.components().chain(rest.components()).collect()
}

/// A path that leads to whatever `fd` is open on, for calls that take no descriptor.
pub fn path_of(fd: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

pub fn has_errno(error: &io::Error, any_of: &[Errno]) -> bool {
    Errno::from_io_error(error).is_some_and(|errno| any_of.contains(&errno))
}

/// Turns "nothing of that kind is there" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if has_errno(&error, &[Errno::NOENT, Errno::NOTDIR, Errno::LOOP]) => Ok(None),
        other => other.map(Some),
    }
}

/// Calls `visit` with each name in a directory opened for listing, until it returns false.
pub fn scan(directory: impl AsFd, mut visit: impl FnMut(&OsStr, FileType) -> bool) -> io::Result<()> {
    let directory = directory.as_fd();
    fs::seek(directory, SeekFrom::Start(0))?;
    let mut buffer = Box::<[u8]>::new_uninit_slice(16 << 10);
    let buffer: &mut [MaybeUninit<u8>] = &mut buffer;
    let mut listing = RawDir::new(directory, buffer);
    while let Some(entry) = listing.next().transpose()? {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            FileType::Unknown => Meta::at(directory, name).map_or(FileType::Unknown, |meta| meta.kind),
            kind => kind,
        };
        if name != "." && name != ".." && !visit(name, kind) {
            break;
        }
    }
    Ok(())
}

/// Like [`scan`], until `visit` fails.
pub fn try_scan(
    directory: impl AsFd,
    mut visit: impl FnMut(&OsStr, FileType) -> io::Result<()>,
) -> io::Result<()> {
    let mut visited = Ok(());
    scan(directory, |name, kind| {
        visited = visit(name, kind);
        visited.is_ok()
    })?;
    visited
}

/// The names in a directory opened for listing, in no order.
pub fn entries(directory: impl AsFd) -> io::Result<Vec<(OsString, FileType)>> {
    let mut entries = Vec::new();
    scan(directory, |name, kind| {
        entries.push((name.to_owned(), kind));
        true
    })?;
    Ok(entries)
}

pub fn read_link(directory: impl AsFd, name: &OsStr) -> io::Result<PathBuf> {
    Ok(OsString::from_vec(fs::readlinkat(directory, name, Vec::new())?.into_bytes()).into())
}

/// Sets the times of a `path` of our own, more finely than the kernel stamps a change.
pub fn stamp(path: &Path, time: Time) -> io::Result<()> {
    let time = Timespec::try_from(time.since(Time(0))).map_err(io::Error::other)?;
    let times = fs::Timestamps { last_access: time, last_modification: time };
    Ok(fs::utimensat(fs::CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Whether `fd` is open on a directory. Its file system is not asked, so one that hangs does no harm.
pub fn is_dir(fd: impl AsFd) -> io::Result<bool> {
    let stat = fs::statx(fd, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)?;
    Ok(FileType::from_raw_mode(stat.stx_mode.into()) == FileType::Directory)
}

/// What `statx` says of an entry.
#[derive(Debug, Clone, Copy)]
pub struct Meta {
    pub kind: FileType,
    /// Permissions, with the setuid, setgid and sticky bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub allocated: u64,
    pub links: u32,
    pub inode: (u64, u64),
    /// Overlayfs's mark of a deletion: the character device 0:0.
    pub is_whiteout: bool,
    /// Whether it is the root of a mount.
    pub is_mount: bool,
    pub accessed: Timespec,
    pub modified: Timespec,
    pub changed: Time,
    /// Not every file system keeps it.
    pub born: Option<Time>,
}

impl Meta {
    /// The entry `name` itself, even if it is a link.
    pub fn at(directory: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<Self> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
        let stat = fs::statx(directory, name.as_ref(), flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let timespec =
            |time: fs::StatxTimestamp| Timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_nsec.into() };
        let time = |time: fs::StatxTimestamp| Time::from_parts(time.tv_sec, time.tv_nsec);
        let kind = FileType::from_raw_mode(stat.stx_mode.into());
        Ok(Self {
            kind,
            mode: u32::from(stat.stx_mode) & 0o7777,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            size: stat.stx_size,
            allocated: stat.stx_blocks * 512,
            links: stat.stx_nlink,
            inode: (fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino),
            is_whiteout: kind == FileType::CharacterDevice
                && (stat.stx_rdev_major, stat.stx_rdev_minor) == (0, 0),
            is_mount: stat.stx_attributes.contains(fs::StatxAttributes::MOUNT_ROOT),
            accessed: timespec(stat.stx_atime),
            modified: timespec(stat.stx_mtime),
            changed: time(stat.stx_ctime),
            born: (stat.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(stat.stx_btime)),
        })
    }

    /// Whatever `fd` is open on.
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        Self::at(fd, "")
    }

    pub fn modified_at(&self) -> Time {
        Time::from_parts(self.modified.tv_sec, self.modified.tv_nsec.try_into().unwrap_or(0))
    }

    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }

    pub fn file_kind(&self) -> FileKind {
        match self.kind {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Directory,
            FileType::Symlink => FileKind::Symlink,
            _ => FileKind::Other,
        }
    }
}
