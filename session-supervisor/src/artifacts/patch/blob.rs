//! What git keeps of a file or a link: its bytes, their id, and one of three modes.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;

use rustix::fs::FileType;
use rustix::io::Errno;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::tree::{self, CHUNK_BYTES, Meta};

/// A larger file is never held in memory, and so counts as binary.
const MAX_TEXT_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Executable,
    Link,
}

impl Mode {
    /// `None` for what git has no mode for.
    pub fn of(meta: &Meta) -> Option<Self> {
        match meta.kind {
            FileType::RegularFile if meta.mode & 0o100 == 0 => Some(Self::Plain),
            FileType::RegularFile => Some(Self::Executable),
            FileType::Symlink => Some(Self::Link),
            _ => None,
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Plain => "100644",
            Self::Executable => "100755",
            Self::Link => "120000",
        })
    }
}

/// The hash by which a repository names its objects.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ObjectFormat {
    #[default]
    Sha1,
    Sha256,
}

impl ObjectFormat {
    pub fn id_bytes(self) -> usize {
        match self {
            Self::Sha1 => 20,
            Self::Sha256 => 32,
        }
    }
}

pub fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub struct Blob {
    pub mode: Mode,
    pub id: String,
    meta: Meta,
    content: Content,
}

enum Content {
    Held(Vec<u8>),
    Large(File),
}

impl Blob {
    /// Fails with `EAGAIN` unless the entry `name` still is as `meta` says.
    pub fn open(
        directory: &OwnedFd,
        name: &OsStr,
        meta: &Meta,
        mode: Mode,
        format: ObjectFormat,
    ) -> io::Result<Self> {
        let content = match mode {
            Mode::Link => Content::Held(tree::read_link(directory, name)?.into_os_string().into_vec()),
            _ if meta.size > MAX_TEXT_BYTES => Content::Large(tree::open_file(directory, name)?),
            _ => {
                let mut bytes = Vec::with_capacity(meta.size.try_into().unwrap_or_default());
                copy_file(&tree::open_file(directory, name)?, meta, &mut bytes)?;
                Content::Held(bytes)
            }
        };
        let blob = Self { mode, id: String::new(), meta: *meta, content };
        let id = match format {
            ObjectFormat::Sha1 => blob.hash(Sha1::new())?,
            ObjectFormat::Sha256 => blob.hash(Sha256::new())?,
        };
        Ok(Self { id, ..blob })
    }

    fn hash(&self, mut hasher: impl Digest + Write) -> io::Result<String> {
        write!(hasher, "blob {}\0", self.size())?;
        self.copy_to(&mut hasher)?;
        Ok(hexadecimal(&hasher.finalize()))
    }

    pub fn size(&self) -> u64 {
        match &self.content {
            Content::Held(bytes) => bytes.len() as u64,
            Content::Large(_) => self.meta.size,
        }
    }

    /// Its bytes, unless it is binary.
    pub fn text(&self) -> Option<&[u8]> {
        match &self.content {
            Content::Held(bytes) if memchr::memchr(0, bytes).is_none() => Some(bytes),
            _ => None,
        }
    }

    pub fn copy_to(&self, out: &mut impl Write) -> io::Result<()> {
        match &self.content {
            Content::Held(bytes) => out.write_all(bytes),
            Content::Large(file) => copy_file(file, &self.meta, out),
        }
    }
}

fn copy_file(mut file: &File, meta: &Meta, out: &mut impl Write) -> io::Result<()> {
    file.rewind()?;
    let capacity = usize::try_from(meta.size).map_or(CHUNK_BYTES, |size| size.clamp(1, CHUNK_BYTES));
    let copied = io::copy(&mut io::BufReader::with_capacity(capacity, file.take(meta.size)), out)?;
    let now = Meta::of(file)?;
    let is_same = (copied, now.size, now.modified) == (meta.size, meta.size, meta.modified);
    if is_same { Ok(()) } else { Err(Errno::AGAIN.into()) }
}
