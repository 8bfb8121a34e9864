//! The bodies of requests and replies, for code that blocks as it reads and writes.

use std::io::{self, BufWriter, Read, Write};

use bytes::Bytes;
use isoexec_protocol::{Call, Context, Failure, Result};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::supervisors::Link;

pub const CHUNK_BYTES: usize = 256 << 10;

/// Makes `call` with what `produce` writes from `source` as its body. If that fails, the body does not end.
pub async fn send_all(
    mut link: Link,
    call: Call<()>,
    source: &str,
    produce: impl FnOnce(&mut BufWriter<Outgoing>) -> io::Result<()> + Send + 'static,
) -> Result<()> {
    link.send(&call).await?;
    let (sender, mut chunks) = mpsc::channel(1);
    let work = move || {
        let mut sink = BufWriter::with_capacity(CHUNK_BYTES, Outgoing(sender.clone()));
        let end = produce(&mut sink).and_then(|()| sink.flush());
        // No one may be waiting any more.
        let _ = sender.blocking_send(end.map(|()| Vec::new()));
    };
    // A read cannot be cancelled, so it has a thread that no one waits for: a run may end before its input does.
    std::thread::Builder::new().spawn(work).cannot("start a thread")?;
    loop {
        let chunk = chunks.recv().await.unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
        match &chunk.cannot(format_args!("read {source}"))?[..] {
            [] => return link.end_data().await,
            bytes => link.send_data(bytes).await?,
        }
    }
}

/// An empty chunk is the end.
pub struct Outgoing(mpsc::Sender<io::Result<Vec<u8>>>);

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        if !chunk.is_empty() {
            self.0.blocking_send(Ok(chunk.to_vec())).map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives the data that `link` brings to `consume`, on a thread. That reads an error where the data breaks off.
pub async fn receive_all(
    mut link: Link,
    consume: impl FnOnce(Incoming) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (sender, chunks) = mpsc::channel(1);
    let consumer = spawn_blocking(move || consume(Incoming { chunks, chunk: Some(Default::default()) }));
    let relay = async move {
        loop {
            let chunk = link.data().await?;
            let is_last = chunk.is_none();
            if sender.send(chunk).await.is_err() || is_last {
                return Ok::<_, Failure>(());
            }
        }
    };
    let (relayed, consumed) = tokio::join!(relay, consumer);
    relayed.and(consumed.cannot("copy")?)
}

pub struct Incoming {
    chunks: mpsc::Receiver<Option<Bytes>>,
    /// `None` at the end.
    chunk: Option<Bytes>,
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.as_ref().is_some_and(|chunk| chunk.is_empty()) {
            self.chunk = self.chunks.blocking_recv().ok_or(io::ErrorKind::UnexpectedEof)?;
        }
        let Some(chunk) = &mut self.chunk else { return Ok(0) };
        (&chunk.split_to(chunk.len().min(buffer.len()))[..]).read(buffer)
    }
}
