//! Download, whole or in part.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use isoexec_protocol::{Channel, Content, Context, Kind, Part, Reply, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::sockopt::socket_send_buffer_size;

use super::resolve::Place;
use super::{About, Files, Last, in_place};
use crate::transfer::Outflow;
use crate::tree::{self, CHUNK_BYTES, Meta};

/// Opens a regular file. Anything else is not even opened, since that alone can act on a FIFO or device.
pub(super) fn open_regular(place: &Place<'_>, asked: &Path) -> Result<(File, Meta)> {
    let found = in_place::look_up(|| place.open(OFlags::PATH)).about("read", asked)?;
    let meta = Meta::of(&found).about("read", asked)?;
    if meta.is_dir() {
        return Err(Errno::ISDIR).about("read", asked);
    } else if !meta.is_file() {
        return Err(Kind::Invalid.because(format!("cannot read {asked:?}: it is not a regular file")));
    }
    // Opening waits for an upload that is writing the file, so its size is known only afterwards.
    let file = File::open(tree::path_of(&found)).about("read", asked)?;
    let meta = Meta::of(&file).about("read", asked)?;
    Ok((file, meta))
}

impl Files {
    pub(super) fn download(&self, path: &Path, part: Part, client: &Channel) -> Result<()> {
        let (file, Meta { size, .. }) = open_regular(&self.resolve(path, Last::Follow)?, path)?;
        let range = match part {
            Part::Whole => 0..size,
            Part::Bytes { first, last } => first..size.min(last.saturating_add(1)),
            Part::Tail(length) => size.saturating_sub(length)..size,
            Part::Lines { skip, limit } => {
                client.send(&Reply::Content(Content { size, range: None }))?;
                let mut out = Outflow::buffered(client);
                let copied = copy_lines(BufReader::with_capacity(CHUNK_BYTES, file), skip, limit, &mut out);
                return copied.and_then(|()| out.flush()).about("read", path);
            }
        };
        if range.is_empty() && part != Part::Whole {
            return Err(
                Kind::BadRange.because(format!("the range lies outside the {size} bytes of {path:?}"))
            );
        }
        client
            .send(&Reply::Content(Content { size, range: Some((range.start, range.end - range.start)) }))?;
        // What is sent without a copy is still the file's own pages, which an upload may rewrite once the file is
        // closed. So the end is copied: more than the socket holds, which pushes all of those pages out first.
        let held = socket_send_buffer_size(client).cannot("ask the socket's size")? as u64;
        let end = range.end.saturating_sub(2 * held).max(range.start)..range.end;
        client.send_file(&file, range.start..end.start)?;
        for start in end.clone().step_by(CHUNK_BYTES) {
            let mut chunk =
                vec![0; usize::try_from(end.end - start).map_or(CHUNK_BYTES, |left| left.min(CHUNK_BYTES))];
            file.read_exact_at(&mut chunk, start).about("read", path)?;
            client.send_data(&chunk)?;
        }
        Ok(())
    }
}

/// Copies `limit` lines after the first `skip`, joined by `\n` and without CRs at their ends. No line is held whole.
fn copy_lines(mut from: impl BufRead, skip: u64, limit: u64, to: &mut impl Write) -> io::Result<()> {
    for _ in 0..skip {
        if from.skip_until(b'\n')? == 0 {
            return Ok(());
        }
    }
    // Held back until more text shows that they are not at an end.
    let mut lines = 0;
    let mut owes_newline = false;
    let mut carriage_returns = 0;
    while lines < limit {
        let buffer = from.fill_buf()?;
        if buffer.is_empty() {
            break;
        }
        let newline = memchr::memchr(b'\n', buffer);
        let piece = &buffer[..newline.unwrap_or(buffer.len())];
        let text = &piece[..piece.iter().rposition(|&byte| byte != b'\r').map_or(0, |last| last + 1)];
        if std::mem::take(&mut owes_newline) {
            to.write_all(b"\n")?;
        }
        if !text.is_empty() {
            (0..std::mem::take(&mut carriage_returns)).try_for_each(|_: usize| to.write_all(b"\r"))?;
            to.write_all(text)?;
        }
        carriage_returns += piece.len() - text.len();
        if newline.is_some() {
            (lines, owes_newline, carriage_returns) = (lines + 1, true, 0);
        }
        let used = piece.len() + usize::from(newline.is_some());
        from.consume(used);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_whatever_the_buffer() {
        for capacity in 1..12 {
            let lines = |skip, limit| {
                let mut copy = Vec::new();
                copy_lines(
                    BufReader::with_capacity(capacity, &b"a\r\n\nb\r\rc\r\r\nd\n"[..]),
                    skip,
                    limit,
                    &mut copy,
                )
                .unwrap();
                String::from_utf8(copy).unwrap()
            };
            assert_eq!(
                [lines(0, 9), lines(1, 2), lines(3, 1), lines(4, 1)],
                ["a\n\nb\r\rc\nd", "\nb\r\rc", "d", ""]
            );
        }
    }
}
