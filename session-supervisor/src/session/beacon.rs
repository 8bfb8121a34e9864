//! How a gateway knows, without asking, that the status which it was last told still holds.
//!
//! A list of thousands of sessions would otherwise wake every supervisor. The sign is the time of the supervisor's socket.

use std::cell::Cell;
use std::path::PathBuf;

use isoexec_protocol::Time;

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
            self.promised.set(Some(Time::now()).filter(|&now| tree::stamp(&self.socket, now).is_ok()));
        }
        self.promised.get()
    }

    /// Comes with each change to the status. Only the first after a promise costs anything.
    pub fn withdraw(&self) {
        if self.promised.take().is_some() {
            tree::if_present(tree::stamp(&self.socket, Time(0)))
                .or_log("mark the session's status as changed");
        }
    }
}
