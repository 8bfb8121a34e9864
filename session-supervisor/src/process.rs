//! How a privileged process begins: owing nothing to whoever started it.

use std::ffi::CStr;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};

/// Takes a name for `ps`, leaves the terminal, and drops the inherited descriptors, directory and umask.
///
/// # Safety
/// No code that will still run in this process may own or use a descriptor above 2.
pub unsafe fn start_clean(name: &CStr) -> io::Result<()> {
    rustix::thread::set_name(name)?;
    match rustix::process::setsid() {
        // The process leads a group already, as when a shell has started it by hand.
        Ok(_) | Err(rustix::io::Errno::PERM) => {}
        Err(errno) => return Err(errno.into()),
    }
    rustix::process::chdir("/")?;
    rustix::process::umask(Mode::empty());
    // SAFETY: the caller vouches that nothing owns these descriptors.
    match unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A number in this process's `stat`, by its place in proc(5).
fn own_stat<const N: usize>(places: [usize; N]) -> io::Result<[usize; N]> {
    /// The place of the first field after the name, which may hold anything.
    const AFTER_NAME: usize = 3;
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
    let mut numbers = [0; N];
    for (number, place) in numbers.iter_mut().zip(places) {
        let field = fields.get(place - AFTER_NAME).and_then(|field| field.parse().ok());
        *number = field.ok_or(io::ErrorKind::InvalidData)?;
    }
    Ok(numbers)
}

pub fn has_one_thread() -> io::Result<bool> {
    const NUM_THREADS: usize = 20;
    Ok(own_stat([NUM_THREADS])? == [1])
}

/// Blanks the environment and arguments that a copy of a process still shows, and puts `title` in their place.
///
/// # Safety
/// It overwrites the strings behind `std::env`, so nothing may read the arguments or the environment meanwhile or
/// afterwards.
pub unsafe fn retitle(title: &[u8]) -> io::Result<()> {
    const ARG_START: usize = 48;
    const ENV_END: usize = 51;
    let [start, end] = own_stat([ARG_START, ENV_END])?;
    let mut strings = title.to_vec();
    strings.resize(end.saturating_sub(start), 0);
    std::fs::File::options().write(true).open("/proc/self/mem")?.write_all_at(&strings, start as u64)
}

/// Points standard input, output and error at `/dev/null`.
pub fn silence_stdio() -> io::Result<()> {
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// Undoes what Rust's runtime, `nohup` or a service manager did to signals, which `exec` would pass on.
pub fn reset_signals() {
    // The kernel's `sigaction`, all zeros, is the default. libc's call would refuse the signals that libc uses.
    let default = [0_u64; 4];
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the kernel only reads `default`. It fails harmlessly for signals that cannot be changed.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0, size_of::<u64>()) };
    }
}

/// Makes a panic on any thread end the process, with its message left in the file `last_words`.
pub fn abort_on_panic(last_words: PathBuf) {
    std::panic::set_hook(Box::new(move |panic| {
        // With no room for the message, the gateway still sees the abort.
        let _ = std::fs::write(&last_words, panic.to_string());
        std::process::abort();
    }));
}

/// Keeps the heap in one piece and small, since a thousand supervisors may be idle at once.
pub fn tune_allocator() {
    // SAFETY: the allocator changes this setting under its own lock.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives freed heap pages back to the kernel.
pub fn release_memory() {
    // SAFETY: touches only memory that is free, under the allocator's own lock.
    unsafe { libc::malloc_trim(0) };
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    #[test]
    fn a_panic_aborts_and_leaves_its_message() {
        // The test runs itself again, to have a process to lose.
        if let Some(path) = std::env::var_os("ISOEXEC_LAST_WORDS") {
            super::abort_on_panic(path.into());
            std::thread::spawn(|| panic!("out of cheese")).join().unwrap();
        }
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("last-words");
        let _turn = crate::testing::hold_off_children();
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.arg("a_panic_aborts").env("ISOEXEC_LAST_WORDS", &path).current_dir(scratch.path());
        assert_eq!(again.output().unwrap().status.signal(), Some(libc::SIGABRT));
        assert!(std::fs::read_to_string(path).unwrap().ends_with("out of cheese"));
    }
}
