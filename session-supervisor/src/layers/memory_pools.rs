//! The sizes of a supervisor's tmpfs mounts. A size binds the shell and the supervisor alike, and a write that
//! meets it fails and kills nobody.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::mount::{self, FsPickFlags, MountFlags};
use rustix::param::page_size;

use crate::threads::locked;
use crate::{mounts, tree};

/// Stands for no limit, since a tmpfs that has none cannot be given one later.
const VAST_BYTES: u64 = 1 << 60;
/// What a pool keeps free when its share falls below what it holds.
const SLACK_BYTES: u64 = 1 << 20;
/// About what the kernel needs for a file's inode and name.
const INODE_BYTES: u64 = 1024;

#[derive(Default)]
pub struct MemoryPools {
    pools: Mutex<Vec<Tmpfs>>,
}

struct Tmpfs {
    root: OwnedFd,
    /// The size that the settings give it.
    most: u64,
    size: u64,
    has_inode_limit: bool,
    was_full: bool,
    times_filled: u64,
}

impl Tmpfs {
    fn used(&self) -> io::Result<u64> {
        let space = rustix::fs::fstatvfs(&self.root)?;
        Ok((space.f_blocks - space.f_bfree) * space.f_frsize)
    }

    /// Whether it is full for want of memory, and not by the settings.
    fn is_full(&self) -> bool {
        self.has_inode_limit
            && rustix::fs::fstatvfs(&self.root)
                .is_ok_and(|space| (space.f_bfree == 0 && self.size < self.most) || space.f_ffree == 0)
    }

    /// Counts the times that it is found full after it was not.
    fn note(&mut self, is_full: bool) {
        self.times_filled += u64::from(is_full && !self.was_full);
        self.was_full = is_full;
    }

    fn resize(&mut self, size: u64) -> io::Result<()> {
        if !self.limit("size", size)? {
            return Ok(());
        }
        // A write that met the old size in the meantime has failed, though there is room now.
        if self.used()? == self.size.next_multiple_of(page_size() as u64) {
            self.note(true);
        }
        self.size = size;
        self.note(self.is_full());
        Ok(())
    }

    /// Says whether the kernel took the limit, which it does not if a writer has passed it meanwhile.
    fn limit(&self, option: &str, value: u64) -> io::Result<bool> {
        let context =
            mount::fspick(&self.root, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
        mount::fsconfig_set_string(&context, option, value.to_string())?;
        match mount::fsconfig_reconfigure(&context) {
            Err(Errno::INVAL) => Ok(false),
            taken => Ok(taken.map(|()| true)?),
        }
    }
}

impl MemoryPools {
    /// Mounts a tmpfs to hold at most `size` bytes; zero is no limit.
    pub fn mount(&self, path: &Path, size: u64) -> io::Result<()> {
        let size = if size == 0 { VAST_BYTES } else { size };
        mounts::mount("tmpfs", path, MountFlags::NODEV, &format!("mode=0700,size={size}"))?;
        let root = tree::open_trusted_dir(path)?;
        let pool = Tmpfs { root, most: size, size, has_inode_limit: false, was_full: false, times_filled: 0 };
        locked(&self.pools).push(pool);
        Ok(())
    }

    pub fn used(&self) -> io::Result<u64> {
        locked(&self.pools).iter().map(Tmpfs::used).sum()
    }

    /// Lets the pools together hold `share` bytes. `memory` is all that the session could have: whatever the share,
    /// a pool may hold a little of that, and its inodes may take an eighth.
    pub fn fit(&self, share: u64, memory: u64) -> io::Result<()> {
        let least = (memory / 128).max(SLACK_BYTES);
        let room = share.saturating_sub(self.used()?);
        for pool in locked(&self.pools).iter_mut() {
            if !pool.has_inode_limit {
                pool.has_inode_limit = pool.limit("nr_inodes", (memory / 8 / INODE_BYTES).max(4096))?;
            }
            pool.note(pool.is_full());
            let used = pool.used()?;
            let size = (used + room).max(pool.size.min(used + SLACK_BYTES)).max(least).min(pool.most);
            let is_worth_it = size.abs_diff(pool.size) >= SLACK_BYTES || size == pool.most;
            if size != pool.size && is_worth_it {
                pool.resize(size)?;
            }
        }
        Ok(())
    }

    /// How often a pool has become full for want of memory.
    pub fn times_filled(&self) -> u64 {
        let count = |pool: &mut Tmpfs| {
            pool.note(pool.is_full());
            pool.times_filled
        };
        locked(&self.pools).iter_mut().map(count).sum()
    }
}
