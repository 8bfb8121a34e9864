//! Images in use: held by a process, or pinned by a session's record.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use isoexec_protocol::{Context, Kind, Result, Time, Uuid};
use isoexec_tree::{self as tree, Meta};
use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::layout::{Area, CONFIG, LAYER_ROOT, MANIFEST, PINS, Record};
use super::{Image, Store};
use crate::{Digest, Name};

/// While an image is held, a pin this young may be for a record that is yet to be written.
const PIN_GRACE: Duration = Duration::from_secs(600);

/// An image that stays in the store for as long as this value lives.
#[derive(Debug)]
pub struct Held {
    pub(super) store: Store,
    pub(super) record: Record,
    /// The image's directory, with a shared lock.
    directory: OwnedFd,
    pub(super) evicted: Vec<Name>,
}

/// What a look in the store finds without waiting.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Lookup {
    Found(Box<Held>),
    Missing,
    /// Another process is deciding whether the image stays, or has just moved its name.
    Busy,
}

impl Store {
    /// Fails with `Kind::NoImage` if it is not here.
    pub fn hold(&self, digest: &Digest) -> Result<Held> {
        self.try_hold(digest)?
            .ok_or_else(|| Kind::NoImage.because(format!("the image {digest} is not in the store")))
    }

    pub(super) fn try_hold(&self, digest: &Digest) -> Result<Option<Held>> {
        Ok(match self.hold_by(digest, tree::join_users)? {
            Lookup::Found(held) => Some(*held),
            Lookup::Missing | Lookup::Busy => None,
        })
    }

    /// `join` takes the shared lock on the image's directory.
    pub(super) fn hold_by(&self, digest: &Digest, join: fn(&Path) -> io::Result<OwnedFd>) -> Result<Lookup> {
        if !self.exists()? {
            return Ok(Lookup::Missing);
        }
        let directory = match tree::if_present(join(&self.path_of(&Area::Images.piece(digest)))) {
            Err(error) if tree::has_errno(&error, &[Errno::WOULDBLOCK]) => return Ok(Lookup::Busy),
            joined => joined.cannot(format_args!("hold the image {digest}"))?,
        };
        let Some(directory) = directory else { return Ok(Lookup::Missing) };
        let record =
            self.record(digest)?.ok_or(Errno::NOENT).cannot(format_args!("read the record of {digest}"))?;
        Ok(Lookup::Found(Box::new(Held { store: self.clone(), record, directory, evicted: Vec::new() })))
    }

    /// Makes an image the last to be evicted.
    pub(crate) fn mark_used(&self, image: &Digest) {
        // An image that cannot be stamped can still be used.
        let _ = tree::stamp(&self.path_of(&Area::Images.piece(image)), Time::now());
    }

    /// The image's directory, which no one can hold until it is closed. `None` if it is held or pinned, or gone.
    pub(super) fn claim_unused(&self, digest: &Digest) -> Result<Option<OwnedFd>> {
        let claim = || match tree::claim_unused(&self.path_of(&Area::Images.piece(digest)))? {
            Some(directory) if !sweep_pins(&directory, Duration::ZERO)? => Ok(Some(directory)),
            _ => io::Result::Ok(None),
        };
        claim().cannot(format_args!("see whether the image {digest} is in use"))
    }
}

impl Held {
    /// What it is.
    pub fn image(&self) -> &Image {
        &self.record.image
    }

    /// The names that went to make room for it, if this value comes from adding it.
    pub fn evicted(&self) -> &[Name] {
        &self.evicted
    }

    /// The roots of its layers in overlayfs's form, oldest first and no two the same. There is at least one.
    pub fn open_layers(&self) -> io::Result<Vec<OwnedFd>> {
        self.open_first_layers(self.record.layer_ids.len())
    }

    /// A layer that was saved here may have several.
    pub(super) fn open_first_layers(&self, count: usize) -> io::Result<Vec<OwnedFd>> {
        let mut roots = Vec::new();
        for id in &self.record.layer_ids[..count] {
            match self.record.saved.contains(id) {
                true => roots.extend(self.store.open_saved(id)?),
                false => roots.push(tree::open_trusted_dir(
                    &self.store.path_of(&Area::Layers.piece(id)).join(LAYER_ROOT),
                )?),
            }
        }
        Ok(roots)
    }

    /// Keeps the image after this value has gone, for as long as the file `record` exists.
    pub fn pin(&self, session: Uuid, record: &Path) -> io::Result<()> {
        // One pin in 256 clears away those of sessions that have gone, so that they do not pile up.
        if session.as_bytes()[0] == 0 {
            sweep_pins(&self.directory, PIN_GRACE)?;
        }
        let record = std::path::absolute(record)?;
        let pin = Path::new(PINS).join(session.to_string());
        match rustix::fs::symlinkat(&record, &self.directory, &pin) {
            Err(Errno::EXIST) if tree::read_link(&self.directory, pin.as_os_str())? == record => Ok(()),
            pinned => Ok(pinned?),
        }
    }

    /// The bytes of its manifest.
    pub(super) fn manifest(&self) -> Result<Vec<u8>> {
        let image = self.store.path_of(&Area::Images.piece(&self.image().digest));
        fs::read(image.join(MANIFEST)).cannot("read the image's manifest")
    }

    /// The bytes of its configuration.
    pub(super) fn configuration(&self) -> Result<Vec<u8>> {
        let image = self.store.path_of(&Area::Images.piece(&self.image().digest));
        fs::read(image.join(CONFIG)).cannot("read the image's configuration")
    }

    /// A blob that its manifest names, as it came.
    pub(super) fn open_blob(&self, digest: &Digest) -> Result<File> {
        let opened = if *digest == self.record.config_digest {
            tree::open_file(&self.directory, CONFIG)
        } else if self.record.blobs.contains(digest) {
            File::open(self.store.path_of(&Area::Blobs.piece(digest)))
        } else {
            return Err(
                Kind::NoImage.because(format!("the image {} has no blob {digest}", self.image().digest))
            );
        };
        opened.cannot(format_args!("open blob {digest}"))
    }

    /// Makes it the last to be evicted.
    pub(super) fn mark_used(&self) {
        self.store.mark_used(&self.image().digest);
    }
}

/// Removes the pins of `image` whose records are gone and that are at least `grace` old. Says whether any is left.
fn sweep_pins(image: &OwnedFd, grace: Duration) -> io::Result<bool> {
    let pins = tree::open_dir(image, PINS)?;
    let mut is_pinned = false;
    tree::try_scan(&pins, |name, _| {
        let is_dead =
            matches!(rustix::fs::statat(&pins, name, AtFlags::empty()), Err(Errno::NOENT | Errno::NOTDIR));
        let is_old = || Meta::at(&pins, name).is_ok_and(|pin| Time::now().since(pin.changed) >= grace);
        if is_dead && is_old() {
            return tree::remove_all(&pins, name);
        }
        is_pinned = true;
        Ok(())
    })?;
    Ok(is_pinned)
}
