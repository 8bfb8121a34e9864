//! A run's kept output: a log of bounded size, in files, read by offset.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

use isoexec_protocol::Uuid;
use rustix::io::Errno;

use crate::layers::Layer;
use crate::log::OrLog;
use crate::tree;
use crate::tree::space::{Amount, Space};

/// Output is dropped a segment at a time.
const SEGMENT_BYTES: u64 = 8 << 20;
const MAX_SEGMENTS: usize = 4;

/// What a full spool holds on to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The latest. No piece is split between segments.
    Tail,
    /// The first two segments, and the latest.
    BothEnds,
}

/// Where a session's spools lie.
pub struct Shelf {
    layer: Arc<Layer>,
    /// What they have written since the disk became short.
    taken: Cell<Amount>,
}

impl Shelf {
    pub fn new(layer: Arc<Layer>) -> Self {
        Self { layer, taken: Cell::default() }
    }

    /// Fails if `more` would come out of what the disk keeps for other sessions.
    fn take(&self, more: Amount) -> io::Result<()> {
        let space = Space::of(self.layer.directory()?)?;
        let taken = space.short_part(self.taken.get() + more);
        if space.is_overdrawn_by(taken) {
            return Err(Errno::NOSPC.into());
        }
        self.taken.set(taken);
        Ok(())
    }
}

pub struct Spool {
    /// `None` if there was no room for one.
    shelf: Option<Rc<Shelf>>,
    run: Uuid,
    keep: Keep,
    /// The offsets that each file holds, ascending.
    segments: VecDeque<Range<u64>>,
    /// The last segment, while it is written.
    open: Option<File>,
    /// The pieces that could not be written and that a reader is yet to get, with their offsets. They follow every segment.
    unwritten: VecDeque<(u64, Vec<u8>)>,
    /// How much was ever appended.
    pub end: u64,
}

impl Spool {
    pub fn new(shelf: Option<Rc<Shelf>>, run: Uuid, keep: Keep) -> Self {
        Self { shelf, run, keep, segments: VecDeque::new(), open: None, unwritten: VecDeque::new(), end: 0 }
    }

    fn shelf(&self) -> io::Result<&Shelf> {
        self.shelf.as_deref().ok_or_else(|| Errno::NOSPC.into())
    }

    fn directory(&self) -> io::Result<Arc<OwnedFd>> {
        self.shelf()?.layer.directory()
    }

    pub fn kept_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.end - segment.start).sum()
    }

    fn room(&self) -> u64 {
        let last = self.segments.back().filter(|_| self.open.is_some());
        last.map_or(0, |last| SEGMENT_BYTES.saturating_sub(last.end - last.start))
    }

    /// What cannot be written, as on a full disk, is missing like what was dropped.
    pub fn append(&mut self, mut bytes: &[u8]) {
        if self.keep == Keep::BothEnds && (1..bytes.len() as u64).contains(&self.room()) {
            let fitting;
            (fitting, bytes) = bytes.split_at(self.room().try_into().unwrap_or(0));
            self.append(fitting);
        }
        if self.write(self.end, bytes).is_err() {
            self.open = None;
        }
        self.end += bytes.len() as u64;
    }

    /// Appends a piece that the reader at `offset` gets even if it cannot be written. The caller must bound how far
    /// that reader falls behind.
    pub fn append_for_reader(&mut self, bytes: Vec<u8>, offset: u64) {
        self.forget_unwritten(offset);
        let start = self.end;
        self.end += bytes.len() as u64;
        // Each failure ends a segment, so trying again at once could push out one that is yet to be read.
        if !self.unwritten.is_empty() || self.write(start, &bytes).is_err() {
            self.open = None;
            self.unwritten.push_back((start, bytes));
        }
    }

    /// Drops the pieces before `offset` that are only in memory.
    pub fn forget_unwritten(&mut self, offset: u64) {
        self.unwritten.drain(..self.unwritten.partition_point(|(start, _)| *start < offset));
    }

    fn write(&mut self, start: u64, bytes: &[u8]) -> io::Result<()> {
        const BLOCK_BYTES: u64 = 4096;
        let needs_segment = self.room() < bytes.len() as u64;
        let files = u64::from(needs_segment);
        self.shelf()?.take(Amount { bytes: bytes.len() as u64 + files * BLOCK_BYTES, inodes: files })?;
        if needs_segment {
            self.segments
                .back()
                .is_some_and(Range::is_empty)
                .then(|| self.drop_segment(self.segments.len() - 1));
            if self.segments.len() == MAX_SEGMENTS {
                self.drop_segment(if self.keep == Keep::Tail { 0 } else { 2 });
            }
            self.open = Some(tree::create_file(self.directory()?, self.name(start), 0o600)?);
            self.segments.push_back(start..start);
        }
        if let (Some(file), Some(last)) = (&self.open, self.segments.back_mut()) {
            file.write_all_at(bytes, last.end - last.start)?;
            last.end += bytes.len() as u64;
        }
        Ok(())
    }

    /// The first unbroken stretch that is kept at or after `offset`.
    pub fn span(&self, offset: u64) -> Range<u64> {
        let mut later = self.segments.iter().skip_while(|segment| segment.end <= offset.max(segment.start));
        let Some(first) = later.next() else { return self.end.max(offset)..self.end.max(offset) };
        offset.max(first.start)
            ..later.fold(first.end, |end, next| if next.start == end { next.end } else { end })
    }

    /// Up to `most` bytes from `offset`, or from the first offset after it that is kept, and that offset.
    pub fn read(&self, offset: u64, most: u64) -> io::Result<(u64, Vec<u8>)> {
        let Some(segment) = self.segments.iter().find(|segment| segment.end > offset.max(segment.start))
        else {
            let next = self.unwritten.get(self.unwritten.partition_point(|(start, _)| *start < offset));
            return Ok(next.cloned().unwrap_or((self.end.max(offset), Vec::new())));
        };
        let start = offset.max(segment.start);
        let mut bytes = vec![0; most.min(segment.end - start).try_into().unwrap_or(0)];
        let file = tree::open_file(self.directory()?, self.name(segment.start))?;
        file.read_exact_at(&mut bytes, start - segment.start).map(|()| (start, bytes))
    }

    /// Nothing more will be appended.
    pub fn close(&mut self) {
        self.open = None;
    }

    /// Drops all that is kept.
    pub fn clear(&mut self) {
        while !self.segments.is_empty() {
            self.drop_segment(0);
        }
    }

    fn drop_segment(&mut self, index: usize) {
        if let Some(segment) = self.segments.remove(index) {
            let name = self.name(segment.start);
            self.directory()
                .and_then(|directory| tree::remove_all(directory, &name))
                .or_log(format_args!("remove the output {name}"));
        }
    }

    fn name(&self, start: u64) -> String {
        format!("{}.{start}", self.run)
    }
}
