//! The paths that git accepts, and how it spells them.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Whether git would take `path`. One that it refuses would make it refuse the whole patch.
pub fn is_accepted(path: &Path) -> bool {
    path.file_name().is_some() && !names_on_windows(path).any(|name| name == b".git" || name == b"git~1")
}

/// Whether git would also take a link there.
pub fn is_accepted_for_link(path: &Path) -> bool {
    let is_short_form = |name: &[u8]| {
        matches!(name.strip_prefix(b"gitmod~"), Some([b'1'..=b'4']))
            || matches!(name.strip_prefix(b"gi7eba~"), Some([b'1'..=b'9']))
    };
    let last = names_on_windows(path).last();
    !(last.is_some_and(|name| name == b".gitmodules" || is_short_form(&name))
        || path.iter().any(|name| name.eq_ignore_ascii_case(".gitmodules")))
}

/// Each name of `path` as NTFS would read it, in lower case. Git guards against that on every system.
fn names_on_windows(path: &Path) -> impl Iterator<Item = Vec<u8>> {
    path.as_os_str().as_bytes().split(|byte| b"/\\".contains(byte)).map(|name| {
        let mut name = name.split(|&byte| byte == b':').next().unwrap_or_default();
        while let [rest @ .., b' ' | b'.'] = name {
            name = rest;
        }
        name.to_ascii_lowercase()
    })
}

/// `side/path`, as a C string if it needs that or `always`.
pub fn quoted(side: &str, path: &Path, always: bool) -> String {
    let bytes = path.as_os_str().as_bytes();
    let mut escaped = String::new();
    for &byte in bytes {
        match byte {
            0x07..=0x0d => escaped.extend(['\\', b"abtnvfr"[usize::from(byte - 0x07)].into()]),
            b'"' | b'\\' => escaped.extend(['\\', byte.into()]),
            b' '..=b'~' => escaped.push(byte.into()),
            _ => escaped += &format!("\\{byte:03o}"),
        }
    }
    let quote = if always || escaped.len() > bytes.len() { "\"" } else { "" };
    format!("{quote}{side}/{escaped}{quote}")
}
