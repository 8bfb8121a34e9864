//! What is mounted where in a session, beyond the isolator's base mounts.
//!
//! A [`Layout`] says what belongs where. The [`View`] remembers what is mounted, and has `init` make up the
//! difference: from nothing to a spare, from a spare to a session, from one checkpoint to the next.

mod container;
mod layout;
mod masks;
mod secret;
mod shown;

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isoexec_protocol::{Context, Result};
use rustix::fs::OFlags;

pub use self::container::Container;
use self::layout::PINS;
pub use self::layout::{BindMount, Layout};
pub use self::shown::Shown;
use crate::init::messages::Step;
use crate::mounts::{self, Reach, lies_in};
use crate::plan::{Access, is_root};
use crate::sandbox::Sandbox;
use crate::tree;

/// One mount in the session.
#[derive(Debug, Clone, PartialEq)]
struct Attachment {
    dest: PathBuf,
    content: Content,
}

#[derive(Debug, Clone)]
enum Content {
    Mount {
        source: Arc<OwnedFd>,
        /// The directory of `source` to mount, if not all of it.
        part: Option<PathBuf>,
        access: Access,
    },
    /// The entries that were there.
    Frozen,
}

impl PartialEq for Content {
    fn eq(&self, other: &Self) -> bool {
        let identity = |content: &Self| match content {
            Self::Mount { source, part, access } => Some((Arc::as_ptr(source), part.clone(), *access)),
            Self::Frozen => None,
        };
        identity(self) == identity(other)
    }
}

impl Attachment {
    fn step(&self) -> io::Result<(Step, Option<OwnedFd>)> {
        let dest = (&self.dest).into();
        let Content::Mount { source, part, access } = &self.content else {
            return Ok((Step::Freeze(dest), None));
        };
        let mount = match part {
            Some(part) => mounts::clone(tree::open(source, part, OFlags::PATH)?, Reach::One)?,
            None => mounts::clone(source, Reach::Tree)?,
        };
        Ok((if is_root(&self.dest) { Step::ReplaceRoot } else { Step::Attach(dest, *access) }, Some(mount)))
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
    /// Notes that the kernel has taken off whatever was mounted at `dest` and beneath it.
    pub fn forget(&mut self, dest: &Path) {
        self.0.retain(|one| !one.dest.starts_with(dest));
    }

    fn has_root(&self) -> bool {
        self.0.first().is_some_and(|first| is_root(&first.dest) && first.content != Content::Frozen)
    }

    /// Prepares the change to `next`, and touches nothing.
    pub fn change_to(&self, next: View) -> Result<Change> {
        self.change_with(next, None)
    }

    /// The same, and makes the pins again: the container may have replaced the directories that they hold.
    fn change_to_with_new_pins(&self, next: View) -> Result<Change> {
        self.change_with(next, Some(PINS.into()))
    }

    /// What is at or beneath `renewed` is mounted again even if it is the same.
    fn change_with(&self, next: View, renewed: Option<PathBuf>) -> Result<Change> {
        let old = &self.0;
        let new = &next.0;
        let differing =
            old.iter().filter(|one| !new.contains(one)).chain(new.iter().filter(|one| !old.contains(one)));
        let differing: Vec<_> = differing.map(|one| &one.dest).chain(&renewed).collect();
        // What lies beneath a mount that comes or goes has to be mounted again.
        let is_affected = |one: &&Attachment| differing.iter().any(|dest| lies_in(&one.dest, dest));

        let leaving: Vec<_> = old.iter().filter(is_affected).map(|one| &one.dest).collect();
        // The root is never taken off, but only replaced.
        let new_root = differing.iter().find(|dest| is_root(dest) && next.has_root());
        let goes_with_parent = |dest: &PathBuf| {
            new_root.is_some_and(|root| lies_in(dest, root))
                || leaving.iter().any(|&parent| dest != parent && lies_in(dest, parent))
        };
        let detach = |dest: &PathBuf| match dest.starts_with(PINS) {
            true => Step::Unpin(dest.into()),
            false => Step::Detach(dest.into()),
        };
        let outermost = leaving.iter().filter(|dest| !goes_with_parent(dest));
        let mut steps: Vec<_> = outermost.map(|dest| (detach(dest), None)).collect();
        for one in new.iter().filter(is_affected) {
            steps.push(one.step().cannot(format_args!("make the mount for {:?}", one.dest))?);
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
