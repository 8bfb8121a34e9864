//! Output as the inside of a JSON string. Every byte that a run prints passes through here, so it goes by blocks.

const BLOCK: usize = 32;

fn is_special(byte: u8) -> bool {
    // A byte beyond ASCII is special so that its character is checked.
    !(b' '..0x80).contains(&byte) | (byte == b'"') | (byte == b'\\')
}

/// How many bytes at the start stand for themselves.
fn plain_length(bytes: &[u8]) -> usize {
    // Without a branch inside, the compiler tests a whole block at once.
    let is_plain =
        |block: &&[u8; BLOCK]| block.iter().fold(0, |any, &byte| any | u8::from(is_special(byte))) == 0;
    let whole = bytes.as_chunks::<BLOCK>().0.iter().take_while(is_plain).count() * BLOCK;
    whole + bytes[whole..].iter().take_while(|&&byte| !is_special(byte)).count()
}

/// Appends `bytes`, escaped. What is not UTF-8 becomes U+FFFD.
pub fn push_json_text(out: &mut Vec<u8>, mut bytes: &[u8]) {
    loop {
        let (plain, rest) = bytes.split_at(plain_length(bytes));
        out.extend_from_slice(plain);
        let Some(&special) = rest.first() else { return };
        let mut used = 1;
        match special {
            b'\n' => out.extend(b"\\n"),
            b'\r' => out.extend(b"\\r"),
            b'\t' => out.extend(b"\\t"),
            b'"' | b'\\' => out.extend([b'\\', special]),
            ..0x20 => out.extend([
                b'\\',
                b'u',
                b'0',
                b'0',
                b'0' + (special >> 4),
                b"0123456789abcdef"[usize::from(special & 15)],
            ]),
            _ => {
                used = rest.iter().take_while(|byte| !byte.is_ascii()).count();
                push_beyond_ascii(out, &String::from_utf8_lossy(&rest[..used]));
            }
        }
        bytes = &rest[used..];
    }
}

/// Some readers of event streams, Python's among them, end a line at these three characters too.
fn push_beyond_ascii(out: &mut Vec<u8>, text: &str) {
    for character in text.chars() {
        match character {
            '\u{85}' => out.extend(b"\\u0085"),
            '\u{2028}' => out.extend(b"\\u2028"),
            '\u{2029}' => out.extend(b"\\u2029"),
            _ => out.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::api::tests::seeded())]

        #[test]
        fn any_bytes_read_back_as_their_text(pieces in prop::collection::vec(("[ -~]{0,70}", ".{0,3}", prop::collection::vec(any::<u8>(), 0..4)), 0..6)) {
            let bytes: Vec<u8> = pieces.into_iter().flat_map(|(plain, text, raw)| [plain.into_bytes(), text.into_bytes(), raw].concat()).collect();
            let mut json = vec![b'"'];
            super::push_json_text(&mut json, &bytes);
            json.push(b'"');
            prop_assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), String::from_utf8_lossy(&bytes));
        }
    }
}
