//! Taking an archive into a live session, through its own tree and with its own rights: a layer of changes, or a plain
//! tar of a directory. Either is received whole and tried on a model before anything is written.

mod directory;
mod model;
mod plan;
mod probe;
mod unpack;

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Channel, Context, Failure, Kind, Reply, Result};
use rustix::fs::OFlags;
use rustix::thread::{CapabilitySet, capabilities};

pub use self::directory::receive_directory;
use super::Overlay;
use crate::files::{About, Files, Last};
use crate::id_map::IdMap;
use crate::layers::Layer;
use crate::transfer::Inflow;
use crate::tree::members::{self, Convention, Member};
use crate::tree::space::Space;
use crate::tree::{self, Attributes};

/// Tar's headers and padding take some room beyond the files.
const SLACK_BYTES: u64 = 64 << 10;

/// Receives a layer into `spool`, and unpacks it in a workspace. `room` is what may still be written.
pub fn receive(
    overlay: &Overlay,
    files: &Files,
    spool: &Layer,
    room: u64,
    client: &mut Channel,
) -> Result<Reply> {
    let archive = Spooled::receive(Spooled::new_file(spool)?, Convention::Layer, room, client)?;
    files.assume_rights()?;
    let top = &overlay.volume.plan.dest;
    let workspace = files.resolve(top, Last::Keep)?;
    let destination = Destination {
        files,
        directory: workspace.open(OFlags::PATH).about("open", top)?,
        top,
        spelt: &workspace.mount.spelt,
        owners: overlay.owners,
        convention: Convention::Layer,
        is_new: false,
    };
    // The request names no path, so a member that does not fit the tree is a fault of the archive.
    let plan = plan::make(&destination, &archive).map_err(|failure| match failure.kind {
        Kind::IsADirectory | Kind::NotADirectory => Failure { kind: Kind::Invalid, ..failure },
        _ => failure,
    })?;
    unpack::carry_out(&destination, &archive, plan).map(|()| Reply::Done)
}

/// An archive that has arrived whole.
struct Spooled {
    file: File,
    convention: Convention,
    /// What its files may take.
    room: u64,
}

impl Spooled {
    /// This needs the supervisor's own rights.
    fn new_file(spool: &Layer) -> Result<File> {
        spool
            .directory()
            .and_then(|directory| tree::create_file(directory, "archive", 0o600))
            .cannot("keep the archive")
    }

    fn receive(mut file: File, convention: Convention, room: u64, client: &mut Channel) -> Result<Self> {
        let mut inflow = Inflow::new(client);
        let mut length = 0;
        while let Some(chunk) = inflow.next_chunk().cannot("receive the archive")? {
            length += chunk.len() as u64;
            // Others may have filled the disk since `room` was worked out.
            let disk = Space::of(&file).cannot("keep the archive")?.bytes;
            if length >= room.saturating_add(SLACK_BYTES) || disk.is_overdrawn_by(length) {
                return Err(Kind::TooLarge.because(format!(
                    "the archive is larger than the {} bytes that the size limit and the disk leave",
                    room.min(length)
                )));
            }
            file.write_all(&chunk).cannot("keep the archive")?;
        }
        Ok(Self { file, convention, room })
    }

    fn for_each(&self, visit: impl FnMut(Member<'_>) -> Result<()>) -> Result<()> {
        members::for_each(&self.file, self.convention, self.room.saturating_add(SLACK_BYTES), visit)
    }
}

/// The directory that an archive goes into, as the session sees it.
struct Destination<'a> {
    files: &'a Files,
    directory: OwnedFd,
    /// Its path, free of links.
    top: &'a Path,
    /// Another path by which a link may name it.
    spelt: &'a Path,
    /// From the archive's owners to those in the session.
    owners: IdMap,
    convention: Convention,
    /// Whether it was made for this archive. Otherwise it keeps its own mode, whatever the archive was made from.
    is_new: bool,
}

impl Destination<'_> {
    fn absolute(&self, path: &Path) -> PathBuf {
        tree::join(self.top, path)
    }

    /// A layer says what the tree is to be. A plain tar only adds to it, and so never takes a directory away.
    fn merges(&self) -> bool {
        self.convention == Convention::Plain
    }

    /// The attributes that a member gets here. As with tar, only root gets the archive's owners.
    fn attributes_for(&self, member: &Member<'_>) -> Attributes {
        let mut attributes = member.attributes.clone();
        let owner = attributes.owner.filter(|_| self.files.rights().may_chown());
        attributes.owner = owner.map(|owner| self.owners.apply(owner));
        attributes.xattrs.retain(|(name, _)| self.takes_xattr(name));
        attributes
    }

    fn takes_xattr(&self, name: &OsStr) -> bool {
        let is_in = |spaces: [&str; 2]| spaces.iter().any(|space| name.to_string_lossy().starts_with(space));
        if name == "security.capability" {
            capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SETFCAP))
        } else if self.merges() {
            // A tar from macOS has attributes such as `com.apple.provenance`, which Linux cannot hold.
            is_in(["user.", "system.posix_acl_"])
        } else {
            !is_in(["security.", "trusted."])
        }
    }
}
