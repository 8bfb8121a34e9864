//! What is mounted where in a session, beyond the isolator's base mounts.
//!
//! A [`Layout`] says what belongs where. The [`View`] remembers what is mounted, and has `init` make up the
//! difference: from nothing to a spare, from a spare to a session, from one checkpoint to the next.

mod layout;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use isoexec_protocol::{Context, Result};
use rustix::fs::OFlags;
use rustix::mount::MountAttrFlags;

pub use self::layout::{BindMount, Container, Layout};
use crate::init::messages::Step;
use crate::mounts::{self, HARMLESS, READ_ONLY, Reach};
use crate::plan::Access;
use crate::sandbox::Sandbox;
use crate::tree;

/// One mount in the session.
#[derive(Debug, Clone)]
struct Attachment {
    dest: PathBuf,
    source: Arc<OwnedFd>,
    /// For a pin, the directory of `source` to mount.
    part: Option<PathBuf>,
    access: Access,
}

impl PartialEq for Attachment {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.source, &other.source)
            && (&self.dest, &self.part, self.access) == (&other.dest, &other.part, other.access)
    }
}

impl Attachment {
    fn detached(&self) -> io::Result<OwnedFd> {
        let mount = match &self.part {
            Some(part) => mounts::clone(tree::open(&self.source, part, OFlags::PATH)?, Reach::One)?,
            None => mounts::clone(&self.source, Reach::Tree)?,
        };
        let restrictions = match self.access {
            Access::Writable => HARMLESS,
            Access::ReadOnly => HARMLESS | READ_ONLY,
            Access::Device => MountAttrFlags::MOUNT_ATTR_NOSUID | READ_ONLY,
        };
        mounts::restrict(&mount, restrictions, Reach::Tree).map(|()| mount)
    }
}

/// What is mounted now, parents before children.
#[derive(Default)]
pub struct View(Vec<Attachment>);

/// A change of view with all its mounts made, so that little can still go wrong.
pub struct Change {
    steps: Vec<(Step, Option<OwnedFd>)>,
    next: View,
}

impl View {
    /// Prepares the change to `next`, and touches nothing.
    pub fn change_to(&self, next: View) -> Result<Change> {
        let old = &self.0;
        let new = &next.0;
        let differing =
            old.iter().filter(|one| !new.contains(one)).chain(new.iter().filter(|one| !old.contains(one)));
        let differing: Vec<_> = differing.map(|one| &one.dest).collect();
        // What lies beneath a mount that comes or goes has to be mounted again.
        let is_affected = |one: &&Attachment| differing.iter().any(|dest| one.dest.starts_with(dest));

        let leaving: Vec<_> = old.iter().filter(is_affected).map(|one| &one.dest).collect();
        let goes_with_parent =
            |dest: &PathBuf| leaving.iter().any(|&parent| dest != parent && dest.starts_with(parent));
        let outermost = leaving.iter().filter(|dest| !goes_with_parent(dest));
        let mut steps: Vec<_> = outermost.map(|dest| (Step::Detach(dest.into()), None)).collect();
        for one in new.iter().filter(is_affected) {
            let mount = one.detached().cannot(format_args!("make the mount for {:?}", one.dest))?;
            steps.push((Step::Attach((&one.dest).into()), Some(mount)));
        }
        Ok(Change { steps, next })
    }
}

impl Change {
    /// No process of the session may run meanwhile, nor ever again if this fails.
    pub async fn apply(self, sandbox: &Sandbox) -> Result<View> {
        sandbox.mount(self.steps).await.map(|()| self.next)
    }
}
