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

/// Numbers in this process's `stat`, by their places in proc(5).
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

/// The strings that `ps` shows of a process, by their addresses.
#[derive(Clone, Copy)]
pub struct Title {
    start: usize,
    end: usize,
}

impl Title {
    const ARG_START: usize = 48;

    pub fn arguments() -> io::Result<Self> {
        const ARG_END: usize = 49;
        own_stat([Self::ARG_START, ARG_END]).map(|[start, end]| Self { start, end })
    }

    pub fn arguments_and_environment() -> io::Result<Self> {
        const ENV_END: usize = 51;
        own_stat([Self::ARG_START, ENV_END]).map(|[start, end]| Self { start, end })
    }

    /// Blanks them, in this process or a copy of it, and puts as much of `text` as fits in their place.
    ///
    /// # Safety
    /// It overwrites the strings behind `std::env`, so nothing may read those meanwhile or afterwards.
    pub unsafe fn set(self, text: &[u8]) -> io::Result<()> {
        let mut strings = text.to_vec();
        strings.resize(self.end.saturating_sub(self.start), 0);
        std::fs::File::options().write(true).open("/proc/self/mem")?.write_all_at(&strings, self.start as u64)
    }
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

/// Has the calling thread, and those that it starts, give way at once to one that wakes up. Its share of the CPUs stays
/// the same, as it would not with a higher `nice`. Linux heeds this since 6.12.
pub fn give_way() {
    /// Several times the usual slice, since the kernel lets a thread with a shorter one cut in.
    const SLICE_NANOSECONDS: u64 = 20_000_000;
    /// `SCHED_FLAG_KEEP_POLICY`.
    const KEEP_POLICY: u64 = 0x08;
    let Ok(sched_nice) = rustix::process::getpriority_process(Some(rustix::thread::gettid())) else { return };
    // SAFETY: the structure is plain numbers, for which zero is a value.
    let blank: libc::sched_attr = unsafe { std::mem::zeroed() };
    let wish =
        libc::sched_attr { sched_flags: KEEP_POLICY, sched_nice, sched_runtime: SLICE_NANOSECONDS, ..blank };
    // SAFETY: the kernel only reads `wish`. If it refuses, neighbours wait a little longer.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wish, 0) };
}

/// Grows the table of descriptors while that is cheap. Once there are threads, the kernel waits some 15 ms to do it.
pub fn make_room_for_descriptors() {
    const HIGHEST: i32 = 255;
    // Under a lower limit the table has no need to grow so far.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stdin(), HIGHEST);
}

/// Keeps the heap in one piece and small, since a thousand supervisors may be idle at once.
pub fn tune_allocator() {
    // SAFETY: the allocator changes this setting under its own lock.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives back to the kernel the heap's free pages, and those of the main thread's stack that deeper calls have left.
#[inline(never)]
pub fn release_memory() {
    /// More than any call of ours takes, and far less than the kernel keeps free beneath that stack.
    const DEPTH_BYTES: usize = 512 << 10;
    // SAFETY: touches only memory that is free, under the allocator's own lock.
    unsafe { libc::malloc_trim(0) };
    if rustix::thread::gettid() == rustix::process::getpid() {
        let page = rustix::param::page_size();
        // A whole page is left for the rest of this frame and for the call below.
        let end = (std::hint::black_box(&raw const page).addr() / page - 1) * page;
        let start = std::ptr::without_provenance_mut(end - DEPTH_BYTES);
        // SAFETY: no frame lies beneath this one. The call skips what the stack has not grown into, and then fails.
        unsafe { libc::madvise(start, DEPTH_BYTES, libc::MADV_DONTNEED) };
    }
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
