//! Adding an image.
//!
//! Some threads bring its blobs in, the calling one unpacks each as soon as it is verified, and one more syncs and
//! publishes what is finished. None waits for another add while it has a draft that is not finished, so adds that need
//! the same pieces cannot deadlock.

mod blobs;
mod layers;

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use isoexec_protocol::{Failure, Kind, Result, Time};

use self::blobs::Queue;
use super::blueprint::{self, Blueprint};
use super::draft::{self, Draft, Finished};
use super::layout::{self, Area, Record};
use super::room::Disk;
use super::{Blobs, Held, Image, Limits, Origin, Progress, Store};
use crate::oci::Descriptor;
use crate::{Digest, Name, stream};

/// How many blobs of one image are fetched at once.
const FETCHERS: usize = 3;

/// Where an image's blobs are.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Remote(&'a dyn Blobs),
    /// In verified files under `work/`, which may be moved.
    Spooled(&'a HashMap<Digest, PathBuf>),
}

impl Source<'_> {
    fn read_config(self, config: &Descriptor) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        let read = match self {
            Self::Remote(blobs) => blobs.open(config)?.take(config.size + 1).read_to_end(&mut json),
            Self::Spooled(files) => {
                fs::File::open(&files[&config.digest]).and_then(|mut it| it.read_to_end(&mut json))
            }
        };
        read.map_err(|error| {
            stream::failure_in(&error, Kind::Unavailable, "read the image's configuration")
        })?;
        Ok(json)
    }
}

impl Store {
    /// Adds the image that `manifest` describes, asking `blobs` only for what the store lacks, and names it.
    pub fn add(
        &self,
        (name, origin): (&Name, Origin),
        manifest: &[u8],
        blobs: &dyn Blobs,
        limits: Limits,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Held> {
        self.add_from((name, origin), manifest, Source::Remote(blobs), limits, progress)
    }

    pub(super) fn add_from(
        &self,
        (name, origin): (&Name, Origin),
        manifest: &[u8],
        source: Source<'_>,
        limits: Limits,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Held> {
        let digest = Digest::of(manifest);
        if let Some(held) = self.try_hold(&digest)? {
            return self.give_name(&held, name, origin, Limits::default()).map(|_| held);
        }
        let parsed = blueprint::read_manifest(manifest)?;
        let config = source.read_config(&parsed.config)?;
        let blueprint = Blueprint::new(parsed, &config)?;
        self.create()?;
        let add = Add {
            store: self,
            digest,
            manifest,
            config: &config,
            blueprint: &blueprint,
            source,
            limits,
            progress,
            disk: Disk::of(self)?,
            image_bytes: AtomicU64::new(0),
            failure: OnceLock::new(),
        };
        add.run(name, origin).inspect_err(|_| {
            // The first error is the one to tell, and a later collect does what this one could not.
            let _ = self.collect();
        })
    }
}

struct Add<'a> {
    store: &'a Store,
    digest: Digest,
    manifest: &'a [u8],
    config: &'a [u8],
    blueprint: &'a Blueprint,
    source: Source<'a>,
    limits: Limits,
    progress: &'a (dyn Fn(Progress) + Sync),
    disk: Disk,
    /// The room that the image is known to take so far, with what it shares.
    image_bytes: AtomicU64,
    /// The first of any thread. It stops the others.
    failure: OnceLock<Failure>,
}

impl Add<'_> {
    fn run(&self, name: &Name, origin: Origin) -> Result<Held> {
        let blobs = self.blueprint.blobs();
        blobs.iter().try_for_each(|blob| self.count(blob.size))?;
        let digests: Vec<_> = blobs.iter().map(|blob| blob.digest.clone()).collect();
        let _lease =
            self.store.lease(&layout::pieces_of(&self.digest, &self.blueprint.layer_ids(), &digests))?;

        let queue = Queue::new(blobs);
        let mut proofs = Vec::new();
        thread::scope(|scope| {
            let (publish, finished) = mpsc::sync_channel(draft::MAX_BATCH);
            scope.spawn(move || {
                while let batch @ [_, ..] = &draft::next_batch(&finished)[..] {
                    self.attempt(|| draft::publish(self.store, &self.disk.directory, batch, &[]));
                }
            });
            for _ in 0..FETCHERS.min(digests.len()) {
                let publish = publish.clone();
                let queue = &queue;
                scope.spawn(move || self.fetch_all(queue, &publish));
            }
            self.attempt(|| {
                let size_bytes = self.unpack_all(&queue, &publish, &mut proofs)?;
                self.write_record(size_bytes, digests, &publish)
            });
        });
        self.go_on()?;

        let mut held = self.store.hold(&self.digest)?;
        held.evicted = self.store.give_name(&held, name, origin, self.limits)?;
        for proof in proofs {
            // Without it, the next image with this blob only has it read again.
            let _ = fs::File::create(proof);
        }
        Ok(held)
    }

    /// Does `work` unless the add has failed, and fails the add if it fails.
    fn attempt(&self, work: impl FnOnce() -> Result<()>) {
        if let Err(failure) = self.go_on().and_then(|()| work()) {
            self.failure.get_or_init(|| failure);
        }
    }

    fn go_on(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Counts `bytes` towards the room that the image takes.
    fn count(&self, bytes: u64) -> Result<()> {
        self.limits.check_image(self.image_bytes.fetch_add(bytes, Ordering::Relaxed).saturating_add(bytes))
    }

    fn write_record(
        &self,
        size_bytes: u64,
        blobs: Vec<Digest>,
        publish: &SyncSender<Finished>,
    ) -> Result<()> {
        let piece = Area::Images.piece(&self.digest);
        let Some(draft) = Draft::of(self.store, &piece, || self.go_on())? else { return Ok(()) };
        let image = Image {
            digest: self.digest.clone(),
            size_bytes,
            layers: self.blueprint.layers.iter().map(|layer| layer.diff_id.clone()).collect(),
            config: self.blueprint.config.clone(),
            added_at: Time::now(),
            is_made_here: false,
        };
        let config_digest = self.blueprint.config_digest.clone();
        let layer_ids = self.blueprint.layer_ids();
        let record = Record { image, config_digest, layer_ids, blobs, saved: Vec::new() };
        record.write(&draft.content(), (self.manifest, self.config), &self.disk)?;
        hand_over(publish, (draft, piece))
    }

    /// Reports that work on `blob` begins, and gives a function that reports each further amount.
    fn report(&self, blob: &Descriptor) -> impl FnMut(u64) + Send {
        const STEP_BYTES: u64 = 1 << 20;
        let report = |done_bytes| {
            (self.progress)(Progress { digest: blob.digest.clone(), done_bytes, total_bytes: blob.size });
        };
        report(0);
        let mut done = 0;
        move |bytes| {
            let before = done;
            done = blob.size.min(before + bytes);
            if done > before && (done == blob.size || done / STEP_BYTES > before / STEP_BYTES) {
                report(done);
            }
        }
    }
}

fn hand_over(publish: &SyncSender<Finished>, finished: Finished) -> Result<()> {
    publish.send(finished).map_err(|_| Kind::Internal.because("the thread that publishes layers has ended"))
}
