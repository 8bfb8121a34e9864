//! Reading a tar or tar.gz that a client sent, as GNU tar, Python and our own diff write them.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, PathBuf};

use flate2::bufread::MultiGzDecoder;
use isoexec_protocol::{BytePath, Context, Failure, Kind, Result};
use rustix::fs::{Timespec, Timestamps};
use tar::EntryType;

use crate::{Attributes, CHUNK_BYTES};

pub const BLOCK_BYTES: usize = 512;
pub const WHITEOUT_PREFIX: &str = ".wh.";
pub const OPAQUE_NAME: &str = ".wh..wh..opq";
pub const XATTR_PREFIX: &str = "SCHILY.xattr.";
/// Long names, extensions and maps of holes are held in memory, so one member may have only this much of them.
const MAX_HEADER_BYTES: u64 = 4 << 20;
/// Holes cost no space but are read as zeros, which takes time.
const MAX_HOLE_BYTES: u64 = 1 << 40;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EntryKind {
    File,
    Directory,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
    /// Its path is to be removed.
    Whiteout,
    /// Its path is a directory to be emptied.
    Opaque,
}

/// What a name that starts with `.wh.` is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Convention {
    /// A deletion, as in an OCI layer.
    Layer,
    /// A name like any other, as it is to tar.
    Plain,
}

pub struct Member<'a> {
    /// Relative, with no `..`.
    pub path: PathBuf,
    pub kind: EntryKind,
    pub attributes: Attributes,
    /// The bytes of its content, without holes.
    pub stored: u64,
    /// Its length, with holes.
    pub size: u64,
    content: &'a mut dyn Read,
    holes: Holes,
}

enum Holes {
    None,
    /// The library fills them with zeros.
    Filled,
    /// In GNU's format 1.0, which the library does not know, the content opens with a map.
    Mapped,
}

fn refusal(why: impl std::fmt::Display) -> Failure {
    Kind::Invalid.because(format!("the archive {why}"))
}

/// The tar in `archive`, which may be compressed with gzip.
fn decompressed(mut archive: &File) -> Result<Box<dyn Read + '_>> {
    /// Where a tar header names its format.
    const FORMAT_OFFSET: usize = 257;
    const UNSUPPORTED: [(&str, &[u8]); 4] =
        [("zstd", b"\x28\xb5\x2f\xfd"), ("xz", b"\xfd7zXZ"), ("bzip2", b"BZh"), ("zip", b"PK\x03\x04")];
    archive.rewind().cannot("read the archive")?;
    let mut reader = BufReader::with_capacity(CHUNK_BYTES, archive);
    let start = reader.fill_buf().cannot("read the archive")?;
    if start.starts_with(b"\x1f\x8b") {
        return Ok(Box::new(MultiGzDecoder::new(reader)));
    }
    let is_tar = start.get(FORMAT_OFFSET..).is_some_and(|format| format.starts_with(b"ustar"));
    match UNSUPPORTED.iter().find(|(_, magic)| !is_tar && start.starts_with(magic)) {
        Some((name, _)) => Err(refusal(format_args!("is {name} data; send a tar, plain or with gzip"))),
        None if start.len() < BLOCK_BYTES => Err(refusal("is neither a tar nor gzip data")),
        None => Ok(Box::new(reader)),
    }
}

/// Calls `visit` with each member, and checks that the archive is whole. `limit` bounds its unpacked size.
pub fn for_each(
    archive: &File,
    convention: Convention,
    limit: u64,
    mut visit: impl FnMut(Member<'_>) -> Result<()>,
) -> Result<()> {
    let meter =
        Meter { limit, total: Cell::new(0), until: Cell::new(MAX_HEADER_BYTES), has_ended: Cell::new(false) };
    let unpacked = Metered { inner: decompressed(archive)?, meter: &meter };
    let mut tar = tar::Archive::new(unpacked);
    let damaged = |error: io::Error| match error.kind() {
        io::ErrorKind::FileTooLarge => Kind::TooLarge.because(format!("the archive {error}")),
        _ if error.kind() == io::ErrorKind::UnexpectedEof || meter.has_ended.get() => refusal("is truncated"),
        _ => refusal(format_args!("is damaged: {error}")),
    };
    let mut hole_bytes = 0_u64;
    for entry in tar.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let stored = entry.header().entry_size().map_err(damaged)?;
        let stored = if entry.header().entry_type().is_gnu_sparse() { stored } else { entry.size() };
        meter.until.set(meter.total.get().saturating_add(stored).saturating_add(MAX_HEADER_BYTES));
        hole_bytes = hole_bytes.saturating_add(entry.size().saturating_sub(stored));
        if hole_bytes > MAX_HOLE_BYTES {
            return Err(Kind::TooLarge.because("the archive's sparse files are over 1 TiB long"));
        }
        if !entry.header().entry_type().is_pax_global_extensions() {
            let extensions = extensions(&mut entry).map_err(damaged)?;
            visit(Member::new(&mut entry, &extensions, stored, convention).map_err(damaged)??)?;
        }
    }
    // A whole archive ends with a block of zeros, and gzip's checksum comes after that.
    if meter.has_ended.get() {
        return Err(refusal("is truncated"));
    }
    io::copy(&mut tar.into_inner(), &mut io::sink()).map(drop).map_err(damaged)
}

