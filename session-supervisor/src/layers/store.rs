//! The layer store: where a supervisor makes and finds layers.
//!
//! Its own directory is a tmpfs that only this supervisor sees. Mounts are put together there before the session
//! gets copies of them, since before Linux 6.15 overlayfs takes layers only from its caller's mount namespace.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Host, Result, Time, Uuid};
use rustix::fs::{self, Timespec, Timestamps};
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};

use super::{Layer, MemoryPools, Place};
use crate::mounts;
use crate::threads::locked;
use crate::tree::{self, Meta};

/// Twice the longest step of the clock that stamps files.
pub const LONGEST_TICK: Duration = Duration::from_millis(20);

/// Where a new layer goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pool {
    /// Under the upper root.
    Disk,
    /// The store's own tmpfs, whose size the kernel limits: `/run`, `/dev/shm`, and all that has no disk.
    Scratch,
    /// A tmpfs for workspaces, so that a full `/tmp` does not fill them.
    Memory,
}

pub struct LayerStore {
    id: Uuid,
    path: PathBuf,
    pub directory: OwnedFd,
    disk: Option<PathBuf>,
    memory: Mutex<Option<PathBuf>>,
    pub memory_pools: Arc<MemoryPools>,
    names_used: AtomicU64,
    /// A layer on disk, made ahead of need.
    stocked: Mutex<Option<Arc<Layer>>>,
    clock: File,
    /// Where commits leave their stamps and undo layers.
    pub commits: PathBuf,
}

impl LayerStore {
    /// Mounts the store's tmpfs, in a mount namespace that must be this process's own.
    pub fn mount(host: &Host, id: Uuid) -> Result<Self> {
        let path = host.runtime_dir.store();
        let disk = host.upper_root.as_deref().map(tree::pins::pool);
        let memory_pools = Arc::<MemoryPools>::default();
        memory_pools
            .mount(&path, host.upper_max_bytes)
            .and_then(|()| Self::open(id, path.clone(), disk, host.commits_dir()))
            .map(|store| Self { memory_pools, ..store })
            .cannot(format_args!("mount a tmpfs on {path:?}"))
    }

    /// A store in the empty directory at `path`, with [`Pool::Disk`] at `disk`.
    pub fn open(id: Uuid, path: PathBuf, disk: Option<PathBuf>, commits: PathBuf) -> io::Result<Self> {
        let directory = tree::open_trusted_dir(&path)?;
        Ok(Self {
            id,
            path,
            clock: tree::create_file(&directory, "clock", 0o600)?,
            directory,
            disk,
            commits,
            memory: Mutex::default(),
            memory_pools: Arc::default(),
            names_used: AtomicU64::new(0),
            stocked: Mutex::default(),
        })
    }

    /// Makes a new [`Pool::Memory`], to hold at most `size` bytes; zero is no limit.
    pub fn mount_memory_pool(&self, size: u64) -> io::Result<()> {
        let path = self.new_mount_point()?;
        self.memory_pools.mount(&path, size).map(|()| *locked(&self.memory) = Some(path))
    }

    /// For what is large and need not be fast.
    pub fn roomiest_pool(&self) -> Pool {
        if self.disk.is_some() { Pool::Disk } else { Pool::Scratch }
    }

    fn pool_path(&self, pool: Pool) -> io::Result<PathBuf> {
        match pool {
            Pool::Disk => self.disk.clone().ok_or_else(|| io::Error::other("there is no upper root")),
            Pool::Scratch => Ok(self.path.clone()),
            Pool::Memory => locked(&self.memory).clone().ok_or_else(|| io::Error::other("there is no tmpfs")),
        }
    }

    fn new_name(&self) -> String {
        format!("{}.{}", self.id, self.names_used.fetch_add(1, Ordering::Relaxed))
    }

    /// Makes the next layer on disk now, since making directories there is a good part of a create or a
    /// checkpoint. If that fails, so will whoever needs the layer, and say why.
    pub fn stock(&self) {
        if locked(&self.stocked).is_none()
            && let Ok(layer) = self.new_layer(Pool::Disk)
            && layer.directory().and_then(|directory| tree::ensure_dir(directory, "work", 0o700)).is_ok()
        {
            *locked(&self.stocked) = Some(layer);
        }
    }

    pub fn take_stocked(&self) -> Option<Arc<Layer>> {
        locked(&self.stocked).take()
    }

