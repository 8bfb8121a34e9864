//! Version 1 of the record, and its migration.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use isoexec_protocol::{BytePath, Death, Ledger, Spec, Time, Uuid};
use serde::Deserialize;

use crate::id_map::IdMap;
use crate::layers::Pool;
use crate::plan::{Plan, Role, VolumeId, VolumePlan};
use crate::storage::{Chain, Manifest};

#[derive(Deserialize)]
pub struct Record {
    id: Uuid,
    runtime_dir: PathBuf,
    spec: Spec,
    created_at: Time,
    closed_at: Option<Time>,
    death: Option<Death>,
    workspaces: Vec<Workspace>,
}

#[derive(Deserialize)]
struct Workspace {
    /// Its place in the spec.
    index: usize,
    path: BytePath,
    layers: Vec<String>,
    /// The uid and gid in the workspace, and those that stand for them in the layers.
    owners: ((u32, u32), (u32, u32)),
    ledger: Ledger,
}

impl Record {
    pub fn migrate(self) -> io::Result<super::Record> {
        let mut volumes = Vec::new();
        let mut chains = Vec::new();
        for Workspace { index, path, layers, owners: (owner, session), ledger } in self.workspaces {
            let asked = self.spec.workspaces.get(index).ok_or(io::ErrorKind::InvalidData)?;
            let id = VolumeId::Workspace(index);
            let owners = IdMap { owner, session };
            let role = Role::Workspace { limit: asked.max_size_bytes, is_durable: true, owners };
            volumes.push(VolumePlan {
                id,
                dest: path.clone(),
                base: Some(path),
                pool: Pool::Disk,
                role,
                is_resumed: false,
            });
            chains.push(Chain { volume: id, layers, ledger: Arc::new(ledger) });
        }
        let manifest =
            Manifest { plan: Arc::new(Plan::for_record(self.spec, volumes)), chains, shell: Arc::default() };
        let open = super::Record::new(self.id, self.runtime_dir, self.created_at, manifest);
        Ok(super::Record { closed_at: self.closed_at, death: self.death, ..open })
    }
}
