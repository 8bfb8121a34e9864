//! Writing a tar in the OCI layer convention.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use super::members::{BLOCK_BYTES, CHANGED_TOP, xattr_key};
use crate::Attributes;

pub struct Entry {
    pub path: PathBuf,
    pub attributes: Attributes,
    pub size: u64,
    pub body: Body,
}

pub enum Body {
    /// With the parts of it that are not holes.
    File(Vec<Range<u64>>),
    Directory,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
}

impl Body {
    /// A file with no holes.
    pub fn whole_file(size: u64) -> Self {
        Self::File(std::iter::once(0..size).collect())
    }
}

impl Entry {
    pub fn stored_bytes(&self) -> u64 {
        let Body::File(ranges) = &self.body else { return 0 };
        ranges.iter().map(|range| range.end - range.start).sum()
    }
}

pub struct Archive<W: Write>(Builder<W>);

/// The keys and values of a PAX header.
type Records = Vec<(Vec<u8>, Vec<u8>)>;

fn new_header(
    mut header: Header,
    kind: EntryType,
    mode: u32,
    (uid, gid): (u32, u32),
    modified: i64,
) -> Header {
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(uid.into());
    header.set_gid(gid.into());
    header.set_mtime(modified.try_into().unwrap_or(0));
    header.set_size(0);
    header
}

fn plain_header(kind: EntryType) -> Header {
    new_header(Header::new_gnu(), kind, 0o644, (0, 0), 0)
}

/// `LENGTH KEY=VALUE` and a line break, where the length counts its own digits.
fn pax_record(key: &[u8], value: &[u8]) -> Vec<u8> {
    let rest = key.len() + value.len() + 3;
    let digits = |number: usize| number.to_string().len();
    [format!("{} ", rest + digits(rest + digits(rest))).as_bytes(), key, b"=", value, b"\n"].concat()
}

/// What a tar header has no room for.
fn extensions(attributes: &Attributes) -> Records {
    let modified = attributes.times.last_modification;
    let time = match (modified.tv_sec, modified.tv_nsec) {
        (seconds @ ..0, _) => Some(seconds.to_string()),
        (_, 0) => None,
        (seconds, nanoseconds) => Some(format!("{seconds}.{nanoseconds:09}")),
    };
    let xattrs = attributes.xattrs.iter().map(|(name, value)| (xattr_key(name), value.clone()));
    time.map(|time| ("mtime".into(), time.into())).into_iter().chain(xattrs).collect()
}

impl<W: Write> Archive<W> {
    pub fn new(to: W) -> Self {
        Self(Builder::new(to))
    }

    pub fn finish(self) -> io::Result<W> {
        self.0.into_inner()
    }

    /// Ends the archive such that no reader takes it for whole. Merely stopping would not do: GNU tar and Python accept
    /// an archive that stops between two members. So this one stops inside an extended header, which unpacks to nothing.
    pub fn break_off(mut self) -> io::Result<()> {
        /// More than a relay holds, so that the header arrives even if the relay drops its buffers.
        const FILLER_BYTES: u64 = 1 << 20;
        let mut header = plain_header(EntryType::XHeader);
        header.set_size(2 * FILLER_BYTES);
        self.0.append_data(&mut header, "PaxHeader", io::repeat(0).take(FILLER_BYTES))?;
        self.0.get_mut().flush()
    }

    /// Adds an empty file, whose name is all that it says.
    pub fn add_marker(&mut self, path: &Path) -> io::Result<()> {
        self.0.append_data(&mut plain_header(EntryType::Regular), path, io::empty())
    }

    /// Adds the directory `.`, with word that its attributes are to be taken.
    pub fn add_changed_top(&mut self, entry: &Entry) -> io::Result<()> {
        let mut records = extensions(&entry.attributes);
        records.push((CHANGED_TOP.0.into(), CHANGED_TOP.1.into()));
        self.add_records(&records)?;
        let mut header = header_of(entry, Header::new_gnu(), EntryType::Directory);
        self.0.append_data(&mut header, &entry.path, io::empty())
    }

    /// `content` is a file's stored bytes.
    pub fn add(&mut self, entry: &Entry, content: impl Read) -> io::Result<()> {
        let (kind, target) = match &entry.body {
            Body::File(ranges) if entry.stored_bytes() < entry.size => {
                return self.add_sparse(entry, ranges, content);
            }
            Body::File(_) => (EntryType::Regular, None),
            Body::Directory => (EntryType::Directory, None),
            Body::Symlink(target) => (EntryType::Symlink, Some(target)),
            Body::HardLink(target) => (EntryType::Link, Some(target)),
            Body::Fifo => (EntryType::Fifo, None),
        };
        self.add_records(&extensions(&entry.attributes))?;
        let mut header = header_of(entry, Header::new_gnu(), kind);
        header.set_size(entry.stored_bytes());
        if let Some(target) = target {
            self.set_link(&mut header, target.as_os_str().as_bytes())?;
        }
        self.0.append_data(&mut header, &entry.path, content)
    }

