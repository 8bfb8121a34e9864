//! Removing what nothing needs.

use std::collections::HashSet;
use std::fs;
use std::io;

use isoexec_protocol::{Context, Result, new_id};
use isoexec_tree as tree;
use rustix::fs::FileType;

use super::draft::Draft;
use super::layout::{self, Area, Lock, Piece};
use super::{Origin, Pruned, Store};

/// In a draft's directory, the pieces that an add relies on.
const LEASE: &str = "lease.json";

impl Store {
    /// Removes the images that are not kept and the build cache that nothing uses, and then does as [`Store::collect`].
    pub fn prune(&self) -> Result<Pruned> {
        if !self.exists()? {
            return Ok(Pruned::default());
        }
        let mut names = Vec::new();
        let lock = self.lock()?;
        for record in self.names()?.into_iter().filter(|record| record.origin != Origin::Kept) {
            if let Some(_claim) = self.claim_unused(&record.image)? {
                self.take_name(&record.name, &lock)?;
                names.push(record.name);
            }
        }
        for (key, image) in self.steps()? {
            if let Some(_claim) = self.claim_unused(&image)? {
                self.take_out(&key, &lock)?;
            }
        }
        let mut freed_bytes = 0;
        for cache in self.pieces_in(Area::Caches)? {
            let bytes = self.bytes_of(&cache)?;
            freed_bytes += if self.take_out_cache(&cache, &lock)? { bytes } else { 0 };
        }
        drop(lock);
        names.sort_by_cached_key(ToString::to_string);
        Ok(Pruned { names, freed_bytes: freed_bytes + self.collect()?.freed_bytes })
    }

    /// Removes whatever has no name, no user and no place in the build cache, and what killed processes left. It needs no room on the disk.
    pub fn collect(&self) -> Result<Pruned> {
        if !self.exists()? {
            return Ok(Pruned::default());
        }
        // The leases of killed processes go first, so that they keep nothing.
        self.clear_work()?;
        let mut borrowed = Vec::new();
        let freed_bytes = self.take_out_unneeded(&mut borrowed, &self.lock()?)?;
        if freed_bytes > 0 {
            // After a power cut, nothing that is half removed may be back in its place.
            Area::ALL.into_iter().try_for_each(|area| self.sync(area))?;
            borrowed.iter().try_for_each(|name| self.give_back(name)).cannot("remove a saved layer")?;
            self.clear_work()?;
        }
        Ok(Pruned { names: Vec::new(), freed_bytes })
    }

    /// Keeps `pieces`, whether or not they exist yet, for as long as the result lives.
    pub(super) fn lease(&self, pieces: &[Piece]) -> Result<Draft> {
        let draft = Draft::unnamed(self).cannot("write to the image store")?;
        layout::write_json(&draft.content(), &pieces).cannot("write to the image store")?;
        let _lock = self.lock()?;
        fs::rename(draft.content(), draft.path.join(LEASE)).cannot("write to the image store")?;
        Ok(draft)
    }

    /// Moves what nothing needs under `work/`, and returns the room that it takes. `borrowed` gets the layers of
    /// sessions that were a part of it.
    fn take_out_unneeded(&self, borrowed: &mut Vec<String>, lock: &Lock) -> Result<u64> {
        let mut freed_bytes = 0;
        let mut take_out = |piece: &Piece| {
            freed_bytes += self.bytes_of(piece)?;
            if piece.area == Area::Layers {
                borrowed.extend(self.borrowed_by(&piece.id)?);
            }
            self.take_out(piece, lock)
        };
        let mut needed = self.leased()?;
        needed.extend(self.names()?.iter().map(|record| Area::Images.piece(&record.image)));
        let images: HashSet<_> = self.pieces_in(Area::Images)?.into_iter().collect();
        for (key, image) in self.steps()? {
            match images.get(&Area::Images.piece(&image)) {
                Some(image) => _ = needed.insert(image.clone()),
                None => self.take_out(&key, lock)?,
            }
        }
        for image in images {
            if !needed.contains(&image)
                && let Some(_claim) = self.claim_unused(&image.id)?
            {
                take_out(&image)?;
            } else if let Some(record) = self.record(&image.id)? {
                needed.extend(record.pieces());
            }
        }
        for area in [Area::Layers, Area::Blobs] {
            self.pieces_in(area)?
                .iter()
                .filter(|piece| !needed.contains(piece))
                .try_for_each(&mut take_out)?;
        }
        Ok(freed_bytes)
    }

    pub(super) fn take_out(&self, piece: &Piece, _: &Lock) -> Result<()> {
        let path = self.path_of(piece);
        match piece.area {
            Area::Steps => fs::remove_file(path),
            _ => fs::rename(path, self.work().join(format!("removed-{}", new_id()))),
        }
        .cannot("remove from the image store")
    }

    fn leased(&self) -> Result<HashSet<Piece>> {
        let entries =
            tree::open_trusted_dir(&self.work()).and_then(tree::entries).cannot("read the image store")?;
        let mut leased = HashSet::new();
        for (name, _) in entries {
            let lease: Option<Vec<Piece>> = layout::read_json(&self.work().join(name).join(LEASE))?;
            leased.extend(lease.into_iter().flatten());
        }
        Ok(leased)
    }

    /// Removes all under `work/` that no process has locked.
    pub(super) fn clear_work(&self) -> Result<()> {
        let clear = || -> io::Result<()> {
            let work = tree::open_trusted_dir(&self.work())?;
            for (name, kind) in tree::entries(&work)? {
                let claim = tree::claim_unused(&self.work().join(&name))?;
                if claim.is_some() || kind != FileType::Directory {
                    tree::remove_all(&work, name)?;
                }
            }
            Ok(())
        };
        clear().cannot("remove from the image store")
    }
}
