//! The directories that steps mount with `--mount=type=cache`. Their users lock them, and none is part of any image.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Result};
use isoexec_tree::{self as tree, Attributes};
use rustix::fs::{FileType, FlockOperation};
use rustix::io::Errno;
use serde::Serialize;

use super::draft::Draft;
use super::layout::{self, Area, LAYER_RECORD, LAYER_ROOT, LayerRecord, Piece};
use super::{Limits, Store};
use crate::Digest;
use crate::layer::DISK_BLOCK_BYTES;

#[derive(Debug, PartialEq, Serialize)]
pub struct Cache {
    pub id: String,
    /// These two are its root's when it is new.
    pub mode: u32,
    pub owner: (u32, u32),
    pub sharing: Sharing,
}

/// What a step does when another is using the cache.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub enum Sharing {
    /// It uses it too.
    Shared,
    /// It gets another.
    Private,
    /// It waits.
    Locked,
}

impl Cache {
    /// As in BuildKit, another owner or mode makes another cache.
    pub fn identity(&self) -> Digest {
        Digest::of(format!("{:o} {:?} {}", self.mode, self.owner, self.id))
    }
}

/// A cache that stays while this value lives.
pub struct OpenCache {
    piece: Piece,
    path: PathBuf,
    directory: OwnedFd,
}

impl OpenCache {
    pub fn files(&self) -> PathBuf {
        self.path.join(LAYER_ROOT)
    }
}

impl Store {
    /// Makes it if it is missing.
    pub(crate) fn open_cache(&self, cache: &Cache) -> Result<OpenCache> {
        let lock = match cache.sharing {
            Sharing::Shared => FlockOperation::LockShared,
            Sharing::Private => FlockOperation::NonBlockingLockExclusive,
            Sharing::Locked => FlockOperation::LockExclusive,
        };
        let mut id = cache.identity();
        loop {
            let piece = Area::Caches.piece(&id);
            let path = self.path_of(&piece);
            match tree::lock_dir(&path, lock) {
                Ok(directory) => return Ok(OpenCache { piece, path, directory }),
                Err(error) if tree::has_errno(&error, &[Errno::NOENT]) => self.make_cache(cache, &path),
                Err(error) if tree::has_errno(&error, &[Errno::WOULDBLOCK]) => {
                    id = Digest::of(id.hex());
                    continue;
                }
                Err(error) => Err(error),
            }
            .cannot(format_args!("open the cache {:?}", cache.id))?;
        }
    }

    fn make_cache(&self, cache: &Cache, path: &Path) -> io::Result<()> {
        tree::ensure_dir(rustix::fs::CWD, self.area(Area::Caches), 0o700)?;
        let draft = Draft::unnamed(self)?;
        fs::create_dir_all(draft.content().join(LAYER_ROOT))?;
        let directory = tree::open_trusted_dir(&draft.content())?;
        Attributes::plain(cache.mode, cache.owner).give_at(directory, LAYER_ROOT, FileType::Directory)?;
        match fs::rename(draft.content(), path) {
            // Another build has made it meanwhile.
            Err(error) if tree::has_errno(&error, &[Errno::NOTEMPTY, Errno::EXIST]) => Ok(()),
            renamed => renamed,
        }
    }

    /// Notes the room that it takes, and that it was used. One that holds more than a layer may, or that has helped to
    /// fill the disk, is removed.
    pub(crate) fn close_cache(&self, cache: OpenCache, limits: Limits, is_disk_full: bool) -> Result<()> {
        let mut bytes = 3 * DISK_BLOCK_BYTES;
        let measured = tree::open_dir(&cache.directory, LAYER_ROOT)
            .and_then(|files| tree::walk(&files, &mut |meta| bytes += meta.allocated));
        measured.cannot("measure a cache")?;
        if is_disk_full || limits.check_layer(bytes).is_err() {
            drop(cache.directory);
            if self.take_out_cache(&cache.piece, &self.lock()?)? {
                return self.clear_work();
            }
        }
        let record = |draft: Draft| {
            let json = serde_json::to_vec(&LayerRecord { bytes, borrowed: Vec::new() })?;
            layout::write_synced(&draft.content(), &json)?;
            tree::if_present(fs::rename(draft.content(), cache.path.join(LAYER_RECORD))).map(drop)
        };
        Draft::unnamed(self).and_then(record).cannot("record a cache")
    }

    /// Moves a cache under `work/` unless it is in use, and says whether it did.
    pub(super) fn take_out_cache(&self, cache: &Piece, lock: &layout::Lock) -> Result<bool> {
        match tree::claim_unused(&self.path_of(cache)).cannot("see whether a cache is in use")? {
            Some(_claim) => self.take_out(cache, lock).map(|()| true),
            None => Ok(false),
        }
    }
}
