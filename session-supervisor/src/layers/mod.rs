//! Layers: the directories that hold a session's writes.
//!
//! A layer is `<pool>/<session id>.<n>/`, with the files in `upper/` and overlayfs's scratch space in `work/`.
//! Every supervisor that uses it holds a shared `flock` on it, and every persisted session or saved image that needs it
//! has a pin in it. Whoever finds neither removes it. The kernel drops a dead process's locks, so no crash can leave
//! a count wrong.

pub mod allowance;
mod journal;
mod memory_pools;
pub mod merge;
pub mod mirror;
mod store;
pub mod usage;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use isoexec_protocol::Uuid;
use rustix::fs::{self, OFlags};
use rustix::io::Errno;

pub use self::memory_pools::MemoryPools;
pub use self::store::{LONGEST_TICK, LayerStore, Pool};
use crate::log::OrLog;
use crate::mounts::{self, Reach};
use crate::threads::{self, locked};
use crate::tree::pins::{self, remove_if_unused};
use crate::tree::stack::Stack;
use crate::tree::{self, Meta};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    Disk,
    /// In this supervisor's tmpfs.
    Memory,
    /// In another's, mounted here.
    Borrowed,
}

/// What keeps a layer from being removed.
#[derive(Debug)]
enum Hold {
    /// Its directory, which carries the lock.
    Open(Arc<OwnedFd>),
    /// The locked file that is its pin and that of many others. `drop` leaves `None` in its place.
    Parked(Option<Arc<File>>),
}

/// The one descriptor that [parked](Layer::park) layers of a volume share.
#[derive(Default)]
pub struct Anchor(Weak<File>);

#[derive(Debug)]
pub struct Layer {
    path: PathBuf,
    hold: Mutex<Hold>,
    place: Place,
    /// Whether this supervisor made it.
    is_own: bool,
    was_lent: AtomicBool,
    /// What it holds, once it is sealed and has been measured.
    total: OnceLock<usage::Total>,
}

impl Layer {
    /// Joins the users of the layer at `path`. Fails with `NotFound` if it was removed first.
    fn join(path: PathBuf, place: Place, is_own: bool) -> io::Result<Self> {
        let directory = tree::join_users(&path)?;
        Ok(Self {
            path,
            hold: Mutex::new(Hold::Open(directory.into())),
            place,
            is_own,
            was_lent: AtomicBool::new(false),
            total: OnceLock::new(),
        })
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The layer's own directory. A parked one is opened by its path, which a thread among the session's mounts lacks.
    pub fn directory(&self) -> io::Result<Arc<OwnedFd>> {
        match &*locked(&self.hold) {
            Hold::Open(directory) => Ok(directory.clone()),
            Hold::Parked(_) => tree::open_trusted_dir(&self.path).map(Arc::new),
        }
    }

    /// Closes a layer that is seldom used, and keeps it by a pin. A layer has room for one such pin, which is its maker's.
    pub fn park(&self, anchor: &mut Anchor) -> io::Result<()> {
        let mut hold = locked(&self.hold);
        if let (Hold::Open(directory), true) = (&*hold, self.is_own) {
            let pin = match anchor.0.upgrade().filter(|pin| pins::share_locked(directory, pin).is_ok()) {
                Some(pin) => pin,
                None => Arc::new(pins::pin_locked(directory)?),
            };
            anchor.0 = Arc::downgrade(&pin);
            *hold = Hold::Parked(Some(pin));
        }
        Ok(())
    }

    /// What is called `name` in that directory.
    pub fn entry(&self, name: &str) -> io::Result<Meta> {
        Meta::at(self.directory()?, name)
    }

    /// Opens the root of its files.
    pub fn upper(&self) -> io::Result<OwnedFd> {
        tree::open_dir(self.directory()?, pins::FILES)
    }

    /// A file with no name, on the layer's file system.
    pub fn temporary_file(&self) -> io::Result<File> {
        tree::create(self.directory()?, ".", OFlags::TMPFILE | OFlags::RDWR, 0o600).map(File::from)
    }

    /// A mount of a layer in memory, by which another supervisor can reach it.
    pub fn lend(&self) -> io::Result<OwnedFd> {
        self.was_lent.store(true, Ordering::Relaxed);
        mounts::clone(self.directory()?, Reach::One)
    }

    /// Keeps the layer for as long as `session` has a record.
    pub fn pin(&self, session: Uuid) -> io::Result<()> {
        pins::pin(&*self.directory()?, session)
    }

    pub fn unpin(&self, session: Uuid) {
        self.directory()
            .and_then(|directory| pins::unpin(&directory, session))
            .or_log(format_args!("unpin {:?}", self.path));
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        let hold = std::mem::replace(&mut *locked(&self.hold), Hold::Parked(None));
        let place = self.place;
        if place == Place::Memory && !*self.was_lent.get_mut() && threads::is_exiting() {
            return;
        }
        threads::later(move || {
            if let Hold::Parked(Some(_pin)) = &hold {
                // As one of its users we wait for whoever has just found the pin, and then take our own turn.
                let unpinned = tree::join_users(&path).and_then(|directory| pins::unpin_locked(&directory));
                unpinned.or_log(format_args!("unpin {path:?}"));
            }
            drop(hold);
            match remove_if_unused(&path, |_| true) {
                // A borrowed layer's own directory is a mount point here, and goes with its owner's tmpfs.
                Err(error) if place == Place::Borrowed && tree::has_errno(&error, &[Errno::BUSY]) => {}
                removed => removed.or_log(format_args!("remove {path:?}")),
            }
            if place == Place::Borrowed && !threads::is_exiting() {
                mounts::remove(&path).or_log(format_args!("unmount {path:?}"));
            }
        });
    }
}

/// Whether the files in `directory` can have `user.*` attributes, which in a tmpfs they cannot before Linux 6.6.
pub fn has_user_xattrs(directory: &OwnedFd) -> bool {
    fs::fgetxattr(directory, "user.probe", &mut [0_u8; 0]) != Err(Errno::NOTSUP)
}

/// From layers that are oldest first, as chains are.
pub fn stack_of(chain: &[Arc<Layer>]) -> io::Result<Stack> {
    chain.iter().rev().map(|layer| layer.upper()).collect::<io::Result<_>>().map(Stack)
}

/// Removes the layers on disk that crashes left behind. An entry that is not named like a layer is not ours.
pub fn collect(upper_root: &Path, has_record: impl Fn(Uuid) -> bool) -> io::Result<()> {
    let is_layer = |name: &str| {
        name.split_once('.')
            .is_some_and(|(id, number)| id.parse::<Uuid>().is_ok() && number.parse::<u64>().is_ok())
    };
    for entry in std::fs::read_dir(pins::pool(upper_root))? {
        let entry = entry?;
        if entry.file_type()?.is_dir() && entry.file_name().to_str().is_some_and(is_layer) {
            let path = entry.path();
            match remove_if_unused(&path, &has_record) {
                // A want of descriptors is worth another try at the whole collection.
                Err(error) if tree::has_errno(&error, &[Errno::MFILE, Errno::NFILE]) => return Err(error),
                removed => removed.or_log(format_args!("remove {path:?}")),
            }
        }
    }
    Ok(())
}
