//! The two FIFOs on which a shell answers, in records of one letter, a text and a NUL.
//!
//! `reports` carries `S` and a status, `W` before a dump and `D` after it. The dump itself goes through `dump`, which
//! the event loop does not watch: bash writes a line at a time, and waking for each would double the cost of a run.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use isoexec_protocol::Watched;
use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use rustix::pipe::fcntl_setpipe_size;
use tokio::io::Interest;

use super::dump::Dump;
use super::launcher::Launcher;
use super::tap::IDLE_PIPE_BYTES;
use crate::init::messages::Exit;

/// Of a longer record only the letter is kept.
const MAX_RECORD_BYTES: usize = 64 << 20;
/// Room for an ordinary dump, and the room that a shell gets once it has nearly filled that.
pub const DUMP_PIPE_BYTES: usize = 16 << 10;
const WIDE_DUMP_PIPE_BYTES: usize = 256 << 10;
/// How often to make room for a dump that is still being written.
const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

pub enum Report {
    /// A run, or something of ours, ended with this code.
    Status(u8),
    Dumped(Box<Dump>),
    Exited(Exit),
}

pub struct Reports {
    fifo: Watched,
    records: Records,
    dump_fifo: OwnedFd,
    dumps: DumpReader,
    is_widened: bool,
    /// How many dumps have been announced and have not ended.
    announced: usize,
    is_time_to_drain: bool,
    /// The last dump that was read to its end.
    dump: Option<Box<Dump>>,
}

impl Reports {
    pub fn open(launcher: &Launcher) -> io::Result<Self> {
        Ok(Self {
            fifo: Watched::new(open_fifo(launcher, "reports", IDLE_PIPE_BYTES)?, Interest::READABLE)?,
            records: Records::default(),
            dump_fifo: open_fifo(launcher, "dump", DUMP_PIPE_BYTES)?,
            dumps: DumpReader::default(),
            is_widened: false,
            announced: 0,
            is_time_to_drain: false,
            dump: None,
        })
    }

    /// Resolves when there may be more to read.
    pub async fn ready(&mut self) {
        tokio::select! {
            Ok(mut ready) = self.fifo.readable() => ready.clear_ready(),
            () = tokio::time::sleep(DRAIN_INTERVAL), if self.announced > 0 => self.is_time_to_drain = true,
            else => std::future::pending().await,
        }
    }

    /// Says whether anything had come.
    pub fn read_more(&mut self) -> bool {
        self.is_time_to_drain = self.is_time_to_drain && self.read_dump();
        self.records.read(self.fifo.get_ref()) > 0 || self.is_time_to_drain
    }

    fn read_dump(&mut self) -> bool {
        let bytes = self.dumps.read(&self.dump_fifo);
        if bytes > DUMP_PIPE_BYTES - IDLE_PIPE_BYTES && !self.is_widened {
            self.is_widened = true;
            // Over the quota for pipes, a narrow one is only slower.
            let _ = fcntl_setpipe_size(&self.dump_fifo, WIDE_DUMP_PIPE_BYTES);
        }
        while let Some(dump) = self.dumps.take() {
            self.dump = Some(dump);
        }
        bytes > 0
    }

    /// The next report among what has been read.
    pub fn take(&mut self) -> Option<Report> {
        while let Some((record, _)) = self.records.take() {
            match &record[..] {
                [b'S', code @ ..] => {
                    let code = str::from_utf8(code).ok().and_then(|code| code.parse().ok());
                    return Some(Report::Status(code.unwrap_or(1)));
                }
                [b'W'] => self.announced += 1,
                [b'D'] => {
                    self.announced = self.announced.saturating_sub(1);
                    self.read_dump();
                    if let Some(dump) = self.dump.take() {
                        return Some(Report::Dumped(dump));
                    }
                }
                _ => {}
            }
        }
        None
    }
}

/// Open for both reading and writing, the FIFO never shows an end.
pub fn open_fifo(launcher: &Launcher, name: &str, bytes: usize) -> io::Result<OwnedFd> {
    let fifo = launcher.open_fifo(name, OFlags::RDWR)?;
    fcntl_setpipe_size(&fifo, bytes)?;
    Ok(fifo)
}

/// Puts dumps together from their records.
#[derive(Default)]
pub struct DumpReader {
    records: Records,
    draft: Box<Dump>,
}

impl DumpReader {
    /// Reads what is in `fifo` now, and says how much that was.
    pub fn read(&mut self, fifo: impl AsFd) -> usize {
        self.records.read(fifo)
    }

    /// The next whole dump among what has been read.
    pub fn take(&mut self) -> Option<Box<Dump>> {
        while let Some((record, is_whole)) = self.records.take() {
            match &record[..] {
                [b'B'] => *self.draft = Dump::default(),
                [b'E'] => return Some(std::mem::take(&mut self.draft)),
                [kind, text @ ..] => self.draft.add(*kind, is_whole.then_some(text)),
                [] => {}
            }
        }
        None
    }
}

/// What has been read from a FIFO and not yet understood.
#[derive(Default)]
struct Records {
    bytes: Vec<u8>,
    /// How many of them are known to hold no end of a record.
    searched: usize,
    /// Whether the first record has lost its middle.
    is_cut: bool,
}

impl Records {
    fn read(&mut self, fifo: impl AsFd) -> usize {
        let pending = rustix::io::ioctl_fionread(&fifo).map_or(0, |bytes| bytes.try_into().unwrap_or(0));
        if pending == 0 {
            return 0;
        }
        if self.searched > MAX_RECORD_BYTES {
            self.bytes.truncate(1);
            self.searched = 1;
            self.is_cut = true;
        }
        self.bytes.reserve(pending);
        rustix::io::read(fifo, spare_capacity(&mut self.bytes)).unwrap_or(0)
    }

    /// The next record, and whether it is whole.
    fn take(&mut self) -> Option<(Vec<u8>, bool)> {
        let Some(found) = memchr::memchr(0, &self.bytes[self.searched..]) else {
            self.searched = self.bytes.len();
            return None;
        };
        let rest = self.bytes.split_off(std::mem::take(&mut self.searched) + found + 1);
        let mut record = std::mem::replace(&mut self.bytes, rest);
        record.pop();
        Some((record, !std::mem::take(&mut self.is_cut)))
    }
}
