//! The bodies of requests and replies, for code that blocks as it reads and writes.

use std::io::{self, BufWriter, Read, Write};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use isoexec_protocol::{Call, Context, Failure, Result};
use isoexec_tree::{CHUNK_BYTES, WALK_STACK_BYTES};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::supervisors::Link;

/// What `produce` writes, and last its failure if it fails. It works on a thread, as fast as this is taken.
pub fn produced(
    produce: impl FnOnce(&mut BufWriter<Outgoing>) -> Result<()> + Send + 'static,
) -> Result<impl Stream<Item = Result<Bytes>>> {
    let (sender, mut chunks) = mpsc::channel(4);
    let work = move || {
        let mut sink = BufWriter::with_capacity(CHUNK_BYTES, Outgoing(sender.clone()));
        if let Err(failure) = produce(&mut sink).and_then(|()| sink.flush().cannot("send the rest")) {
            // If no one takes it, the taker has failed for a reason of its own.
            sender.blocking_send(Err(failure)).ok();
        }
    };
    // A read cannot be cancelled, so no one waits for the thread: a run may end before its input does.
    std::thread::Builder::new().stack_size(WALK_STACK_BYTES).spawn(work).cannot("start a thread")?;
    Ok(stream::poll_fn(move |task| chunks.poll_recv(task)))
}

/// Makes `call` with what `produce` writes from `source` as its body. If that fails, the body does not end.
pub async fn send_all(
    mut link: Link,
    call: Call<()>,
    source: &str,
    produce: impl FnOnce(&mut BufWriter<Outgoing>) -> io::Result<()> + Send + 'static,
) -> Result<()> {
    link.send(&call).await?;
    let step = format!("read {source}");
    let mut chunks = produced(move |sink| produce(sink).cannot(step))?;
    while let Some(chunk) = chunks.try_next().await? {
        link.send_data(&chunk).await?;
    }
    link.end_data().await
}

pub struct Outgoing(mpsc::Sender<Result<Bytes>>);

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        // An empty one would end a request's body.
        if !chunk.is_empty() {
            self.0.blocking_send(Ok(Bytes::copy_from_slice(chunk))).map_err(|_| io::ErrorKind::BrokenPipe)?;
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
