//! Notes of what a session found at the paths that it has written, or last committed there.
//!
//! They are lines of JSON in the journals of its layers, where a later line replaces an earlier.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use isoexec_protocol::{BytePath, FileKind, Time};
use serde::{Deserialize, Serialize};

use crate::layers::Layer;
use crate::tree::{Attributes, Digest, Meta};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Found {
    Nothing,
    /// The workspace changed here before a note could be taken. It differs from everything.
    Unknown(FileKind),
    /// Anything but a directory.
    File(File),
    Directory(Directory),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub kind: FileKind,
    pub access: Access,
    pub size: u64,
    pub modified: (i64, i64),
    /// Left out where it is costly and unlikely to matter. The workspace has it for as long as the stamp holds.
    pub content: Option<Digest>,
    /// The inode number and change time that it had in the workspace.
    pub stamp: (u64, Time),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    /// `None` if unknown.
    pub access: Option<Access>,
    pub modified: (i64, i64),
    /// Its number in the workspace; `None` if it may have been put there since the session began.
    pub inode: Option<u64>,
    /// Whether each name that it had has a note.
    pub is_listed: bool,
}

/// An entry's attributes but for its times, with the workspace's owners.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access(u32, (u32, u32), Digest);

impl Access {
    pub fn of(attributes: &Attributes) -> Self {
        let xattrs = attributes.xattrs.iter().flat_map(|(name, value)| [name.as_bytes(), value]);
        Self(attributes.mode, attributes.owner.unwrap_or_default(), Digest::of_all(xattrs))
    }

    pub fn mode(&self) -> u32 {
        self.0
    }
}

pub fn modified(meta: &Meta) -> (i64, i64) {
    (meta.modified.tv_sec, meta.modified.tv_nsec)
}

impl File {
    pub fn of(meta: &Meta, access: Access, content: Option<Digest>) -> Self {
        let stamp = (meta.inode.1, meta.changed);
        Self { kind: meta.file_kind(), access, size: meta.size, modified: modified(meta), content, stamp }
    }

    /// Whether `meta` is of the very file that was found, and nothing has touched that since.
    pub fn is_still(&self, meta: &Meta) -> bool {
        self.stamp == (meta.inode.1, meta.changed)
            && self.size == meta.size
            && self.modified == modified(meta)
    }
}

impl Directory {
    /// Whether `ours` has another time, and one that was set on purpose: a directory's time moves whenever its entries
    /// change, which they have between `began` and `now`.
    pub fn is_dated(&self, ours: &Meta, began: Time, now: Time) -> bool {
        // A mount point made at create can have the stamp just before `began`.
        modified(ours) != self.modified
            && !(Time(began.0.saturating_sub(1))..=now).contains(&ours.modified_at())
    }
}

impl Found {
    pub fn kind(&self) -> Option<FileKind> {
        match *self {
            Self::Nothing => None,
            Self::Unknown(kind) | Self::File(File { kind, .. }) => Some(kind),
            Self::Directory(_) => Some(FileKind::Directory),
        }
    }

    pub fn directory(&self) -> Option<Directory> {
        if let Self::Directory(directory) = self { Some(*directory) } else { None }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    At(BytePath, Found),
    UnnotedUntil(Time),
}

#[derive(Default)]
pub struct Note {
    pub found: Option<Found>,
    pub children: BTreeMap<OsString, Note>,
}

impl Note {
    pub fn child(&self, name: &OsStr) -> Option<&Self> {
        self.children.get(name)
    }
}

#[derive(Default)]
pub struct Notes {
    pub root: Note,
    /// The session's commits up to this time left no notes, as in layers of version 1.
    pub unnoted_until: Time,
    unsaved: Vec<u8>,
}

impl Notes {
    pub fn load(layers: &[Arc<Layer>]) -> io::Result<Self> {
        let mut notes = Self::default();
        for layer in layers {
            // A note that was cut short is one that was never taken.
            let journal = layer.read_journal(0)?;
            let lines =
                journal.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
            lines.for_each(|line| notes.apply(&line));
        }
        Ok(notes)
    }

    pub fn get(&self, path: &Path) -> Option<Found> {
        path.iter().try_fold(&self.root, Note::child)?.found
    }

    pub fn set(&mut self, path: &Path, found: Found) {
        self.add(&Line::At(path.into(), found));
    }

    pub fn set_unnoted_until(&mut self, time: Time) {
        self.add(&Line::UnnotedUntil(time));
    }

    fn add(&mut self, line: &Line) {
        self.apply(line);
        serde_json::to_writer(&mut self.unsaved, line).expect("a note is plain data");
        self.unsaved.push(b'\n');
    }

    fn apply(&mut self, line: &Line) {
        match line {
            Line::UnnotedUntil(time) => self.unnoted_until = *time,
            Line::At(path, found) => {
                let note = path
                    .iter()
                    .fold(&mut self.root, |note, name| note.children.entry(name.into()).or_default());
                note.found = Some(*found);
                if found.directory().is_none() {
                    note.children.clear();
                }
            }
        }
    }

    pub fn unsaved_bytes(&self) -> u64 {
        self.unsaved.len() as u64
    }

    /// If this fails, the next call tries the same notes again.
    pub fn save(&mut self, top: &Layer) -> io::Result<()> {
        top.append_to_journal(&self.unsaved).map(|()| self.unsaved = Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lines as they were first released. This file never changes.
    const JOURNAL: &str = include_str!("fixtures/journal.jsonl");

    #[test]
    fn every_kind_of_line_keeps_its_text() {
        let mut notes = Notes::default();
        JOURNAL.lines().for_each(|line| notes.add(&serde_json::from_str(line).unwrap()));
        assert_eq!(str::from_utf8(&notes.unsaved).unwrap(), JOURNAL);
        assert_eq!(notes.get(Path::new("src/a")).and_then(|found| found.kind()), Some(FileKind::File));
        assert_eq!(notes.get(Path::new("gone/inside")), None);
    }
}
