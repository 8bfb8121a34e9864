//! What lies where in the store.
//!
//! ```text
//! version                 the number of this format
//! names/HASH              a name, its origin and its image's digest; HASH is that of the name
//! images/DIGEST/          holders lock it, and its time of modification is that of its last use
//!     image.json          a `Record`
//!     manifest, config    as they came
//!     pins/SESSION        a link to a session's record
//! layers/ID/              ID is a hash of its diff id and of the ID beneath
//!     root/               in overlayfs's form
//!     layer.json          a `LayerRecord`
//!     from-BLOB-DIFF      an empty file for each blob that was seen to hold this layer
//!     packed/             of a layer that was saved here, its blob and that blob's digests, once it has been exported
//! blobs/DIGEST            a layer as it came
//! steps/KEY               a link to the image that a step of a build has left
//! caches/HASH/            what steps mount as a cache; users lock it, and its time of modification is that of its last use
//!     root/, layer.json   its files, and their size
//! work/                   drafts, leases, and what is being removed
//! ```
//!
//! A layer that was saved here has a random ID and no entry in `blobs/`. Its record may name layers of sessions, which
//! lie beneath its `root/`, and it then need not have one.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Kind, Result, Time};
use isoexec_tree as tree;
use isoexec_tree::space::Amount;
use rustix::fs::{FlockOperation, flock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::room::Disk;
use super::{Image, Store};
use crate::Digest;
use crate::layer::DISK_BLOCK_BYTES;
use crate::oci::Config;

const VERSION: &str = "1";
pub const RECORD: &str = "image.json";
pub const MANIFEST: &str = "manifest";
pub const CONFIG: &str = "config";
pub const PINS: &str = "pins";
pub const LAYER_ROOT: &str = "root";
pub const LAYER_RECORD: &str = "layer.json";
pub const PACKED: &str = "packed";
pub const PACKED_BLOB: &str = "blob";
pub const PACKED_RECORD: &str = "blob.json";

/// A directory of the store whose entries are named by digests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Area {
    Names,
    Images,
    Layers,
    Blobs,
    /// These two are made by the first build that needs them.
    Steps,
    Caches,
}

impl Area {
    /// Those that every store has. Each refers only to those after it.
    pub const ALL: [Self; 4] = [Self::Names, Self::Images, Self::Layers, Self::Blobs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Names => "names",
            Self::Images => "images",
            Self::Layers => "layers",
            Self::Blobs => "blobs",
            Self::Steps => "steps",
            Self::Caches => "caches",
        }
    }

    pub fn piece(self, id: &Digest) -> Piece {
        Piece { area: self, id: id.clone() }
    }
}

/// One entry of an area.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Piece {
    pub area: Area,
    pub id: Digest,
}

/// An image, and what it is made of.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub image: Image,
    pub config_digest: Digest,
    /// Oldest first.
    pub layer_ids: Vec<Digest>,
    pub blobs: Vec<Digest>,
    /// Those of its layers that were saved here.
    #[serde(default)]
    pub saved: Vec<Digest>,
}

impl Record {
    /// Of an image that has nothing yet.
    pub fn blank() -> Self {
        let nothing = Digest::of("");
        let image = Image {
            digest: nothing.clone(),
            size_bytes: 0,
            layers: Vec::new(),
            config: Config::default(),
            added_at: Time::now(),
            is_made_here: false,
        };
        Self { image, config_digest: nothing, layer_ids: Vec::new(), blobs: Vec::new(), saved: Vec::new() }
    }

    /// Makes the image's `directory`.
    pub fn write(&self, directory: &Path, (manifest, config): (&[u8], &[u8]), disk: &Disk) -> Result<()> {
        disk.take(Amount { bytes: (manifest.len() + 2 * config.len()) as u64, inodes: 5 })?;
        let write = || {
            fs::create_dir_all(directory.join(PINS))?;
            fs::write(directory.join(MANIFEST), manifest)?;
            fs::write(directory.join(CONFIG), config)?;
            write_json(&directory.join(RECORD), self)
        };
        write().cannot("write the image's record")
    }

    pub fn pieces(&self) -> Vec<Piece> {
        pieces_of(&self.image.digest, &self.layer_ids, &self.blobs)
    }
}

