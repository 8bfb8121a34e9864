//! A workspace that a spare mounts before it is asked for.
//!
//! An overlay remembers what it has looked up, so nothing may be looked up in this one until its session begins.
//! Then it shows the workspace as it is at that moment, if only its root and the way there are the same.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use isoexec_protocol::{self as protocol, Context, Create, Kind, Ledger, Result};
use rustix::fs::OFlags;

use super::fork::Inheritance;
use super::sources::Sources;
use super::spare::Spare;
use super::workspaces::{Opened, Workspace, mount_overlays, pool_for};
use crate::layers::{Stage, Volume};
use crate::sandbox::Sandbox;
use crate::tree::{self, Attributes, Meta};
use crate::view::Layout;
use crate::view::owners::Exchange;
use crate::view::sources::{find_workspace, open_link_free};

pub struct Foreseen {
    spec: protocol::Workspace,
    workspace: Workspace,
    volume: Volume,
    /// As they were. They decide whether the shell could enter, and an overlay on one has looked the others up.
    parents: Vec<Identity>,
    /// If the shell stands in it already: its mount in the session's tree, and whether the shell can write there.
    entered: Option<(OwnedFd, bool)>,
}

/// Which directory it is, and who may use it.
struct Identity((u64, u64), Attributes);

impl Identity {
    fn of(directory: &OwnedFd) -> Option<Self> {
        let meta = Meta::of(directory).ok()?;
        Some(Self(meta.inode, Attributes::read(directory, "".as_ref(), &meta).ok()?))
    }

    fn of_parents(path: &Path) -> Option<Vec<Self>> {
        path.ancestors().skip(1).map(|parent| Self::of(&open_link_free(parent, OFlags::PATH).ok()?)).collect()
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 && self.1.same_access(&other.1)
    }
}

impl Foreseen {
    /// Whether the shell can write there, if it stands in it already.
    pub fn entered(&self) -> Option<bool> {
        self.entered.as_ref().map(|&(_, can_write)| can_write)
    }

    /// Makes it the workspace of a session that begins now.
    pub fn begin(self, stage: &Stage) -> Result<(Vec<Workspace>, Vec<Volume>)> {
        let Self { workspace, mut volume, .. } = self;
        volume.ledger =
            Arc::new(Ledger { began: stage.file_time().cannot("read the clock")?, ..Ledger::default() });
        workspace.free_bytes.set(volume.free_bytes());
        Ok((vec![workspace], vec![volume]))
    }

    /// Whether it lies over what `opened` is open on. If so, its root takes on the times that that has now.
    fn catch_up(&mut self, opened: &Opened<'_>) -> Option<()> {
        let volume = &mut self.volume;
        let then =
            Identity(Meta::of(&volume.base.as_ref()?.directory).ok()?.inode, (*volume.initial).clone());
        let now = Identity::of(&opened.directory)?;
        (volume.dest == opened.path && now == then && Identity::of_parents(&opened.path)? == self.parents)
            .then_some(())?;
        let Identity(_, attributes) = now;
        if attributes.times.last_modification != volume.initial.times.last_modification {
            rustix::fs::futimens(volume.root()?, &attributes.times).ok()?;
        }
        volume.initial = Arc::new(attributes);
        Some(())
    }

    /// Its mount in the session's tree, if that is at its path. A mount moves or goes with the directory beneath.
    fn open_in(&self, sandbox: &Sandbox) -> Option<OwnedFd> {
        let found = tree::open(sandbox.root(), tree::relative(&self.volume.dest), OFlags::PATH).ok()?;
        (Meta::of(&found).ok()?.inode == Meta::of(self.volume.root()?).ok()?.inode).then_some(found)
    }
}

impl Spare {
    /// Mounts `spec` on the stage. Whatever is wrong with it, a create will say.
    pub(super) fn foresee(&self, spec: protocol::Workspace) -> Option<Foreseen> {
        let path = find_workspace(&self.host, "", &spec.path).ok()?.real;
        // Mounting anything inside it would look up the way there.
        let mut others = self.table.points().into_iter().chain(self.host.state.iter().map(AsRef::as_ref));
        others.all(|other| other == path || !other.starts_with(&path)).then_some(())?;
        let parents = Identity::of_parents(&path)?;
        let pool = pool_for(&self.host, "", &path, spec.upper).ok()?;
        let directory = open_link_free(&path, OFlags::RDONLY | OFlags::DIRECTORY).ok()?;
        let opened = Opened { index: 0, spec: &spec, path, directory, owners: Exchange::default() };
        let (mut workspaces, mut volumes) =
            mount_overlays(&self.stage, vec![(opened, pool)], &mut Inheritance::default()).ok()?;
        Some(Foreseen { spec, workspace: workspaces.pop()?, volume: volumes.pop()?, parents, entered: None })
    }

    /// Shows it to the waiting shell, unless that would mount something inside it.
    pub(super) async fn enter(&mut self, foreseen: &mut Foreseen) -> Result<()> {
        let dest = &foreseen.volume.dest;
        let Some(fitted) = self.fitted.as_mut().filter(|_| !self.view.reaches(dest)) else { return Ok(()) };
        let volumes: Vec<_> = [&foreseen.volume].into_iter().chain(&fitted.volumes).cloned().collect();
        let layout = Layout::new(&volumes, &fitted.windows, &self.host.state, &self.table, &self.blanks)?;
        if layout.dests().any(|other| other != dest && other.starts_with(dest)) {
            return Ok(());
        }
        self.view = self.view.plan(layout.view(&volumes))?.apply(&self.sandbox).await?;
        let can_write = fitted.runner.begin(dest, None).await?;
        let moved = || Kind::Unavailable.because(format!("{dest:?} moved while it was being mounted"));
        foreseen.entered = Some((foreseen.open_in(&self.sandbox).ok_or_else(moved)?, can_write));
        Ok(())
    }

    /// What was foreseen, if `create` asks for just that. Of anything else, no trace stays in the session's tree.
    pub(super) async fn confirm(
        &mut self,
        create: &Create,
        sources: &Sources<'_>,
    ) -> Result<Option<Foreseen>> {
        let Some(mut foreseen) = self.foreseen.take() else { return Ok(None) };
        let is_right = create.foreseeable() == Some(&foreseen.spec)
            && sources.overlays.first().and_then(|(opened, _)| foreseen.catch_up(opened)).is_some();
        let Some(fitted) = self.fitted.as_mut().filter(|_| foreseen.entered.is_some()) else {
            return Ok(is_right.then_some(foreseen));
        };
        let stays =
            is_right && fitted.shape == create.spec.shape && foreseen.open_in(&self.sandbox).is_some();
        if let Some((mount, _)) = foreseen.entered.take_if(|_| !stays) {
            let dest = &foreseen.volume.dest;
            self.view.withdraw(dest, mount, &self.sandbox).await?;
            // The private directory that it lay in has its mount point, or has looked it up.
            for volume in fitted.volumes.iter_mut().filter(|volume| dest.starts_with(&volume.dest)) {
                let renewed = fitted.furniture.restarted(volume, &self.stage, Vec::new());
                *volume = renewed.cannot(format_args!("make {:?}", volume.dest))?;
            }
        }
        Ok(is_right.then_some(foreseen))
    }
}