    /// Makes a layer with an empty `upper`.
    pub fn new_layer(&self, pool: Pool) -> io::Result<Arc<Layer>> {
        /// Each try can lose only to a collector that came between `mkdir` and `flock`.
        const TRIES: usize = 8;
        if pool == Pool::Disk
            && let Some(layer) = self.take_stocked()
        {
            return Ok(layer);
        }
        let parent = self.pool_path(pool)?;
        let place = if pool == Pool::Disk { Place::Disk } else { Place::Memory };
        for _ in 0..TRIES {
            // A session served from its record starts counting anew, and passes over the names in use.
            let path = loop {
                let path = parent.join(self.new_name());
                if tree::ensure_dir(fs::CWD, &path, 0o700)? {
                    break path;
                }
            };
            if let Some(layer) = tree::if_present(Layer::join(path, place, true))? {
                tree::ensure_dir(layer.directory()?, "upper", 0o700)?;
                return Ok(Arc::new(layer));
            }
        }
        Err(rustix::io::Errno::AGAIN.into())
    }

    /// Joins the users of a layer on disk.
    pub fn open_layer(&self, name: &str) -> io::Result<Arc<Layer>> {
        Layer::join(self.pool_path(Pool::Disk)?.join(name), Place::Disk, false).map(Arc::new)
    }

    /// Joins the users of a layer in another supervisor's memory.
    pub fn borrow_layer(&self, name: &str, mount: OwnedFd) -> io::Result<Arc<Layer>> {
        tree::ensure_dir(&self.directory, name, 0o700)?;
        mounts::attach(mount, tree::open_dir(&self.directory, name)?)?;
        Layer::join(self.path.join(name), Place::Borrowed, false).map(Arc::new)
    }

    /// Makes an empty directory to mount on.
    pub fn new_mount_point(&self) -> io::Result<PathBuf> {
        let path = self.path.join(format!("mount-{}", self.new_name()));
        Ok(fs::mkdir(&path, fs::Mode::from_raw_mode(0o755)).map(|()| path)?)
    }

    /// Mounts an overlay of `layers`, topmost first, for as long as the store lasts.
    pub fn mount_read_only(&self, mut layers: Vec<OwnedFd>) -> io::Result<PathBuf> {
        // With no upper, overlayfs wants two.
        while layers.len() < 2 {
            layers.push(tree::open_trusted_dir(&self.new_mount_point()?)?);
        }
        let point = self.new_mount_point()?;
        // An overlay above this one needs the bits of the inode numbers that `xino` would take.
        let options = "redirect_dir=follow,metacopy=off,xino=off";
        mounts::overlay(&layers, &point, MountFlags::RDONLY | MountFlags::NOSUID, options).map(|()| point)
    }

    /// Makes a directory in which everyone may write.
    pub fn new_directory(&self) -> io::Result<OwnedFd> {
        let directory = tree::open_trusted_dir(&self.new_mount_point()?)?;
        Ok(fs::fchmod(&directory, fs::Mode::from_raw_mode(0o1777)).map(|()| directory)?)
    }

    /// Makes a file that everyone may read.
    pub fn new_file(&self, content: &[u8]) -> io::Result<OwnedFd> {
        let mut file = tree::create_file(&self.directory, format!("file-{}", self.new_name()), 0o644)?;
        io::Write::write_all(&mut file, content).map(|()| file.into())
    }

    /// The time as files are stamped with it, which lags the wall clock by up to a tick. Nothing changed later has
    /// an earlier stamp. Since Linux 6.13, touching a file whose stamp was just read also moves that clock on,
    /// so that everything changed earlier has an earlier one.
    pub fn file_time(&self) -> io::Result<Time> {
        let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
        let touch = || {
            fs::futimens(&self.clock, &Timestamps { last_access: now, last_modification: now })?;
            Meta::of(&self.clock).map(|meta| meta.changed)
        };
        touch().and_then(|_| touch())
    }

    /// A time that is later than every stamp so far. No later change is stamped before it once the clock has
    /// reached it, which before Linux 6.13 takes up to a tick.
    pub fn next_file_time(&self) -> io::Result<Time> {
        Ok(self.file_time()?.after(Duration::from_nanos(1)))
    }

    /// Blocks until files are stamped with `time` or later, unless the clock was set back.
    pub fn await_file_time(&self, time: Time) -> io::Result<()> {
        let deadline = Instant::now() + LONGEST_TICK;
        while self.file_time()? < time && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(250));
        }
        Ok(())
    }

    /// Returns a time that parts the changes before this call from those after it.
    pub fn tick(&self) -> io::Result<Time> {
        let time = self.next_file_time()?;
        self.await_file_time(time).map(|()| time)
    }
}
