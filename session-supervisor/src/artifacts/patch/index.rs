//! The paths in a git index, of version 2, 3 or 4. The file is the session's, so it is read as a bounded stream.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::blob::{ObjectFormat, hexadecimal};
use super::trees::Trees;
use crate::tree::MAX_PATH_BYTES;

/// For the indexes around one path, together. Their hashes take 72 MiB.
pub const MAX_ENTRIES: usize = 4 << 20;
const MAX_EXTENSIONS: usize = 64;
/// An entry starts with its times, device, inode, mode, owner and size.
const STAT_BYTES: usize = 40;
/// Set in an entry's flags if two more bytes of them follow.
const HAS_MORE_FLAGS: u8 = 0x40;

/// Paths are kept as keyed hashes, since a small index can spell many long ones.
#[derive(Default)]
pub struct Index {
    hasher: RandomState,
    paths: HashSet<u64>,
    /// Whether some entry stands for a whole directory, with a slash at its end.
    is_sparse: bool,
}

impl Index {
    /// That of the repository in `git_dir`. With no file it is empty; `None` if the file makes no sense, or has more
    /// than `room` entries.
    pub fn load(
        trees: &mut Trees,
        git_dir: &Path,
        format: ObjectFormat,
        room: usize,
    ) -> io::Result<Option<Self>> {
        let mut index = Self::default();
        let path = git_dir.join("index");
        if trees.entry(&path)?.is_none() {
            return Ok(Some(index));
        }
        let mut read = |path: &Path| {
            let file = trees.open(path)?.ok_or_else(malformed)?;
            index.read(&mut BufReader::new(file), format, room)
        };
        // What a split index has removed from its shared part stays tracked here, which leaves nothing out.
        let loaded = read(&path).and_then(|shared| match shared {
            Some(id) => read(&git_dir.join(format!("sharedindex.{id}"))).map(drop),
            None => Ok(()),
        });
        match loaded {
            Err(error) if error.raw_os_error().is_none() => Ok(None),
            loaded => loaded.map(|()| Some(index)),
        }
    }

    pub fn len(&self) -> usize {
        self.paths.len()
    }

    /// `path` is relative to the top of the work tree.
    pub fn contains(&self, path: &Path) -> bool {
        let has = |path: &[u8]| self.paths.contains(&self.hasher.hash_one(path));
        let path = path.as_os_str().as_bytes();
        has(path) || self.is_sparse && memchr::memchr_iter(b'/', path).any(|slash| has(&path[..=slash]))
    }

    /// Adds the paths of one file, and returns the id of its shared part if it is split.
    fn read(
        &mut self,
        file: &mut BufReader<std::fs::File>,
        format: ObjectFormat,
        room: usize,
    ) -> io::Result<Option<String>> {
        let signature = bytes::<4>(file)?;
        let version = u32::from_be_bytes(bytes(file)?);
        let count = u32::from_be_bytes(bytes(file)?);
        if signature != *b"DIRC"
            || !(2..=4).contains(&version)
            || count as usize > room.saturating_sub(self.len())
        {
            return Err(malformed());
        }
        let mut path = Vec::new();
        for _ in 0..count {
            let mut fixed = STAT_BYTES + format.id_bytes();
            skip(file, fixed)?;
            let [flags, _] = bytes(file)?;
            let more = if flags & HAS_MORE_FLAGS == 0 { 0 } else { 2 };
            skip(file, more)?;
            fixed += 2 + more;
            let dropped = if version == 4 { offset_number(file)? } else { path.len() };
            path.truncate(path.len().checked_sub(dropped).ok_or_else(malformed)?);
            file.by_ref().take((MAX_PATH_BYTES - path.len()) as u64).read_until(0, &mut path)?;
            if path.pop() != Some(0) {
                return Err(malformed());
            }
            if version < 4 {
                skip(file, 7 - (fixed + path.len()) % 8)?;
            }
            self.is_sparse |= path.ends_with(b"/");
            self.paths.insert(self.hasher.hash_one(&path[..]));
        }
        shared_part(file, format)
    }
}

/// Looks through the extensions, which end where only the file's checksum is left.
fn shared_part(file: &mut BufReader<std::fs::File>, format: ObjectFormat) -> io::Result<Option<String>> {
    let end = file.get_ref().metadata()?.len().saturating_sub(format.id_bytes() as u64);
    for _ in 0..MAX_EXTENSIONS {
        if io::Seek::stream_position(file)? >= end {
            return Ok(None);
        }
        let signature = bytes::<4>(file)?;
        let size = u32::from_be_bytes(bytes(file)?);
        if signature == *b"link" {
            let mut id = vec![0; format.id_bytes()];
            file.read_exact(&mut id)?;
            return Ok(id.iter().any(|&byte| byte != 0).then(|| hexadecimal(&id)));
        }
        file.seek_relative(size.into())?;
    }
    Err(malformed())
}

fn malformed() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

fn bytes<const N: usize>(file: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map(|()| bytes)
}

fn skip(file: &mut impl Read, count: usize) -> io::Result<()> {
    file.read_exact(&mut [0; 128][..count])
}

/// Git's number of seven bits a byte, in which each further byte also adds one. Two hold any path's length.
fn offset_number(file: &mut impl Read) -> io::Result<usize> {
    let [first] = bytes(file)?;
    if first < 0x80 {
        return Ok(first.into());
    }
    match bytes(file)? {
        [second @ ..0x80] => Ok((usize::from(first & 0x7f) + 1) << 7 | usize::from(second)),
        _ => Err(malformed()),
    }
}
