//! Telling how a tar is compressed from its first bytes.

use crate::members::BLOCK_BYTES;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    /// One that nothing here reads, by its name.
    Other(&'static str),
}

impl Compression {
    /// How much of a stream [`Compression::of`] needs.
    pub const START_BYTES: usize = BLOCK_BYTES;

    pub fn of(start: &[u8]) -> Self {
        /// Where a tar header names its format.
        const FORMAT_OFFSET: usize = 257;
        match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            // A tar opens with a member's name, which may look like anything below.
            _ if start.get(FORMAT_OFFSET..).is_some_and(|format| format.starts_with(b"ustar")) => Self::None,
            // The second is a skippable frame, with which `pzstd` begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Other("xz"),
            [b'B', b'Z', b'h', ..] => Self::Other("bzip2"),
            [b'P', b'K', 3, 4, ..] => Self::Other("zip"),
            _ => Self::None,
        }
    }
}