struct Meter {
    limit: u64,
    total: Cell<u64>,
    /// Where the next member's content must have begun.
    until: Cell<u64>,
    has_ended: Cell<bool>,
}

struct Metered<'a, R> {
    inner: R,
    meter: &'a Meter,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Meter { limit, total, until, has_ended } = self.meter;
        let read = self.inner.read(buffer)?;
        total.set(total.get() + read as u64);
        has_ended.set(read == 0 && !buffer.is_empty());
        if total.get() > *limit {
            return Err(io::Error::new(
                io::ErrorKind::FileTooLarge,
                format!("unpacks past the {limit} bytes that the size limit leaves"),
            ));
        }
        if total.get() > until.get() {
            return Err(io::Error::other("a member's headers are too long"));
        }
        Ok(read)
    }
}

type Extensions = Vec<(Vec<u8>, Vec<u8>)>;

fn extensions(entry: &mut tar::Entry<'_, impl Read>) -> io::Result<Extensions> {
    let records = entry.pax_extensions()?.into_iter().flatten();
    records
        .map(|record| record.map(|record| (record.key_bytes().to_vec(), record.value_bytes().to_vec())))
        .collect()
}

/// A name from the archive as a path that stays in the workspace.
fn confined(name: &[u8]) -> Result<PathBuf> {
    let path = BytePath::from_bytes(name.to_vec());
    let components = path.components().filter(|component| *component != Component::CurDir);
    match components.clone().all(|component| matches!(component, Component::Normal(_))) && !name.contains(&0)
    {
        true => Ok(components.collect()),
        false => Err(refusal(format_args!("has a member that leaves its directory: {path:?}"))),
    }
}

fn parse_time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some(Timespec {
        tv_sec: seconds.parse().ok()?,
        tv_nsec: format!("{fraction:0<9.9}").parse::<u32>().ok()?.into(),
    })
}

impl<'a> Member<'a> {
    /// The outer error is a damaged header, and the inner one a member that we refuse.
    fn new(
        entry: &'a mut tar::Entry<'_, impl Read>,
        extensions: &Extensions,
        stored: u64,
        convention: Convention,
    ) -> io::Result<Result<Self>> {
        let find = |key: &str| {
            extensions.iter().find(|(name, _)| name == key.as_bytes()).map(|(_, value)| value.as_slice())
        };
        let header = entry.header();
        let in_header = || Ok(Timespec { tv_sec: header.mtime()?.try_into().unwrap_or(0), tv_nsec: 0 });
        let modified = find("mtime").and_then(parse_time).map_or_else(in_header, io::Result::Ok)?;
        let id = |id: io::Result<u64>| {
            id.ok().and_then(|id| u32::try_from(id).ok()).filter(|&id| id != u32::MAX).unwrap_or(0)
        };
        let mut xattrs: Vec<_> = (extensions.iter())
            .filter_map(|(key, value)| {
                Some((
                    OsStr::from_bytes(key.strip_prefix(XATTR_PREFIX.as_bytes())?).to_owned(),
                    value.clone(),
                ))
            })
            .filter(|(name, _)| crate::is_carried(name))
            .collect();
        xattrs.sort();
        let attributes = Attributes {
            mode: header.mode()? & 0o7777,
            owner: Some((id(header.uid()), id(header.gid()))),
            times: Timestamps { last_access: modified, last_modification: modified },
            xattrs,
        };
        let mapped_size =
            find("GNU.sparse.realsize").and_then(|size| str::from_utf8(size).ok()?.parse().ok());
        let holes = match (header.entry_type(), mapped_size) {
            (_, Some(_)) => Holes::Mapped,
            (EntryType::GNUSparse, _) => Holes::Filled,
            _ if find("GNU.sparse.size").is_some() => {
                return Ok(Err(refusal("has a sparse file in a format before 1.0")));
            }
            _ => Holes::None,
        };
        let name = find("GNU.sparse.name").map_or_else(|| entry.path_bytes().into_owned(), <[u8]>::to_vec);
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let kind = header.entry_type();
        let size = mapped_size.unwrap_or(entry.size());
        let meaning = meaning(&name, kind, target, convention);
        Ok(meaning.map(|(path, what)| Self {
            path,
            kind: what,
            attributes,
            stored,
            content: entry,
            size,
            holes,
        }))
    }

