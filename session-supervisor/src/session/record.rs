//! Keeping a persisted session's record true, and serving the session from it once it has closed.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use isoexec_protocol::{
    Context, Host, Kind, Ledger, Record, RecordedWorkspace, Records, Result, Spec, Time, Uuid,
};
use rustix::fs::{self, AtFlags, FlockOperation, OFlags};

use super::workspaces::Opened;
use super::{PATIENCE, Parts, Session};
use crate::artifacts::stamps::lock_by;
use crate::layers::{Layer, Pool, Stage, Volume};
use crate::view::owners::Exchange;
use crate::view::sources::open_link_free;
use crate::{threads, tree};

pub struct Recorder {
    records: Records,
    record: RefCell<Record>,
    /// The layers that the record names.
    pinned: RefCell<Vec<Arc<Layer>>>,
    lock: RefCell<Option<File>>,
}

impl Recorder {
    /// `None` if nothing of the session is persisted. Writes no record yet.
    pub fn open_new(host: &Host, id: Uuid, spec: &Spec, created_at: Time) -> Result<Option<Self>> {
        let Some(upper_root) = host.upper_root.as_ref().filter(|_| spec.retention().is_some()) else {
            return Ok(None);
        };
        let records = Records::under(upper_root);
        let lock = records.lock_file(id).cannot("make the session's record")?;
        fs::flock(&lock, FlockOperation::NonBlockingLockExclusive).cannot("lock the session's record")?;
        let record = Record {
            version: Record::VERSION,
            id,
            runtime_dir: host.runtime_dir.0.clone(),
            spec: spec.clone(),
            created_at,
            closed_at: None,
            death: None,
            workspaces: Vec::new(),
        };
        Ok(Some(Self { records, record: record.into(), pinned: RefCell::default(), lock: Some(lock).into() }))
    }

    /// The new layers are pinned before the record names them, and the old unpinned after, so a crash at any
    /// point leaves all that it names.
    fn update(&self, workspaces: Vec<RecordedWorkspace>, layers: Vec<Arc<Layer>>) -> io::Result<()> {
        let record = Record { workspaces, ..self.record.borrow().clone() };
        let (id, old) = (record.id, self.pinned.borrow().clone());
        let lacking = |from: &[Arc<Layer>], within: &[Arc<Layer>]| -> Vec<_> {
            from.iter()
                .filter(|layer| !within.iter().any(|other| Arc::ptr_eq(layer, other)))
                .cloned()
                .collect()
        };
        let (added, dropped) = (lacking(&layers, &old), lacking(&old, &layers));
        if let Err(error) =
            added.iter().try_for_each(|layer| layer.pin(id)).and_then(|()| self.records.save(&record, false))
        {
            added.iter().for_each(|layer| layer.unpin(id));
            return Err(error);
        }
        // Off the request's path, but ahead of the removal of any layer that the old record named.
        self.sync_later();
        dropped.iter().for_each(|layer| layer.unpin(id));
        self.record.replace(record);
        self.pinned.replace(layers);
        Ok(())
    }

    fn sync_later(&self) {
        let paths = [self.records.path(self.record.borrow().id), self.records.directory().to_owned()];
        threads::later(move || {
            paths.iter().for_each(|path| drop(File::open(path).and_then(|file| file.sync_all())))
        });
    }

    /// A way for a thread to put a workspace's ledger on disk.
    pub fn ledger_writer(&self, index: usize) -> impl Fn(&Ledger) -> Result<()> + Send + use<> {
        let (records, record) = (self.records.clone(), self.record.borrow().clone());
        move |ledger| {
            let mut record = record.clone();
            record
                .workspaces
                .iter_mut()
                .filter(|one| one.index == index)
                .for_each(|one| one.ledger = ledger.clone());
            records.save(&record, true).cannot("write the session's record")
        }
    }

    /// Starts the retention, or with `purge` gives everything up.
    pub fn close(&self, purge: bool) -> Result<()> {
        let mut record = self.record.borrow().clone();
        let closed = if purge {
            self.records
                .remove(record.id)
                .inspect(|()| self.pinned.borrow().iter().for_each(|layer| layer.unpin(record.id)))
        } else {
            (record.closed_at, record.death) = (record.closed_at.or(Some(Time::now())), None);
            self.sync_later();
            self.records.save(&record, false)
        };
        self.lock.take();
        // Without its closing time a record looks like a crash's, which is retained too.
        if purge { closed.cannot("remove the session's record") } else { Ok(()) }
    }
}

