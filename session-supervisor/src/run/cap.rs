//! The limit that a caller sets on a run's output.

/// The longest character in UTF-8.
const MAX_CHARACTER_BYTES: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct OutputCap {
    room: u64,
    is_text: bool,
    /// Whether anything has been dropped.
    pub is_exceeded: bool,
}

impl OutputCap {
    pub fn new(most: Option<u64>, is_text: bool) -> Self {
        Self { room: most.unwrap_or(u64::MAX), is_text, is_exceeded: false }
    }

    /// How many of the next `bytes` are kept.
    pub fn admit(&mut self, bytes: &[u8]) -> usize {
        let room = usize::try_from(self.room).unwrap_or(usize::MAX);
        let fitting = &bytes[..room.min(bytes.len())];
        // The rest of a character may be yet to come, so its first byte must decide.
        let would_be_cut = |&at: &usize| {
            let is_unfinished =
                |error: std::str::Utf8Error| error.valid_up_to() == 0 && error.error_len().is_none();
            str::from_utf8(&fitting[at..]).is_err_and(is_unfinished)
                && at + fitting[at].leading_ones() as usize > room
        };
        let mut near_the_limit = room.saturating_sub(MAX_CHARACTER_BYTES - 1)..fitting.len();
        let kept = near_the_limit.find(|at| self.is_text && would_be_cut(at)).unwrap_or(fitting.len());
        self.is_exceeded |= kept < bytes.len();
        self.room = if self.is_exceeded { 0 } else { self.room - kept as u64 };
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(output: &[u8], piece_bytes: usize, most: usize, is_text: bool) -> (Vec<u8>, bool) {
        let mut cap = OutputCap::new(Some(most as u64), is_text);
        let kept = output.chunks(piece_bytes).flat_map(|piece| &piece[..cap.admit(piece)]).copied().collect();
        (kept, cap.is_exceeded)
    }

    #[test]
    fn text_keeps_every_whole_character_that_fits_however_it_arrives() {
        let text = "aé€😀\n😀€éa";
        for most in 0..text.len() + 2 {
            let whole = (0..=most).rfind(|&at| text.is_char_boundary(at)).unwrap();
            for piece_bytes in 1..=text.len() {
                let is_exceeded = most < text.len();
                let bytes = text.as_bytes();
                assert_eq!(kept(bytes, piece_bytes, most, true), (bytes[..whole].into(), is_exceeded));
                assert_eq!(
                    kept(bytes, piece_bytes, most, false),
                    (bytes[..most.min(bytes.len())].into(), is_exceeded)
                );
            }
        }
    }

    #[test]
    fn a_byte_that_starts_no_character_is_kept() {
        assert_eq!(kept(b"caf\xe9\n", 5, 5, true), (b"caf\xe9\n".into(), false));
    }
}
