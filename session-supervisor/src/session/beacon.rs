//! How a gateway knows, without asking, that the status which it was last told still holds.
//!
//! A list of thousands of sessions would otherwise wake every supervisor. The sign is the time of the supervisor's socket.

use std::cell::Cell;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use isoexec_protocol::Time;
use rustix::fs::{self, AtFlags, Timespec, Timestamps};

use crate::log::OrLog;
use crate::tree;

pub struct Beacon {
    socket: PathBuf,
    /// The socket's time, if a status has gone out with it and nothing has changed since.
    promised: Cell<Option<Time>>,
}

impl Beacon {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, promised: Cell::new(None) }
    }

    /// The time to send with a status. `None` if the session has no socket.
    pub fn promise(&self) -> Option<Time> {
        if self.promised.get().is_none() {
            self.promised.set(Some(Time::now()).filter(|&now| self.stamp(now).is_ok()));
        }
        self.promised.get()
    }

    /// Comes with each change to the status. Only the first after a promise costs anything.
    pub fn withdraw(&self) {
        if let Some(promised) = self.promised.take() {
            let stamped = self.stamp(promised.after(Duration::from_nanos(1)));
            tree::if_present(stamped).or_log("mark the session's status as changed");
        }
    }

    fn stamp(&self, time: Time) -> io::Result<()> {
        let time = Timespec::try_from(time.since(Time(0))).map_err(io::Error::other)?;
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(fs::utimensat(fs::CWD, &self.socket, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}
