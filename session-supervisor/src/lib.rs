//! Everything about one session: its namespaces, mounts, shell, runs, files, changes and checkpoints.
//!
//! This crate is two of the executable's roles, [`supervise`] and [`init`]. It knows no HTTP; it speaks
//! `isoexec_protocol` on a Unix socket.

mod artifacts;
mod cgroup;
mod client;
mod files;
mod fork;
mod init;
mod isolator;
mod layers;
mod mounts;
pub mod probe;
mod process;
mod procfs;
mod rights;
mod run;
mod sandbox;
mod server;
mod session;
mod threads;
mod transfer;
mod tree;
mod view;

use isoexec_protocol::{Context, Host, Result};

pub use crate::init::main as init;
pub use crate::server::main as supervise;

/// Removes what crashed supervisors left: layers, commit stamps and cgroups.
fn collect(host: &Host) -> Result<()> {
    if let Some(upper_root) = &host.upper_root {
        layers::collect(upper_root).cannot("collect unused layers")?;
    }
    artifacts::stamps::collect(&host.commits_dir()).cannot("collect commit stamps")?;
    host.cgroup.as_deref().map_or(Ok(()), cgroup::collect).cannot("collect unused cgroups")
}
