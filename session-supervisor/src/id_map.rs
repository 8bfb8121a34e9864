//! `workspace.own`: showing a workspace's files as the session's own.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::fork::Holder;
use crate::mounts::{self, Reach};
use crate::tree::{self, Attributes};

/// Exchanges the uid and gid of a workspace's owner with the session's. Being an exchange, it is its own inverse.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMap {
    pub owner: (u32, u32),
    pub session: (u32, u32),
}

impl IdMap {
    pub fn is_identity(self) -> bool {
        self.owner == self.session
    }

    pub fn apply(self, (uid, gid): (u32, u32)) -> (u32, u32) {
        let exchange = |id, a, b| {
            if id == a {
                b
            } else if id == b {
                a
            } else {
                id
            }
        };
        (exchange(uid, self.owner.0, self.session.0), exchange(gid, self.owner.1, self.session.1))
    }

    /// The attributes of `directory`, with owners exchanged.
    pub fn attributes_of(self, directory: &OwnedFd) -> io::Result<Attributes> {
        let attributes = Attributes::of_dir(directory)?;
        Ok(Attributes { owner: attributes.owner.map(|owner| self.apply(owner)), ..attributes })
    }

    /// A mount of `directory` at `point` that shows owners exchanged.
    pub fn mount(self, directory: &OwnedFd, point: &Path) -> io::Result<OwnedFd> {
        let holder = Holder::new(libc::CLONE_NEWUSER)?;
        std::fs::write(holder.file("uid_map"), id_map(self.owner.0, self.session.0))?;
        std::fs::write(holder.file("gid_map"), id_map(self.owner.1, self.session.1))?;
        let mount = mounts::clone(directory, Reach::One)?;
        mounts::map_ids(&mount, holder.namespace("user")?)?;
        mounts::attach(&mount, tree::open_trusted_dir(point)?)?;
        Ok(mount)
    }
}

/// Every other id maps to itself, since a file whose owner has no mapping cannot be copied up.
fn id_map(a: u32, b: u32) -> String {
    let low = a.min(b);
    let high = a.max(b);
    let extents = match low == high {
        true => vec![(0, 0, u32::MAX)],
        false => vec![
            (0, 0, low),
            (low, high, 1),
            (low + 1, low + 1, high - low - 1),
            (high, low, 1),
            (high + 1, high + 1, u32::MAX - high - 1),
        ],
    };
    let lines = extents.into_iter().filter(|&(.., count)| count > 0);
    lines.map(|(on_disk, shown, count)| format!("{on_disk} {shown} {count}\n")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_map_exchanges_two_ids_and_covers_the_rest() {
        assert_eq!(super::id_map(1000, 0), "0 1000 1\n1 1 999\n1000 0 1\n1001 1001 4294966294\n");
    }
}
