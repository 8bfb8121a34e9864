//! The build cache: an image with no name for each step, found by the step's key.
//!
//! A key is a link under `steps/`. It is not synced, since one that is lost only has its step run again.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use isoexec_protocol::{Context, Result};
use isoexec_tree as tree;
use isoexec_tree::space::Amount;
use isoexec_tree::stack::Stack;

use super::derive::{self, NewMembers, Recipe};
use super::draft::{CLAIM_INTERVAL, Draft};
use super::layout::{Area, Piece};
use super::room::Disk;
use super::{Held, Limits, Origin, Store, names};
use crate::{Digest, Name};

/// With its digest, the name of an image that was built without one.
const UNNAMED: &str = "built";

pub enum Turn {
    Cached(Box<Held>),
    /// No other build runs the step until this is dropped, or this process ends.
    Ours(#[expect(dead_code, reason = "it is only held")] Draft),
}

impl Store {
    pub(crate) fn cached_step(&self, key: &Digest) -> Result<Option<Held>> {
        self.image_of_step(&Area::Steps.piece(key))?.map_or(Ok(None), |image| self.try_hold(&image))
    }

    /// Waits while another build runs the step, and calls `on_wait` before it does.
    pub(crate) fn await_step(&self, key: &Digest, on_wait: impl FnOnce() -> Result<()>) -> Result<Turn> {
        let mut on_wait = Some(on_wait);
        let mut claim = None;
        loop {
            // The cache is asked once more with the claim, since its last holder may just have finished.
            match (self.cached_step(key)?, claim) {
                (Some(cached), _) => return Ok(Turn::Cached(cached.into())),
                (None, Some(claim)) => return Ok(Turn::Ours(claim)),
                (None, None) => {
                    claim = Draft::try_of(self, &Area::Steps.piece(key)).cannot("claim a step")?
                }
            }
            if claim.is_none() {
                on_wait.take().map_or(Ok(()), |on_wait| on_wait())?;
                std::thread::sleep(CLAIM_INTERVAL);
            }
        }
    }

    /// Has `key` lead to `image`.
    pub(crate) fn keep_step(&self, key: &Digest, image: Held) -> Result<Held> {
        let _lock = self.lock()?;
        let link = self.path_of(&Area::Steps.piece(key));
        let keep = || {
            tree::ensure_dir(rustix::fs::CWD, self.area(Area::Steps), 0o700)?;
            tree::if_present(fs::remove_file(&link))?;
            let target = Path::new("..").join(Area::Images.name()).join(image.image().digest.hex());
            std::os::unix::fs::symlink(target, &link)
        };
        keep().cannot("record a step of the build").map(|()| image)
    }

    /// Each key, with its image, which may have gone.
    pub(super) fn steps(&self) -> Result<Vec<(Piece, Digest)>> {
        let mut steps = Vec::new();
        for key in self.pieces_in(Area::Steps)? {
            steps.extend(self.image_of_step(&key)?.map(|image| (key, image)));
        }
        Ok(steps)
    }

    fn image_of_step(&self, key: &Piece) -> Result<Option<Digest>> {
        let target = tree::if_present(fs::read_link(self.path_of(key))).cannot("read the build cache")?;
        let digest = |target: PathBuf| format!("sha256:{}", target.file_name()?.to_str()?).parse().ok();
        Ok(target.and_then(digest))
    }

    /// Makes the result of a build, unless an earlier one has, and names it.
    pub(crate) fn name_built(
        &self,
        name: Option<&Name>,
        recipe: Recipe<'_>,
        limits: Limits,
    ) -> Result<(Name, Held)> {
        let (mut held, is_new) = self.make(recipe, limits)?;
        let digest = &held.image().digest;
        let origin = if name.is_some() { Origin::Kept } else { Origin::Built };
        let name = name.cloned().map_or_else(|| format!("{UNNAMED}@{digest}").parse(), Ok)?;
        names::check_digest(&name, digest)?;
        // One more name takes no room, and to count the room takes a look at every image.
        let limits = if is_new { limits } else { Limits::default() };
        held.evicted = self.give_name(&held, &name, origin, limits)?;
        Ok((name, held))
    }

    /// A file on the store's disk that goes when it is closed.
    pub(crate) fn temporary_file(&self) -> Result<File> {
        self.create()?;
        let create = |draft: Draft| tree::create_file(tree::open_trusted_dir(&draft.path)?, "file", 0o600);
        Draft::unnamed(self).and_then(create).cannot("write to the image store")
    }

    /// A draft whose content is a directory with what `write` gives. It may hold as much as a layer.
    pub(crate) fn temporary_tree(
        &self,
        limits: Limits,
        write: &mut dyn FnMut(&mut NewMembers) -> Result<()>,
    ) -> Result<Draft> {
        let create = || {
            let draft = Draft::unnamed(self)?;
            fs::create_dir(draft.content())?;
            io::Result::Ok((Stack(vec![tree::open_trusted_dir(&draft.content())?]), draft))
        };
        let (stack, draft) = create().cannot("write to the image store")?;
        let disk = Disk::of(self)?;
        let mut bytes = 0;
        let mut charge = |amount: Amount| {
            bytes += amount.bytes;
            limits.check_layer(bytes).and_then(|()| disk.take(amount))
        };
        derive::unpack((&stack, false), &draft.path, &mut charge, write)?;
        Ok(draft)
    }
}
