//! One file's part of a patch, as `git diff --binary --full-index --no-renames` writes it.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use super::blob::{Blob, Mode};
use super::{binary, names, text};

/// At least one of the two versions is there. `deadline` is for finding short edits.
pub fn write(
    out: &mut impl Write,
    path: &Path,
    old: Option<&Blob>,
    new: Option<&Blob>,
    deadline: Instant,
) -> io::Result<()> {
    if let (Some(one), Some(other)) = (old, new)
        && (one.mode == Mode::Link) != (other.mode == Mode::Link)
    {
        write(out, path, old, None, deadline)?;
        return write(out, path, None, new, deadline);
    }
    let has_new_id = old.map(|blob| &blob.id) != new.map(|blob| &blob.id);
    let has_body = has_new_id && old.into_iter().chain(new).any(|blob| blob.size() > 0);
    let bytes = path.as_os_str().as_bytes();
    let has_space = bytes.contains(&b' ');
    // GNU patch needs quotes around a space that ends a name, and around any if there is no `---` line to go by.
    let needs_quotes = has_space && (!has_body || bytes.ends_with(b" "));
    let [old_name, new_name] = ["a", "b"].map(|side| names::quoted(side, path, needs_quotes));
    writeln!(out, "diff --git {old_name} {new_name}")?;
    let mut same_mode = String::new();
    match (old, new) {
        (Some(old), Some(new)) if old.mode == new.mode => same_mode = format!(" {}", old.mode),
        (Some(old), Some(new)) => writeln!(out, "old mode {}\nnew mode {}", old.mode, new.mode)?,
        (Some(old), None) => writeln!(out, "deleted file mode {}", old.mode)?,
        (None, Some(new)) => writeln!(out, "new file mode {}", new.mode)?,
        (None, None) => {}
    }
    if has_new_id {
        let absent = "0".repeat(old.or(new).map_or(0, |blob| blob.id.len()));
        let [old_id, new_id] = [old, new].map(|blob| blob.map_or(&absent, |blob| &blob.id));
        writeln!(out, "index {old_id}..{new_id}{same_mode}")?;
    }
    if !has_body {
        return Ok(());
    }
    let [Some(old_text), Some(new_text)] = [old, new].map(|blob| blob.map_or(Some(&[][..]), Blob::text))
    else {
        return binary::write(out, old, new);
    };
    // A tab marks the end of a name that has a space.
    let end = if has_space { "\t" } else { "" };
    for (mark, blob, name) in [("---", old, old_name), ("+++", new, new_name)] {
        match blob {
            Some(_) => writeln!(out, "{mark} {name}{end}")?,
            None => writeln!(out, "{mark} /dev/null")?,
        }
    }
    text::write(out, old_text, new_text, deadline)
}
