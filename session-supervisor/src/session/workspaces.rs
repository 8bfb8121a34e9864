//! Overlay workspaces: where their writes go, and what is kept about each.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{self as protocol, Context, Host, Kind, Ledger, Result, Upper};

use super::fork::Inheritance;
use crate::layers::usage::Gauge;
use crate::layers::{Base, Layer, Pool, Stage, Volume};
use crate::view::owners::Exchange;

/// The part of an overlay workspace that checkpoints do not replace.
pub struct Workspace {
    /// Its place in the spec.
    pub index: usize,
    pub owners: Exchange,
    /// Zero is none.
    pub limit: u64,
    pub gauge: Arc<Gauge>,
    /// What its file system had free at the last measurement.
    pub free_bytes: Cell<u64>,
}

/// An overlay workspace that is open but not mounted.
pub struct Opened<'a> {
    pub index: usize,
    pub spec: &'a protocol::Workspace,
    /// Free of links.
    pub path: PathBuf,
    pub directory: OwnedFd,
    pub owners: Exchange,
}

/// Where the upper of the workspace at `path`, which the request calls `field`, can lie.
pub fn pool_for(host: &Host, field: &str, path: &Path, upper: Upper) -> Result<Pool> {
    let refusal = match &host.upper_root {
        _ if !host.overlay => {
            return Err(Kind::Unsupported.because(format!("{field}: overlayfs is not available here")));
        }
        None => "the upper root cannot hold an overlay's upper; mount an emptyDir at --isolation-upper-root",
        Some(upper_root) if upper_root.starts_with(path) => "the upper root lies inside this workspace",
        Some(_) => return Ok(if upper == Upper::Memory { Pool::Memory } else { Pool::Disk }),
    };
    match upper {
        Upper::Memory | Upper::PreferDisk => Ok(Pool::Memory),
        Upper::Disk | Upper::Retained(_) => Err(Kind::Invalid.because(format!("{field}.persist: {refusal}"))),
    }
}

impl Opened<'_> {
    /// What `own` needs beneath the overlay, if anything.
    pub fn id_mapped(&self, stage: &Stage) -> Result<Option<OwnedFd>> {
        self.owners.mount(stage, &self.directory).map_err(|error| {
            Kind::Unsupported
                .because(format!("own: cannot make an id-mapped mount of {:?}: {error}", self.path))
        })
    }

    /// The workspace with `top` to take its writes. The volume is yet to be mounted.
    pub fn with_top(
        self,
        id_mapped: Option<OwnedFd>,
        pool: Pool,
        top: Arc<Layer>,
        ledger: Ledger,
    ) -> Result<(Workspace, Volume)> {
        let Self { index, spec, path, directory, owners } = self;
        let initial = owners.attributes_of(&directory).cannot(format_args!("read {path:?}"))?;
        let mut volume = Volume::new(path, Some(Base { directory, id_mapped }), initial, pool, top);
        volume.is_durable = spec.upper.retention().is_some();
        volume.ledger = Arc::new(ledger);
        let free_bytes = Cell::new(volume.free_bytes());
        Ok((
            Workspace { index, owners, limit: spec.max_size_bytes, gauge: Arc::default(), free_bytes },
            volume,
        ))
    }
}

/// Mounts each on the stage, over what it inherits.
pub fn mount_overlays(
    stage: &Stage,
    overlays: Vec<(Opened<'_>, Pool)>,
    inheritance: &mut Inheritance,
) -> Result<(Vec<Workspace>, Vec<Volume>)> {
    /// Room to go over the limit, so that a session which does is told so, and not that the disk is full.
    const HEADROOM_BYTES: u64 = 64 << 20;
    let in_memory: Vec<_> = overlays
        .iter()
        .filter(|(_, pool)| *pool == Pool::Memory)
        .map(|(opened, _)| opened.spec.max_size_bytes)
        .collect();
    if !in_memory.is_empty() {
        let size =
            in_memory.iter().fold(HEADROOM_BYTES, |size, limit| size.saturating_add(limit.saturating_mul(2)));
        stage
            .mount_memory_pool(if in_memory.contains(&0) { 0 } else { size.min(1 << 60) })
            .cannot("mount a tmpfs")?;
    }
    let began = stage.file_time().cannot("read the clock")?;
    let mount = |(opened, pool): (Opened<'_>, Pool)| {
        let path = opened.path.clone();
        let (sealed, ledger) =
            inheritance.take(&path).unwrap_or_else(|| (Vec::new(), Ledger { began, ..Ledger::default() }));
        let top = stage.new_layer(pool).cannot(format_args!("make an upper for {path:?}"))?;
        let id_mapped = opened.id_mapped(stage)?;
        let (workspace, volume) = opened.with_top(id_mapped, pool, top, ledger)?;
        Ok((workspace, volume.started(stage, sealed).cannot(format_args!("mount an overlay on {path:?}"))?))
    };
    overlays.into_iter().map(mount).collect()
}
