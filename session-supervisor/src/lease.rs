//! File leases, by which the kernel tells whether anyone else has a file open.
//!
//! Only a file's owner may take one. It lasts until the file is closed.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The libc crate lacks it for some targets.
const F_SETSIG: libc::c_int = 10;

/// Fails with `WouldBlock` if some process has `file` open or mapped for writing.
pub fn for_reading(file: &File) -> io::Result<()> {
    take(file, libc::F_RDLCK)
}

/// Fails with `WouldBlock` if `file` is open anywhere else. Whoever opens it afterwards is held back.
pub fn for_writing(file: &File) -> io::Result<()> {
    take(file, libc::F_WRLCK)
}

fn take(file: &File, kind: libc::c_int) -> io::Result<()> {
    // The holder is told of each opener by a signal. SIGURG is ignored, where the default one would be fatal.
    for (command, argument) in [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, kind)] {
        // SAFETY: both commands take a number and touch no memory, and the descriptor is open.
        if unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}
