//! Choosing the images that go when the store is over its limit.

use std::collections::HashMap;
use std::fs;

use isoexec_protocol::{Context, Result};

use super::layout::{Area, Lock, Piece};
use super::names::NameRecord;
use super::{Limits, Origin, Store};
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

impl Store {
    /// The names that must go for the store to keep to its limit once it has `new`, whose image is held.
    ///
    /// What other adds have brought so far is not counted. Each comes here in its turn.
    pub(super) fn choose_evictions(&self, new: &NameRecord, limits: Limits, _: &Lock) -> Result<Vec<Name>> {
        if limits.store_bytes == 0 {
            return Ok(Vec::new());
        }
        let mut names: HashMap<_, Vec<_>> = HashMap::new();
        for record in self.names()?.into_iter().filter(|record| record.name != new.name) {
            names.entry(record.image.clone()).or_default().push(record);
        }
        let mut tally = Tally::default();
        let mut candidates = Vec::new();
        for piece in self.pieces_in(Area::Images)? {
            let Some(record) = self.record(&piece.id)? else { continue };
            let pieces = record.pieces();
            tally.add(self, &pieces)?;
            let names = names.remove(&piece.id).unwrap_or_default();
            if names.iter().all(|record| record.origin == Origin::Pulled) {
                let used = fs::metadata(self.path_of(&piece)).and_then(|image| image.modified());
                // An image with no name goes in any case, so it goes first.
                candidates.push((
                    (!names.is_empty(), used.cannot("read the image store")?),
                    piece.id,
                    names,
                    pieces,
                ));
            }
        }
        candidates.sort_by_key(|(order, ..)| *order);

        let mut evicted = Vec::new();
        for (_, image, names, pieces) in candidates {
            if tally.bytes > limits.store_bytes && self.claim_unused(&image)?.is_some() {
                tally.remove(&pieces);
                evicted.extend(names.into_iter().map(|record| record.name));
            }
        }
        if tally.bytes > limits.store_bytes {
            let detail =
                format!(": with the images that are in use or were not pulled, it takes {}", tally.bytes);
            return Err(limits.does_not_fit(&detail));
        }
        Ok(evicted)
    }
}
