//! Owners, modes, times and extended attributes.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use xattr::FileExt;

use super::{Meta, has_errno};

/// Whether an extended attribute belongs to the file, and not to overlayfs or to where the file lies.
pub fn is_carried(name: &OsStr) -> bool {
    !["trusted.overlay.", "user.overlay.", "security.selinux"]
        .iter()
        .any(|own| name.as_bytes().starts_with(own.as_bytes()))
}

/// All of an entry but its content.
#[derive(Debug, Clone)]
pub struct Attributes {
    pub mode: u32,
    /// `None` leaves them as they are.
    pub owner: Option<(u32, u32)>,
    pub times: Timestamps,
    /// Sorted by name.
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Attributes {
    /// For something new, which keeps the times that it was made with.
    pub fn plain(mode: u32, owner: (u32, u32)) -> Self {
        let omit = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
        let times = Timestamps { last_access: omit, last_modification: omit };
        Self { mode, owner: Some(owner), times, xattrs: Vec::new() }
    }

    /// Those of the entry `name`, whose `meta` is known. Only files and directories have extended attributes.
    pub fn read(directory: impl AsFd, name: &OsStr, meta: &Meta) -> io::Result<Self> {
        let times = Timestamps { last_access: meta.accessed, last_modification: meta.modified };
        let xattrs = match meta.is_file() || meta.is_dir() {
            true => read_xattrs(&super::open_file(directory, name)?)?,
            false => Vec::new(),
        };
        Ok(Self { mode: meta.mode, owner: Some((meta.uid, meta.gid)), times, xattrs })
    }

    /// Those of a directory itself.
    pub fn of_dir(directory: impl AsFd) -> io::Result<Self> {
        Self::read(&directory, OsStr::new(""), &Meta::of(&directory)?)
    }

    /// Whether they are the same, times aside.
    pub fn same_access(&self, other: &Self) -> bool {
        (self.mode, self.owner, &self.xattrs) == (other.mode, other.owner, &other.xattrs)
    }

    /// Removes the `user.*` attributes, and returns them.
    pub fn take_user_xattrs(&mut self) -> Vec<(OsString, Vec<u8>)> {
        self.xattrs.extract_if(.., |(name, _)| name.as_bytes().starts_with(b"user.")).collect()
    }

    /// Gives them to an open file or directory. Extended attributes that it has besides are removed.
    pub fn give(&self, file: &File) -> io::Result<()> {
        // A change of owner clears setuid bits and file capabilities, so it goes first.
        if let Some((uid, gid)) = self.owner {
            fs::fchown(file, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
        }
        let present = read_xattrs(file)?;
        for (name, _) in present.iter().filter(|(name, _)| self.xattrs.iter().all(|(kept, _)| kept != name)) {
            file.remove_xattr(name)?;
        }
        for (name, value) in self.xattrs.iter().filter(|xattr| !present.contains(xattr)) {
            file.set_xattr(name, value)?;
        }
        fs::fchmod(file, Mode::from_raw_mode(self.mode))?;
        Ok(fs::futimens(file, &self.times)?)
    }

    /// Gives them to the entry `name`, which is of the given `kind`.
    pub fn give_at(&self, directory: impl AsFd, name: impl AsRef<OsStr>, kind: FileType) -> io::Result<()> {
        let directory = directory.as_fd();
        let name = name.as_ref();
        if matches!(kind, FileType::RegularFile | FileType::Directory) {
            return self.give(&super::open_file(directory, name)?);
        }
        if let Some((uid, gid)) = self.owner {
            let uid = Some(Uid::from_raw(uid));
            let gid = Some(Gid::from_raw(gid));
            fs::chownat(directory, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        if kind != FileType::Symlink {
            fs::chmod(
                super::path_of(&super::open(directory, name, OFlags::PATH)?),
                Mode::from_raw_mode(self.mode),
            )?;
        }
        Ok(fs::utimensat(directory, name, &self.times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

fn read_xattrs(file: &File) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    let names = match file.list_xattr() {
        Err(error) if has_errno(&error, &[Errno::NOTSUP]) => return Ok(Vec::new()),
        names => names?,
    };
    let mut xattrs = Vec::new();
    for name in names.filter(|name| is_carried(name)) {
        if let Some(value) = file.get_xattr(&name)? {
            xattrs.push((name, value));
        }
    }
    xattrs.sort();
    Ok(xattrs)
}
