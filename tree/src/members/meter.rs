//! The stream of a tar, shared between the library, which reads its headers, and whoever reads a member's content.
//!
//! Content does not go through the library, which would turn the holes of a sparse file into zeros, however many.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Seek, SeekFrom};

use isoexec_protocol::{Failure, Kind};

use super::{BLOCK_BYTES, MAX_HEADER_BYTES, refusal};

pub struct Meter<'a> {
    stream: RefCell<&'a mut dyn Read>,
    limit: u64,
    total: Cell<u64>,
    /// Where the content of the latest member ends.
    content_end: Cell<u64>,
    /// What has come since that content and its padding.
    headers: RefCell<Vec<u8>>,
    has_ended: Cell<bool>,
    /// Why a read failed. Whoever copies a member's content cannot tell that from a failed write.
    failure: RefCell<Option<Failure>>,
}

impl<'a> Meter<'a> {
    pub fn new(stream: &'a mut dyn Read, limit: u64) -> Self {
        Self {
            stream: RefCell::new(stream),
            limit,
            total: Cell::new(0),
            content_end: Cell::new(0),
            headers: RefCell::default(),
            has_ended: Cell::new(false),
            failure: RefCell::default(),
        }
    }

    pub fn for_library(&self) -> HeaderReader<'_, 'a> {
        HeaderReader { meter: self, position: 0 }
    }

    /// The headers of the member that the library has just found: those before its own, which is at `position`, and
    /// those after.
    pub fn take_headers(&self, position: u64) -> Option<(Vec<u8>, Vec<u8>)> {
        let mut before = self.headers.take();
        let own = usize::try_from(position.checked_sub(self.headers_start())?).ok()?;
        let after = before.get(own + BLOCK_BYTES..)?.to_vec();
        before.truncate(own);
        Some((before, after))
    }

    /// The next `bytes`, which are a member's content.
    pub fn content(&self, bytes: u64) -> io::Take<&Self> {
        self.content_end.set(self.total.get().saturating_add(bytes));
        self.take(bytes)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.get()
    }

    /// Whether the stream ended after the whole of one member and before any of the next.
    pub fn has_ended_between_members(&self) -> bool {
        self.has_ended() && (self.content_end.get()..=self.headers_start()).contains(&self.total.get())
    }

    /// What went wrong with the stream, if anything did.
    pub fn failure(&self) -> Option<Failure> {
        self.failure.borrow().clone()
    }

    /// The meaning of an error from the stream or the library.
    pub fn explain(&self, error: &io::Error) -> Failure {
        self.failure().unwrap_or_else(|| match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(failure) => Failure::clone(failure),
            None if error.kind() == io::ErrorKind::UnexpectedEof || self.has_ended() => {
                refusal("is truncated")
            }
            None => {
                refusal(format_args!("is damaged: {:.200}", error.to_string().escape_debug().to_string()))
            }
        })
    }

    fn headers_start(&self) -> u64 {
        self.content_end.get().checked_next_multiple_of(BLOCK_BYTES as u64).unwrap_or(u64::MAX)
    }

    fn count(&self, bytes: &[u8]) -> io::Result<()> {
        let total = self.total.get() + bytes.len() as u64;
        self.total.set(total);
        if total > self.limit {
            let why = format!("the archive unpacks past the {} bytes that the size limit leaves", self.limit);
            return Err(io::Error::other(Kind::TooLarge.because(why)));
        }
        let header_bytes = total.saturating_sub(self.headers_start());
        if header_bytes > MAX_HEADER_BYTES {
            return Err(io::Error::other("a member's headers are too long"));
        }
        let first = bytes.len().saturating_sub(header_bytes.try_into().unwrap_or(usize::MAX));
        self.headers.borrow_mut().extend_from_slice(&bytes[first..]);
        Ok(())
    }
}

impl Read for &Meter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.stream.borrow_mut().read(buffer);
        let counted = read.and_then(|read| self.count(&buffer[..read]).map(|()| read));
        match &counted {
            Ok(0) if !buffer.is_empty() => self.has_ended.set(true),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                self.failure.replace(Some(self.explain(error)));
            }
            _ => {}
        }
        counted
    }
}

/// The library's side of the stream. It seeks over each member's content, of which some or all has been read by then.
pub struct HeaderReader<'m, 'a> {
    meter: &'m Meter<'a>,
    /// Where the library takes itself to be.
    position: u64,
}

impl Read for HeaderReader<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.meter.read(buffer).inspect(|&read| self.position += read as u64)
    }
}

impl Seek for HeaderReader<'_, '_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(ahead) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.position = self.position.saturating_add_signed(ahead);
        let unread = self.position.checked_sub(self.meter.total.get());
        let unread = unread.ok_or_else(|| io::Error::other("a member has two sizes"))?;
        if unread > 0 && io::copy(&mut self.meter.take(unread), &mut io::sink())? < unread {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(self.position)
    }
}
