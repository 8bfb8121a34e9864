//! An image in the form in which it leaves the store, with a blob for each layer.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::thread;

use flate2::write::GzEncoder;
use isoexec_protocol::{Context, Kind, Result};
use isoexec_tree::layer::{LayerWriter, Source, Treatment};
use isoexec_tree::stack::Stack;
use isoexec_tree::{CHUNK_BYTES, Compression};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::draft::Draft;
use super::layout::{self, Area, PACKED, PACKED_BLOB, PACKED_RECORD};
use super::room::Disk;
use super::writer::BlobWriter;
use super::{Held, derive};
use crate::oci::{self, Descriptor, Manifest};
use crate::{Digest, stream};

/// Higher levels take twice the time to save a few bytes in a hundred. It is gzip since every tool reads that.
const GZIP_LEVEL: u32 = 2;

/// An image whose manifest names only blobs that can be opened.
pub struct Packed<'a> {
    image: &'a Held,
    /// In OCI's form or Docker's.
    pub manifest: Vec<u8>,
    /// Holds a configuration that is not the stored one.
    _scratch: Option<Draft>,
    /// The blobs that were made here.
    made: HashMap<Digest, PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct PackedLayer {
    blob: Descriptor,
    diff_id: Digest,
}

impl Packed<'_> {
    /// A blob that the manifest names.
    pub fn open_blob(&self, digest: &Digest) -> Result<File> {
        match self.made.get(digest) {
            Some(path) => File::open(path).cannot(format_args!("open blob {digest}")),
            None => self.image.open_blob(digest),
        }
    }
}

impl Held {
    /// An image that came whole is as it came. One that was made here gets its missing blobs, once for all the images
    /// that share them, and so a new digest.
    pub fn pack(&self) -> Result<Packed<'_>> {
        let mut packed =
            Packed { image: self, manifest: self.manifest()?, _scratch: None, made: HashMap::new() };
        if !self.image().is_made_here {
            return Ok(packed);
        }
        let mut manifest: Manifest = oci::parse("the manifest", &packed.manifest)?;
        let mut diff_ids = self.image().layers.clone();
        for (layer, diff_id) in manifest.layers.iter_mut().zip(&mut diff_ids) {
            if self.record.saved.contains(&layer.digest) {
                let path = self.store.path_of(&Area::Layers.piece(&layer.digest)).join(PACKED);
                PackedLayer { blob: *layer, diff_id: *diff_id } = self.packed_layer(&layer.digest, &path)?;
                packed.made.insert(layer.digest.clone(), path.join(PACKED_BLOB));
            } else {
                // The base's may be Docker's, which an OCI manifest cannot name.
                layer.media_type = oci::layer_type_of(&mut self.open_blob(&layer.digest)?)?.into();
            }
        }
        let config =
            derive::configuration(&self.image().config, &diff_ids, Some(&self.configuration()?), None)?;
        manifest.config = Descriptor::of(oci::CONFIG_TYPE, &config);
        packed.manifest = serde_json::to_vec(&manifest).cannot("write the manifest")?;
        let scratch = Draft::unnamed(&self.store).cannot("write to the image store")?;
        fs::write(scratch.content(), config).cannot("write to the image store")?;
        packed.made.insert(manifest.config.digest, scratch.content());
        Ok(Packed { _scratch: Some(scratch), ..packed })
    }

    /// Packs the layer `id` into the directory `path`, unless that is done or being done.
    fn packed_layer(&self, id: &Digest, path: &Path) -> Result<PackedLayer> {
        let layer = File::open(self.store.path_of(&Area::Layers.piece(id))).cannot("open a layer")?;
        rustix::io::retry_on_intr(|| flock(&layer, FlockOperation::LockExclusive)).cannot("lock a layer")?;
        if let Some(packed) = layout::read_json(&path.join(PACKED_RECORD))? {
            return Ok(packed);
        }
        let draft = Draft::unnamed(&self.store).cannot("write to the image store")?;
        let directory = draft.content();
        fs::create_dir(&directory).cannot("write to the image store")?;
        let packed = self.write_blob(id, &directory.join(PACKED_BLOB))?;
        let publish = || {
            layout::write_synced(&directory.join(PACKED_RECORD), &serde_json::to_vec(&packed)?)?;
            File::open(directory.join(PACKED_BLOB))?.sync_all()?;
            File::open(&directory)?.sync_all()?;
            fs::rename(&directory, path)
        };
        publish().cannot("write to the image store").map(|()| packed)
    }

    /// Reading and hashing the tar has a thread, and compressing has this one.
    fn write_blob(&self, id: &Digest, to: &Path) -> Result<PackedLayer> {
        let open = || {
            let upto = self.record.layer_ids.iter().position(|other| other == id).map_or(0, |at| at + 1);
            let stack = Stack(self.open_first_layers(upto)?.into_iter().rev().collect());
            io::Result::Ok((stack, self.store.open_saved(id)?.len()))
        };
        let (stack, own) = open().cannot("open the image's layers")?;
        let disk = Disk::of(&self.store)?;
        let (tar, sink) = io::pipe().cannot("make a pipe")?;
        let read = move || {
            let hashed = Hashed { inner: sink, hasher: Sha256::new() };
            let mut members = LayerWriter::new(BufWriter::with_capacity(CHUNK_BYTES, hashed));
            members
                .add(Path::new(""), Source { stack: &stack, own: Some(own), treat: &|_| Treatment::Keep })?;
            io::Result::Ok(Digest::from(members.finish()?.into_inner().map_err(|it| it.into_error())?.hasher))
        };
        let packed = thread::scope(|scope| {
            // Dropping this ends the other thread, so it must not outlive a failure here.
            let mut tar = io::BufReader::with_capacity(CHUNK_BYTES, tar);
            let reading = thread::Builder::new()
                .stack_size(isoexec_tree::WALK_STACK_BYTES)
                .spawn_scoped(scope, read)?;
            let blob = BlobWriter::create(to, &disk).map_err(io::Error::other)?;
            let mut gzip = GzEncoder::new(
                BufWriter::with_capacity(CHUNK_BYTES, blob),
                flate2::Compression::new(GZIP_LEVEL),
            );
            io::copy(&mut tar, &mut gzip)?;
            let diff_id = reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            let blob = gzip.finish()?.into_inner().map_err(|it| it.into_error())?.finish();
            let blob = Descriptor::new(oci::layer_type(Compression::Gzip), blob.digest, blob.size);
            io::Result::Ok(PackedLayer { blob, diff_id })
        });
        packed.map_err(|error| stream::failure_in(&error, Kind::of(&error), "pack a layer"))
    }
}

struct Hashed<W> {
    inner: W,
    hasher: Sha256,
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&written| self.hasher.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
