//! The hunks of a text patch. A line ends with its `\n`, so a `\r` before that, or its absence, is part of the line.

use std::convert::Infallible;
use std::io::{self, Write};
use std::ops::Range;
use std::time::Instant;

use similar::algorithms::{DiffHook, myers};

const CONTEXT_LINES: usize = 3;
/// Comparing takes memory for each line. More than this, from the first difference to the last, are one edit.
const MAX_COMPARED_LINES: usize = 1 << 19;

/// Whole lines that others replace, as ranges of bytes.
struct Edit {
    old: Range<usize>,
    new: Range<usize>,
}

/// Once `deadline` has passed, edits take in lines that did not change.
pub fn write(out: &mut impl Write, old: &[u8], new: &[u8], deadline: Instant) -> io::Result<()> {
    let edits = edits(old, new, deadline);
    let are_close =
        |one: &Edit, next: &Edit| lines(&old[one.old.end..next.old.start]).nth(2 * CONTEXT_LINES).is_none();
    let mut old_side = Side { text: old, offset: 0, lines_before: 0 };
    let mut new_side = Side { text: new, offset: 0, lines_before: 0 };
    for hunk in edits.chunk_by(are_close) {
        let (first, last) = (&hunk[0], &hunk[hunk.len() - 1]);
        let before = length(lines(&old[..first.old.start]).rev().take(CONTEXT_LINES));
        let after = length(lines(&old[last.old.end..]).take(CONTEXT_LINES));
        let old_span = old_side.span(first.old.start - before..last.old.end + after);
        let new_span = new_side.span(first.new.start - before..last.new.end + after);
        writeln!(out, "@@ -{old_span} +{new_span} @@")?;
        let mut written = first.old.start - before;
        for edit in hunk {
            write_lines(out, b' ', &old[written..edit.old.start])?;
            write_lines(out, b'-', &old[edit.old.clone()])?;
            write_lines(out, b'+', &new[edit.new.clone()])?;
            written = edit.old.end;
        }
        write_lines(out, b' ', &old[written..written + after])?;
    }
    Ok(())
}

fn lines(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

fn length<'a>(lines: impl IntoIterator<Item = &'a [u8]>) -> usize {
    lines.into_iter().map(<[u8]>::len).sum()
}

fn write_lines(out: &mut impl Write, mark: u8, text: &[u8]) -> io::Result<()> {
    for line in lines(text) {
        out.write_all(&[mark])?;
        out.write_all(line)?;
        if !line.ends_with(b"\n") {
            out.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}

/// Numbers the lines of one version, from hunk to hunk.
struct Side<'a> {
    text: &'a [u8],
    offset: usize,
    lines_before: usize,
}

impl Side<'_> {
    /// The lines in `bytes`, as a hunk's header tells them.
    fn span(&mut self, bytes: Range<usize>) -> String {
        self.lines_before += lines(&self.text[self.offset..bytes.start]).count();
        self.offset = bytes.start;
        match lines(&self.text[bytes]).count() {
            0 => format!("{},0", self.lines_before),
            1 => format!("{}", self.lines_before + 1),
            count => format!("{},{count}", self.lines_before + 1),
        }
    }
}

fn edits(old: &[u8], new: &[u8], deadline: Instant) -> Vec<Edit> {
    let same = |(one, other)| (one == other).then_some(one);
    let start = length(lines(old).zip(lines(new)).map_while(same));
    let tail = length(lines(&old[start..]).rev().zip(lines(&new[start..]).rev()).map_while(same));
    let whole = Edit { old: start..old.len() - tail, new: start..new.len() - tail };
    let [old, new] = [&old[whole.old.clone()], &new[whole.new.clone()]];
    if old.is_empty() || new.is_empty() || lines(old).chain(lines(new)).nth(MAX_COMPARED_LINES).is_some() {
        return vec![whole];
    }
    let [old, new]: [Vec<_>; 2] = [old, new].map(|text| lines(text).collect());
    let mut gaps = Gaps { old: &old, new: &new, lines: (0, 0), bytes: (start, start), edits: Vec::new() };
    let Ok(()) = myers::diff_deadline(&mut gaps, &old, 0..old.len(), &new, 0..new.len(), Some(deadline));
    let Ok(()) = gaps.equal(old.len(), new.len(), 0);
    gaps.edits
}

/// Collects what lies between the runs of equal lines.
struct Gaps<'a> {
    old: &'a [&'a [u8]],
    new: &'a [&'a [u8]],
    /// Where the last run ended, in the old version and the new.
    lines: (usize, usize),
    bytes: (usize, usize),
    edits: Vec<Edit>,
}

impl DiffHook for Gaps<'_> {
    type Error = Infallible;

    fn equal(&mut self, old_index: usize, new_index: usize, count: usize) -> Result<(), Infallible> {
        let length = |lines: &[&[u8]]| length(lines.iter().copied());
        let old = self.bytes.0..self.bytes.0 + length(&self.old[self.lines.0..old_index]);
        let new = self.bytes.1..self.bytes.1 + length(&self.new[self.lines.1..new_index]);
        let run = length(&self.old[old_index..old_index + count]);
        self.lines = (old_index + count, new_index + count);
        self.bytes = (old.end + run, new.end + run);
        if !old.is_empty() || !new.is_empty() {
            self.edits.push(Edit { old, new });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    /// Applies hunks strictly: each at its stated lines, with its stated counts.
    fn applied(old: &str, patch: &str) -> String {
        let patch = patch.replace("\n\\ No newline at end of file\n", "$\n");
        let old: Vec<_> = old.split_inclusive('\n').collect();
        let mut new = Vec::new();
        let mut taken = 0;
        for hunk in patch.split("@@ -").skip(1) {
            let (header, body) = hunk.split_once(" @@\n").unwrap();
            let span = |text: &str| {
                let (first, count) = text.split_once(',').unwrap_or((text, "1"));
                let [first, count] = [first, count].map(|number| number.parse::<usize>().unwrap());
                let start = if count == 0 { first } else { first - 1 };
                start..start + count
            };
            let (old_span, new_span) = header.split_once(" +").map(|(a, b)| (span(a), span(b))).unwrap();
            let side = |other| -> Vec<_> {
                let lines = body.split_inclusive('\n').filter(|line| !line.starts_with(other));
                lines.map(|line| line[1..].replace("$\n", "")).collect()
            };
            assert_eq!(side('+'), old[old_span.clone()]);
            new.extend(old[taken..old_span.start].iter().map(|line| line.to_string()));
            assert_eq!(new.len(), new_span.start);
            new.extend(side('-'));
            assert_eq!(new.len(), new_span.end);
            taken = old_span.end;
        }
        new.concat() + &old[taken..].concat()
    }

    proptest! {
        #[test]
        fn hunks_turn_the_old_text_into_the_new_even_with_no_time(
            old in "([ab]?\r?\n){0,40}a?", new in "([ab]?\r?\n){0,40}a?", seconds in 0..2_u64,
        ) {
            prop_assume!(old != new);
            let mut patch = Vec::new();
            let deadline = Instant::now() + Duration::from_secs(seconds * 60);
            write(&mut patch, old.as_bytes(), new.as_bytes(), deadline).unwrap();
            prop_assert_eq!(applied(&old, str::from_utf8(&patch).unwrap()), new);
        }
    }
}
