//! Making those of an image's layers that the store lacks.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::mpsc::SyncSender;

use isoexec_protocol::{Context, Failure, Result};
use isoexec_tree as tree;
use isoexec_tree::members::Member;
use isoexec_tree::space::Amount;
use isoexec_tree::stack::Stack;

use super::blobs::Queue;
use super::{Add, Source, hand_over};
use crate::layer::{self, DISK_BLOCK_BYTES, Unpacker};
use crate::store::blueprint::Layer;
use crate::store::draft::{Draft, Finished};
use crate::store::layout::{self, Area, LAYER_RECORD, LAYER_ROOT, LayerRecord};

/// A layer's directory, its root, its record and its proof.
const OWN_ROOM: Amount = Amount { bytes: 3 * DISK_BLOCK_BYTES, inodes: 4 };
/// A tar is at most this many times as long as the room that it unpacks to, unless it is mostly padding or headers.
const MAX_TAR_RATIO: u64 = 16;

/// The name of the file which says that the layer's blob was seen to hold a tar with its diff id.
fn proof_of(layer: &Layer) -> String {
    format!("from-{}-{}", layer.blob.digest.hex(), layer.diff_id.hex())
}

impl Add<'_> {
    /// Returns the room that the layers take. `proofs` gets the files to create once the add has succeeded.
    pub(super) fn unpack_all(
        &self,
        queue: &Queue<'_>,
        publish: &SyncSender<Finished>,
        proofs: &mut Vec<PathBuf>,
    ) -> Result<u64> {
        let mut stack = Stack(Vec::new());
        let mut total = 0;
        for (index, id) in self.blueprint.layer_ids().iter().enumerate() {
            let layer = self.blueprint.layers.get(index);
            let blob = layer.map(|layer| self.open_blob(queue, &layer.blob)).transpose()?;
            let content = layer.zip(blob.as_ref());
            let piece = Area::Layers.piece(id);
            let name_layer = |failure: Failure| match layer {
                Some(Layer { blob, .. }) => {
                    failure.kind.because(format!("layer {} ({}): {failure}", index + 1, blob.digest))
                }
                None => failure,
            };
            if let Some(draft) = Draft::of(self.store, &piece, || self.go_on())? {
                total += self.unpack(content, &mut stack, &draft).map_err(name_layer)?;
                hand_over(publish, (draft, piece))?;
                continue;
            }
            let path = self.store.path_of(&piece);
            if let Some((layer, blob)) = content {
                // The blob may be the same layer compressed in another way, or something else.
                let proof = path.join(proof_of(layer));
                if !proof.exists() {
                    self.read(layer, blob, |_| Ok(())).map_err(name_layer)?;
                    proofs.push(proof);
                } else if matches!(self.source, Source::Spooled(_)) {
                    self.report(&layer.blob)(layer.blob.size);
                }
            }
            stack.0.insert(0, tree::open_trusted_dir(&path.join(LAYER_ROOT)).cannot("open a layer")?);
            let bytes = self.store.bytes_of(&piece)?;
            self.count(bytes)?;
            total += bytes;
        }
        Ok(total)
    }

    /// Makes a layer in `draft` and puts it on `stack`. Returns the room that it takes.
    fn unpack(&self, content: Option<(&Layer, &File)>, stack: &mut Stack, draft: &Draft) -> Result<u64> {
        let mut bytes = 0;
        let mut charge = |amount: Amount| {
            bytes += amount.bytes;
            self.limits.check_layer(bytes)?;
            self.count(amount.bytes)?;
            self.disk.take(amount)
        };
        charge(OWN_ROOM)?;
        let directory = draft.content();
        let root = directory.join(LAYER_ROOT);
        let root: OwnedFd =
            fs::create_dir_all(&root).and_then(|()| tree::open_trusted_dir(&root)).cannot("make it")?;
        stack.0.insert(0, root);
        let mut unpacker = Unpacker::new(stack, self.blueprint.is_over_container, &draft.path, &mut charge)?;
        if let Some((layer, blob)) = content {
            self.read(layer, blob, |member| unpacker.unpack(member))?;
            File::create(directory.join(proof_of(layer))).cannot("write its record")?;
        }
        unpacker.finish()?;
        layout::write_json(&directory.join(LAYER_RECORD), &LayerRecord { bytes, borrowed: Vec::new() })
            .cannot("write its record")?;
        Ok(bytes)
    }

    fn read(
        &self,
        layer: &Layer,
        blob: &File,
        mut visit: impl FnMut(Member<'_>) -> Result<()>,
    ) -> Result<()> {
        // The progress of a blob that is fetched is that of fetching it.
        let mut report = matches!(self.source, Source::Spooled(_)).then(|| self.report(&layer.blob));
        let on_blob = |bytes| report.iter_mut().for_each(|report| report(bytes));
        let mut tar_bytes = 0;
        let on_tar = |bytes| {
            tar_bytes += bytes;
            self.limits.check_layer(tar_bytes / MAX_TAR_RATIO)?;
            self.go_on()
        };
        layer::read(blob, &layer.diff_id, on_blob, on_tar, |member| self.go_on().and_then(|()| visit(member)))
    }
}
