//! Requests that read a run's log or its screen, or write to its input.

use std::future::pending;
use std::time::Duration;

use isoexec_protocol::{Context, Kind, LogSpan, Reply, Result};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use crate::client::Client;
use crate::run::{Run, Terminal};
use crate::transfer::STALL_TIMEOUT;
use crate::tree::CHUNK_BYTES;

const MAX_LOG_READ_BYTES: u64 = 16 << 20;

pub fn terminal_of(run: &Run) -> Result<&Terminal> {
    let none =
        || Kind::Invalid.because(format!("run {} has no terminal; start it with tty", run.status().id));
    run.terminal.as_ref().ok_or_else(none)
}

/// Sends the log from `cursor`, once there is any, the run has ended or `wait` has passed.
pub async fn send_log(run: &Run, cursor: u64, wait: Duration, client: &Client) -> Result<Reply> {
    let status = run.status();
    if !status.background {
        return Err(Kind::Invalid.because(format!("run {} has no log; only a background run has", status.id)));
    }
    if !wait.is_zero() {
        let has_news = |run: &Run| run.is_finished() || run.with_spool(|spool| spool.end) > Some(cursor);
        tokio::select! {
            () = run.until(has_news) => {}
            () = sleep(wait) => {}
            () = client.closed() => {}
        }
    }
    let span = run.with_spool(|spool| spool.span(cursor)).unwrap_or(cursor..cursor);
    let channel = client.channel()?;
    let end = span.end.min(span.start.saturating_add(MAX_LOG_READ_BYTES));
    channel.send(&Reply::Log(LogSpan { next_cursor: end, skipped: span.start - cursor })).await?;
    let mut offset = span.start;
    while offset < end {
        let read =
            run.with_spool(|spool| spool.read(offset, (end - offset).min(CHUNK_BYTES as u64))).transpose();
        let Some((_, bytes)) =
            read.cannot("read the log")?.filter(|(from, bytes)| *from == offset && !bytes.is_empty())
        else {
            return Err(Kind::Conflict.because("that part of the log was dropped while it was read"));
        };
        channel.send_data(&bytes).await?;
        offset += bytes.len() as u64;
    }
    Ok(Reply::Done)
}

/// Passes the request's body on to the run, as fast as that reads it.
pub async fn receive_input(run: &Run, close: bool, client: &mut Client) -> Result<Reply> {
    let status = run.status();
    let id = status.id;
    let stalled = || Kind::Conflict.because(format!("run {id} does not read its input"));
    let closed = || {
        let why = if run.is_finished() { "the run has ended" } else { "start it with stdin_open" };
        Kind::Conflict.because(format!("the input of run {id} is not open; {why}"))
    };
    let mut input = timeout(STALL_TIMEOUT, run.input.writer.lock()).await.map_err(|_| stalled())?;
    let writer = input.as_mut().ok_or_else(closed)?;
    // Any other run has a timeout or a caller to end it, and with it this wait.
    let give_up = async || if status.background { sleep(STALL_TIMEOUT).await } else { pending().await };
    let copy = async {
        loop {
            let bytes = client.channel_mut()?.receive_data().await?;
            if bytes.is_empty() {
                return Ok(Reply::Done);
            }
            tokio::select! {
                written = writer.write_all(&bytes) => written.map_err(|_| closed())?,
                () = give_up() => return Err(stalled()),
            }
        }
    };
    let copied = copy.await;
    input.take_if(|_| (close && copied.is_ok()) || run.is_finished());
    copied
}
