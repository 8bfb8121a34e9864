//! Cutting output into events of whole lines.

/// A line is cut only where it would take an event past this, counted as JSON spells it. Some clients read no line
/// over 4 MiB, and the rest of that is for the event's other fields.
const MAX_EVENT_BYTES: usize = (4 << 20) - 256;
/// This much fits whatever it holds, since no byte is spelt with more than six.
const SURE_BYTES: usize = MAX_EVENT_BYTES / 6;

#[derive(Default)]
pub struct Lines {
    /// What has been read and not yet given out.
    pub buffer: Vec<u8>,
    /// How much of it is known to hold no line break.
    searched: usize,
}

impl Lines {
    /// The next event, if the buffer holds one. Where a line is cut depends on that line alone.
    pub fn next_event(&mut self) -> Option<Vec<u8>> {
        let first_break = memchr::memchr(b'\n', &self.buffer[self.searched..]).map(|at| self.searched + at);
        let length = match first_break {
            Some(at) if at < SURE_BYTES => {
                memchr::memrchr(b'\n', &self.buffer[..self.buffer.len().min(SURE_BYTES)]).unwrap_or(at) + 1
            }
            // A line that fits keeps its break, which alone would pass for an empty line.
            Some(at) => match fitting(&self.buffer[..at]) {
                whole if whole == at => at + 1,
                part => part,
            },
            // By then, a character that is still incomplete lies beyond the cut.
            None if self.buffer.len() > MAX_EVENT_BYTES + 3 => fitting(&self.buffer),
            None => {
                self.searched = self.buffer.len();
                return None;
            }
        };
        Some(self.take(length))
    }

    /// As much of what is there as fits an event, whole line or not.
    pub fn rest(&mut self) -> Option<Vec<u8>> {
        (!self.buffer.is_empty()).then(|| self.take(fitting(&self.buffer)))
    }

    /// Like [`Lines::rest`], but for a last character that is not yet whole.
    pub fn characters(&mut self) -> Option<Vec<u8>> {
        let whole = whole_characters(&self.buffer);
        (whole > 0).then(|| self.take(fitting(&self.buffer[..whole])))
    }

    fn take(&mut self, length: usize) -> Vec<u8> {
        let rest = self.buffer.split_off(length);
        self.searched = 0;
        std::mem::replace(&mut self.buffer, rest)
    }
}

/// How many bytes of `text` come before a last character that more bytes could complete.
pub fn whole_characters(text: &[u8]) -> usize {
    let is_unfinished = |start: &usize| {
        str::from_utf8(&text[*start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (text.len().saturating_sub(3)..text.len()).find(is_unfinished).unwrap_or(text.len())
}

/// How many bytes of `text` fit an event, in whole characters.
fn fitting(text: &[u8]) -> usize {
    if text.len() <= SURE_BYTES {
        return text.len();
    }
    let (mut length, mut spelt) = (0, 0);
    let mut add = |bytes: usize, character: char| {
        spelt += match character {
            '"' | '\\' | '\n' | '\r' | '\t' => 2,
            '\0'..' ' | '\u{85}' | '\u{2028}' | '\u{2029}' => 6,
            _ => character.len_utf8(),
        };
        let fits = spelt <= MAX_EVENT_BYTES;
        length += if fits { bytes } else { 0 };
        fits
    };
    for chunk in text.utf8_chunks() {
        let fits = chunk.valid().chars().all(|character| add(character.len_utf8(), character))
            && (chunk.invalid().is_empty() || add(chunk.invalid().len(), char::REPLACEMENT_CHARACTER));
        if !fits {
            break;
        }
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(pieces: &[&[u8]]) -> Vec<Vec<u8>> {
        let mut lines = Lines::default();
        let mut events = Vec::new();
        for piece in pieces {
            lines.buffer.extend(*piece);
            events.extend(std::iter::from_fn(|| lines.next_event()));
        }
        events.extend(std::iter::from_fn(|| lines.rest()));
        events
    }

    #[test]
    fn lines_stay_whole_across_reads() {
        assert_eq!(events(&[b"a", b"b\r\n\nc", b"d"]), [&b"ab\r\n\n"[..], b"cd"]);
    }

    #[test]
    fn cuts_do_not_depend_on_how_the_output_arrives() {
        let output = [&b"a\n"[..], &[0; SURE_BYTES], b"\n", &[0; SURE_BYTES + 1], b"\n"].concat();
        for size in [1000, 65_536, output.len()] {
            let events = events(&output.chunks(size).collect::<Vec<_>>());
            assert_eq!(events.iter().map(Vec::len).collect::<Vec<_>>(), [2, SURE_BYTES + 1, SURE_BYTES, 2]);
        }
    }

    #[test]
    fn a_long_line_is_cut_between_characters() {
        let line = "€".repeat(MAX_EVENT_BYTES);
        let events = events(&line.as_bytes().chunks(100_000).collect::<Vec<_>>());
        assert!(events.iter().all(|event| event.len() <= MAX_EVENT_BYTES && str::from_utf8(event).is_ok()));
        assert_eq!(events.concat(), line.as_bytes());
    }
}
