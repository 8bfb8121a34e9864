//! The changes as a tar.gz in the OCI layer convention.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use isoexec_protocol::{Channel, Content, Context, Kind, Reply, Result};
use rustix::fs::FileType;
use tar::{Builder, EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::Overlay;
use super::changes::{Action, Change, Changes, Source};
use super::members::{BLOCK_BYTES, OPAQUE_NAME, WHITEOUT_PREFIX, XATTR_PREFIX};
use crate::transfer::{CHUNK_BYTES, Outflow};
use crate::tree::{self, Attributes, Linker};

/// Sends the diff, unless its files hold more than `limit` bytes; zero is no limit.
pub fn send(overlay: &Overlay, limit: u64, client: &Channel) -> Result<Reply> {
    let changes = Changes::of(overlay)?;
    let passes_for_deletion = |change: &&Change| {
        change.path.file_name().is_some_and(|name| name.as_bytes().starts_with(WHITEOUT_PREFIX.as_bytes()))
    };
    if let Some(Change { path, .. }) = changes.list.iter().find(passes_for_deletion) {
        return Err(Kind::Conflict.because(format!(
            "in a diff, the name of {path:?} would mean a deletion; rename it, or commit instead"
        )));
    }
    let mut counted = Linker::default();
    let files =
        changes.list.iter().filter_map(|change| change.source().filter(|source| source.meta.is_file()));
    let distinct = files.filter(|source| counted.earlier(&source.meta, Path::new("")).is_none());
    let size = distinct.map(|source| source.meta.size.min(source.meta.allocated)).sum();
    if limit > 0 && size > limit {
        return Err(Kind::TooLarge.because(format!(
            "the diff holds {size} bytes, over the limit of {limit}; commit instead, or raise --isolation-diff-max-bytes"
        )));
    }
    client.send(&Reply::Content(Content { size, range: None }))?;
    // The reader is nearly always on the same machine or network, so time counts for more than size.
    let gzip = io::BufWriter::with_capacity(
        CHUNK_BYTES,
        GzEncoder::new(Outflow::buffered(client), Compression::fast()),
    );
    let mut archive = Archive { builder: Builder::new(gzip), changes: &changes, linker: Linker::default() };
    for change in changes.list.iter().skip(1) {
        archive.add(change).cannot(format_args!("add {:?} to the diff", change.path))?;
    }
    let finish = || archive.builder.into_inner()?.into_inner()?.finish()?.flush();
    finish().cannot("send the diff").map(|()| Reply::Done)
}

struct Archive<'a, W: Write> {
    builder: Builder<W>,
    changes: &'a Changes,
    linker: Linker,
}

fn new_header(kind: EntryType, mode: u32, (uid, gid): (u32, u32), modified: i64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(uid.into());
    header.set_gid(gid.into());
    header.set_mtime(modified.try_into().unwrap_or(0));
    header.set_size(0);
    header
}

/// `LENGTH KEY=VALUE` and a line break, where the length counts its own digits.
fn pax_record(key: &str, value: &[u8]) -> Vec<u8> {
    let rest = key.len() + value.len() + 3;
    let digits = |number: usize| number.to_string().len();
    [format!("{} {key}=", rest + digits(rest + digits(rest))).as_bytes(), value, b"\n"].concat()
}

