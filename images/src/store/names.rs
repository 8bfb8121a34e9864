//! The names of images.

use std::fs;
use std::path::PathBuf;

use isoexec_protocol::{Context, Kind, Result};
use isoexec_tree as tree;
use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::layout::{self, Area};
use super::{Held, Image, Limits, Lookup, Origin, Pruned, Store};
use crate::{Digest, Name, Version};

/// A name, and the digest of its image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct NameRecord {
    pub name: Name,
    pub origin: Origin,
    pub image: Digest,
}

/// Refuses a name that says of an image that it has another digest.
pub fn check_digest(name: &Name, image: &Digest) -> Result<()> {
    match name.version() {
        Version::Digest(named) if named != image => {
            Err(Kind::Invalid
                .because(format!("{name} cannot be the name of an image whose digest is {image}")))
        }
        _ => Ok(()),
    }
}

impl Store {
    /// Holds the image that has this name now, and counts that as a use. A name with a digest also finds an image
    /// by its own digest, whatever it is called.
    pub fn find(&self, name: &Name) -> Result<Option<Held>> {
        let found = match (self.read_name(name)?, name.version()) {
            (Some(record), _) => match self.try_hold(&record.image)? {
                // The name has gone to another image, and this one has been collected, since the name was read.
                None => {
                    let _lock = self.lock()?;
                    self.read_name(name)?.map(|record| self.hold(&record.image)).transpose()?
                }
                held => held,
            },
            (None, Version::Digest(digest)) => self.try_hold(digest)?,
            (None, Version::Tag(_)) => self.exists().map(|_| None)?,
        };
        Ok(found.inspect(Held::mark_used))
    }

    /// Like [`Store::find`], but waits for no lock.
    pub fn try_find(&self, name: &Name) -> Result<Lookup> {
        let found = match (self.read_name(name)?, name.version()) {
            (Some(record), _) => match self.hold_by(&record.image, tree::try_join_users)? {
                Lookup::Missing => Lookup::Busy,
                found => found,
            },
            (None, Version::Digest(digest)) => self.hold_by(digest, tree::try_join_users)?,
            (None, Version::Tag(_)) => self.exists().map(|_| Lookup::Missing)?,
        };
        if let Lookup::Found(held) = &found {
            held.mark_used();
        }
        Ok(found)
    }

    /// Every name with its image, in the order of the names.
    pub fn list(&self) -> Result<Vec<(Name, Origin, Image)>> {
        let mut listed = Vec::new();
        for NameRecord { name, origin, image } in self.names()? {
            listed.extend(self.record(&image)?.map(|record| (name, origin, record.image)));
        }
        listed.sort_by_cached_key(|(name, ..)| name.to_string());
        Ok(listed)
    }

    /// Gives an image one more name, which any other loses.
    pub fn tag(&self, image: &Held, name: &Name) -> Result<()> {
        check_digest(name, &image.image().digest)?;
        self.give_name(image, name, Origin::Kept, Limits::default()).map(drop)
    }

    /// Removes a name, and then whatever has no name and no user. Fails with `Kind::NoImage` if it is unknown.
    pub fn remove(&self, name: &Name) -> Result<Pruned> {
        if !(self.exists()? && self.lock().and_then(|lock| self.take_name(name, &lock))?) {
            return Err(Kind::NoImage.because(format!("there is no image called {name}")));
        }
        self.sync(Area::Names)?;
        Ok(Pruned { names: vec![name.clone()], ..self.collect()? })
    }

    /// Names `image`, and returns the names that it evicted to keep to `limits`. If that cannot be done, nothing changes.
    pub(super) fn give_name(
        &self,
        image: &Held,
        name: &Name,
        origin: Origin,
        limits: Limits,
    ) -> Result<Vec<Name>> {
        image.mark_used();
        let record = NameRecord { name: name.clone(), origin, image: image.image().digest.clone() };
        // Pulling an image again does not take away a user's wish to keep it.
        let says_as_much =
            |old: &NameRecord| old.image == record.image && [origin, Origin::Kept].contains(&old.origin);
        if self.read_name(name)?.as_ref().is_some_and(says_as_much) {
            return Ok(Vec::new());
        }
        let step = || format!("record the name {name}");
        let draft = Draft::unnamed(self).cannot(step())?;
        layout::write_synced(&draft.content(), &serde_json::to_vec(&record).cannot(step())?).cannot(step())?;

        let lock = self.lock()?;
        let old = self.read_name(name)?;
        if old.as_ref().is_some_and(says_as_much) {
            return Ok(Vec::new());
        }
        let evictions = self.choose_evictions(&record, limits, &lock)?;
        fs::rename(draft.content(), self.path_of_name(name)).cannot(step())?;
        self.evict(&evictions, &lock)?;
        drop(lock);

        self.sync(Area::Names)?;
        if old.is_some() || limits.store_bytes > 0 {
            // The image has its name, and a later collect does what this one could not.
            let _ = self.collect();
        }
        Ok(evictions.names)
    }

    /// Says whether there was such a name.
    pub(super) fn take_name(&self, name: &Name, _: &layout::Lock) -> Result<bool> {
        let removed = tree::if_present(fs::remove_file(self.path_of_name(name)));
        Ok(removed.cannot(format_args!("remove the name {name}"))?.is_some())
    }

    /// Every name, in no order. It reads no image's record.
    pub fn names(&self) -> Result<Vec<NameRecord>> {
        if !self.exists()? {
            return Ok(Vec::new());
        }
        let pieces = self.pieces_in(Area::Names)?;
        pieces.iter().filter_map(|piece| layout::read_json(&self.path_of(piece)).transpose()).collect()
    }

    fn read_name(&self, name: &Name) -> Result<Option<NameRecord>> {
        layout::read_json(&self.path_of_name(name))
    }

    /// A name may be longer than a file's.
    fn path_of_name(&self, name: &Name) -> PathBuf {
        self.path_of(&Area::Names.piece(&Digest::of(name.to_string())))
    }
}
