//! Keeping a persisted session's record true.

use std::cell::RefCell;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use isoexec_protocol::{Context, Host, Kind, Provenance, Result, Time, Uuid};
use rustix::fs::{self, FlockOperation};

use crate::commits::stamps::lock_by;
use crate::layers::Layer;
use crate::log::OrLog;
use crate::plan::{Plan, VolumeId};
use crate::record::{Record, Records};
use crate::storage::{Chain, Manifest, Storage};
use crate::{threads, tree};

/// For another supervisor to finish with a closed session, which may take a whole commit.
const LOCK_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Recorder {
    records: Records,
    record: RefCell<Record>,
    /// The layers that the record names.
    pinned: RefCell<Vec<Arc<Layer>>>,
    /// What the persisted workspaces began with. A merge may leave no other chain with these layers.
    origin: RefCell<Vec<Chain>>,
    lock: RefCell<Option<File>>,
}

/// What a closed session is opened for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Read,
    /// No one else serves it meanwhile.
    Write,
}

impl Recorder {
    /// `None` if nothing of the session is persisted. Writes no record yet.
    pub fn create(
        host: &Host,
        id: Uuid,
        plan: &Plan,
        created_at: Time,
        provenance: &Provenance,
    ) -> Result<Option<Self>> {
        let Some(upper_root) = host.upper_root.as_ref().filter(|_| plan.spec.retention().is_some()) else {
            return Ok(None);
        };
        let records = Records::under(upper_root);
        let lock = records.lock_file(id).cannot("make the session's record")?;
        fs::flock(&lock, FlockOperation::NonBlockingLockExclusive).cannot("lock the session's record")?;
        let plan = Arc::new(Plan::for_record(plan.spec.clone(), plan.volumes.iter().cloned()));
        let manifest = Manifest { plan, chains: Vec::new(), shell: Arc::default() };
        let mut record = Record::new(id, host.runtime_dir.0.clone(), created_at, manifest);
        record.provenance = provenance.clone();
        Ok(Some(Self::new(records, record, lock)))
    }

    /// Locks and reads the record of a closed session.
    pub fn open(host: &Host, id: Uuid, intent: Intent) -> Result<Self> {
        let unknown = || Kind::NoSession.because(format!("no session {id}"));
        let records = host.upper_root.as_deref().map(Records::under);
        let records = records.filter(|records| records.has(id)).ok_or_else(unknown)?;
        let lock = records.lock_file(id).cannot("open the session's lock")?;
        let operation = match intent {
            Intent::Read => FlockOperation::NonBlockingLockShared,
            Intent::Write => FlockOperation::NonBlockingLockExclusive,
        };
        if !lock_by(&lock, operation, Instant::now() + LOCK_TIMEOUT).cannot("lock the session's record")? {
            return Err(Kind::Conflict.because("the session is busy"));
        }
        let Some(record) = records.load(id).cannot("read the session's record")? else {
            // The record was removed while this process waited, and opening the lock may have made that anew.
            records.remove(id).or_log("remove the session's lock");
            return Err(unknown());
        };
        Ok(Self::new(records, record, lock))
    }

    fn new(records: Records, record: Record, lock: File) -> Self {
        Self {
            records,
            record: record.into(),
            pinned: RefCell::default(),
            origin: RefCell::default(),
            lock: Some(lock).into(),
        }
    }

    pub fn record(&self) -> Record {
        self.record.borrow().clone()
    }

    /// Takes charge of the pins of `storage`, which was opened from the record, and returns the chains that it began with.
    pub fn adopt(&self, storage: &Storage) -> Result<Vec<Chain>> {
        let mut pinned: Vec<_> = storage.volumes().iter().flat_map(|volume| volume.layers()).collect();
        let mut origin = Vec::new();
        for Chain { volume, layers: names, ledger } in self.record().origin {
            let mut layers = Vec::new();
            for name in names {
                let layer = match pinned.iter().find(|layer| layer.name() == name) {
                    Some(layer) => layer.clone(),
                    None => storage.store.open_layer(&name).cannot(format_args!("open the layer {name}"))?,
                };
                layers.push(layer);
            }
            pinned.extend(lacking(&layers, &pinned));
            origin.push(Chain { volume, layers, ledger });
        }
        self.pinned.replace(pinned);
        self.origin.replace(origin.clone());
        Ok(origin)
    }

