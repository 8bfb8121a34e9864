//! Finding a work tree's repository, which a `.git` file may name.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::blob::ObjectFormat;
use super::index::Index;
use super::trees::Trees;
use crate::tree::{self, MAX_PATH_BYTES};

/// Of a repository's `config`, whose start has its format.
const MAX_CONFIG_BYTES: usize = 64 << 10;

pub struct Repository {
    /// Its own directory and the one that it shares with linked work trees, if they can be reached.
    pub directories: Option<(PathBuf, PathBuf)>,
    pub format: ObjectFormat,
    /// Loaded when it is first needed; `Some(None)` if it cannot be.
    index: Option<Option<Index>>,
}

impl Repository {
    /// The one whose work tree starts at `directory`.
    pub fn at(trees: &mut Trees, directory: &Path) -> io::Result<Option<Self>> {
        let dot_git = directory.join(".git");
        let Some(entry) = trees.entry(&dot_git)? else { return Ok(None) };
        let own = if entry.meta.is_dir() { Some(dot_git) } else { follow(trees, &dot_git, b"gitdir: ")? };
        let head = own.as_ref().map_or(Ok(None), |own| trees.entry(&own.join("HEAD")))?;
        let Some(own) = own.filter(|_| head.is_some()) else {
            let out_of_reach = Self { directories: None, format: ObjectFormat::default(), index: Some(None) };
            return Ok((!entry.meta.is_dir()).then_some(out_of_reach));
        };
        let common = follow(trees, &own.join("commondir"), b"")?.unwrap_or_else(|| own.clone());
        let mut config = trees.read(&common.join("config"), MAX_CONFIG_BYTES)?.to_ascii_lowercase();
        config.retain(|byte| !b" \t\r".contains(byte));
        let format = match config.split(|&byte| byte == b'\n').any(|line| line == b"objectformat=sha256") {
            true => ObjectFormat::Sha256,
            false => ObjectFormat::Sha1,
        };
        Ok(Some(Self { directories: Some((own, common)), format, index: None }))
    }

    pub fn index(&mut self, trees: &mut Trees, room: usize) -> io::Result<Option<&Index>> {
        if let (None, Some((own, _))) = (&self.index, &self.directories) {
            self.index = Some(Index::load(trees, own, self.format, room)?);
        }
        Ok(self.index.as_ref().and_then(Option::as_ref))
    }
}

/// The directory that the file `pointer` names after `prefix`. A file that the session wrote leads only to its overlays.
fn follow(trees: &mut Trees, pointer: &Path, prefix: &[u8]) -> io::Result<Option<PathBuf>> {
    let text = trees.read(pointer, MAX_PATH_BYTES)?;
    let target = text.trim_ascii_end().strip_prefix(prefix);
    let Some(target) = target.filter(|target| !target.is_empty() && !target.contains(&0)) else {
        return Ok(None);
    };
    let place = tree::from_root(&pointer.with_file_name("").join(OsStr::from_bytes(target)));
    let is_written = trees.entry(pointer)?.is_some_and(|entry| entry.is_written);
    Ok((!is_written || trees.is_in_overlay(&place)).then_some(place))
}