    /// Uses GNU's format 1.0 for PAX, which is the one that Go's reader, and so every container tool, takes for a plain file.
    fn add_sparse(&mut self, entry: &Entry, ranges: &[Range<u64>], content: impl Read) -> io::Result<()> {
        let mut records = extensions(&entry.attributes);
        let size = entry.size.to_string();
        let facts = [
            ("major", &b"1"[..]),
            ("minor", b"0"),
            ("name", entry.path.as_os_str().as_bytes()),
            ("realsize", size.as_bytes()),
        ];
        records.extend(facts.map(|(key, value)| (format!("GNU.sparse.{key}").into(), value.into())));
        self.add_records(&records)?;

        // An empty last range gives the length of a file that ends in a hole.
        let end = ranges.last().is_none_or(|last| last.end < entry.size).then_some(entry.size..entry.size);
        let ranges: Vec<_> = ranges.iter().cloned().chain(end).collect();
        let lines: String =
            ranges.iter().map(|range| format!("{}\n{}\n", range.start, range.end - range.start)).collect();
        let mut map = format!("{}\n{lines}", ranges.len()).into_bytes();
        map.resize(map.len().next_multiple_of(BLOCK_BYTES), 0);
        let mut header = header_of(entry, Header::new_ustar(), EntryType::Regular);
        header.set_size(map.len() as u64 + entry.stored_bytes());
        self.0.append_data(&mut header, "GNUSparseFile.0/file", map.as_slice().chain(content))
    }

    fn add_records(&mut self, records: &Records) -> io::Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        // The library would give this header no name, which BusyBox takes for the end of the archive.
        let text: Vec<_> = records.iter().flat_map(|(key, value)| pax_record(key, value)).collect();
        let mut header = plain_header(EntryType::XHeader);
        header.set_size(text.len() as u64);
        self.0.append_data(&mut header, "PaxHeader", text.as_slice())
    }

    /// The library's own way would tidy the target, which is text that must stay as it is.
    fn set_link(&mut self, header: &mut Header, target: &[u8]) -> io::Result<()> {
        if header.set_link_name_literal(target).is_ok() {
            return Ok(());
        }
        let mut long = plain_header(EntryType::GNULongLink);
        long.set_size(target.len() as u64 + 1);
        self.0.append_data(&mut long, "@LongLink", target.chain(&b"\0"[..]))
    }
}

fn header_of(Entry { attributes, .. }: &Entry, blank: Header, kind: EntryType) -> Header {
    new_header(
        blank,
        kind,
        attributes.mode,
        attributes.owner.unwrap_or_default(),
        attributes.times.last_modification.tv_sec,
    )
}

/// Reads the given ranges of a file, one after another.
pub struct Ranges<'a> {
    file: &'a File,
    ranges: std::slice::Iter<'a, Range<u64>>,
    left: u64,
}

impl<'a> Ranges<'a> {
    pub fn new(file: &'a File, ranges: &'a [Range<u64>]) -> Self {
        Self { file, ranges: ranges.iter(), left: 0 }
    }
}

impl Read for Ranges<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.left == 0 {
            let Some(range) = self.ranges.next() else { return Ok(0) };
            self.file.seek(io::SeekFrom::Start(range.start))?;
            self.left = range.end - range.start;
        }
        let read = self.file.take(self.left).read(buffer)?;
        self.left -= read as u64;
        Ok(read)
    }
}

/// Gives zeros once `inner` has ended or failed. A member must fill the length in its header, or what follows it could
/// not say that the archive is broken.
pub struct Padded<R> {
    inner: R,
    failure: Option<io::Error>,
}

impl<R> Padded<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, failure: None }
    }

    /// Fails if any zeros were given.
    pub fn finish(self) -> io::Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}

impl<R: Read> Read for Padded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.failure.is_none() {
            self.failure = Some(match self.inner.read(buffer) {
                Ok(0) => io::Error::other("it shrank while it was read"),
                Ok(length) => return Ok(length),
                // Without its number, a walk cannot take it for a file that was removed.
                Err(error) => io::Error::other(error),
            });
        }
        io::repeat(0).read(buffer)
    }
}
