//! The gateway and the command line. Both only start, find, ask and kill supervisors; all work on a session's
//! files and processes is the supervisor's.

mod api;
mod budget;
mod cli;
mod images;
mod metrics;
mod network;
mod on_image;
mod peers;
mod plain;
mod probe;
mod serve;
mod service;
mod settings;
mod supervisors;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use crate::cli::main;
pub use crate::images::{WORKER_ROLE, worker_main};

/// A panic aborts the process, so no lock is ever really poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
