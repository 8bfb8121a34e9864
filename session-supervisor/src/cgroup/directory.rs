//! One cgroup's files, through a descriptor.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags, StatVfsMountFlags, XattrFlags};

use crate::mounts::{self, READ_ONLY, Reach};
use crate::tree;

pub struct Directory(OwnedFd);

/// The memory of a cgroup and those beneath it, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Memory {
    /// What the kernel cannot take back without a kill.
    pub held: u64,
    /// The part of that in tmpfs files and shared mappings.
    pub shared: u64,
    /// The kernel's caches of names and inodes. They are not in `held`, though those of a tmpfs cannot be dropped.
    pub names: u64,
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        tree::open_trusted_dir(path).map(Self)
    }

    pub fn is_read_only(&self) -> io::Result<bool> {
        Ok(fs::fstatvfs(&self.0)?.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    /// The same cgroup, in a writable mount if it is not in one. That mount is attached nowhere, so no session can
    /// inherit it, and nothing above the cgroup can be reached through it.
    pub fn writable(self) -> io::Result<Self> {
        if !self.is_read_only()? {
            return Ok(self);
        }
        let mount = mounts::clone(&self.0, Reach::One)?;
        mounts::relax(&mount, READ_ONLY).map(|()| Self(mount))
    }

    fn file(&self, name: &str, access: OFlags) -> io::Result<File> {
        Ok(fs::openat(&self.0, name, access | OFlags::CLOEXEC | OFlags::NOFOLLOW, Mode::empty())?.into())
    }

    pub fn reader(&self, name: &str) -> io::Result<File> {
        self.file(name, OFlags::RDONLY)
    }

    pub fn child(&self, name: &str) -> io::Result<Self> {
        self.file(name, OFlags::DIRECTORY).map(|directory| Self(directory.into()))
    }

    pub fn ensure_child(&self, name: &str) -> io::Result<Self> {
        tree::ensure_dir(&self.0, name, 0o755).and_then(|_| self.child(name))
    }

    pub fn remove_child(&self, name: &str) -> io::Result<()> {
        tree::if_present(fs::unlinkat(&self.0, name, AtFlags::REMOVEDIR).map_err(io::Error::from)).map(drop)
    }

    /// The names of the children that start with `prefix`.
    pub fn children(&self, prefix: &str) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        tree::scan(self.child(".")?.0, |name, _| {
            names.extend(name.to_str().filter(|name| name.starts_with(prefix)).map(str::to_owned));
            true
        })?;
        Ok(names)
    }

    /// Locks the file `name` for as long as the result is open, or fails with `WouldBlock`.
    pub fn lock(&self, name: &str) -> io::Result<File> {
        let file = self.reader(name)?;
        fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
        Ok(file)
    }

    pub fn read(&self, name: &str) -> io::Result<String> {
        let mut text = String::with_capacity(2048);
        self.reader(name)?.read_to_string(&mut text).map(|_| text)
    }

    pub fn write(&self, name: &str, value: impl ToString) -> io::Result<()> {
        self.file(name, OFlags::WRONLY)?.write_all(value.to_string().as_bytes())
    }

    /// A count or a limit. No limit is the highest number.
    pub fn number(&self, name: &str) -> io::Result<u64> {
        match self.read(name)?.trim() {
            "max" => Ok(u64::MAX),
            text => text.parse().map_err(io::Error::other),
        }
    }

    pub fn memory(&self) -> io::Result<Memory> {
        // Both parts come from one file, since the cache can change by much between two reads.
        let stat = self.read("memory.stat")?;
        let sum = |names: &[&str]| names.iter().map(|name| field(&stat, name)).sum::<u64>();
        let names = field(&stat, "slab_reclaimable");
        // Before Linux 5.18 there is no total of the kernel's own memory.
        let kernel = field(&stat, "kernel").saturating_sub(names).max(sum(&[
            "kernel_stack",
            "pagetables",
            "percpu",
            "slab_unreclaimable",
        ]));
        let held = sum(&["active_anon", "inactive_anon", "unevictable"]).max(sum(&["anon", "shmem"]));
        Ok(Memory { held: held + kernel + field(&stat, "sock"), shared: field(&stat, "shmem"), names })
    }

    /// Leaves a number on the cgroup for other supervisors to read.
    pub fn set_note(&self, name: &str, value: u64) -> io::Result<()> {
        Ok(fs::fsetxattr(&self.0, name, &value.to_le_bytes(), XattrFlags::empty())?)
    }

    /// Zero if none was left.
    pub fn note(&self, name: &str) -> u64 {
        let mut bytes = [0; 8];
        fs::fgetxattr(&self.0, name, &mut bytes[..]).map_or(0, |_| u64::from_le_bytes(bytes))
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The number after `name` in a file of such lines, or zero.
pub fn field(text: &str, name: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}
