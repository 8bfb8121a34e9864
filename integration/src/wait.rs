//! Waiting for a condition, with a deadline.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long to wait for the executable's next step, such as a reply or an exit, before calling it a failure.
pub fn progress_timeout() -> Duration {
    Duration::from_secs(if crate::host::is_vm() { 600 } else { 30 })
}

/// Seconds for a timer that a test waits out, but that must not run out before even a busy machine has taken a few
/// more steps.
pub fn short_timeout() -> u64 {
    if crate::host::is_vm() { 30 } else { 5 }
}

/// Polls until `condition` holds; panics with `what` if it never does.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_some(what, || condition().then_some(()));
}

/// Polls until `probe` gives a value; panics with `what` if it never does.
#[track_caller]
pub fn eventually_some<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + progress_timeout();
    let mut pause = Duration::from_millis(1);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
