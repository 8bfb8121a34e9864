//! Byte streams on a connection, for the threads that serve files and artifacts.

use std::io::{self, Read, Write};
use std::time::Duration;

use bytes::{Buf, Bytes};
use isoexec_protocol::{Channel, ChannelError, Reply, Result};

/// How long a client may neither send nor read. Until then it holds the session's lock.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const CHUNK_BYTES: usize = 256 << 10;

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
pub struct Outflow<'a>(&'a Channel);

impl<'a> Outflow<'a> {
    pub fn buffered(client: &'a Channel) -> io::BufWriter<Self> {
        io::BufWriter::with_capacity(CHUNK_BYTES, Self(client))
    }
}

impl Write for Outflow<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(4 * CHUNK_BYTES)];
        self.0.send_data(bytes).map(|()| bytes.len()).map_err(broken)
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
