//! Points in time, as they travel and as they are stored.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Nanoseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// The wall clock.
    pub fn now() -> Self {
        Self(0).after(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
    }

    /// A file's time stamp, held to the range that RFC 3339 and this type share.
    pub fn from_parts(seconds: i64, nanoseconds: u32) -> Self {
        Self(0).after(Duration::new(seconds.try_into().unwrap_or(0), nanoseconds))
    }

    /// This time plus `wait`.
    pub fn after(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(wait.as_nanos().try_into().unwrap_or(u64::MAX)))
    }

    /// How much later than `earlier` this is; zero if it is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// Whole milliseconds since the epoch.
    pub fn millis(self) -> u64 {
        self.0 / 1_000_000
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        UNIX_EPOCH + Duration::from_nanos(time.0)
    }
}
