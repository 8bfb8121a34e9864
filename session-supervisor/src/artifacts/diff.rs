//! A diff: the changes as they were at one moment, held while they are sent.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use isoexec_protocol::{Channel, Content, Context, Failure, Kind, Reply, Result};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::changes::{Action, Change, Changes, Source};
use super::notes::Found;
use super::selection::{Fate, Selection, check_obstacles};
use super::{Overlay, Scope, Witness};
use crate::layers::Layer;
use crate::transfer::Outflow;
use crate::tree::archive::{Archive, Body, Entry, Ranges};
use crate::tree::members::WHITEOUT_PREFIX;
use crate::tree::space::Space;
use crate::tree::{self, CHUNK_BYTES, Linker, Meta};

pub struct Diff<'a> {
    changes: Changes<'a>,
    members: Vec<Member>,
    /// Holds a copy of each file that could change while it is sent.
    spool: Option<File>,
    size: u64,
}

enum Member {
    Whiteout(PathBuf),
    Entry { entry: Box<Entry>, source: Source, spooled_at: Option<u64> },
}

impl<'a> Diff<'a> {
    /// Nothing may write to the overlay meanwhile. Fails if the files hold more than `limit` bytes; zero is no limit.
    pub fn of(overlay: &'a Overlay, witness: &mut Witness, scope: &Scope, limit: u64) -> Result<Self> {
        let changes = overlay.changes(witness, scope)?;
        let fates = Selection::of_scope(overlay, scope, &changes)?.fates(&changes, |_| false);
        check_obstacles(&changes, |index| fates[index].is_step())?;
        let mut members = Vec::new();
        let mut linker = Linker::default();
        for (index, (change, fate)) in changes.list.iter().zip(fates).enumerate() {
            if fate == Fate::Taken || fate == Fate::Holder && index > 0 {
                check_name(change)?;
                let member = member(&changes, change, &mut linker);
                members.extend(member.cannot(format_args!("add {:?} to the diff", change.name()))?);
            }
        }
        let stored =
            |member: &Member| if let Member::Entry { entry, .. } = member { entry.stored_bytes() } else { 0 };
        let size = members.iter().map(stored).sum();
        check_size(size, limit)?;
        Ok(Self { changes, members, spool: None, size })
    }

    /// Copies the files that a later write could change into `layer`. Until this returns, nothing may write.
    pub fn spool(&mut self, layer: &Layer) -> io::Result<()> {
        let mut spool = layer.temporary_file()?;
        let mut room = Space::of(&spool)?.bytes.room();
        for member in &mut self.members {
            if let Member::Entry { entry, source, spooled_at } = member
                && let Body::File(ranges) = &entry.body
                && self.changes.is_mutable(source)
            {
                let bytes = ranges.iter().map(|range| range.end - range.start).sum();
                room = room.checked_sub(bytes).ok_or(Errno::NOSPC)?;
                *spooled_at = Some(spool.stream_position()?);
                let mut file = open(&self.changes, source)?;
                for range in ranges {
                    file.seek(io::SeekFrom::Start(range.start))?;
                    io::copy(&mut (&file).take(range.end - range.start), &mut spool)?;
                }
                check_same(&file, source)?;
            }
        }
        self.spool = Some(spool);
        Ok(())
    }

    /// A file that was not spooled, and changes, breaks the stream off.
    pub fn send(self, client: &Channel) -> Result<Reply> {
        client.send(&Reply::Content(Content { size: self.size, range: None }))?;
        // The reader is nearly always on the same machine or network, so time counts for more than size.
        let gzip = GzEncoder::new(Outflow::buffered(client), Compression::fast());
        let mut archive = Archive::new(io::BufWriter::with_capacity(CHUNK_BYTES, gzip));
        for member in &self.members {
            match member {
                Member::Whiteout(path) => archive.add_marker(path).cannot("send the diff")?,
                Member::Entry { entry, source, spooled_at } => self
                    .add(&mut archive, entry, source, *spooled_at)
                    .cannot(format_args!("add {:?} to the diff", entry.path))?,
            }
        }
        let finish = || archive.finish()?.into_inner()?.finish()?.flush();
        finish().cannot("send the diff").map(|()| Reply::Done)
    }

    fn add(
        &self,
        archive: &mut Archive<impl Write>,
        entry: &Entry,
        source: &Source,
        spooled_at: Option<u64>,
    ) -> io::Result<()> {
        if entry.path == Path::new(".") {
            return archive.add_changed_top(entry);
        }
        let Body::File(ranges) = &entry.body else { return archive.add(entry, io::empty()) };
        if let Some((mut spool, offset)) = self.spool.as_ref().zip(spooled_at) {
            spool.seek(io::SeekFrom::Start(offset))?;
            return archive.add(entry, spool.take(entry.stored_bytes()));
        }
        let file = open(&self.changes, source)?;
        archive.add(entry, Ranges::new(&file, ranges))?;
        check_same(&file, source)
    }
}

/// Zero is no limit.
pub(super) fn check_size(size: u64, limit: u64) -> Result<()> {
    if limit > 0 && size > limit {
        return Err(Kind::TooLarge.because(format!(
            "the diff holds {size} bytes, over the limit of {limit}; commit instead, or raise --isolation-diff-max-bytes"
        )));
    }
    Ok(())
}

fn check_name(change: &Change) -> Result<()> {
    if change.path.file_name().is_some_and(|name| name.as_bytes().starts_with(WHITEOUT_PREFIX.as_bytes())) {
        let message = format!(
            "in a diff, the name of {:?} would mean a deletion; rename it, exclude it, or commit instead",
            change.path
        );
        return Err(Failure { paths: vec![change.name()], ..Kind::Conflict.because(message) });
    }
    Ok(())
}

fn member(changes: &Changes<'_>, change: &Change, linker: &mut Linker) -> io::Result<Option<Member>> {
    let (Action::Write(source) | Action::Keep(source)) = &change.action else {
        let name =
            [WHITEOUT_PREFIX.as_bytes(), change.path.file_name().unwrap_or_default().as_bytes()].concat();
        let marker = change.path.with_file_name(OsStr::from_bytes(&name));
        return Ok((change.found != Found::Nothing).then_some(Member::Whiteout(marker)));
    };
    let meta = &source.meta;
    let earlier = (!meta.is_dir()).then(|| linker.earlier(meta, &change.path).map(Path::to_owned)).flatten();
    let body = match (earlier, meta.kind) {
        (Some(first), _) => Body::HardLink(first),
        (_, FileType::Directory) => Body::Directory,
        (_, FileType::Symlink) => {
            Body::Symlink(changes.locate(source).and_then(|(parent, name)| tree::read_link(parent, name))?)
        }
        (_, FileType::Fifo) => Body::Fifo,
        _ => Body::File(tree::data_ranges(&open(changes, source)?, meta)?),
    };
    let entry = Entry {
        path: change.name().0,
        attributes: changes.attributes(change, source)?,
        size: meta.size,
        body,
    };
    Ok(Some(Member::Entry { entry: Box::new(entry), source: source.clone(), spooled_at: None }))
}

fn open(changes: &Changes<'_>, source: &Source) -> io::Result<File> {
    let (directory, name) = changes.locate(source)?;
    tree::open_file(directory, name)
}

/// Fails with `EAGAIN` unless `file` is still as it was listed.
fn check_same(file: &File, Source { meta, .. }: &Source) -> io::Result<()> {
    let now = Meta::of(file)?;
    let is_same = (now.inode, now.size, now.modified) == (meta.inode, meta.size, meta.modified);
    if is_same { Ok(()) } else { Err(Errno::AGAIN.into()) }
}
