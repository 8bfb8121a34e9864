//! Passing this process's standard input on to a run.

use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;

use isoexec_protocol::{Context, Kind, Result, Uuid, call, wait_for};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, retry_on_intr};
use tokio::sync::mpsc;

use crate::api::MAX_TEXT_BYTES;
use crate::service::Sessions;

const CHUNK_BYTES: usize = 256 << 10;

/// Whether standard input is a file or a pipe. A terminal is left alone.
pub fn is_piped() -> bool {
    std::fs::metadata("/proc/self/fd/0").is_ok_and(|input| input.is_file() || input.file_type().is_fifo())
}

/// Sends all of standard input to `run`, as fast as that reads, and closes its input.
pub async fn forward(sessions: &Sessions, session: Uuid, run: Uuid) -> Result<()> {
    let mut link = sessions.link(session).await?;
    link.send(&call::write_input(run, true)).await?;
    // A read cannot be cancelled, so it has a thread that no one waits for: the run may end before the input does.
    let (sender, mut chunks) = mpsc::channel(1);
    let read = move || while sender.blocking_send(read_chunk()).is_ok() {};
    std::thread::Builder::new().spawn(read).cannot("start a thread")?;
    while let Some(chunk) = chunks.recv().await {
        match &chunk.cannot("read standard input")?[..] {
            [] => break,
            bytes => link.send_data(bytes).await?,
        }
    }
    link.end_data().await
}

/// Empty at the end of the input.
fn read_chunk() -> io::Result<Vec<u8>> {
    let stdin = rustix::stdio::stdin();
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    loop {
        match retry_on_intr(|| rustix::io::read(stdin, spare_capacity(&mut chunk))) {
            Ok(_) => return Ok(chunk),
            // Whoever shares the pipe may have made it non-blocking.
            Err(Errno::AGAIN) => wait_for(stdin, PollFlags::IN, None)?,
            Err(errno) => return Err(errno.into()),
        };
    }
}

/// All of standard input, for a supervisor that cannot take it as a stream.
pub fn read_whole() -> Result<Vec<u8>> {
    let mut input = Vec::new();
    match io::stdin().take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut input).cannot("read standard input")? {
        0..=MAX_TEXT_BYTES => Ok(input),
        _ => Err(Kind::outdated("how to take over 8 MiB of standard input")),
    }
}
