//! What the same work costs without the server.

use std::io::BufReader;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use isoexec_bwrap::BaseMounts;

use crate::client::{BUFFER_BYTES, Result, pour};
use crate::report::{Samples, time};

/// Shell text that writes 200 MB in 5,000 files under `venv`, of about the size and compressibility of code.
pub const MAKE_VENV: &str = "mkdir venv && for package in $(seq 100); do mkdir venv/p$package \
    && head -c 1500000 /dev/urandom | base64 | split -b 40600 --additional-suffix=.py - venv/p$package/m; done";

fn succeed(command: &mut Command) -> Result<()> {
    match command.stdin(Stdio::null()).status()? {
        status if status.success() => Ok(()),
        status => Err(format!("{command:?}: {status}").into()),
    }
}

pub fn shell(directory: &Path, script: &str) -> Result<()> {
    succeed(Command::new("sh").args(["-c", script]).current_dir(directory))
}

/// How long `command` takes, with its output read through a pipe.
pub fn timed(command: &mut Command) -> Result<f64> {
    time(|| {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let output = child.stdout.take().ok_or("no pipe")?;
        pour(&mut BufReader::with_capacity(BUFFER_BYTES, output), &mut std::io::sink())?;
        if child.wait()?.success() { Ok(()) } else { Err(format!("{command:?} failed").into()) }
    })
}

/// The median of `count` runs of `script`.
pub fn piped(directory: &Path, script: &str, count: usize) -> Result<f64> {
    let once = |_| timed(Command::new("sh").args(["-c", script]).current_dir(directory));
    Ok(Samples::take(count, once)?.p50())
}

/// B: one cold `bwrap ... bash -c :`, with the embedded bubblewrap and the mounts that a session has.
fn bwrap(workspace: &Path) -> Result<f64> {
    let executable = isoexec_bwrap::extract()?;
    let (home, workspace) = (std::env::var("HOME")?, workspace.to_str().ok_or("the workspace is not UTF-8")?);
    let mut arguments = BaseMounts::covering(|path| Path::new(path).is_dir()).arguments(&[]);
    arguments.pop();
    arguments.extend(["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/var/tmp", "--tmpfs", "/dev/shm"]);
    for lower in [&home, workspace] {
        arguments.extend(["--overlay-src", lower, "--tmp-overlay", lower]);
    }
    let mut command = Command::new(format!("/proc/self/fd/{}", executable.as_raw_fd()));
    command.args(arguments).args(["/bin/bash", "-c", ":"]);
    Ok(Samples::take(40, |_| time(|| succeed(&mut command)))?.p50())
}

/// The mean of B before and after `work`, for work that lasts long enough for the machine to drift.
pub fn bwrap_around<T>(workspace: &Path, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    /// For the gateway to finish its refills, which would slow the baseline.
    const SETTLE: Duration = Duration::from_millis(400);
    let (before, result) = (bwrap(workspace)?, work()?);
    std::thread::sleep(SETTLE);
    Ok(((before + bwrap(workspace)?) / 2.0, result))
}