impl<W: Write> Archive<'_, W> {
    fn add(&mut self, Change { path, action, .. }: &Change) -> io::Result<()> {
        match action {
            Action::Delete { is_implied: true, .. } => Ok(()),
            Action::Delete { .. } => {
                let name =
                    [WHITEOUT_PREFIX.as_bytes(), path.file_name().unwrap_or_default().as_bytes()].concat();
                self.add_marker(&path.with_file_name(OsStr::from_bytes(&name)))
            }
            Action::Put(source) => self.add_entry(path, source),
            Action::Directory { source, is_opaque, .. } => {
                self.add_entry(path, source)?;
                if *is_opaque { self.add_marker(&path.join(OPAQUE_NAME)) } else { Ok(()) }
            }
        }
    }

    fn add_marker(&mut self, path: &Path) -> io::Result<()> {
        self.builder.append_data(&mut new_header(EntryType::Regular, 0o644, (0, 0), 0), path, io::empty())
    }

    fn add_entry(&mut self, path: &Path, source: &Source) -> io::Result<()> {
        let meta = &source.meta;
        let open = || {
            let (directory, name) = self.changes.locate(source)?;
            let file = meta.is_file().then(|| tree::open_file(&directory, name)).transpose()?;
            let target =
                (meta.kind == FileType::Symlink).then(|| tree::read_link(&directory, name)).transpose()?;
            Ok((self.changes.attributes(source)?, file, target))
        };
        // A running process may have removed it since it was listed.
        let Some((attributes, file, target)) = tree::if_present(open())? else { return Ok(()) };
        let earlier = (!meta.is_dir()).then(|| self.linker.earlier(meta, path).map(Path::to_owned)).flatten();
        let kind = match meta.kind {
            _ if earlier.is_some() => EntryType::Link,
            FileType::Directory => EntryType::Directory,
            FileType::Symlink => EntryType::Symlink,
            FileType::Fifo => EntryType::Fifo,
            _ => EntryType::Regular,
        };
        self.add_extensions(&attributes)?;
        let mut header =
            new_header(kind, meta.mode, attributes.owner.unwrap_or_default(), meta.modified.tv_sec);
        match (earlier.or(target), file) {
            (Some(target), _) => {
                self.set_link(&mut header, target.as_os_str().as_bytes())?;
                self.builder.append_data(&mut header, path, io::empty())
            }
            (None, Some(file)) => {
                let ranges = tree::data_ranges(&file, meta)?;
                self.add_file(header, path, &file, meta.size, ranges)
            }
            (None, None) => self.builder.append_data(&mut header, path, io::empty()),
        }
    }

    /// What a tar header has no room for.
    fn add_extensions(&mut self, attributes: &Attributes) -> io::Result<()> {
        let modified = attributes.times.last_modification;
        let mut records = Vec::new();
        if modified.tv_nsec != 0 && modified.tv_sec >= 0 {
            records.push((
                "mtime".to_owned(),
                format!("{}.{:09}", modified.tv_sec, modified.tv_nsec).into_bytes(),
            ));
        } else if modified.tv_sec < 0 {
            records.push(("mtime".to_owned(), modified.tv_sec.to_string().into_bytes()));
        }
        let xattrs = attributes.xattrs.iter();
        records.extend(
            xattrs.map(|(name, value)| (format!("{XATTR_PREFIX}{}", name.to_string_lossy()), value.clone())),
        );
        if records.is_empty() {
            return Ok(());
        }
        // The library would give this header no name, which BusyBox takes for the end of the archive.
        let text: Vec<_> = records.iter().flat_map(|(key, value)| pax_record(key, value)).collect();
        let mut header = new_header(EntryType::XHeader, 0o644, (0, 0), 0);
        header.set_size(text.len() as u64);
        self.builder.append_data(&mut header, "PaxHeader", text.as_slice())
    }

    /// The library's own way would tidy the target, which is text that must stay as it is.
    fn set_link(&mut self, header: &mut Header, target: &[u8]) -> io::Result<()> {
        if header.set_link_name_literal(target).is_ok() {
            return Ok(());
        }
        let mut long = new_header(EntryType::GNULongLink, 0o644, (0, 0), 0);
        long.set_size(target.len() as u64 + 1);
        self.builder.append_data(&mut long, "@LongLink", target.chain(&b"\0"[..]))
    }

    fn add_file(
        &mut self,
        mut header: Header,
        path: &Path,
        file: &File,
        size: u64,
        mut ranges: Vec<Range<u64>>,
    ) -> io::Result<()> {
        let stored: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        header.set_size(stored);
        let mut map = Vec::new();
        if stored < size {
            // An empty last range gives the length of a file that ends in a hole.
            ranges.extend(ranges.last().is_none_or(|last| last.end < size).then_some(size..size));
            map = describe_holes(&mut header, size, &ranges);
        }
        let content = Ranges { file, ranges: ranges.into_iter(), left: 0 };
        self.builder.append_data(&mut header, path, map.as_slice().chain(content))
    }
}

/// Makes `header` that of a GNU sparse file, and returns the blocks that must follow it.
fn describe_holes(header: &mut Header, size: u64, ranges: &[Range<u64>]) -> Vec<u8> {
    let mut ranges = ranges.iter().peekable();
    let mut fill = |slots: &mut [GnuSparseHeader]| {
        for (slot, range) in slots.iter_mut().zip(&mut ranges) {
            slot.set_offset(range.start);
            slot.set_length(range.end - range.start);
        }
        ranges.peek().is_some()
    };
    header.set_entry_type(EntryType::GNUSparse);
    let gnu = header.as_gnu_mut().expect("our headers are GNU's");
    gnu.set_real_size(size);
    let mut has_more = fill(&mut gnu.sparse);
    gnu.set_is_extended(has_more);
    let mut blocks = Vec::with_capacity(BLOCK_BYTES);
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        has_more = fill(block.sparse_mut());
        block.set_is_extended(has_more);
        blocks.extend(block.as_bytes());
    }
    blocks
}

/// Reads exactly the given ranges. If a running process shortens the file, zeros keep the archive whole.
struct Ranges<'a> {
    file: &'a File,
    ranges: std::vec::IntoIter<Range<u64>>,
    left: u64,
}

impl Read for Ranges<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.left == 0 {
            let Some(range) = self.ranges.next() else { return Ok(0) };
            self.file.seek(io::SeekFrom::Start(range.start))?;
            self.left = range.end - range.start;
        }
        let read = self.file.chain(io::repeat(0)).take(self.left).read(buffer)?;
        self.left -= read as u64;
        Ok(read)
    }
}
