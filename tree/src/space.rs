//! The room on a file system, and the floor of it that no session may take from the others.

use std::io;
use std::ops::{Add, Sub};
use std::os::fd::AsFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// So much of a file system. Subtraction stops at zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub bytes: u64,
    pub inodes: u64,
}

impl Amount {
    pub fn bytes(bytes: u64) -> Self {
        Self { bytes, inodes: 0 }
    }

    /// The lesser of each part.
    pub fn min(self, other: Self) -> Self {
        self.zip(other, u64::min)
    }

    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self { bytes: combine(self.bytes, other.bytes), inodes: combine(self.inodes, other.inodes) }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

/// What differs between bytes and inodes.
#[derive(Debug)]
struct Scale {
    /// The floor is an eighth of the whole within these bounds, but never over a quarter.
    floor: (u64, u64),
    /// What counts as writing only a little, on all but a small file system.
    little: u64,
    /// About the most that a session can take in a millisecond.
    per_ms: u64,
}

const BYTES: Scale = Scale { floor: (64 << 20, 1 << 30), little: 8 << 20, per_ms: 4 << 20 };
const INODES: Scale = Scale { floor: (4096, 65_536), little: 1024, per_ms: 500 };

/// A file system's bytes, or its inodes.
#[derive(Debug, Clone, Copy)]
pub struct Supply {
    pub free: u64,
    pub floor: u64,
    scale: &'static Scale,
}

impl Supply {
    fn new(free: u64, total: u64, scale: &'static Scale) -> Self {
        let floor = (total / 8).clamp(scale.floor.0, scale.floor.1).min(total / 4);
        // A file system that gives no total has no fixed one.
        Self { free: if total == 0 { u64::MAX } else { free }, floor, scale }
    }

    pub fn is_short(self) -> bool {
        self.free < self.floor
    }

    /// What one session may take beneath the floor. It shrinks with what is left, so that many cannot take it all.
    fn share(self) -> u64 {
        (self.free.min(self.floor) / 8).max((self.floor / 16).min(self.scale.little))
    }

    /// Whether it is short, and a session that took `taken` of it meanwhile is to blame.
    pub fn is_overdrawn_by(self, taken: u64) -> bool {
        self.is_short() && taken > self.share()
    }

    /// What is free above the floor.
    pub fn spare(self) -> u64 {
        self.free.saturating_sub(self.floor)
    }

    /// What a session may take at once.
    pub fn room(self) -> u64 {
        self.spare().max(self.share())
    }

    fn lasts(self) -> Duration {
        Duration::from_millis(self.room() / self.scale.per_ms)
    }
}

/// How long the fastest writer needs for `bytes`.
pub fn time_to_write(bytes: u64) -> Duration {
    Duration::from_millis(bytes / BYTES.per_ms)
}

#[derive(Debug, Clone, Copy)]
pub struct Space {
    pub bytes: Supply,
    pub inodes: Supply,
    /// With the blocks that only root may use, so that it falls with every write.
    pub unused: Amount,
}

impl Space {
    /// That of the file system on which `file` lies.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let stat = rustix::fs::fstatvfs(file)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stat.f_frsize);
        Ok(Self {
            bytes: Supply::new(bytes(stat.f_bavail), bytes(stat.f_blocks), &BYTES),
            inodes: Supply::new(stat.f_ffree, stat.f_files, &INODES),
            unused: Amount { bytes: bytes(stat.f_bfree), inodes: stat.f_ffree },
        })
    }

    pub fn is_short(&self) -> bool {
        self.bytes.is_short() || self.inodes.is_short()
    }

    /// The parts of `taken` whose supply is short. The rest is held against no one.
    pub fn short_part(&self, taken: Amount) -> Amount {
        let part = |supply: Supply, taken| if supply.is_short() { taken } else { 0 };
        Amount { bytes: part(self.bytes, taken.bytes), inodes: part(self.inodes, taken.inodes) }
    }

    /// The parts of `taken` that were within a session's share before it grew by `grown`. The rest was within it once,
    /// and is not the session's fault if others have left less since.
    pub fn still_counting(&self, taken: Amount, grown: Amount) -> Amount {
        let part = |supply: Supply, taken, grown| {
            let before = Supply { free: supply.free.saturating_add(grown), ..supply };
            if before.is_overdrawn_by(taken) { 0 } else { taken }
        };
        Amount {
            bytes: part(self.bytes, taken.bytes, grown.bytes),
            inodes: part(self.inodes, taken.inodes, grown.inodes),
        }
    }

    pub fn is_overdrawn_by(&self, taken: Amount) -> bool {
        self.bytes.is_overdrawn_by(taken.bytes) || self.inodes.is_overdrawn_by(taken.inodes)
    }

    /// How long the fastest writer needs for all the room that it may take.
    pub fn lasts(&self) -> Duration {
        self.bytes.lasts().min(self.inodes.lasts())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_floor_follows_the_size_of_the_disk_within_bounds() {
        let floors = [16, 256, 2048, 1 << 20].map(|total| Supply::new(0, total * MIB, &BYTES).floor / MIB);
        assert_eq!(floors, [4, 64, 256, 1024]);
    }

    #[test]
    fn only_a_session_that_takes_much_of_a_short_supply_is_to_blame() {
        let with_free = |free| Supply::new(free * MIB, 256 * MIB, &BYTES);
        assert!(!with_free(64).is_overdrawn_by(190 * MIB));
        assert!(with_free(63).is_overdrawn_by(8 * MIB));
        assert!(!with_free(0).is_overdrawn_by(4 * MIB));
        assert!(!Supply::new(0, 0, &INODES).is_overdrawn_by(u64::MAX));
    }
}