    /// Has the next update leave out how `volume` began, which a commit has made meaningless.
    pub fn forget_origin(&self, volume: VolumeId) {
        self.origin.borrow_mut().retain(|chain| chain.volume != volume);
    }

    /// Writes the first record. A persisted root needs its image for as long as that exists.
    pub fn begin(&self, storage: &Storage) -> Result<()> {
        let id = self.record.borrow().id;
        let persisted = storage.volumes().iter().filter(|volume| volume.plan.is_durable());
        self.origin.replace(persisted.clone().map(|volume| volume.chain_of(volume.sealed.clone())).collect());
        for image in persisted.filter_map(|volume| volume.base.as_ref()?.stored()) {
            image.held.pin(id, &self.records.path(id)).cannot("keep the image")?;
        }
        self.update(storage)
    }

    /// Records what the persisted workspaces of `storage` consist of. The new layers are pinned before the record
    /// names them, and the old unpinned after, so a crash at any point leaves all that it names.
    pub fn update(&self, storage: &Storage) -> Result<()> {
        let persisted = storage.volumes().iter().filter(|volume| volume.plan.is_durable());
        let chains: Vec<_> = persisted.map(|volume| volume.chain_of(volume.layers())).collect();
        let mut record = self.record();
        record.manifest.chains = chains.iter().map(|chain| chain.by_name()).collect();
        let mut layers: Vec<_> = chains.into_iter().flat_map(|chain| chain.layers).collect();
        record.origin = self.origin.borrow().iter().map(Chain::by_name).collect();
        for chain in self.origin.borrow().iter() {
            layers.extend(lacking(&chain.layers, &layers));
        }

        let added = lacking(&layers, &self.pinned.borrow());
        let saved = added.iter().try_for_each(|layer| layer.pin(record.id));
        if let Err(error) = saved.and_then(|()| self.records.save(&record, false)) {
            added.iter().for_each(|layer| layer.unpin(record.id));
            return Err(error).cannot("write the session's record");
        }
        // The sync is off the request's path, but ahead of the removal of any layer that the old record named.
        self.sync_later();
        lacking(&self.pinned.borrow(), &layers).iter().for_each(|layer| layer.unpin(record.id));
        self.record.replace(record);
        self.pinned.replace(layers);
        Ok(())
    }

    fn sync_later(&self) {
        let paths = [self.records.path(self.record.borrow().id), self.records.directory().to_owned()];
        threads::later(move || {
            for path in paths {
                let synced = File::open(&path).and_then(|file| file.sync_all());
                tree::if_present(synced).or_log(format_args!("sync {path:?}"));
            }
        });
    }

    /// Starts the retention.
    pub fn close(&self) {
        let mut record = self.record();
        record.closed_at.get_or_insert(Time::now());
        record.death = None;
        // Without its closing time a record looks like a crash's, which is retained too.
        self.records.save(&record, false).or_log("record the session's end");
        self.sync_later();
        self.lock.take();
    }

    /// Gives up the record and its layers.
    pub fn purge(&self) -> Result<()> {
        let id = self.record.borrow().id;
        let removed = self.records.remove(id).cannot("remove the session's record");
        if removed.is_ok() {
            self.pinned.borrow().iter().for_each(|layer| layer.unpin(id));
        }
        self.lock.take();
        removed
    }
}

/// The layers of `all` that are not `within` the others.
fn lacking(all: &[Arc<Layer>], within: &[Arc<Layer>]) -> Vec<Arc<Layer>> {
    all.iter().filter(|layer| !within.iter().any(|other| Arc::ptr_eq(layer, other))).cloned().collect()
}

impl Drop for Recorder {
    /// A create that failed leaves no lock.
    fn drop(&mut self) {
        let record = self.record.get_mut();
        if record.manifest.chains.is_empty() {
            self.records.remove(record.id).or_log("remove the session's lock");
        }
    }
}
