//! Readers that decompress, hash, and run ahead of whoever reads them.

use std::io::{self, BufReader, Cursor, Read};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Scope;

use isoexec_protocol::{Failure, Kind, Result};
use isoexec_tree::{CHUNK_BYTES, Compression, Gunzip};

/// A frame that asks for a window over 32 MiB is refused. Only `--long` and the `--ultra` levels make one.
const MAX_ZSTD_WINDOW_LOG: u32 = 25;
/// How many chunks may wait between two threads.
const CHUNKS_AHEAD: usize = 8;

/// The `Failure` that `error` wraps, or else one of `kind` that says which `step` failed.
pub fn failure_in(error: &io::Error, kind: Kind, step: impl std::fmt::Display) -> Failure {
    let wrapped = error.get_ref().and_then(|inner| inner.downcast_ref::<Failure>());
    wrapped.cloned().unwrap_or_else(|| kind.because(format!("cannot {step}: {error}")))
}

/// The first bytes of `stream`, which are enough to tell its compression.
pub fn read_start(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    stream.take(Compression::START_BYTES as u64).read_to_end(&mut start)?;
    Ok(start)
}

/// The tar in `stream`.
pub fn decompressed<'a>(
    stream: impl Read + Send + 'a,
    compression: Compression,
) -> Result<Box<dyn Read + Send + 'a>> {
    let stream = BufReader::with_capacity(CHUNK_BYTES, stream);
    match compression {
        Compression::None => Ok(Box::new(stream)),
        Compression::Gzip => Ok(Box::new(Gunzip::new(stream))),
        Compression::Zstd => {
            let failed = |error| failure_in(&error, Kind::Internal, "set up zstd");
            let mut decoder = zstd::Decoder::with_buffer(stream).map_err(failed)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG).map_err(failed)?;
            Ok(Box::new(decoder))
        }
        Compression::Other(name) => Err(Kind::Invalid
            .because(format!("the archive is {name} data; it must be a tar, plain or with gzip or zstd"))),
    }
}

/// Shows `watch` all that is read from `inner`. If that fails, so does the read.
pub fn watched(inner: impl Read, watch: impl FnMut(&[u8]) -> Result<()>) -> impl Read {
    struct Watched<R, W>(R, W);

    impl<R: Read, W: FnMut(&[u8]) -> Result<()>> Read for Watched<R, W> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let read = self.0.read(buffer)?;
            self.1(&buffer[..read]).map_err(io::Error::other)?;
            Ok(read)
        }
    }

    Watched(inner, watch)
}

/// What another thread has read. That thread ends when this is dropped.
pub struct ReadAhead {
    filled: Receiver<io::Result<Vec<u8>>>,
    emptied: Sender<Vec<u8>>,
    chunk: Cursor<Vec<u8>>,
}

impl ReadAhead {
    pub fn new<'scope>(scope: &'scope Scope<'scope, '_>, mut inner: impl Read + Send + 'scope) -> Self {
        let (send_filled, filled) = mpsc::sync_channel(CHUNKS_AHEAD);
        let (emptied, receive_emptied) = mpsc::channel::<Vec<u8>>();
        scope.spawn(move || {
            loop {
                let mut chunk = receive_emptied.try_recv().unwrap_or_default();
                chunk.resize(CHUNK_BYTES, 0);
                let (length, ending) = fill(&mut inner, &mut chunk);
                chunk.truncate(length);
                if send_filled.send(Ok(chunk)).is_err() {
                    return;
                }
                if let Some(ending) = ending {
                    // If the reader has gone, the error no longer matters.
                    let _ = ending.map_err(|error| send_filled.send(Err(error)));
                    return;
                }
            }
        });
        Self { filled, emptied, chunk: Cursor::default() }
    }
}

/// How much of `buffer` was filled, and how the stream ended if it did.
fn fill(stream: &mut impl Read, buffer: &mut [u8]) -> (usize, Option<io::Result<()>>) {
    let mut length = 0;
    while length < buffer.len() {
        match stream.read(&mut buffer[length..]) {
            Ok(0) => return (length, Some(Ok(()))),
            Ok(read) => length += read,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return (length, Some(Err(error))),
        }
    }
    (length, None)
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let Ok(next) = self.filled.recv() else { return Ok(0) };
            let used = std::mem::replace(&mut self.chunk, Cursor::new(next?));
            // After the last chunk, no one takes buffers back.
            let _ = self.emptied.send(used.into_inner());
        }
        self.chunk.read(buffer)
    }
}
