//! A static bubblewrap, built from source and embedded, and the mount plan that it carries out.

mod plan;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::Errno;

pub use plan::{Plan, Segment};

/// The version of the embedded bubblewrap.
pub const VERSION: &str = env!("BWRAP_VERSION");

const EXECUTABLE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bwrap"));

/// Extracts bubblewrap into sealed memory, which runs even where no directory is both writable and executable.
pub fn extract() -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(match memfd_create("bwrap", flags | MemfdFlags::EXEC) {
        // Before Linux 6.3 the flag is unknown and every memfd is executable.
        Err(Errno::INVAL) => memfd_create("bwrap", flags)?,
        made => made?,
    });
    file.write_all(EXECUTABLE)?;
    fcntl_add_seals(&file, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
    Ok(file.into())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    #[test]
    fn the_extracted_executable_runs() {
        let executable = super::extract().unwrap();
        let path = format!("/proc/self/fd/{}", executable.as_raw_fd());
        let output = std::process::Command::new(path).arg("--version").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), "bubblewrap 0.12.0\n");
    }
}
