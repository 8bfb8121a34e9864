//! Short stand-ins for contents, to compare them by.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::{Meta, data_ranges};

const BLOCK_BYTES: u64 = 64 << 10;

/// Of the next block, with `left` bytes to go.
fn block_length(left: u64) -> usize {
    left.min(BLOCK_BYTES).try_into().expect("a block is small")
}

/// It need not be cryptographic: a session that forges a match only hides a change of its own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(u128);

impl Digest {
    /// Of a file's bytes or a link's target.
    pub fn of_entry(directory: impl AsFd, name: &OsStr, meta: &Meta) -> io::Result<Self> {
        match meta.kind {
            FileType::RegularFile => Self::of_file(&super::open_file(directory, name)?, meta),
            FileType::Symlink => {
                Ok(Self(xxh3_128(super::read_link(directory, name)?.as_os_str().as_bytes())))
            }
            _ => Ok(Self::default()),
        }
    }

    /// Blocks of zeros are left out, so that holes cost nothing and make no difference.
    pub fn of_file(file: &File, meta: &Meta) -> io::Result<Self> {
        let mut hasher = Xxh3Default::new();
        let mut buffer = vec![0; block_length(meta.size)];
        let mut next = 0;
        for range in data_ranges(file, meta)? {
            for block in next.max(range.start / BLOCK_BYTES)..range.end.div_ceil(BLOCK_BYTES) {
                let offset = block * BLOCK_BYTES;
                let bytes = &mut buffer[..block_length(meta.size - offset)];
                match file.read_exact_at(bytes, offset) {
                    // A file that shrinks as it is read matches nothing.
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                        return Ok(Self(isoexec_protocol::new_id().as_u128()));
                    }
                    read => read?,
                }
                if bytes.iter().any(|&byte| byte != 0) {
                    hasher.update(&offset.to_le_bytes());
                    hasher.update(bytes);
                }
                next = block + 1;
            }
        }
        Ok(Self(hasher.digest128()))
    }

    /// Of a sequence of strings. That of none is the default.
    pub fn of_all<'a>(strings: impl IntoIterator<Item = &'a [u8]>) -> Self {
        strings.into_iter().fold(Self::default(), |Self(before), bytes| {
            Self(xxh3_128(&[&before.to_le_bytes(), bytes].concat()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(size: u64, writes: &[(u64, &[u8])]) -> Digest {
        let file = tempfile::tempfile().unwrap();
        file.set_len(size).unwrap();
        writes.iter().for_each(|(offset, bytes)| file.write_all_at(bytes, *offset).unwrap());
        Digest::of_file(&file, &Meta::of(&file).unwrap()).unwrap()
    }

    #[test]
    fn a_hole_counts_as_zeros_and_a_byte_s_place_counts() {
        let sparse = digest(1 << 20, &[(300_000, b"x")]);
        assert_eq!(sparse, digest(1 << 20, &[(0, &[0; 1 << 20]), (300_000, b"x")]));
        assert_ne!(sparse, digest(1 << 20, &[(300_000 + BLOCK_BYTES, b"x")]));
    }
}
