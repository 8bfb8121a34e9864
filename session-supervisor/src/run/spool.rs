//! A run's kept output: a log of bounded size, in files, read by offset.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use isoexec_protocol::Uuid;

use crate::layers::Layer;
use crate::log::OrLog;
use crate::tree;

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

pub struct Spool {
    home: Arc<Layer>,
    run: Uuid,
    keep: Keep,
    /// The offsets that each file holds, ascending.
    segments: VecDeque<Range<u64>>,
    /// The last segment, while it is written.
    open: Option<File>,
    /// How much was ever appended.
    pub end: u64,
}

impl Spool {
    pub fn new(home: Arc<Layer>, run: Uuid, keep: Keep) -> Self {
        Self { home, run, keep, segments: VecDeque::new(), open: None, end: 0 }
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
        if self.write(bytes).is_err() {
            self.open = None;
        }
        self.end += bytes.len() as u64;
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.room() < bytes.len() as u64 {
            self.segments
                .back()
                .is_some_and(Range::is_empty)
                .then(|| self.drop_segment(self.segments.len() - 1));
            if self.segments.len() == MAX_SEGMENTS {
                self.drop_segment(if self.keep == Keep::Tail { 0 } else { 2 });
            }
            self.open = Some(tree::create_file(self.home.directory(), self.name(self.end), 0o600)?);
            self.segments.push_back(self.end..self.end);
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
            return Ok((self.end.max(offset), Vec::new()));
        };
        let start = offset.max(segment.start);
        let mut bytes = vec![0; most.min(segment.end - start).try_into().unwrap_or(0)];
        let file = tree::open_file(self.home.directory(), self.name(segment.start))?;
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
            tree::remove_all(self.home.directory(), &name).or_log(format_args!("remove the output {name}"));
        }
    }

    fn name(&self, start: u64) -> String {
        format!("{}.{start}", self.run)
    }
}
