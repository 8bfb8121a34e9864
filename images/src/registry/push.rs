//! Pushing: first the blobs that the registry lacks, then the manifest that names them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock, PoisonError};

use isoexec_protocol::{Context, Kind, Result};
use ureq::http::Method;

use super::network::{Content, Request};
use super::repository::{Access, Repository};
use super::retry::{Fault, retry};
use super::{Credentials, Settings};
use crate::oci::{self, Descriptor, Manifest};
use crate::{Digest, Held, Name, Progress, Version};

const PARALLEL_UPLOADS: usize = 4;
const PROGRESS_STEP_BYTES: u64 = 1 << 20;
const BYTES: &str = "application/octet-stream";

pub fn push(
    image: &Held,
    name: &Name,
    configuration: (&Settings, Option<&Credentials>),
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Digest> {
    let image = image.pack()?;
    let bytes = &image.manifest;
    let digest = Digest::of(bytes);
    if matches!(name.version(), Version::Digest(named) if *named != digest) {
        return Err(
            Kind::Invalid.because(format!("the image's own digest is {digest}; push it by that or by a tag"))
        );
    }
    let manifest: Manifest = oci::parse("its manifest", bytes)?;
    let repository = Repository::open(name, Access::Push, configuration)?;
    let blobs: BTreeMap<_, _> =
        manifest.layers.iter().chain([&manifest.config]).map(|blob| (&blob.digest, blob)).collect();
    in_parallel(blobs.into_values(), |blob| {
        let upload = Upload { file: &image.open_blob(&blob.digest)?, blob, progress, offset: 0 };
        retry(|| upload.send_unless_present(&repository))?;
        upload.report(blob.size);
        Ok(())
    })?;
    let media_type = manifest.media_type.as_deref().unwrap_or(oci::MANIFEST_TYPE);
    let request =
        repository.manifest_request(Method::PUT, name.version()).content(media_type, Content::Bytes(bytes));
    let reply = retry(|| repository.expect_success(&request))?;
    match reply.stated_digest().filter(|stored| *stored != digest) {
        Some(stored) => Err(reply.failure(&format!("stored the manifest {digest} as {stored}"))),
        None => Ok(digest),
    }
}

/// Does `work` on each item, and begins on no more once one has failed.
fn in_parallel<T>(
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let items = Mutex::new(items);
    let first_failure = OnceLock::new();
    let next = || {
        items.lock().unwrap_or_else(PoisonError::into_inner).next().filter(|_| first_failure.get().is_none())
    };
    std::thread::scope(|scope| {
        for _ in 0..PARALLEL_UPLOADS {
            scope.spawn(|| {
                if let Err(failure) = std::iter::from_fn(&next).try_for_each(&work) {
                    first_failure.get_or_init(|| failure);
                }
            });
        }
    });
    first_failure.into_inner().map_or(Ok(()), Err)
}

/// One blob on its way. Each attempt reads a copy of this, from the start.
#[derive(Clone, Copy)]
struct Upload<'a> {
    file: &'a File,
    blob: &'a Descriptor,
    progress: &'a (dyn Fn(Progress) + Sync),
    offset: u64,
}

impl Upload<'_> {
    /// Sends the blob in one request, since registries differ over the sizes of chunks.
    fn send_unless_present(self, repository: &Repository) -> Result<(), Fault> {
        // A refusal of HEAD has no body. If it is for more than a missing blob, the next request will say so.
        if repository.send(&repository.blob_request(Method::HEAD, &self.blob.digest))?.is_success() {
            return Ok(());
        }
        let start = repository.request(Method::POST, "blobs/uploads/").content(BYTES, Content::Bytes(&[]));
        let started = repository.expect_success(&start)?;
        let mut url = repository.network.location(&started)?;
        started.discard();
        url.query_pairs_mut().append_pair("digest", &self.blob.digest.to_string());
        let open = move || Box::new(self) as Box<dyn Read>;
        let request = Request::new(Method::PUT, url).content(BYTES, Content::Stream(self.blob.size, &open));
        repository.expect_success(&request)?.discard();
        Ok(())
    }

    fn report(&self, done_bytes: u64) {
        (self.progress)(Progress {
            digest: self.blob.digest.clone(),
            done_bytes,
            total_bytes: self.blob.size,
        });
    }
}

impl Read for Upload<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = usize::try_from(self.blob.size - self.offset).unwrap_or(usize::MAX);
        let length = buffer.len().min(left);
        let read = self.file.read_exact_at(&mut buffer[..length], self.offset);
        read.cannot(format_args!("read {} from the store", self.blob.digest)).map_err(io::Error::other)?;
        let end = self.offset + length as u64;
        if self.offset == 0 || self.offset / PROGRESS_STEP_BYTES != end / PROGRESS_STEP_BYTES {
            self.report(self.offset);
        }
        self.offset = end;
        Ok(length)
    }
}
