//! Messages about a session's files.

use serde::{Deserialize, Serialize};

use crate::{BytePath, Time};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileRequest {
    Info(Vec<BytePath>),
    Search { path: BytePath, pattern: String },
    List { path: BytePath, depth: u64 },
    Download { path: BytePath, part: Part },
    Upload(BytePath, Permissions),
    Remove(Vec<BytePath>),
    Move(Vec<(BytePath, BytePath)>),
    SetPermissions(Vec<(BytePath, Permissions)>),
    Replace(Vec<(BytePath, Replacement)>),
    MakeDirectories(Vec<(BytePath, Permissions)>),
    RemoveDirectories(Vec<BytePath>),
    Pack(BytePath),
    Unpack(BytePath),
}

impl FileRequest {
    /// Whether a byte stream follows it.
    pub fn has_body(&self) -> bool {
        matches!(self, Self::Upload(..) | Self::Unpack(_))
    }

    /// Whether it can make the session hold more.
    pub fn takes_room(&self) -> bool {
        self.has_body() || matches!(self, Self::Replace(_) | Self::MakeDirectories(_))
    }
}

/// Which part of a file to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Whole,
    /// Both ends included.
    Bytes {
        first: u64,
        last: u64,
    },
    /// This many bytes from the end.
    Tail(u64),
    Lines {
        skip: u64,
        limit: u64,
    },
}

/// What is absent stays as it is, or gets its default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    pub mode: Option<u32>,
    pub owner: Option<String>,
    pub group: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replacement {
    pub old: String,
    pub new: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    pub path: BytePath,
    pub kind: FileKind,
    pub size: u64,
    pub modified_at: Time,
    pub created_at: Time,
    pub owner: String,
    pub group: String,
    pub mode: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

/// Announces data, which `Reply::Done` follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    pub size: u64,
    /// The first byte and the length, if they are known.
    pub range: Option<(u64, u64)>,
}
