//! A static bubblewrap, built from source and embedded, and the mounts that it makes.

mod base_mounts;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::Errno;

pub use base_mounts::{BaseMounts, Segment};

/// The version of the embedded bubblewrap.
pub const VERSION: &str = env!("BWRAP_VERSION");

const EXECUTABLE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bwrap"));

/// Extracts bubblewrap into sealed memory, which runs even where no directory is both writable and executable.
pub fn extract() -> io::Result<OwnedFd> {
    sealed_copy("bwrap", EXECUTABLE)
}

/// The same for any executable.
pub fn sealed_copy(name: &str, executable: impl Read) -> io::Result<OwnedFd> {
    let copy = copy_to_memory(name, executable)?;
    seal(&copy)?;
    Ok(copy.into())
}

fn copy_to_memory(name: &str, mut executable: impl Read) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut copy = File::from(match memfd_create(name, flags | MemfdFlags::EXEC) {
        // Before Linux 6.3 the flag is unknown and every memfd is executable.
        Err(Errno::INVAL) => memfd_create(name, flags)?,
        made => made?,
    });
    io::copy(&mut executable, &mut copy)?;
    Ok(copy)
}

/// Not `WRITE`, which fails while the kernel holds one of the pages, as it does to move them. `FUTURE_WRITE`
/// spares only the mappings that exist, and there are none.
fn seal(copy: &File) -> rustix::io::Result<()> {
    fcntl_add_seals(copy, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use rustix::pipe::{SpliceFlags, pipe, splice};

    use super::*;

    #[test]
    fn the_extracted_executable_runs() {
        let executable = extract().unwrap();
        let path = format!("/proc/self/fd/{}", executable.as_raw_fd());
        let output = std::process::Command::new(path).arg("--version").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), "bubblewrap 0.12.0\n");
    }

    #[test]
    fn a_copy_is_sealed_even_while_the_kernel_holds_a_page_of_it() {
        let copy = copy_to_memory("bwrap", EXECUTABLE).unwrap();
        let (_reader, holder) = pipe().unwrap();
        splice(&copy, Some(&mut 0), &holder, None, 1, SpliceFlags::empty()).unwrap();
        seal(&copy).unwrap();
        assert_eq!(rustix::io::pwrite(&copy, b"x", 0), Err(Errno::PERM));
        assert_eq!(rustix::fs::ftruncate(&copy, 0), Err(Errno::PERM));
    }
}
