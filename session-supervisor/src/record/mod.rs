//! The record of a persisted session: versioned JSON at `<upper-root>/records/<id>.json`.

mod v1;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use isoexec_protocol::{Death, Provenance, Spec, Status, Time, Uuid, ids_in};
use serde::{Deserialize, Serialize};

use crate::log::OrLog;
use crate::storage::{Chain, Manifest};
use crate::tree::if_present;

/// The format that this build writes.
const VERSION: u32 = 2;

/// All that is needed to diff and commit a session's persisted uppers without its supervisor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// The session.
    pub id: Uuid,
    /// Tells apart the records of gateways that share an upper root.
    pub runtime_dir: PathBuf,
    /// When it was created.
    pub created_at: Time,
    /// When it ended, which starts the retention.
    pub closed_at: Option<Time>,
    /// Why, if it died and has not been deleted since.
    pub death: Option<Death>,
    /// Its labels and its parent.
    #[serde(default, skip_serializing_if = "Provenance::is_empty")]
    pub provenance: Provenance,
    /// The layers are names under `<upper-root>/layers`, and the last of each chain took the writes.
    pub(crate) manifest: Manifest<String>,
    /// The chains that it began with, but for those of workspaces that it has committed to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) origin: Vec<Chain<String>>,
}

impl Record {
    pub(crate) fn new(id: Uuid, runtime_dir: PathBuf, created_at: Time, manifest: Manifest<String>) -> Self {
        Self {
            version: VERSION,
            id,
            runtime_dir,
            created_at,
            closed_at: None,
            death: None,
            provenance: Provenance::default(),
            manifest,
            origin: Vec::new(),
        }
    }

    fn parse(json: &[u8]) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match serde_json::from_slice::<Versioned>(json)?.version {
            1 => serde_json::from_slice::<v1::Record>(json)?.migrate(),
            VERSION => Ok(serde_json::from_slice(json)?),
            other => Err(io::Error::other(format!("its version, {other}, is from a later release"))),
        }
    }

    /// What the session was created from.
    pub fn spec(&self) -> &Spec {
        &self.manifest.plan.spec
    }

    /// As much of the session's status as outlives its supervisor.
    pub fn status(&self) -> Status {
        Status {
            id: self.id,
            spec: self.spec().clone(),
            supervisor_pid: 0,
            created_at: self.created_at,
            last_run_at: self.created_at,
            idle_since: None,
            stale: false,
            death: self.death.clone(),
            own_gid: None,
            own_uid: None,
            env_removed: Vec::new(),
            provenance: self.provenance.clone(),
            kept_alive_at: None,
            socket_time: None,
            commits_dir: None,
        }
    }

    /// When its retention ends, if that has started.
    pub fn expires_at(&self) -> Option<Time> {
        Some(self.closed_at?.after(Duration::from_secs(self.spec().retention().unwrap_or(0))))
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

    pub(crate) fn directory(&self) -> &Path {
        &self.0
    }

    pub(crate) fn path(&self, id: Uuid) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    /// Whether `id` has a record. In doubt, it has.
    pub(crate) fn has(&self, id: Uuid) -> bool {
        self.path(id).try_exists().unwrap_or(true)
    }

    /// Opens the file that stands for the record in `flock`. A live supervisor holds it alone; one that serves
    /// the closed session shares it to read and holds it alone to write.
    pub fn lock_file(&self, id: Uuid) -> io::Result<File> {
        File::options().append(true).create(true).open(self.path(id).with_extension("lock"))
    }

    /// Removes a record and its lock, as far as they exist.
    pub(crate) fn remove(&self, id: Uuid) -> io::Result<()> {
        if_present(fs::remove_file(self.path(id).with_extension("lock")))?;
        if_present(fs::remove_file(self.path(id))).map(drop)
    }

    /// The ids of all records.
    pub fn ids(&self) -> io::Result<Vec<Uuid>> {
        ids_in(&self.0, ".json")
    }

    /// Reads a record of any released version, if there is one.
    pub fn load(&self, id: Uuid) -> io::Result<Option<Record>> {
        if_present(fs::read(self.path(id)))?.map(|json| Record::parse(&json)).transpose()
    }

    /// Replaces a record, whole or not at all. With `sync`, the new one survives a power cut.
    pub fn save(&self, record: &Record, sync: bool) -> io::Result<()> {
        let draft = self.path(record.id).with_extension("draft");
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(record)?)?;
            if sync {
                file.sync_all()?;
            }
            fs::rename(&draft, self.path(record.id))?;
            if sync { File::open(&self.0)?.sync_all() } else { Ok(()) }
        };
        write().inspect_err(|_| if_present(fs::remove_file(&draft)).or_log(format_args!("remove {draft:?}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One session, as each version wrote it. These files never change.
    const V1: &str = include_str!("fixtures/v1.json");
    const V2: &str = include_str!("fixtures/v2.json");

    #[test]
    fn a_record_of_version_1_opens_whole() {
        let record = Record::parse(V1.as_bytes()).unwrap();
        assert_eq!(record.expires_at(), Some(Time(60_000_000_009)));
        assert_eq!(record, Record::parse(V2.as_bytes()).unwrap());
    }

    #[test]
    fn a_record_of_version_2_keeps_its_text() {
        assert_eq!(serde_json::to_string(&Record::parse(V2.as_bytes()).unwrap()).unwrap(), V2.trim_end());
    }

    #[test]
    fn a_later_version_is_refused_as_such() {
        let error = Record::parse(br#"{"version":3,"unheard_of":true}"#).unwrap_err();
        assert!(error.to_string().contains("later release"), "{error}");
    }
}