/// All that an image needs.
pub fn pieces_of(image: &Digest, layer_ids: &[Digest], blobs: &[Digest]) -> Vec<Piece> {
    let layers = layer_ids.iter().map(|id| Area::Layers.piece(id));
    let blobs = blobs.iter().map(|digest| Area::Blobs.piece(digest));
    layers.chain(blobs).chain([Area::Images.piece(image)]).collect()
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LayerRecord {
    /// The room that it takes.
    pub bytes: u64,
    /// The layers of sessions that are a part of it, oldest first.
    #[serde(default)]
    pub borrowed: Vec<String>,
}

/// The store's lock, until it is dropped.
pub struct Lock(#[expect(dead_code, reason = "closing it unlocks")] std::os::fd::OwnedFd);

impl Store {
    pub(super) fn area(&self, area: Area) -> PathBuf {
        self.path.join(area.name())
    }

    pub(super) fn path_of(&self, piece: &Piece) -> PathBuf {
        self.area(piece.area).join(piece.id.hex())
    }

    pub(super) fn work(&self) -> PathBuf {
        self.path.join("work")
    }

    /// Whether it was ever written. Fails if that was in a format which this release does not know.
    pub fn exists(&self) -> Result<bool> {
        let version = tree::if_present(fs::read_to_string(self.path.join("version")));
        match version.cannot(format_args!("read the image store {:?}", self.path))?.as_deref().map(str::trim)
        {
            None => Ok(false),
            Some(VERSION) => Ok(true),
            Some(other) => Err(Kind::Unsupported.because(format!(
                "the image store {:?} has format {other:.20?}, and this release reads format {VERSION}",
                self.path
            ))),
        }
    }

    /// Makes it, unless it exists.
    pub(super) fn create(&self) -> Result<()> {
        if self.exists()? {
            return Ok(());
        }
        let create = || {
            // Layers hold setuid programs, which no other user of this machine may reach.
            for directory in Area::ALL.map(|area| self.area(area)).into_iter().chain([self.work()]) {
                DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            }
            let draft = Draft::unnamed(self)?;
            write_synced(&draft.content(), format!("{VERSION}\n").as_bytes())?;
            fs::rename(draft.content(), self.path.join("version"))?;
            File::open(&self.path)?.sync_all()
        };
        create().cannot(format_args!("create the image store {:?}", self.path))
    }

    pub(super) fn lock(&self) -> Result<Lock> {
        let directory = tree::open_trusted_dir(&self.path).cannot("open the image store")?;
        rustix::io::retry_on_intr(|| flock(&directory, FlockOperation::LockExclusive))
            .cannot("lock the image store")?;
        Ok(Lock(directory))
    }

    /// What is in `area`, in no order.
    pub(super) fn pieces_in(&self, area: Area) -> Result<Vec<Piece>> {
        let entries = match tree::open_trusted_dir(&self.area(area)).and_then(tree::entries) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !Area::ALL.contains(&area) => {
                Ok(Vec::new())
            }
            entries => entries,
        };
        let entries = entries.cannot(format_args!("list the image store's {}", area.name()))?;
        let ids = entries.iter().filter_map(|(name, _)| format!("sha256:{}", name.to_str()?).parse().ok());
        Ok(ids.map(|id| Piece { area, id }).collect())
    }

    /// `None` if the image is not here.
    pub(super) fn record(&self, image: &Digest) -> Result<Option<Record>> {
        read_json(&self.path_of(&Area::Images.piece(image)).join(RECORD))
    }

    /// The room that `piece` takes.
    pub(super) fn bytes_of(&self, piece: &Piece) -> Result<u64> {
        let path = self.path_of(piece);
        let of_file = |path: &Path| {
            let file = tree::if_present(fs::metadata(path)).cannot(format_args!("measure {path:?}"))?;
            Ok(file.map_or(0, |file| file.len().next_multiple_of(DISK_BLOCK_BYTES)))
        };
        match piece.area {
            Area::Names | Area::Blobs => of_file(&path),
            Area::Steps => Ok(0),
            Area::Images => {
                let files = [RECORD, MANIFEST, CONFIG].iter().map(|name| of_file(&path.join(name)));
                // Its two directories and its name take a block each.
                Ok(files.sum::<Result<u64>>()? + 3 * DISK_BLOCK_BYTES)
            }
            Area::Layers | Area::Caches => {
                let unpacked =
                    read_json(&path.join(LAYER_RECORD))?.map_or(0, |layer: LayerRecord| layer.bytes);
                Ok(unpacked + of_file(&path.join(PACKED).join(PACKED_BLOB))?)
            }
        }
    }

    /// The room that it takes on disk, with what is shared counted once.
    pub fn size_bytes(&self) -> Result<u64> {
        if !self.exists()? {
            return Ok(0);
        }
        let of_area =
            |area| self.pieces_in(area)?.iter().map(|piece| self.bytes_of(piece)).sum::<Result<u64>>();
        [Area::Images, Area::Layers, Area::Blobs, Area::Caches].into_iter().map(of_area).sum()
    }

    /// Waits until the disk has what was added to `area` or taken from it.
    pub(super) fn sync(&self, area: Area) -> Result<()> {
        File::open(self.area(area)).and_then(|directory| directory.sync_all()).cannot("sync the image store")
    }
}

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let json = tree::if_present(fs::read(path)).cannot(format_args!("read {path:?}"))?;
    json.map(|json| serde_json::from_slice(&json).cannot(format_args!("read {path:?}"))).transpose()
}

pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    fs::write(path, serde_json::to_vec(value)?)
}

pub fn write_synced(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(content)?;
    file.sync_all()
}
