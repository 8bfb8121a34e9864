//! Overlay workspaces: where their writes go, and what is kept about each.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{self as protocol, Context, Host, Kind, Ledger, Result, Upper};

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
    /// The workspace with `top` to take its writes. The volume is yet to be mounted.
    pub fn with_top(
        self,
        stage: &Stage,
        pool: Pool,
        top: Arc<Layer>,
        ledger: Ledger,
    ) -> Result<(Workspace, Volume)> {
        let Self { index, spec, path, directory, owners } = self;
        let id_mapped = owners.mount(stage, &directory).map_err(|error| {
            Kind::Unsupported.because(format!("own: cannot make an id-mapped mount of {path:?}: {error}"))
        })?;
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
