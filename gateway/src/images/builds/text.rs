//! A step's output as text.

/// How much of a step's output its error repeats.
const TAIL_BYTES: usize = 16 << 10;

/// Keeps back the start of a character until the rest has come.
#[derive(Default)]
pub struct Decoder(Vec<u8>);

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) -> String {
        self.0.extend(bytes);
        let unfinished = self.0.utf8_chunks().last().map_or(0, |last| last.invalid().len());
        let rest = self.0.split_off(self.0.len() - unfinished);
        let text = self.finish();
        self.0 = rest;
        text
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.0)).into_owned()
    }
}

/// The end of a text of any length.
#[derive(Default)]
pub struct Tail(String);

impl Tail {
    pub fn push(&mut self, text: &str) {
        self.0 += text;
        let excess = self.0.len().saturating_sub(TAIL_BYTES);
        let start = (excess..).find(|&at| self.0.is_char_boundary(at)).unwrap_or_default();
        self.0.drain(..start);
    }

    pub fn text(&self) -> String {
        self.0.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_character_is_cut() {
        let (mut decoder, mut tail) = (Decoder::default(), Tail::default());
        let bytes = ["€".repeat(TAIL_BYTES).as_bytes(), b"\xff\xe2"].concat();
        bytes.chunks(1000).for_each(|piece| tail.push(&decoder.feed(piece)));
        tail.push(&decoder.finish());
        assert_eq!(tail.text(), "€".repeat(TAIL_BYTES / 3 - 2) + "\u{fffd}\u{fffd}");
    }
}