impl Drop for Recorder {
    /// A create that failed leaves no lock.
    fn drop(&mut self) {
        if self.record.get_mut().workspaces.is_empty() {
            let _ = self.records.remove(self.record.get_mut().id);
        }
    }
}

impl Session {
    /// Records `volumes` as what the session's persisted workspaces consist of.
    pub(super) fn record(&self, volumes: &[Volume]) -> Result<()> {
        let Some(recorder) = &self.recorder else { return Ok(()) };
        let persisted = || self.workspaces.iter().zip(volumes).filter(|(_, volume)| volume.is_durable);
        let workspaces = persisted().map(|(workspace, volume)| RecordedWorkspace {
            index: workspace.index,
            path: (&volume.dest).into(),
            layers: volume.layers().iter().map(|layer| layer.name()).collect(),
            owners: (workspace.owners.owner, workspace.owners.session),
            ledger: (*volume.ledger).clone(),
        });
        let layers = persisted().flat_map(|(_, volume)| volume.layers()).collect();
        recorder.update(workspaces.collect(), layers).cannot("write the session's record")
    }

    /// A closed session, with no namespace. Unless it is `to_read`, no one else serves it meanwhile.
    pub fn from_record(id: Uuid, host: Rc<Host>, to_read: bool) -> Result<Rc<Self>> {
        let unknown = || Kind::NoSession.because(format!("no session {id}"));
        let records = Records::under(host.upper_root.as_ref().ok_or_else(unknown)?);
        records.path(id).exists().then_some(()).ok_or_else(unknown)?;
        let lock = records.lock_file(id).cannot("open the session's lock")?;
        let how = if to_read {
            FlockOperation::NonBlockingLockShared
        } else {
            FlockOperation::NonBlockingLockExclusive
        };
        if !lock_by(&lock, how, Instant::now() + PATIENCE).cannot("lock the session's record")? {
            return Err(Kind::Conflict.because("the session is busy"));
        }
        let Some(record) = records.load(id).cannot("read the session's record")? else {
            let _ = records.remove(id);
            return Err(unknown());
        };

        Stage::leave_container_mounts()?;
        let stage = Arc::new(Stage::mount(&host, id)?);
        let (mut workspaces, mut volumes) = (Vec::new(), Vec::new());
        for recorded in &record.workspaces {
            let layers = recorded
                .layers
                .iter()
                .map(|name| stage.open_layer(name).cannot(format_args!("open the layer {name}")));
            let mut sealed = layers.collect::<Result<Vec<_>>>()?;
            let damaged = || Kind::Internal.because(format!("the record of session {id} is damaged"));
            let (top, spec) =
                sealed.pop().zip(record.spec.workspaces.get(recorded.index)).ok_or_else(damaged)?;
            let directory =
                tree::if_present(open_link_free(&recorded.path, OFlags::RDONLY | OFlags::DIRECTORY))
                    .cannot(format_args!("open {:?}", recorded.path))?;
            // Only a commit mounts the overlay.
            let may_commit = directory.is_some() && !to_read;
            let directory =
                directory.map_or_else(|| stand_in(&stage), Ok).cannot("stand in for the workspace")?;
            let owners = Exchange { owner: recorded.owners.0, session: recorded.owners.1 };
            let opened =
                Opened { index: recorded.index, spec, path: recorded.path.0.clone(), directory, owners };
            let id_mapped = if may_commit { opened.id_mapped(&stage)? } else { None };
            let (workspace, mut volume) =
                opened.with_top(id_mapped, Pool::Disk, top, recorded.ledger.clone())?;
            volume.sealed = sealed;
            workspaces.push(workspace);
            volumes.push(volume);
        }
        let (spec, created_at, death) = (record.spec.clone(), record.created_at, record.death.clone());
        let pinned = RefCell::new(volumes.iter().flat_map(Volume::layers).collect());
        let recorder = Some(Recorder { records, record: record.into(), pinned, lock: Some(lock).into() });
        let session =
            Self::new(Parts { id, host, spec, created_at, stage, volumes, workspaces, live: None, recorder });
        session.death.replace(death);
        Ok(session)
    }
}

/// The changes are worth having even if their workspace is gone. A removed, empty directory stands in for it.
fn stand_in(stage: &Stage) -> io::Result<std::os::fd::OwnedFd> {
    let path = stage.new_mount_point()?;
    let directory = tree::open_trusted_dir(&path)?;
    Ok(fs::unlinkat(fs::CWD, path, AtFlags::REMOVEDIR).map(|()| directory)?)
}
