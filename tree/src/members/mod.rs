//! Reading a tar that is not trusted, as GNU tar, Python, Go and our own diff write them.

mod content;
mod meter;
mod pax;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use bstr::ByteSlice;
use isoexec_protocol::{BytePath, Context, Failure, Kind, Result};
use rustix::fs::{Timespec, Timestamps};
use tar::{EntryType, Header};

use self::content::Holes;
use self::meter::Meter;
use self::pax::Records;
use crate::{Attributes, CHUNK_BYTES, Compression, Gunzip};

pub const BLOCK_BYTES: usize = 512;
pub const WHITEOUT_PREFIX: &str = ".wh.";
pub const OPAQUE_NAME: &str = ".wh..wh..opq";
const XATTR_PREFIX: &str = "SCHILY.xattr.";
/// A PAX record on the member `.` of a diff. Most tars have such a member, and mean nothing by it.
pub const CHANGED_TOP: (&str, &str) = ("comment", "changed");
/// Long names, extensions and maps of holes are held in memory, so one member may have only this much of them.
const MAX_HEADER_BYTES: u64 = 4 << 20;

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

/// What the members of a tar mean.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Convention {
    /// A name that starts with `.wh.` is a deletion, as in an OCI layer.
    Layer,
    /// Such a name is like any other, as it is to tar.
    Plain,
    /// A layer of a whole root. Names may be absolute. Devices under any `dev/`, which debootstrap and the chroots of
    /// daemons have and no session could use, are passed over.
    Root,
    /// A [`Convention::Root`] whose digest will show whether it is whole. It may stop right after any member, as the
    /// layers that `umoci insert` writes do.
    Image,
}

/// Whether any directory above `path` is called `dev`.
pub fn is_under_dev(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.iter().any(|name| name == "dev"))
}

impl Convention {
    fn is_of_a_root(self) -> bool {
        matches!(self, Self::Root | Self::Image)
    }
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
    /// Whether it has [`CHANGED_TOP`].
    pub is_changed_top: bool,
    content: &'a mut dyn Read,
    holes: Holes,
}

fn refusal(why: impl std::fmt::Display) -> Failure {
    Kind::Invalid.because(format!("the archive {why}"))
}

/// The tar in `archive`, which may be compressed with gzip.
fn decompressed(mut archive: &File) -> Result<Box<dyn Read + '_>> {
    archive.rewind().cannot("read the archive")?;
    let mut reader = BufReader::with_capacity(CHUNK_BYTES, archive);
    let start = reader.fill_buf().cannot("read the archive")?;
    let unsupported = |name| Err(refusal(format_args!("is {name} data; send a tar, plain or with gzip")));
    match Compression::of(start) {
        Compression::Gzip => Ok(Box::new(Gunzip::new(reader))),
        Compression::Zstd => unsupported("zstd"),
        Compression::Other(name) => unsupported(name),
        Compression::None if start.len() < BLOCK_BYTES => Err(refusal("is neither a tar nor gzip data")),
        Compression::None => Ok(Box::new(reader)),
    }
}

