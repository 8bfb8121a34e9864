//! Byte streams on a connection, for the threads that serve files and artifacts.

use std::io::{self, Read, Write};
use std::time::Duration;

use bytes::{Buf, Bytes};
use isoexec_protocol::{Channel, ChannelError, Reply, Result};

use crate::tree::CHUNK_BYTES;

/// How long a client may neither send nor read. Until then it holds its share of the session.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);

fn broken(error: ChannelError) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, error)
}

/// A stream from the client. It fails, and does not end, if the connection closes first.
pub struct Inflow<'a> {
    client: &'a mut Channel,
    chunk: Bytes,
    has_ended: bool,
}

impl<'a> Inflow<'a> {
    pub fn new(client: &'a mut Channel) -> Self {
        Self { client, chunk: Bytes::new(), has_ended: false }
    }

    /// The next piece, or `None` at the end.
    pub fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        if self.chunk.is_empty() && !self.has_ended {
            self.chunk = self.client.receive_data().map_err(broken)?;
            self.has_ended = self.chunk.is_empty();
        }
        Ok(Some(std::mem::take(&mut self.chunk)).filter(|chunk| !chunk.is_empty()))
    }
}

impl Read for Inflow<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.chunk = self.next_chunk()?.unwrap_or_default();
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

/// A stream to the client, one frame a write.
pub struct Outflow<'a> {
    client: &'a Channel,
    /// Each buffer and encoder above tries to flush as it is dropped, and must not wait for the client again.
    has_failed: bool,
}

impl<'a> Outflow<'a> {
    pub fn buffered(client: &'a Channel) -> io::BufWriter<Self> {
        io::BufWriter::with_capacity(CHUNK_BYTES, Self { client, has_failed: false })
    }
}

impl Write for Outflow<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(4 * CHUNK_BYTES)];
        let sent = if self.has_failed { Err(ChannelError::Closed) } else { self.client.send_data(bytes) };
        self.has_failed = sent.is_err();
        sent.map(|()| bytes.len()).map_err(broken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends a list of any length in frames of modest size.
pub struct Batches<'a, T> {
    client: &'a Channel,
    reply: fn(Vec<T>) -> Reply,
    batch: Vec<T>,
}

impl<'a, T> Batches<'a, T> {
    pub fn new(client: &'a Channel, reply: fn(Vec<T>) -> Reply) -> Self {
        Self { client, reply, batch: Vec::new() }
    }

    pub fn push(&mut self, item: T) -> Result<()> {
        self.batch.push(item);
        if self.batch.len() == 512 {
            self.client.send(&(self.reply)(std::mem::take(&mut self.batch)))?;
        }
        Ok(())
    }

    /// Sends the rest, and returns the reply that ends the list.
    pub fn finish(self) -> Result<Reply> {
        self.client.send(&(self.reply)(self.batch))?;
        Ok(Reply::Done)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_stream_that_has_stalled_is_not_waited_for_again() {
        let (ours, _unread) = UnixStream::pair().unwrap();
        let mut client = Channel::new(ours);
        client.stall_timeout = Some(Duration::ZERO);
        let mut outflow = Outflow { client: &client, has_failed: false };
        let mut errors = std::iter::repeat_with(|| outflow.write(&[0; 4096])).filter_map(Result::err);
        assert_eq!(errors.next().unwrap().to_string(), ChannelError::TimedOut.to_string());
        assert_eq!(errors.next().unwrap().to_string(), ChannelError::Closed.to_string());
    }
}
