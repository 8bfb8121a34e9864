//! Passing this process's standard input on to a run.

use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;

use isoexec_protocol::{Call, Context, Kind, Result, Uuid, call, wait_for};
use isoexec_tree::CHUNK_BYTES;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, retry_on_intr};

use super::bodies::send_all;
use crate::api::MAX_TEXT_BYTES;
use crate::service::Sessions;
use crate::supervisors::Link;

/// Whether standard input is a file or a pipe.
pub fn is_piped() -> bool {
    std::fs::metadata("/proc/self/fd/0").is_ok_and(|input| input.is_file() || input.file_type().is_fifo())
}

/// Sends all of standard input to `run`, as fast as that reads, and closes its input.
pub async fn forward(sessions: &Sessions, session: Uuid, run: Uuid) -> Result<()> {
    send(sessions.link(session).await?, call::write_input(run, true)).await
}

/// Makes `call` with standard input as its body, of which nothing is held back.
pub async fn send(link: Link, call: Call<()>) -> Result<()> {
    send_all(link, call, "standard input", |sink| {
        loop {
            match &read_chunk()?[..] {
                [] => return Ok(()),
                bytes => sink.write_all(bytes).and_then(|()| sink.flush())?,
            }
        }
    })
    .await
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
