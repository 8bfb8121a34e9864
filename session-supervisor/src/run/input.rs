//! A run's standard input, on its way from the `stdin` route to the run's pipe.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::OFlags;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};
use tokio::net::unix::pipe::Sender;
use tokio::sync::Mutex;

use super::Launcher;
use super::tap::open_writer;

/// How much may be written ahead of the run's pipe, and so to a run that is still queued.
const BUFFER_BYTES: usize = 64 << 10;
/// What ends the input of a terminal.
const CTRL_D: u8 = 4;
/// How long a process may wait to open a [`Fifo`] whose input has ended.
const LONGEST_KNOCK_INTERVAL: Duration = Duration::from_millis(50);

/// A bounded buffer, which exists from the run's admission until its input is closed or it ends.
#[derive(Default)]
pub struct Input {
    /// `None` unless the input is open. Whoever writes holds the lock, so that requests do not mix.
    pub writer: Mutex<Option<DuplexStream>>,
    reader: Cell<Option<DuplexStream>>,
}

impl Input {
    pub fn open() -> Self {
        let (writer, reader) = duplex(BUFFER_BYTES);
        Self { writer: Mutex::new(Some(writer)), reader: Cell::new(Some(reader)) }
    }

    /// Writes `first` to `pipe`, then what the route brings, and ends the input.
    pub async fn feed(&self, first: &[u8], mut pipe: Sender, is_terminal: bool) {
        let mut rest = self.reader.take().map(|rest| BufReader::with_capacity(BUFFER_BYTES, rest));
        let copy = async {
            pipe.write_all(first).await?;
            let mut last = first.last().copied();
            while let Some(rest) = &mut rest
                && let bytes @ [.., end] = rest.fill_buf().await?
            {
                pipe.write_all(bytes).await?;
                let length = bytes.len();
                last = Some(*end);
                rest.consume(length);
            }
            match last {
                _ if !is_terminal => Ok(()),
                None | Some(b'\r' | b'\n') => pipe.write_all(&[CTRL_D]).await,
                // The first only hands over the unfinished line.
                Some(_) => pipe.write_all(&[CTRL_D; 2]).await,
            }
        };
        // A run need not read its input.
        let _ = copy.await;
    }

    /// Fails all writes from now on. The buffer goes now, or with the write that is under way.
    pub fn end(&self) {
        self.reader.take();
        if let Ok(mut writer) = self.writer.try_lock() {
            writer.take();
        }
    }
}

/// Open input for the main shell, which can be handed a path but no descriptor.
pub struct Fifo {
    /// Without a reader of our own, what is written before the shell opens the FIFO would be lost.
    keeper: OwnedFd,
    pipe: Sender,
}

impl Fifo {
    pub fn make(launcher: &Launcher, name: &str) -> io::Result<Self> {
        let keeper = launcher.open_fifo(name, OFlags::RDONLY)?;
        Ok(Self { pipe: Sender::from_owned_fd(open_writer(&keeper)?)?, keeper })
    }

    /// Like [`Input::feed`], but goes on for as long as the run does.
    pub async fn feed(self, input: &Input, first: &[u8]) {
        input.feed(first, self.pipe, false).await;
        // Unlike a pipe, a FIFO with no writer blocks whoever opens it, as `cat /dev/stdin` does. The kernel gives no
        // notice of that, so a writer comes and goes now and then.
        let mut interval = Duration::from_millis(1);
        loop {
            tokio::time::sleep(interval).await;
            // If descriptors have run out, the next turn tries again.
            let _ = open_writer(&self.keeper);
            interval = LONGEST_KNOCK_INTERVAL.min(interval * 2);
        }
    }
}

/// Does `feeding`, if there is any, and never resolves: the end of its input is not the end of a run.
pub async fn alongside(feeding: Option<impl Future<Output = ()>>) {
    if let Some(feeding) = feeding {
        feeding.await;
    }
    pending().await
}
