//! `workspace.own`: showing a workspace's files as the session's own.

use std::io;
use std::os::fd::OwnedFd;

use crate::fork::Holder;
use crate::layers::Stage;
use crate::mounts::{self, Reach};
use crate::tree::{self, Attributes};

/// Exchanges the uid and gid of a workspace's owner with the session's. Being an exchange, it is its own inverse.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Exchange {
    pub owner: (u32, u32),
    pub session: (u32, u32),
}

impl Exchange {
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

    /// A mount of `directory` on the stage that shows owners exchanged; `None` if that changes nothing.
    pub fn mount(self, stage: &Stage, directory: &OwnedFd) -> io::Result<Option<OwnedFd>> {
        if self.owner == self.session {
            return Ok(None);
        }
        let holder = Holder::new(libc::CLONE_NEWUSER)?;
        std::fs::write(holder.file("uid_map"), id_map(self.owner.0, self.session.0))?;
        std::fs::write(holder.file("gid_map"), id_map(self.owner.1, self.session.1))?;
        let mount = mounts::clone(directory, Reach::One)?;
        mounts::map_ids(&mount, holder.namespace("user")?)?;
        mounts::attach(&mount, tree::open_trusted_dir(&stage.new_mount_point()?)?)?;
        Ok(Some(mount))
    }
}

/// Every other id maps to itself, since a file whose owner has no mapping cannot be copied up.
fn id_map(a: u32, b: u32) -> String {
    let (low, high) = (a.min(b), a.max(b));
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
