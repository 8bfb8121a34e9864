//! Starting supervisors, finding them and talking to them.

mod calls;
mod launcher;
mod link;
mod process;
mod retention;
mod spares;
mod table;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::launcher::{Launched, Launcher};
pub use self::link::{Link, unexpected};
pub use self::process::Process;
pub use self::retention::{load_record, mark_lost};
pub use self::table::{Created, Seen, Sessions};

/// A panic aborts the process, so no lock is ever really poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