/// Calls `visit` with each member of a tar or tar.gz, and checks that it is whole. `limit` bounds its unpacked size.
pub fn for_each(
    archive: &File,
    convention: Convention,
    limit: u64,
    visit: impl FnMut(Member<'_>) -> Result<()>,
) -> Result<()> {
    for_each_in(decompressed(archive)?, convention, limit, visit)
}

/// Like [`for_each`], for a plain tar, which is read to its end. An error that wraps a `Failure` is passed on as that.
pub fn for_each_in(
    mut stream: impl Read,
    convention: Convention,
    limit: u64,
    mut visit: impl FnMut(Member<'_>) -> Result<()>,
) -> Result<()> {
    let meter = Meter::new(&mut stream, limit);
    let mut tar = tar::Archive::new(meter.for_library());
    let damaged = |error: io::Error| meter.explain(&error);
    let may_stop = || convention == Convention::Image && meter.has_ended_between_members();
    for entry in tar.entries_with_seek().map_err(damaged)? {
        if may_stop() {
            break;
        }
        let entry = entry.map_err(damaged)?;
        let header = entry.header();
        let two_sizes = || refusal("is damaged: a member has two sizes");
        let (before, after) = meter.take_headers(entry.raw_header_position()).ok_or_else(two_sizes)?;
        let records = Records::among(&before).map_err(damaged)?;
        let stored = records.number("size").map_or_else(|| header.entry_size(), Ok).map_err(damaged)?;
        if stored != entry.size() && !header.entry_type().is_gnu_sparse() {
            return Err(two_sizes());
        }
        let content = &mut meter.content(stored);
        if header.entry_type().is_pax_global_extensions() {
            continue;
        }
        let name = records.get("GNU.sparse.name").or(records.get("path"));
        let name = name.map_or_else(|| entry.path_bytes(), Into::into);
        let target = records.get("linkpath").map(Into::into).or_else(|| entry.link_name_bytes());
        let Some((path, kind)) =
            meaning(&name, header.entry_type(), &target.unwrap_or_default(), convention)?
        else {
            continue;
        };
        let attributes = attributes(header, &records).map_err(damaged)?;
        let (holes, size) = match records.number("GNU.sparse.realsize") {
            Some(size) => (Holes::Mapped, size),
            None if header.entry_type().is_gnu_sparse() => {
                (Holes::listed(header, &after).map_err(damaged)?, entry.size())
            }
            None if records.get("GNU.sparse.size").is_some() => {
                return Err(refusal("has a sparse file in a format before 1.0"));
            }
            None => (Holes::None, stored),
        };
        if i64::try_from(size).is_err() {
            return Err(refusal(format_args!("is damaged: no file can be as long as {path:?}")));
        }
        let is_changed_top = records.get(CHANGED_TOP.0) == Some(CHANGED_TOP.1.as_bytes());
        visit(Member { path, kind, attributes, stored, size, is_changed_top, content, holes })
            .map_err(|failure| meter.failure().unwrap_or(failure))?;
    }
    // A whole archive ends with a block of zeros, and gzip's checksum comes after that.
    if meter.has_ended() && !may_stop() {
        return Err(refusal("is truncated"));
    }
    io::copy(&mut &meter, &mut io::sink()).map(drop).map_err(damaged)
}

fn attributes(header: &Header, records: &Records<'_>) -> io::Result<Attributes> {
    let modified = match records.time("mtime") {
        Some(time) => time,
        None => Timespec { tv_sec: header.mtime()?.try_into().unwrap_or(0), tv_nsec: 0 },
    };
    let id = |key, in_header: io::Result<u64>| {
        let id = records.number(key).or(in_header.ok());
        id.and_then(|id| u32::try_from(id).ok()).filter(|&id| id != u32::MAX).unwrap_or(0)
    };
    let xattrs: BTreeMap<_, _> = (records.iter())
        .filter_map(|(key, value)| Some((xattr_name(key)?, value)))
        .filter(|(name, _)| crate::is_carried(name))
        .collect();
    Ok(Attributes {
        mode: header.mode()? & 0o7777,
        owner: Some((id("uid", header.uid()), id("gid", header.gid()))),
        times: Timestamps { last_access: modified, last_modification: modified },
        xattrs: xattrs.into_iter().map(|(name, value)| (name, value.into())).collect(),
    })
}

/// The PAX key of an extended attribute. A key ends at `=`, so that is escaped as GNU tar does it.
pub fn xattr_key(name: &OsStr) -> Vec<u8> {
    let escaped = name.as_bytes().replace("%25", "%2525").replace("%3D", "%253D").replace("=", "%3D");
    [XATTR_PREFIX.as_bytes(), &escaped].concat()
}

fn xattr_name(key: &[u8]) -> Option<OsString> {
    let escaped = key.strip_prefix(XATTR_PREFIX.as_bytes())?;
    Some(OsString::from_vec(escaped.replace("%3D", "=").replace("%25", "%")))
}

/// A name from the archive as a path that stays beneath where it is unpacked.
fn confined(name: &[u8], convention: Convention) -> Result<PathBuf> {
    let path = BytePath::from_bytes(name.to_vec());
    let inside = if convention.is_of_a_root() { crate::relative(&path) } else { &path };
    let components = inside.components().filter(|component| *component != Component::CurDir);
    match components.clone().all(|component| matches!(component, Component::Normal(_))) && !name.contains(&0)
    {
        true => Ok(components.collect()),
        false => Err(refusal(format_args!("has a member that leaves {}: {path:?}", top(convention)))),
    }
}

/// What messages call the place where an archive is unpacked.
fn top(convention: Convention) -> &'static str {
    if convention.is_of_a_root() { "the root" } else { "its directory" }
}

/// `None` for a member that is passed over.
fn meaning(
    name: &[u8],
    kind: EntryType,
    target: &[u8],
    convention: Convention,
) -> Result<Option<(PathBuf, EntryKind)>> {
    let path = confined(name, convention)?;
    let last = path.file_name().unwrap_or_default().as_bytes();
    let deleted = last.strip_prefix(WHITEOUT_PREFIX.as_bytes()).filter(|_| convention != Convention::Plain);
    let what = match (deleted, kind) {
        (Some(_), _) if last == OPAQUE_NAME.as_bytes() => {
            return Ok(Some((path.parent().unwrap_or(&path).into(), EntryKind::Opaque)));
        }
        (Some(b"" | b"." | b".."), _) => {
            return Err(refusal(format_args!("has a whiteout that leaves {}: {path:?}", top(convention))));
        }
        (Some(hidden), _) => {
            return Ok(Some((path.with_file_name(OsStr::from_bytes(hidden)), EntryKind::Whiteout)));
        }
        (None, EntryType::Directory) => EntryKind::Directory,
        (None, EntryType::Regular) if name.ends_with(b"/") => EntryKind::Directory,
        (None, _) if last.is_empty() => return Err(refusal("has a member with no name")),
        (None, EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse) => EntryKind::File,
        (None, EntryType::Symlink) => EntryKind::Symlink(OsStr::from_bytes(target).into()),
        (None, EntryType::Link) => EntryKind::HardLink(confined(target, convention)?),
        (None, EntryType::Fifo) => EntryKind::Fifo,
        (None, EntryType::Char | EntryType::Block) if convention.is_of_a_root() && is_under_dev(&path) => {
            return Ok(None);
        }
        (None, EntryType::Char | EntryType::Block) => {
            return Err(refusal(format_args!("has a device: {path:?}")));
        }
        (None, other) => {
            let letter = char::from(other.as_byte());
            return Err(refusal(format_args!("has a member of the unknown type {letter:?}: {path:?}")));
        }
    };
    Ok(Some((path, what)))
}
