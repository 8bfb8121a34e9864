//! A blob as one stream of bytes, over however many connections it takes.

use std::io::{self, Read};
use std::time::Instant;

use isoexec_protocol::{Kind, Result};
use ureq::http::Method;

use super::reply::Reply;
use super::repository::Repository;
use super::retry::{Fault, retry};
use crate::oci::Descriptor;
use crate::{Blobs, Pace};

/// Each read has its own few attempts, so that a long download outlasts a poor link. This bounds them all together.
const MAX_REQUESTS: u32 = 100;
/// A slow or silent connection is replaced after a minute. The download as a whole has time for several of those.
const PACE_MINUTES: u64 = 10;

impl Blobs for Repository<'_> {
    fn open(&self, blob: &Descriptor) -> Result<Box<dyn Read + Send + '_>> {
        let pace = Pace::over_minutes(PACE_MINUTES);
        Ok(Box::new(Download {
            repository: self,
            blob: blob.clone(),
            offset: 0,
            reply: None,
            requests: 0,
            pace,
        }))
    }
}

struct Download<'a> {
    repository: &'a Repository<'a>,
    blob: Descriptor,
    /// How much has been handed on.
    offset: u64,
    /// Its body goes on from `offset`.
    reply: Option<Reply>,
    requests: u32,
    pace: Pace,
}

impl Download<'_> {
    /// Asks for the rest. It asks the registry each time, since the signed URL of the last redirect may have expired.
    fn resume(&mut self) -> Result<Reply, Fault> {
        let Descriptor { digest, size, .. } = &self.blob;
        let mut request = self.repository.blob_request(Method::GET, digest);
        if self.offset > 0 {
            request = request.header("range", format!("bytes={}-", self.offset));
        }
        let mut reply = self.repository.expect_success(&request)?;
        self.requests += 1;
        if self.requests > MAX_REQUESTS {
            return Err(reply.failure(&format!("broke off {digest} {MAX_REQUESTS} times")).into());
        }
        let (start, whole) = match reply.status() {
            206 => {
                reply.header("content-range").and_then(parse_range).filter(|(start, _)| *start <= self.offset)
            }
            _ => Some((0, reply.header("content-length").and_then(|length| length.parse().ok()))),
        }
        .ok_or_else(|| reply.failure(&format!("sent the wrong part of {digest}")))?;
        if let Some(whole) = whole.filter(|whole| whole != size) {
            return Err(reply
                .failure(&format!("has {whole} bytes for {digest}, whose size is {size}"))
                .into());
        }
        // A server that ignores `Range` sends again what we have.
        match io::copy(&mut (&mut reply).take(self.offset - start), &mut io::sink()) {
            Ok(_) => Ok(reply),
            Err(error) => Err(self.broken(&reply, error)),
        }
    }

    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize, Fault> {
        let mut reply = match self.reply.take() {
            Some(reply) => reply,
            None => self.resume()?,
        };
        match reply.read(buffer) {
            Ok(0) => Err(self.broken(&reply, io::ErrorKind::UnexpectedEof.into())),
            Ok(length) => {
                self.offset += length as u64;
                self.reply = Some(reply);
                Ok(length)
            }
            Err(error) => Err(self.broken(&reply, error)),
        }
    }

    fn broken(&self, reply: &Reply, error: io::Error) -> Fault {
        reply
            .broken(&format!("{} after {} of {} bytes", self.blob.digest, self.offset, self.blob.size), error)
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() || self.offset >= self.blob.size {
            return Ok(0);
        }
        let asked = Instant::now();
        let length = retry(|| self.try_read(buffer)).map_err(io::Error::other)?;
        self.pace.note(length, asked.elapsed()).map_err(|slow| {
            let host = self.repository.host();
            io::Error::other(
                Kind::Registry.because(format!("{host} is too slow with {}: {slow}", self.blob.digest)),
            )
        })?;
        Ok(length)
    }
}

/// The start, and the size of the whole if it is known, from a header such as `bytes 5-9/10`.
fn parse_range(header: &str) -> Option<(u64, Option<u64>)> {
    let (range, whole) = header.strip_prefix("bytes")?.split_once('/')?;
    Some((range.split_once('-')?.0.trim().parse().ok()?, whole.parse().ok()))
}
