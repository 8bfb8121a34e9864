//! The container's files that a spare masks or copies. A mount on a directory goes when that is replaced.

use std::path::{Path, PathBuf};

use isoexec_protocol::Time;
use rustix::fs::OFlags;

use crate::database::{GROUPS, USERS};
use crate::plan::{HOSTNAME, HOSTS, RESOLV_CONF};
use crate::tree::{Meta, Root};

#[derive(PartialEq)]
pub struct Originals(Vec<Option<Version>>);

/// An inode, and the time that tells it from a later one with that number.
type Version = ((u64, u64), Option<Time>);

impl Originals {
    pub fn now(root: &Root, masked: &[PathBuf]) -> Self {
        let meta = |path: &Path| root.follow(path, OFlags::PATH).and_then(Meta::of).ok();
        let masked = masked.iter().map(|path| meta(path).map(|meta| (meta.inode, meta.born)));
        let copied = [USERS, GROUPS, HOSTS, HOSTNAME, RESOLV_CONF]
            .map(|path| meta(path.as_ref()).map(|meta| (meta.inode, Some(meta.changed))));
        Self(masked.chain(copied).collect())
    }
}
