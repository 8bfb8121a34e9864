//! How a privileged process begins: owing nothing to whoever started it.

use std::ffi::CStr;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};

/// Takes a name for `ps`, leaves the terminal, and drops the inherited descriptors, directory and umask.
/// Must come before anything opens a descriptor.
pub fn start_clean(name: &CStr) {
    let _ = rustix::thread::set_name(name);
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir("/");
    rustix::process::umask(Mode::empty());
    // SAFETY: no code that will still run in this process owns a descriptor above 2.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Blanks the environment and arguments that a copy of a process still shows, and puts `title` in their place.
pub fn retitle(title: &[u8]) -> io::Result<()> {
    /// The places of `arg_start` and `env_end` in `stat`, counted from after the name.
    const BOUNDS: [usize; 2] = [45, 48];
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let fields = || stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let [Some(start), Some(end)] = BOUNDS.map(|place| fields().nth(place)?.parse::<usize>().ok()) else {
        return Err(io::ErrorKind::InvalidData.into());
    };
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
        let _ = std::fs::write(&last_words, panic.to_string());
        std::process::abort();
    }));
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

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    #[test]
    fn a_panic_aborts_and_leaves_its_message() {
        // The test runs itself again, to have a process to lose.
        if let Some(path) = std::env::var_os("ISOEXEC_LAST_WORDS") {
            super::abort_on_panic(path.into());
            return drop(std::thread::spawn(|| panic!("out of cheese")).join());
        }
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("last-words");
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.arg("a_panic_aborts").env("ISOEXEC_LAST_WORDS", &path).current_dir(scratch.path());
        assert_eq!(again.output().unwrap().status.signal(), Some(libc::SIGABRT));
        assert!(std::fs::read_to_string(path).unwrap().ends_with("out of cheese"));
    }
}
