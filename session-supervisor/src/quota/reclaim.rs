//! Freeing the room that a session which was stopped for its size can do without.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use isoexec_protocol::{Context, Result};
use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom, Timestamps};
use rustix::io::Errno;

use crate::layers::Pool;
use crate::session::Session;
use crate::threads::on_thread;
use crate::tree::{self, Meta};

/// Smaller files of a workspace are not worth opening.
const WORTHWHILE_BYTES: u64 = 64 << 10;

/// Empties the files in the private directories' tops, which nothing can read again, and takes from the workspaces'
/// files what was allocated and never written. One `fallocate` can take a whole disk between two looks.
pub async fn give_back(session: &Session) -> Result<()> {
    let share = session.gate.share().await;
    // A rollback may have come first.
    if session.live().is_ok() {
        return Ok(());
    }
    let storage = session.storage(&share);
    on_thread(move || {
        let mut outcome = Ok(());
        for volume in storage.volumes().iter().filter(|volume| volume.plan.pool != Pool::Scratch) {
            let mut free = |directory: &OwnedFd, name: &OsStr, meta: &Meta| {
                let open = |flags| tree::open(directory, name, flags | OFlags::RDWR | OFlags::NONBLOCK);
                let freed = match volume.plan.has_changes() {
                    _ if !meta.is_file() || meta.allocated == 0 => Ok(()),
                    true if meta.allocated < WORTHWHILE_BYTES => Ok(()),
                    true => open(OFlags::empty()).and_then(|file| free_unwritten(&file.into(), meta)),
                    false => open(OFlags::TRUNC).map(drop),
                };
                if let Err(error) = tree::if_present(freed) {
                    outcome = Err(error);
                }
            };
            volume
                .top
                .upper()
                .and_then(|upper| tree::walk_named(&upper, &mut free))
                .cannot("read the upper")?;
        }
        outcome.cannot("free a file's room")
    })
    .await
}

/// Leaves the file's content, size and times as they are.
fn free_unwritten(file: &File, meta: &Meta) -> io::Result<()> {
    let mut offset = 0;
    let mut is_touched = false;
    while offset < meta.size {
        let hole = fs::seek(file, SeekFrom::Hole(offset))?;
        offset = match fs::seek(file, SeekFrom::Data(hole)) {
            Err(Errno::NXIO) => meta.size,
            data => data?,
        };
        if offset > hole {
            fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, hole, offset - hole)?;
            is_touched = true;
        }
    }
    // Truncating a file to its own size frees what lies past its end.
    if is_touched || meta.allocated > meta.size + WORTHWHILE_BYTES {
        file.set_len(meta.size)?;
        fs::futimens(file, &Timestamps { last_access: meta.accessed, last_modification: meta.modified })?;
    }
    Ok(())
}
