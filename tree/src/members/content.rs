//! The content of a member that is a file, which may have holes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use isoexec_protocol::{Failure, Result};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{BLOCK_BYTES, MAX_HEADER_BYTES, Member, refusal};
use crate::CHUNK_BYTES;

pub enum Holes {
    None,
    /// In GNU's old format, the headers give the offset and length of each piece of data.
    Listed(Vec<(u64, u64)>),
    /// In GNU's format 1.0, which the library does not know, the content opens with a map.
    Mapped,
}

impl Holes {
    /// From a member's `header` and the `extensions` after it, which the library has checked.
    pub fn listed(header: &Header, extensions: &[u8]) -> io::Result<Self> {
        let mut ranges = Vec::new();
        let mut take = |listed: &[GnuSparseHeader]| {
            listed.iter().filter(|range| !range.is_empty()).try_for_each(|range| {
                ranges.push((range.offset()?, range.length()?));
                io::Result::Ok(())
            })
        };
        take(header.as_gnu().map_or(&[], |header| &header.sparse))?;
        for block in extensions.chunks_exact(BLOCK_BYTES) {
            let mut extension = GnuExtSparseHeader::new();
            extension.as_mut_bytes().copy_from_slice(block);
            take(extension.sparse())?;
        }
        Ok(Self::Listed(ranges))
    }
}

impl Member<'_> {
    /// Refuses a map of holes that does not fit its file. This uses up the content.
    pub fn check_holes(&mut self) -> Result<()> {
        let is_mapped = matches!(self.holes, Holes::Mapped);
        match is_mapped && read_map(&mut BufReader::new(&mut self.content), self.stored, self.size).is_none()
        {
            true => Err(damaged_map(&self.path)),
            false => Ok(()),
        }
    }

    /// Writes a file's content, holes as holes.
    pub fn write_to(&mut self, file: &File) -> io::Result<()> {
        self.for_each_chunk(|offset, chunk| file.write_all_at(chunk, offset))?;
        file.set_len(self.size)
    }

    /// Calls `visit` with each piece of a file's data and its offset, in order. What it leaves out is holes.
    pub fn for_each_chunk(&mut self, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let (ranges, mut content) = self.data().map_err(io::Error::other)?;
        ranges.into_iter().try_for_each(|range| {
            pass_on((&mut content).take(range.end - range.start), range.start, &mut visit)
        })
    }

    /// The parts of a file that are not holes, and their bytes, end to end.
    pub fn data(&mut self) -> Result<(Vec<Range<u64>>, impl BufRead)> {
        let capacity = CHUNK_BYTES.min(self.stored.try_into().unwrap_or(usize::MAX));
        let mut content = BufReader::with_capacity(capacity, &mut self.content);
        let pieces = match &mut self.holes {
            Holes::None => vec![(0, self.stored)],
            Holes::Listed(pieces) => std::mem::take(pieces),
            Holes::Mapped => {
                read_map(&mut content, self.stored, self.size).ok_or_else(|| damaged_map(&self.path))?
            }
        };
        let data_bytes = pieces.iter().map(|(_, length)| length).sum();
        Ok((
            pieces.into_iter().map(|(offset, length)| offset..offset + length).collect(),
            content.take(data_bytes),
        ))
    }
}

fn damaged_map(path: &Path) -> Failure {
    refusal(format_args!("has a sparse file whose map is damaged: {path:?}"))
}

fn pass_on(
    mut data: impl BufRead,
    mut offset: u64,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    while let chunk @ [_, ..] = data.fill_buf()? {
        visit(offset, chunk)?;
        let length = chunk.len();
        offset += length as u64;
        data.consume(length);
    }
    Ok(())
}

/// Decimal lines, padded to a block: a count, then that many offsets and lengths.
///
/// `None` unless they are in order, lie within `size` bytes, and have their data within the `stored` ones.
fn read_map(content: &mut impl BufRead, stored: u64, size: u64) -> Option<Vec<(u64, u64)>> {
    let mut map = content.take(MAX_HEADER_BYTES);
    let mut number = || {
        let mut line = String::new();
        map.read_line(&mut line).ok()?;
        line.trim_end().parse::<u64>().ok()
    };
    let mut ranges = Vec::new();
    let mut end = 0;
    let mut data_bytes = 0;
    for _ in 0..number()? {
        let offset = number().filter(|&offset| offset >= end)?;
        let length = number()?;
        end = offset.checked_add(length).filter(|&end| end <= size)?;
        data_bytes += length;
        ranges.extend((length > 0).then_some((offset, length)));
    }
    let padding = map.limit() % BLOCK_BYTES as u64;
    let map_bytes = MAX_HEADER_BYTES - map.limit() + padding;
    io::copy(&mut map.take(padding), &mut io::sink()).ok()?;
    (map_bytes + data_bytes <= stored).then_some(ranges)
}
