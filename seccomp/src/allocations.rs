//! Holding each `fallocate` until someone outside has judged it, since that call can take a whole disk at once.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use crate::abi::Machine;
use crate::program::{self, Choice, Verdict, Word};

/// A call that waits for its answer.
#[derive(Debug, Clone, Copy)]
pub struct Allocation {
    id: u64,
    /// The calling thread, in the PID namespace of whoever received this.
    pub thread: u32,
    /// The descriptor of the file, in that thread.
    pub descriptor: u32,
    /// Where in the file it starts.
    pub offset: u64,
    /// The most that it adds to the file.
    pub bytes: u64,
}

/// From now on, each `fallocate` of the calling thread and its descendants waits for an answer on the descriptor that
/// this returns. Needs `CAP_SYS_ADMIN`, and fails where a runtime already listens to these processes.
pub fn hold() -> io::Result<OwnedFd> {
    let abis = Machine::THIS.fallocate().map(|(architecture, number)| {
        let call = Choice::of(Word::NUMBER, [(number..=number, Verdict::Ask)], Verdict::Allow);
        (architecture..=architecture, call)
    });
    let bytes = program::compile(&Choice::of(Word::ARCHITECTURE, abis, Verdict::Allow));
    let program = crate::describe(&bytes)?;
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: `program` describes `bytes`, which the kernel copies and does not write.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    match i32::try_from(listener) {
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(listener @ 1..) => Ok(unsafe { OwnedFd::from_raw_fd(listener) }),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Allocation {
    /// Takes the next call. It blocks unless `listener` is readable, and fails if the caller has given up since.
    pub fn receive(listener: impl AsFd) -> io::Result<Self> {
        // SAFETY: the structure is plain numbers, and the kernel wants it zeroed.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: `call` is the structure that this request fills in.
        if unsafe { libc::ioctl(listener.as_fd().as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) }
            < 0
        {
            return Err(io::Error::last_os_error());
        }
        let word = |index: usize| call.data.args[index] & u64::from(u32::MAX);
        let [(wide, _), _] = Machine::THIS.fallocate();
        // A 32-bit program passes the offset and the length in halves.
        let (offset, length) = match call.data.arch == wide {
            true => (call.data.args[2], call.data.args[3]),
            false => (word(3) << 32 | word(2), word(5) << 32 | word(4)),
        };
        let freeing =
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE;
        let bytes = if word(1) & u64::from(freeing.cast_unsigned()) == 0 { length } else { 0 };
        Ok(Self {
            id: call.id,
            thread: call.pid,
            descriptor: word(0).try_into().unwrap_or(u32::MAX),
            offset,
            bytes,
        })
    }

    /// Lets the call go on if it `fits`, and otherwise fails it with `ENOSPC`.
    pub fn answer(self, listener: impl AsFd, fits: bool) -> io::Result<()> {
        /// `SECCOMP_USER_NOTIF_FLAG_CONTINUE`, in the type of its field.
        const GO_ON: u32 = 1;
        let (error, flags) = if fits { (0, GO_ON) } else { (-libc::ENOSPC, 0) };
        let answer = libc::seccomp_notif_resp { id: self.id, val: 0, error, flags };
        // SAFETY: `answer` is the structure that this request reads.
        match unsafe {
            libc::ioctl(listener.as_fd().as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
