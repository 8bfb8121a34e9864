//! Everything about one session: its namespaces, mounts, shell, runs, files, changes and checkpoints.
//!
//! This crate is three of the executable's roles: [`supervise`], [`init`] and [`zygote`]. It knows no HTTP; it speaks
//! `isoexec_protocol` on a Unix socket. Inside, data goes one way: spec, `plan`, `storage`, `view`, and the shell of `run`.

mod artifacts;
mod cgroup;
mod client;
mod commits;
mod database;
mod executable;
mod files;
mod fork;
mod id_map;
mod image;
mod init;
mod isolator;
mod layers;
mod lease;
mod loan;
mod log;
mod mount_table;
mod mounts;
mod network;
mod plan;
pub mod probe;
mod process;
mod procfs;
mod quota;
pub mod record;
mod requests;
mod rights;
mod run;
mod sandbox;
mod server;
mod session;
pub mod shell_text;
mod snapshot;
mod spare;
mod storage;
mod tag;
#[cfg(test)]
mod testing;
mod threads;
mod transfer;
mod user;
mod view;
pub mod zygote;

use isoexec_tree as tree;

pub use crate::commits::stamps::last_commit;
pub use crate::executable::read_only_executable;
pub use crate::init::main as init;
pub use crate::network::join_sockets;
pub use crate::process::give_way;
pub use crate::server::main as supervise;
