//! The least speed at which an image must arrive, so that a sender who trickles cannot keep its turn for ever.

use std::time::Duration;

use isoexec_protocol::{Kind, Result};

/// About 9 kbit/s, which a dozen downloads that share a poor mobile link still reach.
const MIN_BYTES_A_MINUTE: u64 = 64 << 10;

/// Counts only the time spent waiting for the sender, who is not to blame for a slow disk.
#[derive(Debug)]
pub struct Pace {
    minutes: u64,
    bytes: u64,
    waited: Duration,
}

impl Pace {
    /// Judges over this many minutes at a time.
    pub fn over_minutes(minutes: u64) -> Self {
        Self { minutes, bytes: 0, waited: Duration::ZERO }
    }

    /// Notes that `bytes` came after a wait, and fails if the sender is too slow.
    pub fn note(&mut self, bytes: usize, waited: Duration) -> Result<()> {
        self.bytes += bytes as u64;
        self.waited += waited;
        if self.bytes >= self.minutes * MIN_BYTES_A_MINUTE {
            *self = Self::over_minutes(self.minutes);
        } else if bytes > 0 && self.waited.as_secs() >= self.minutes * 60 {
            let least = MIN_BYTES_A_MINUTE >> 10;
            return Err(Kind::Invalid.because(format!("it comes at less than {least} KiB a minute")));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_link_goes_on_and_a_trickle_ends_however_fast_it_began() {
        let second = Duration::from_secs(1);
        for minutes in [1, 10] {
            let mut pace = Pace::over_minutes(minutes);
            assert!((0..10_000).all(|_| pace.note(1200, second).is_ok()));
            pace.note(1 << 30, second).unwrap();
            let end = (1..10_000).find(|_| pace.note(1000, second).is_err());
            assert_eq!(end, Some(60 * minutes));
        }
    }
}
