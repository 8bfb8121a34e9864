//! `isoexec serve` as a container's PID 1.
//!
//! If PID 1 ends, the kernel kills every session. So it does next to nothing: it runs the gateway as a child,
//! starts it again when it ends, and reaps the supervisors and other orphans that fall to it.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Result};
use nix::sys::signal::{Signal, kill};
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitOptions};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// A gateway that ends sooner than this after its start is not started again at once.
const SHORTEST_LIFE: Duration = Duration::from_secs(1);
/// For sessions to record their end. Kubernetes allows 30 seconds by default, and Docker 10.
const GRACE_SECONDS: u32 = 8;

pub fn main() -> Result<ExitCode> {
    let mut signals = Signals::new([SIGCHLD, SIGTERM, SIGINT, SIGALRM]).cannot("watch signals")?;
    let executable = std::env::current_exe().cannot("find the executable")?;
    let start = || {
        // By its path first, so that a newer executable takes over.
        let spawn = |path: &std::path::Path| {
            Command::new(path).arg0("isoexec").args(std::env::args_os().skip(1)).spawn()
        };
        spawn(&executable).or_else(|_| spawn("/proc/self/exe".as_ref())).map(|child| Pid::from_child(&child))
    };
    let mut gateway = Some(start().cannot("start the gateway")?);
    let mut started = Instant::now();
    let mut is_first = true;
    loop {
        if signals.wait().any(|signal| signal == SIGTERM || signal == SIGINT) {
            return Ok(end_all(&mut signals));
        }
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            match (gateway.take_if(|gateway| *gateway == pid), status.exit_status()) {
                // It refused to start, and there is no session to lose.
                (Some(_), Some(code @ 1..)) if is_first => return Ok(u8::try_from(code).unwrap_or(1).into()),
                (Some(_), _) => is_first = false,
                (None, _) => {}
            }
        }
        if gateway.is_none() && started.elapsed() >= SHORTEST_LIFE {
            (gateway, started) = (start().ok(), Instant::now());
        }
        if gateway.is_none() {
            nix::unistd::alarm::set(1);
        }
    }
}

fn end_all(signals: &mut Signals) -> ExitCode {
    assert!(process::getpid().is_init(), "only PID 1 may signal every process");
    let _ = kill(nix::unistd::Pid::from_raw(-1), Signal::SIGTERM);
    let deadline = Instant::now() + Duration::from_secs(GRACE_SECONDS.into());
    nix::unistd::alarm::set(GRACE_SECONDS);
    while Instant::now() < deadline {
        match process::wait(WaitOptions::NOHANG) {
            Err(Errno::CHILD) => break,
            Ok(Some(_)) => {}
            _ => {
                signals.wait().count();
            }
        }
    }
    ExitCode::SUCCESS
}
