//! Bringing an image's blobs into the store.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::SyncSender;

use isoexec_protocol::{Context, Kind, Result};
use isoexec_tree::CHUNK_BYTES;

use super::{Add, Source, hand_over};
use crate::oci::Descriptor;
use crate::store::draft::{Draft, Finished};
use crate::store::layout::Area;
use crate::store::writer::BlobWriter;
use crate::store::{Blobs, blueprint};
use crate::stream;

/// The blobs to fetch, in order.
pub struct Queue<'a> {
    /// Each with a mark that is set when it is here, or the add has failed.
    blobs: Vec<(&'a Descriptor, OnceLock<()>)>,
    next: AtomicUsize,
}

impl<'a> Queue<'a> {
    pub fn new(blobs: Vec<&'a Descriptor>) -> Self {
        Self {
            blobs: blobs.into_iter().map(|blob| (blob, OnceLock::new())).collect(),
            next: AtomicUsize::new(0),
        }
    }

    pub fn wait_for(&self, blob: &Descriptor) {
        if let Some((_, settled)) = self.blobs.iter().find(|(queued, _)| queued.digest == blob.digest) {
            settled.wait();
        }
    }
}

impl Add<'_> {
    /// Takes blobs from `queue` until it is empty.
    pub(super) fn fetch_all(&self, queue: &Queue<'_>, publish: &SyncSender<Finished>) {
        while let Some((blob, settled)) = queue.blobs.get(queue.next.fetch_add(1, Ordering::Relaxed)) {
            self.attempt(|| self.fetch(blob, publish));
            settled.get_or_init(|| ());
        }
    }

    fn fetch(&self, blob: &Descriptor, publish: &SyncSender<Finished>) -> Result<()> {
        let piece = Area::Blobs.piece(&blob.digest);
        let Some(draft) = Draft::of(self.store, &piece, || self.go_on())? else {
            let stored = fs::metadata(self.store.path_of(&piece)).cannot("read the image store")?;
            blueprint::check_blob(blob, stored.len(), &blob.digest)?;
            match self.source {
                Source::Remote(_) => self.report(blob)(blob.size),
                // A sync would write the second copy out for nothing.
                Source::Spooled(files) => {
                    fs::remove_file(&files[&blob.digest]).cannot("remove a copy of a blob")?
                }
            }
            return Ok(());
        };
        match self.source {
            Source::Remote(blobs) => self.download(blobs, blob, &draft.content())?,
            Source::Spooled(files) => {
                fs::rename(&files[&blob.digest], draft.content()).cannot("keep a blob")?
            }
        }
        hand_over(publish, (draft, piece))
    }

    fn download(&self, blobs: &dyn Blobs, blob: &Descriptor, to: &Path) -> Result<()> {
        let mut report = self.report(blob);
        let mut writer = BlobWriter::create(to, &self.disk)?;
        let copied = stream::watched(blobs.open(blob)?.take(blob.size + 1), |bytes| {
            self.go_on()?;
            writer.write(bytes)?;
            report(bytes.len() as u64);
            Ok(())
        });
        io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, copied), &mut io::sink()).map_err(|error| {
            stream::failure_in(&error, Kind::Unavailable, format_args!("read blob {}", blob.digest))
        })?;
        let written = writer.finish();
        blueprint::check_blob(blob, written.size, &written.digest)
    }

    /// Waits until `blob` is here.
    pub(super) fn open_blob(&self, queue: &Queue<'_>, blob: &Descriptor) -> Result<File> {
        queue.wait_for(blob);
        self.go_on()?;
        Draft::open_finished(self.store, &Area::Blobs.piece(&blob.digest)).cannot("open its blob")
    }
}