    /// Refuses a map of holes that does not fit its file. This uses up the content.
    pub fn check_holes(&mut self) -> Result<()> {
        if !matches!(self.holes, Holes::Mapped) {
            return Ok(());
        }
        let fits = |ranges: Vec<(u64, u64)>| {
            let data = ranges.iter().try_fold(0_u64, |data, &(offset, length)| {
                offset.checked_add(length).filter(|&end| end <= self.size)?;
                data.checked_add(length)
            });
            data.is_some_and(|data| data <= self.stored) && i64::try_from(self.size).is_ok()
        };
        match read_map(&mut BufReader::new(&mut self.content)).is_ok_and(fits) {
            true => Ok(()),
            false => Err(refusal(format_args!("has a sparse file whose map is damaged: {:?}", self.path))),
        }
    }

    /// Writes a file's content, holes as holes.
    pub fn write_to(&mut self, mut file: &File) -> io::Result<()> {
        let mut content = BufReader::with_capacity(
            CHUNK_BYTES.min(self.size.try_into().unwrap_or(usize::MAX)).max(BLOCK_BYTES),
            &mut self.content,
        );
        match self.holes {
            Holes::None => {
                io::copy(&mut content, &mut file)?;
            }
            Holes::Filled => {
                let mut offset = 0;
                // One read gives either part of a hole or part of the data.
                while let chunk @ [_, ..] = content.fill_buf()? {
                    if chunk.iter().fold(0, |any, byte| any | byte) != 0 {
                        file.write_all_at(chunk, offset)?;
                    }
                    let length = chunk.len();
                    offset += length as u64;
                    content.consume(length);
                }
            }
            Holes::Mapped => {
                for (offset, length) in read_map(&mut content)? {
                    file.seek(io::SeekFrom::Start(offset))?;
                    io::copy(&mut (&mut content).take(length), &mut file)?;
                }
            }
        }
        file.set_len(self.size)
    }
}

fn meaning(
    name: &[u8],
    kind: EntryType,
    target: Vec<u8>,
    convention: Convention,
) -> Result<(PathBuf, EntryKind)> {
    let path = confined(name)?;
    let last = path.file_name().unwrap_or_default().as_bytes();
    let deleted = last.strip_prefix(WHITEOUT_PREFIX.as_bytes()).filter(|_| convention == Convention::Layer);
    let what = match (deleted, kind) {
        (Some(_), _) if last == OPAQUE_NAME.as_bytes() => {
            return Ok((path.parent().unwrap_or(&path).into(), EntryKind::Opaque));
        }
        (Some(b"" | b"." | b".."), _) => {
            return Err(refusal(format_args!("has a whiteout that leaves the workspace: {path:?}")));
        }
        (Some(hidden), _) => {
            return Ok((path.with_file_name(OsStr::from_bytes(hidden)), EntryKind::Whiteout));
        }
        (None, EntryType::Directory) => EntryKind::Directory,
        (None, EntryType::Regular) if name.ends_with(b"/") => EntryKind::Directory,
        (None, _) if last.is_empty() => return Err(refusal("has a member with no name")),
        (None, EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse) => EntryKind::File,
        (None, EntryType::Symlink) => EntryKind::Symlink(BytePath::from_bytes(target).0),
        (None, EntryType::Link) => EntryKind::HardLink(confined(&target)?),
        (None, EntryType::Fifo) => EntryKind::Fifo,
        (None, EntryType::Char | EntryType::Block) => {
            return Err(refusal(format_args!("has a device: {path:?}")));
        }
        (None, other) => {
            return Err(refusal(format_args!("has a member of the unknown type {other:?}: {path:?}")));
        }
    };
    Ok((path, what))
}

/// Decimal lines, padded to a block: a count, then that many offsets and lengths.
fn read_map(content: &mut impl BufRead) -> io::Result<Vec<(u64, u64)>> {
    let mut map = content.take(MAX_HEADER_BYTES);
    let mut number = || {
        let mut line = String::new();
        map.read_line(&mut line)?;
        line.trim_end().parse::<u64>().map_err(|_| io::Error::from(rustix::io::Errno::INVAL))
    };
    let ranges = (0..number()?).map(|_| Ok((number()?, number()?))).collect::<io::Result<_>>()?;
    let padding = map.limit() % BLOCK_BYTES as u64;
    io::copy(&mut map.take(padding), &mut io::sink()).map(|_| ranges)
}
