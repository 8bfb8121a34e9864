//! Finding a program and becoming it. This is `execvp`, but with the new environment's `PATH`, and with no shell for
//! a file that the kernel cannot execute.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Failure, Kind, Outcome, Result};
use nix::errno::Errno;

use super::messages::Spawn;

/// What `execvp` searches when there is no `PATH`.
const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";

/// Why a process did not become its program.
pub struct Refusal {
    pub exit_code: u8,
    pub failure: Failure,
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self { exit_code: Outcome::CANNOT_START, failure }
    }
}

pub fn execute(request: &Spawn) -> Result<Infallible, Refusal> {
    let name = &*request.program;
    let arguments = c_strings(&request.arguments)?;
    let environment = c_strings(&request.environment)?;
    let is_searched = !name.as_os_str().as_bytes().contains(&b'/');
    let candidates = if is_searched { along_path(name, &request.environment) } else { vec![name.into()] };
    // The first file that is there and cannot be run, which matters only if no later one can.
    let mut passed_over = None;
    for path in candidates {
        let program = c_string(path.as_os_str().as_bytes())?;
        let Err(errno) = nix::unistd::execve(&program, &arguments, &environment);
        match errno {
            Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES if is_searched && !path.exists() => {}
            Errno::ENOENT | Errno::EACCES => passed_over = passed_over.or(Some(refusal(&path, errno))),
            _ => return Err(refusal(&path, errno)),
        }
    }
    Err(passed_over.unwrap_or_else(|| Refusal {
        exit_code: Outcome::NOT_FOUND,
        failure: Kind::Invalid.because(format!("cannot run {name:?}: not found in PATH")),
    }))
}

fn along_path(name: &Path, environment: &[Vec<u8>]) -> Vec<PathBuf> {
    let path = environment.iter().find_map(|variable| variable.strip_prefix(b"PATH="));
    let directories = std::env::split_paths(OsStr::from_bytes(path.unwrap_or(DEFAULT_PATH)));
    directories.map(|directory| directory.join(name)).collect()
}

fn refusal(path: &Path, errno: Errno) -> Refusal {
    let error = io::Error::from(errno);
    let cause = match errno {
        Errno::ENOENT if path.exists() => "its interpreter was not found".into(),
        _ => error.to_string(),
    };
    Refusal {
        exit_code: if errno == Errno::ENOENT { Outcome::NOT_FOUND } else { Outcome::CANNOT_START },
        failure: Kind::of(&error).because(format!("cannot run {path:?}: {cause}")),
    }
}

fn c_string(bytes: &[u8]) -> Result<CString> {
    CString::new(bytes).cannot("pass a string with a NUL")
}

fn c_strings(strings: &[impl AsRef<[u8]>]) -> Result<Vec<CString>> {
    strings.iter().map(|string| c_string(string.as_ref())).collect()
}
