//! The record of a persisted session: versioned JSON at `<upper-root>/records/<id>.json`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{BytePath, Death, FileKind, Spec, Time};

/// All that is needed to diff and commit a session's persisted uppers without its supervisor.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// [`Record::VERSION`] when written.
    pub version: u32,
    /// The session.
    pub id: Uuid,
    /// Tells apart the records of gateways that share an upper root.
    pub runtime_dir: PathBuf,
    /// What it was created from.
    pub spec: Spec,
    /// When it was created.
    pub created_at: Time,
    /// When it ended, which starts the retention.
    pub closed_at: Option<Time>,
    /// Why, if it died and has not been deleted since.
    pub death: Option<Death>,
    /// The persisted workspaces.
    pub workspaces: Vec<RecordedWorkspace>,
}

/// One persisted overlay.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedWorkspace {
    /// Its place in the spec.
    pub index: usize,
    /// The lower directory, free of links.
    pub path: BytePath,
    /// Names under `<upper-root>/layers`, oldest first. The last took the writes.
    pub layers: Vec<String>,
    /// The uid and gid in the workspace, and those that stand for them in the layers. They differ only with `own`.
    pub owners: ((u32, u32), (u32, u32)),
    /// What its commits did.
    pub ledger: Ledger,
}

/// What a session's own commits did to its workspace, so that changes can still be told against the original.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// When the session first saw the workspace, on the clock that stamps files.
    pub began: Time,
    /// When its commits started and ended. A change stamped within one is its own.
    pub commits: Vec<(Time, Time)>,
    /// Whether another session committed before one of its own commits did.
    pub stale: bool,
    /// Paths that the original lacked. What lies beneath one is not listed.
    pub added: BTreeSet<BytePath>,
    /// Paths of the original that were removed or replaced whole.
    pub removed: BTreeSet<(BytePath, FileKind)>,
}

impl Ledger {
    /// The same history for an upper that starts anew, against the workspace as it is now.
    pub fn for_empty_upper(&self) -> Self {
        Self { began: self.began, commits: self.commits.clone(), stale: self.stale, ..Self::default() }
    }
}

impl Record {
    /// The format that this build writes.
    pub const VERSION: u32 = 1;

    /// When its retention ends, if that has started.
    pub fn expires_at(&self) -> Option<Time> {
        Some(self.closed_at?.after(Duration::from_secs(self.spec.retention().unwrap_or(0))))
    }
}

/// The directory of records.
#[derive(Debug, Clone)]
pub struct Records(PathBuf);

impl Records {
    /// The records under `upper_root`.
    pub fn under(upper_root: &Path) -> Self {
        Self(upper_root.join("records"))
    }

    /// The directory itself.
    pub fn directory(&self) -> &Path {
        &self.0
    }

    /// Where the record of `id` is, or would be.
    pub fn path(&self, id: Uuid) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    /// Opens the file that stands for the record in `flock`. A live supervisor holds it alone; one that serves
    /// the closed session shares it to read and holds it alone to write.
    pub fn lock_file(&self, id: Uuid) -> io::Result<File> {
        File::options().append(true).create(true).open(self.path(id).with_extension("lock"))
    }

    /// Removes a record and its lock.
    pub fn remove(&self, id: Uuid) -> io::Result<()> {
        let _ = fs::remove_file(self.path(id).with_extension("lock"));
        fs::remove_file(self.path(id))
    }

    /// The ids of all records.
    pub fn ids(&self) -> io::Result<Vec<Uuid>> {
        crate::host::ids_in(&self.0, ".json")
    }

    /// Reads a record, if there is one.
    pub fn load(&self, id: Uuid) -> io::Result<Option<Record>> {
        let record: Record = match fs::read(self.path(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        if record.version > Record::VERSION {
            return Err(io::Error::other(format!(
                "its version, {}, is from a later release",
                record.version
            )));
        }
        Ok(Some(record))
    }

    /// Replaces a record, whole or not at all. With `sync`, the new one survives a power cut.
    pub fn save(&self, record: &Record, sync: bool) -> io::Result<()> {
        let (path, draft) = (self.path(record.id), self.0.join(format!("{}.draft", record.id)));
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(record)?)?;
            if sync {
                file.sync_all()?;
            }
            fs::rename(&draft, path)?;
            if sync { File::open(&self.0)?.sync_all() } else { Ok(()) }
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}
