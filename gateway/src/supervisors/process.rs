//! A supervisor's process, held by a pidfd so that its number can never come to mean another.

use std::io;
use std::os::fd::AsFd;

use isoexec_protocol::{Watched, is_pending};
use rustix::event::PollFlags;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::Interest;

pub struct Process {
    pub pid: u32,
    pidfd: Watched,
}

impl Process {
    fn open(pid: Pid) -> io::Result<Self> {
        let pidfd = Watched::new(process::pidfd_open(pid, PidfdFlags::empty())?, Interest::READABLE)?;
        Ok(Self { pid: pid.as_raw_nonzero().get().unsigned_abs(), pidfd })
    }

    /// One that cannot be watched is ended.
    pub fn of_child(pid: Pid) -> io::Result<Self> {
        Self::open(pid).or_else(|error| {
            process::kill_process(pid, Signal::KILL)?;
            process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED)?;
            Err(error)
        })
    }

    /// The process that listens at the other end of `socket`, even if it has not accepted.
    pub fn behind(socket: impl AsFd) -> io::Result<Self> {
        let peer = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials)?;
        Self::open(
            Pid::from_raw(peer.pid()).ok_or_else(|| io::Error::other("it is in another PID namespace"))?,
        )
    }

    pub fn kill(&self) {
        // This fails only if the process has ended already.
        let _ = process::pidfd_send_signal(self.pidfd.get_ref(), Signal::KILL);
    }

    pub async fn ended(&self) {
        let _ = self.pidfd.readable().await;
    }

    pub fn has_ended(&self) -> bool {
        is_pending(self.pidfd.get_ref(), PollFlags::IN)
    }

    /// Reaps a child that has ended, and says how unless it ended well. Of another's child nothing is known.
    pub fn reap(&self) -> Option<String> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let status = process::waitid(WaitId::PidFd(self.pidfd.get_ref().as_fd()), options).ok().flatten()?;
        match (status.terminating_signal(), status.exit_status()) {
            (Some(signal), _) => Some(format!("was killed by signal {signal}")),
            (None, Some(0)) => None,
            (None, code) => Some(format!("exited with {}", code.unwrap_or(1))),
        }
    }
}
