//! Watching the bytes of a tar on their way to the library that parses them.

use std::cell::{Cell, RefCell};
use std::io::{self, Read};

use isoexec_protocol::{Failure, Kind};

use super::{BLOCK_BYTES, MAX_HEADER_BYTES, refusal};

#[derive(Default)]
pub struct Meter {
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

impl Meter {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn watch<R: Read>(&self, inner: R) -> Metered<'_, R> {
        Metered { inner, meter: self }
    }

    /// All the headers of the member that the library has just found.
    pub fn take_headers(&self) -> Vec<u8> {
        self.headers.take()
    }

    /// Notes that the next `bytes` are a member's content.
    pub fn expect_content(&self, bytes: u64) {
        self.content_end.set(self.total.get().saturating_add(bytes));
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

    /// The meaning of an error from the library.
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

pub struct Metered<'a, R> {
    inner: R,
    meter: &'a Meter,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let counted =
            self.inner.read(buffer).and_then(|read| self.meter.count(&buffer[..read]).map(|()| read));
        match &counted {
            Ok(0) if !buffer.is_empty() => self.meter.has_ended.set(true),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                self.meter.failure.replace(Some(self.meter.explain(error)));
            }
            _ => {}
        }
        counted
    }
}
