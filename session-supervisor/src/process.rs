//! How a privileged process begins: owing nothing to whoever started it.

use std::ffi::CStr;
use std::io;

use rustix::fs::{Mode, OFlags};

/// Takes a name for `ps`, leaves the terminal, and drops inherited descriptors and the umask.
/// Must come before anything opens a descriptor.
pub fn start_clean(name: &CStr) {
    let _ = rustix::thread::set_name(name);
    let _ = rustix::process::setsid();
    rustix::process::umask(Mode::empty());
    // SAFETY: nothing in this process owns a descriptor above 2 yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Points standard input, output and error at `/dev/null`.
pub fn silence_stdio() -> io::Result<()> {
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// Undoes what Rust's runtime, `nohup` or a service manager did to signals, which `exec` would pass on.
pub fn reset_signals() -> io::Result<()> {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action is no handler of ours. It fails harmlessly for signals that cannot be changed.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    Ok(nix::sys::signal::SigSet::empty().thread_set_mask()?)
}

/// Keeps the heap in one piece and small, since a thousand supervisors may be idle at once.
pub fn tune_allocator() {
    // SAFETY: changes a setting of the allocator before any other thread exists.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives freed heap pages back to the kernel.
pub fn release_memory() {
    // SAFETY: touches only memory that is free, under the allocator's own lock.
    unsafe { libc::malloc_trim(0) };
}
