//! Putting a user's text into shell code.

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
