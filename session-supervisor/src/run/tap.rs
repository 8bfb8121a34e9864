//! The reading end of a run's output.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use isoexec_protocol::Watched;
use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::fcntl_setpipe_size;
use tokio::io::Interest;
use tokio::time::timeout;

use crate::log::OrLog;
use crate::tree;

/// Pipes count against their owner's quota by capacity, and over it the kernel gives uid 0 tiny ones. With a
/// thousand sessions, a pipe must be small unless it is busy.
pub const IDLE_PIPE_BYTES: usize = 4 << 10;
const BUSY_PIPE_BYTES: usize = 512 << 10;
/// For a filter such as `tee` to pass on the end of a run's output. What comes later is a server's output.
const LINGER_TIMEOUT: Duration = Duration::from_millis(250);
/// How often to ask whether such a filter is still at work, of which the kernel gives no notice.
const LINGER_INTERVAL: Duration = Duration::from_millis(2);

/// A pipe or a terminal that a run writes to.
pub struct Tap {
    reader: Watched,
    /// Our own writing end. Without one, the event loop would take the first pause between writers for the end.
    keeper: Option<OwnedFd>,
    is_widened: bool,
    is_terminal: bool,
}

impl Tap {
    /// `reader` must not block.
    pub fn new(reader: OwnedFd) -> io::Result<Self> {
        fcntl_setpipe_size(&reader, IDLE_PIPE_BYTES)?;
        let keeper = Some(open_writer(&reader)?);
        Ok(Self {
            reader: Watched::new(reader, Interest::READABLE)?,
            keeper,
            is_widened: false,
            is_terminal: false,
        })
    }

    /// `master` must not block.
    pub fn on_terminal(master: OwnedFd, slave: OwnedFd) -> io::Result<Self> {
        let reader = Watched::new(master, Interest::READABLE)?;
        Ok(Self { reader, keeper: Some(slave), is_widened: false, is_terminal: true })
    }

    /// Resolves when there is something to take.
    pub async fn ready(&self) {
        while let Ok(mut ready) = self.reader.readable().await {
            if self.pending() > 0 {
                return;
            }
            ready.clear_ready();
        }
    }

    fn pending(&self) -> usize {
        rustix::io::ioctl_fionread(self.reader.get_ref()).map_or(0, |bytes| bytes.try_into().unwrap_or(0))
    }

    /// Appends what is in the pipe now.
    pub fn take(&mut self, buffer: &mut Vec<u8>) {
        let pending = self.pending();
        if pending > IDLE_PIPE_BYTES / 2 && !self.is_widened && !self.is_terminal {
            self.is_widened = true;
            // Over the quota for pipes, a narrow one is only slower.
            let _ = fcntl_setpipe_size(self.reader.get_ref(), BUSY_PIPE_BYTES);
        }
        if pending > 0 {
            buffer.reserve(pending);
            rustix::io::read(self.reader.get_ref(), spare_capacity(buffer)).or_log("read a run's output");
        }
    }

    /// Appends the end of a run's output. While `is_coming` holds, that includes what the run's leftover processes
    /// write, within bounds. Returns the tap for another run if it can serve again.
    pub async fn finish(mut self, buffer: &mut Vec<u8>, is_coming: impl Fn() -> bool) -> Option<Self> {
        self.take(buffer);
        self.keeper = None;
        let most = buffer.len() + 2 * BUSY_PIPE_BYTES;
        loop {
            buffer.reserve(if self.is_terminal { IDLE_PIPE_BYTES } else { 1 });
            match rustix::io::read(self.reader.get_ref(), spare_capacity(buffer)) {
                Ok(0) if !self.is_terminal => return self.renewed(),
                // A terminal holds more than it admits to, and gives it a page at a time.
                Ok(1..) if self.is_terminal && buffer.len() < most => {}
                _ => break,
            }
        }
        let deadline = Instant::now() + LINGER_TIMEOUT;
        while buffer.len() < most && Instant::now() < deadline && is_coming() {
            if timeout(LINGER_INTERVAL, self.read_more(buffer)).await == Ok(false) {
                return None;
            }
        }
        self.take(buffer);
        self.discard_rest();
        None
    }

    fn renewed(mut self) -> Option<Self> {
        if std::mem::take(&mut self.is_widened) {
            fcntl_setpipe_size(self.reader.get_ref(), IDLE_PIPE_BYTES).or_log("narrow a pipe");
        }
        self.keeper = Some(open_writer(self.reader.get_ref()).ok()?);
        Some(self)
    }

    /// Lets a server that outlives its run write on, without blocking and without SIGPIPE.
    fn discard_rest(self) {
        tokio::task::spawn_local(async move {
            while self.read_more(&mut Vec::new()).await {
                tokio::task::yield_now().await;
            }
        });
    }

    /// Waits for more and appends it; false when the last writer has gone.
    async fn read_more(&self, buffer: &mut Vec<u8>) -> bool {
        loop {
            buffer.reserve(self.pending().max(1));
            match rustix::io::read(self.reader.get_ref(), spare_capacity(buffer)) {
                Err(Errno::AGAIN) => match self.reader.readable().await {
                    Ok(mut ready) => ready.clear_ready(),
                    Err(_) => return false,
                },
                read => return read.is_ok_and(|bytes| bytes > 0),
            }
        }
    }
}

/// Opens a writing end of the pipe that `reader` is open on.
pub fn open_writer(reader: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(tree::path_of(reader), OFlags::WRONLY | OFlags::CLOEXEC, rustix::fs::Mode::empty())?)
}
