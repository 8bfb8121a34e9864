//! Putting a user's text into shell code, and reading it back.

/// Whether a shell can have a variable of this name.
pub fn is_variable_name(name: &[u8]) -> bool {
    name.first().is_some_and(|first| !first.is_ascii_digit())
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
}

/// Appends `text` to a script as one shell word that means just that text.
pub fn push_quoted(script: &mut Vec<u8>, text: &[u8]) {
    script.push(b'\'');
    for &byte in text {
        match byte {
            b'\'' => script.extend(b"'\\''"),
            _ => script.push(byte),
        }
    }
    script.push(b'\'');
}

/// The text that `word` means, as a shell quotes it when it lists its variables. `None` if a quote is not closed.
pub fn unquoted(mut word: &[u8]) -> Option<Vec<u8>> {
    #[derive(Clone, Copy)]
    enum Quote {
        None,
        Single,
        Double,
        Dollar,
    }
    let mut text = Vec::new();
    let mut quote = Quote::None;
    loop {
        (quote, word) = match (quote, word) {
            (Quote::None, []) => return Some(text),
            (_, []) => return None,
            (Quote::None, [b'\'', rest @ ..]) => (Quote::Single, rest),
            (Quote::None, [b'"', rest @ ..]) => (Quote::Double, rest),
            (Quote::None, [b'$', b'\'', rest @ ..]) => (Quote::Dollar, rest),
            (Quote::Single | Quote::Dollar, [b'\'', rest @ ..]) | (Quote::Double, [b'"', rest @ ..]) => {
                (Quote::None, rest)
            }
            (Quote::Dollar, [b'\\', rest @ ..]) => {
                let (byte, rest) = escaped(rest)?;
                text.push(byte);
                (quote, rest)
            }
            (Quote::None, [b'\\', byte, rest @ ..])
            | (Quote::Double, [b'\\', byte @ (b'"' | b'\\' | b'$' | b'`'), rest @ ..])
            | (_, [byte, rest @ ..]) => {
                text.push(*byte);
                (quote, rest)
            }
        };
    }
}

/// The byte that a backslash before `text` means inside `$'...'`, and what follows.
fn escaped(text: &[u8]) -> Option<(u8, &[u8])> {
    let digits = text.iter().take(3).take_while(|byte| (b'0'..=b'7').contains(byte)).count();
    if digits > 0 {
        return Some((u8::from_str_radix(str::from_utf8(&text[..digits]).ok()?, 8).ok()?, &text[digits..]));
    }
    let (&letter, rest) = text.split_first()?;
    let control = b"abEefnrtv"
        .iter()
        .position(|&known| known == letter)
        .map(|at| b"\x07\x08\x1b\x1b\x0c\n\r\t\x0b"[at]);
    Some((control.unwrap_or(letter), rest))
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_value_is_read_back_from_every_shell_s_listing() {
        let every_byte: Vec<u8> = (1..=u8::MAX).collect();
        let values = [&every_byte[..], b"", b"plain", b"a'b\"c\\d$e`f!", b"\n1\x012", "é \\n".as_bytes()];
        let listings = [("bash", "declare -p V"), ("bash", "set | grep -a ^V="), ("sh", "export -p")];
        for (value, (shell, listing)) in values.iter().flat_map(|value| listings.map(|each| (value, each))) {
            let _turn = crate::testing::hold_off_children();
            let mut command = Command::new(shell);
            command.env_clear().env("V", OsStr::from_bytes(value));
            let listed =
                command.args(["-c", &format!("unset PWD OLDPWD SHLVL; {listing}")]).output().unwrap().stdout;
            let word = &listed[memchr::memchr(b'=', &listed).unwrap() + 1..listed.len() - 1];
            assert_eq!(unquoted(word).as_deref(), Some(*value), "{}", listed.escape_ascii());
        }
    }
}
