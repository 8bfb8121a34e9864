//! Writes a layer member by member, with any name and in any order.

use std::fs;

use isoexec_integration::host;
use tar::{Builder, EntryType, Header};

/// One member. It belongs to root unless it is changed.
#[derive(Clone)]
pub struct Member {
    pub kind: EntryType,
    pub mode: u32,
    pub owner: (u64, u64),
    pub modified: u64,
    pub content: Vec<u8>,
    /// Those of its PAX header, which has its name too.
    pub records: Vec<(String, Vec<u8>)>,
}

impl Member {
    pub fn new(kind: EntryType, path: &str) -> Self {
        let mode = if kind.is_dir() { 0o755 } else { 0o644 };
        Self { kind, mode, owner: (0, 0), modified: 1, content: Vec::new(), records: Vec::new() }
            .record("path", path)
    }

    pub fn record(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.records.push((key.into(), value.as_ref().into()));
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.record(&format!("SCHILY.xattr.{name}"), value)
    }
}

pub fn file(path: &str, content: impl Into<Vec<u8>>) -> Member {
    Member { content: content.into(), ..Member::new(EntryType::Regular, path) }
}

pub fn directory(path: &str) -> Member {
    Member::new(EntryType::Directory, path)
}

pub fn symlink(path: &str, target: &str) -> Member {
    Member::new(EntryType::Symlink, path).record("linkpath", target)
}

pub fn hard_link(path: &str, target: &str) -> Member {
    Member::new(EntryType::Link, path).record("linkpath", target)
}

/// A file of `size` bytes with one block of data at each of `offsets`, in GNU's format 1.0.
pub fn sparse(path: &str, size: u64, offsets: &[u64]) -> Member {
    let ranges: String = offsets.iter().map(|offset| format!("{offset}\n512\n")).collect();
    let mut content = format!("{}\n{ranges}", offsets.len()).into_bytes();
    content.resize(content.len().next_multiple_of(512), 0);
    content.extend(b"data".repeat(128 * offsets.len()));
    let facts = [("major", "1"), ("minor", "0"), ("name", path), ("realsize", &size.to_string())];
    let member = file("GNUSparseFile.0/file", content);
    facts.into_iter().fold(member, |member, (key, value)| member.record(&format!("GNU.sparse.{key}"), value))
}

pub fn tar(members: impl IntoIterator<Item = Member>) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for member in members {
        builder
            .append_pax_extensions(member.records.iter().map(|(key, value)| (&**key, &value[..])))
            .unwrap();
        let mut header = Header::new_ustar();
        header.set_entry_type(member.kind);
        header.set_mode(member.mode);
        header.set_uid(member.owner.0);
        header.set_gid(member.owner.1);
        header.set_mtime(member.modified);
        header.set_size(member.content.len() as u64);
        builder.append_data(&mut header, "member", &member.content[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

/// A layer with a shell, which leaves the root's attributes as they are.
pub fn shell() -> Vec<u8> {
    let busybox = fs::read(host::sh("/", "command -v busybox").trim()).unwrap();
    tar([
        directory("bin"),
        Member { mode: 0o755, ..file("bin/busybox", busybox) },
        symlink("bin/sh", "busybox"),
    ])
}
