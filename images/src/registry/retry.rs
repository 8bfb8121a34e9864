//! Trying again after a fault that may pass.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use isoexec_protocol::{Failure, Result};

const MAX_ATTEMPTS: u32 = 6;
/// It doubles each time, so all the pauses together come to between 8 and 16 seconds.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A registry that asks for more has a quota that is spent, and the caller is better off hearing of that.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Why one attempt failed.
pub enum Fault {
    /// Another attempt would end the same way.
    Lasting(Failure),
    /// Another may work, after the time that the server asked for, if it did.
    Passing(Failure, Option<Duration>),
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Lasting(failure)
    }
}

/// Makes attempts until one works, or it is time to give up.
pub fn retry<T>(mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T> {
    let mut failures = 0;
    loop {
        let (failure, asked) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Fault::Lasting(failure)) => return Err(failure),
            Err(Fault::Passing(failure, asked)) => (failure, asked),
        };
        failures += 1;
        if let Some(asked) = asked.filter(|asked| *asked > MAX_RETRY_AFTER) {
            return Err(failure.kind.because(format!("{failure} (it asks to wait {} s)", asked.as_secs())));
        } else if failures == MAX_ATTEMPTS {
            return Err(failure.kind.because(format!("{failure} (tried {failures} times)")));
        }
        std::thread::sleep(pause(failures, asked));
    }
}

/// The random part keeps the many Pods that one fault has struck from all coming back at once.
fn pause(failures: u32, asked: Option<Duration>) -> Duration {
    let own = FIRST_PAUSE * 2_u32.pow(failures - 1);
    let random = (RandomState::new().hash_one(()) % 1000) as f64 / 1000.0;
    match asked {
        Some(asked) => asked + FIRST_PAUSE.mul_f64(random),
        None => own.mul_f64(1.0 + random),
    }
}

/// The time that a `Retry-After` header asks for, in seconds or by a date.
pub fn parse_retry_after(header: &str, now: SystemTime) -> Option<Duration> {
    match header.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        // A date in the past may come of a wrong clock, so it leaves the pause to us.
        Err(_) => httpdate::parse_http_date(header).ok()?.duration_since(now).ok(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(60);
        for (header, seconds) in [
            ("0", Some(0)),
            ("120", Some(120)),
            ("Thu, 01 Jan 1970 00:01:30 GMT", Some(30)),
            ("Thu, 01 Jan 1970 00:00:30 GMT", None),
            ("-1", None),
            ("soon", None),
        ] {
            assert_eq!(parse_retry_after(header, now), seconds.map(Duration::from_secs), "{header}");
        }
    }

    #[test]
    fn pauses_grow_and_vary_and_are_never_less_than_was_asked() {
        for failures in 1..MAX_ATTEMPTS {
            let pauses: BTreeSet<_> = (0..100).map(|_| pause(failures, None)).collect();
            assert!(pauses.len() > 1 && pauses.last() <= Some(&pause(failures + 1, None)));
            assert!(pause(failures, Some(MAX_RETRY_AFTER)) >= MAX_RETRY_AFTER);
        }
    }
}
