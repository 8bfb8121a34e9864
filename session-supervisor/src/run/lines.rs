//! Cutting output into events of whole lines.

/// A line is cut only where it would take an event past this.
pub const MAX_EVENT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Lines {
    /// What has been read and not yet given out.
    pub buffer: Vec<u8>,
    /// How much of it is known to hold no line break.
    searched: usize,
}

impl Lines {
    /// The next event, if the buffer holds one.
    pub fn next_event(&mut self) -> Option<Vec<u8>> {
        let window = &self.buffer[..self.buffer.len().min(MAX_EVENT_BYTES)];
        let length = match memchr::memrchr(b'\n', &window[self.searched..]) {
            Some(last) => self.searched + last + 1,
            None if self.buffer.len() > MAX_EVENT_BYTES => {
                let starts_character = |at: &usize| self.buffer[*at] & 0xc0 != 0x80;
                (MAX_EVENT_BYTES - 3..=MAX_EVENT_BYTES)
                    .rev()
                    .find(starts_character)
                    .unwrap_or(MAX_EVENT_BYTES)
            }
            None => {
                self.searched = window.len();
                return None;
            }
        };
        let rest = self.buffer.split_off(length);
        self.searched = 0;
        Some(std::mem::replace(&mut self.buffer, rest))
    }

    /// Whatever is there, whole line or not.
    pub fn rest(&mut self) -> Option<Vec<u8>> {
        Some(std::mem::take(self).buffer).filter(|rest| !rest.is_empty())
    }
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
        events.extend(lines.rest());
        events
    }

    #[test]
    fn lines_stay_whole_across_reads() {
        assert_eq!(events(&[b"a", b"b\r\n\nc", b"d"]), [&b"ab\r\n\n"[..], b"cd"]);
    }

    #[test]
    fn a_long_line_is_cut_between_characters() {
        let line = "€".repeat(MAX_EVENT_BYTES);
        let events = events(&line.as_bytes().chunks(100_000).collect::<Vec<_>>());
        assert!(events.iter().all(|event| event.len() <= MAX_EVENT_BYTES && str::from_utf8(event).is_ok()));
        assert_eq!(events.concat(), line.as_bytes());
    }
}
