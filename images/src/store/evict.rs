//! Choosing the images and the build cache that go when the store is over its limit.

use std::collections::{HashMap, HashSet};
use std::fs;

use isoexec_protocol::{Context, Result};
use isoexec_tree as tree;

use super::layout::{Area, Lock, Piece};
use super::names::NameRecord;
use super::{Limits, Origin, Pruned, Store};
use crate::Name;

/// The room that some images take, with what they share counted once.
#[derive(Default)]
struct Tally {
    /// How many of the images need each piece, and its bytes.
    pieces: HashMap<Piece, (usize, u64)>,
    bytes: u64,
}

impl Tally {
    fn add(&mut self, store: &Store, pieces: &[Piece]) -> Result<()> {
        for piece in pieces {
            if let Some((users, _)) = self.pieces.get_mut(piece) {
                *users += 1;
            } else {
                let bytes = store.bytes_of(piece)?;
                self.pieces.insert(piece.clone(), (1, bytes));
                self.bytes += bytes;
            }
        }
        Ok(())
    }

    fn remove(&mut self, pieces: &[Piece]) {
        for piece in pieces {
            if let Some((users, bytes)) = self.pieces.get_mut(piece) {
                *users -= 1;
                self.bytes -= if *users == 0 { *bytes } else { 0 };
            }
        }
    }
}

/// An image or a cache that may go.
struct Candidate {
    piece: Piece,
    names: Vec<Name>,
    /// The keys of the build cache that lead to it.
    keys: Vec<Piece>,
    needs: Vec<Piece>,
    /// Its own layer, if it is a step's image.
    layer: Option<Piece>,
}

/// What must go for the store to keep to its limit.
#[derive(Default)]
pub(super) struct Evictions {
    pub names: Vec<Name>,
    cache: Vec<Piece>,
    /// The room that the rest takes.
    bytes: u64,
}

impl Store {
    /// Evicts build cache until the store keeps to its limit, as far as that helps, and then does as
    /// [`Store::collect`]. A build that ends without an image may have taken the store over it.
    pub fn trim(&self, limits: Limits) -> Result<Pruned> {
        if limits.store_bytes > 0 && self.exists()? {
            let lock = self.lock()?;
            self.evict(&self.choose(None, limits)?, &lock)?;
        }
        self.collect()
    }

    /// What must go once the store has `new`, whose image is held.
    ///
    /// What other adds have brought so far is not counted. Each comes here in its turn.
    pub(super) fn choose_evictions(&self, new: &NameRecord, limits: Limits, _: &Lock) -> Result<Evictions> {
        if limits.store_bytes == 0 {
            return Ok(Evictions::default());
        }
        match self.choose(Some(&new.name), limits)? {
            Evictions { bytes, .. } if bytes > limits.store_bytes => Err(limits.does_not_fit(&format!(
                ": with the images that are in use or were not pulled, it takes {bytes}"
            ))),
            evictions => Ok(evictions),
        }
    }

    pub(super) fn evict(&self, evictions: &Evictions, lock: &Lock) -> Result<()> {
        for name in &evictions.names {
            self.take_name(name, lock)?;
        }
        evictions.cache.iter().try_for_each(|piece| match piece.area {
            Area::Caches => self.take_out_cache(piece, lock).map(drop),
            _ => self.take_out(piece, lock),
        })
    }

    /// Names go only to make room for a `new` one.
    fn choose(&self, new: Option<&Name>, limits: Limits) -> Result<Evictions> {
        let mut tally = Tally::default();
        let mut evictions = Evictions::default();
        for Candidate { piece, names, keys, needs, .. } in self.candidates(new, &mut tally)? {
            if tally.bytes <= limits.store_bytes {
                break;
            }
            let claim = match piece.area {
                Area::Caches => tree::claim_unused(&self.path_of(&piece)).cannot("read the image store")?,
                _ => self.claim_unused(&piece.id)?,
            };
            if claim.is_some() {
                tally.remove(&needs);
                evictions.names.extend(names);
                evictions.cache.extend(keys.into_iter().chain((piece.area == Area::Caches).then_some(piece)));
            }
        }
        Ok(Evictions { bytes: tally.bytes, ..evictions })
    }

    /// In the order in which they are to go. `tally` gets all that the store has.
    fn candidates(&self, new: Option<&Name>, tally: &mut Tally) -> Result<Vec<Candidate>> {
        let (mut names, mut keys) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for record in self.names()?.into_iter().filter(|record| Some(&record.name) != new) {
            names.entry(record.image.clone()).or_default().push(record);
        }
        for (key, image) in self.steps()? {
            keys.entry(image).or_default().push(key);
        }
        let mut candidates = Vec::new();
        let mut staying = HashSet::new();
        for piece in self.pieces_in(Area::Images)? {
            let Some(record) = self.record(&piece.id)? else { continue };
            let needs = record.pieces();
            tally.add(self, &needs)?;
            let names = names.remove(&piece.id).unwrap_or_default();
            if names.iter().all(|record| record.origin != Origin::Kept && new.is_some()) {
                let names = names.into_iter().map(|record| record.name).collect();
                let keys = keys.remove(&piece.id).unwrap_or_default();
                let layer =
                    record.layer_ids.last().filter(|_| !keys.is_empty()).map(|id| Area::Layers.piece(id));
                candidates.push(Candidate { piece, names, keys, needs, layer });
            } else {
                staying.extend(needs);
            }
        }
        for piece in self.pieces_in(Area::Caches)? {
            let needs = vec![piece.clone()];
            tally.add(self, &needs)?;
            candidates.push(Candidate { piece, names: Vec::new(), keys: Vec::new(), needs, layer: None });
        }
        candidates.sort_by_cached_key(|Candidate { piece, names, keys, layer, .. }| {
            // An image that nothing leads to goes in any case. A step of an image that stays frees next to nothing.
            let is_wanted = piece.area == Area::Caches || !names.is_empty() || !keys.is_empty();
            let frees_little = layer.as_ref().is_some_and(|layer| staying.contains(layer));
            (is_wanted, frees_little, fs::metadata(self.path_of(piece)).and_then(|it| it.modified()).ok())
        });
        Ok(candidates)
    }
}
