//! Making an image here, from another and what a session wrote.
//!
//! Nothing is hashed or compressed, so the new layer has no blob and no diff id until it is [packed](super::pack). The
//! manifest and the configuration list it by its id, which is random.

use std::fs;
use std::io::{self, BufWriter, PipeWriter, Write};
use std::path::Path;
use std::thread;

use isoexec_protocol::{Context, Kind, Result, Time, new_id};
use isoexec_tree::layer::LayerWriter;
use isoexec_tree::members::{self, Convention};
use isoexec_tree::space::Amount;
use isoexec_tree::stack::Stack;
use isoexec_tree::{self as tree, CHUNK_BYTES};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::draft::{self, Draft};
use super::layout::{self, Area, LAYER_RECORD, LAYER_ROOT, LayerRecord, Record};
use super::room::Disk;
use super::{Held, Image, Limits, Origin, Store, blueprint};
use crate::layer::{DISK_BLOCK_BYTES, Unpacker};
use crate::oci::{self, Config, Descriptor, Manifest, Platform};
use crate::{Digest, Name, Snapshot, stream};

/// Marks a layer that has no blob. It never leaves the store.
const SAVED_LAYER_TYPE: &str = "application/vnd.isoexec.layer.saved";
/// How many directories an image may have beyond one for each layer. All their names must fit in a mount's options.
const MAX_EXTRA_DIRECTORIES: usize = 48;

/// Takes the members of a layer that is being made.
pub type NewMembers = LayerWriter<BufWriter<PipeWriter>>;

/// An image to be made.
pub struct Recipe<'a> {
    /// `None` is an empty root, or the container's if `config` is that of such a [`Snapshot`].
    pub base: Option<&'a Held>,
    /// How it is to be run.
    pub config: Config,
    /// Its line in the image's history.
    pub created_by: &'a str,
    /// With `None`, that of `base`.
    pub author: Option<&'a str>,
    /// With `None`, it has just the files of `base`.
    pub layer: Option<NewLayer<'a>>,
}

impl<'a> Recipe<'a> {
    /// For a step of a build, whose image has only files.
    pub fn step(base: Option<&'a Held>, created_by: &'a str, layer: Option<NewLayer<'a>>) -> Self {
        Self { base, config: Config::default(), created_by, author: None, layer }
    }
}

/// A layer to be made.
pub struct NewLayer<'a> {
    /// Sealed layers of a session on the base, oldest first, by their names in the upper root. They stay where they
    /// are, and the caller must hold them meanwhile. See [`Held::can_borrow`].
    pub borrowed: Vec<String>,
    /// Writes what is to lie over those.
    pub write: &'a mut dyn FnMut(&mut NewMembers) -> Result<()>,
    /// Is asked now and then, and may stop the work.
    pub go_on: &'a (dyn Fn() -> Result<()> + Sync),
}

#[derive(Default, Deserialize)]
struct Ancestry {
    author: Option<String>,
    history: Option<Vec<Box<RawValue>>>,
}

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    platform: Platform,
    #[serde(skip_serializing_if = "Option::is_none")]
    author: Option<String>,
    config: &'a Config,
    rootfs: serde_json::Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    history: Option<Vec<Box<RawValue>>>,
}

/// The configuration of an image, with the history of the one that is written as `from` and any `step` after that.
pub(super) fn configuration(
    config: &Config,
    diff_ids: &[Digest],
    from: Option<&[u8]>,
    step: Option<serde_json::Value>,
) -> Result<Vec<u8>> {
    let ancestry = from.map(|json| oci::parse::<Ancestry>("it", json).unwrap_or_default());
    let (author, mut history) = match ancestry {
        // Tools refuse a history that does not account for every layer, so one that is missing is not begun.
        Some(Ancestry { author, history }) => (author, history.filter(|steps| !steps.is_empty())),
        None => (None, Some(Vec::new())),
    };
    let author = step.as_ref().and_then(|step| step["author"].as_str().map(Into::into)).or(author);
    if let (Some(history), Some(step)) = (&mut history, step) {
        history.push(to_raw_value(&step).cannot("write the image's history")?);
    }
    let rootfs = serde_json::json!({"type": "layers", "diff_ids": diff_ids});
    let json = serde_json::to_vec(&Document { platform: Platform::host(), author, config, rootfs, history });
    let json = json.cannot("write the image's configuration")?;
    blueprint::check_document_size("the configuration", json.len() as u64)?;
    crate::config::Configuration::parse(&json).map(|_| json)
}

impl Held {
    /// Whether a layer above this image may borrow so many of a session's. Otherwise they must be copied.
    pub fn can_borrow(&self, count: usize) -> io::Result<bool> {
        Ok(self.open_layers()?.len() + count <= self.record.layer_ids.len() + MAX_EXTRA_DIRECTORIES)
    }
}

impl Store {
    /// Makes an image and names it. When this returns, all of it is on the disk.
    pub fn derive(
        &self,
        (name, origin): (&Name, Origin),
        recipe: Recipe<'_>,
        limits: Limits,
    ) -> Result<Held> {
        self.create()?;
        let go_on = recipe.layer.as_ref().map(|layer| layer.go_on);
        let make = || {
            let (mut held, _) = self.make(recipe, limits)?;
            // Whoever has given up meanwhile may have given the name to a later image.
            go_on.map_or(Ok(()), |go_on| go_on())?;
            super::names::check_digest(name, &held.image().digest)?;
            held.evicted = self.give_name(&held, name, origin, limits)?;
            Ok(held)
        };
        make().inspect_err(|_| {
            // The first error is the one to tell, and a later collect does what this one could not.
            let _ = self.collect();
        })
    }

    /// The same for an image that stays only while it is held, unless it is given a name or a place in the build cache.
    pub fn derive_unnamed(&self, recipe: Recipe<'_>, limits: Limits) -> Result<Held> {
        self.make(recipe, limits).map(|(held, _)| held)
    }

    /// Also says whether the store lacked the image.
    pub(super) fn make(&self, recipe: Recipe<'_>, limits: Limits) -> Result<(Held, bool)> {
        let Recipe { base, config, created_by, author, layer } = recipe;
        let is_over_container = Snapshot::of(&config)?.is_some_and(|snapshot| snapshot.over_container);
        let mut record = base.map_or_else(Record::blank, |base| base.record.clone());
        let mut layers = match base {
            Some(base) => oci::parse::<Manifest>("the manifest", &base.manifest()?)?.layers,
            None => Vec::new(),
        };
        let new_id = layer.is_some().then(|| Digest::of(format!("isoexec saved layer {}", new_id())));
        if let Some(id) = &new_id {
            layers.push(Descriptor::new(SAVED_LAYER_TYPE, id.clone(), 0));
            blueprint::check_layer_count(layers.len())?;
            [&mut record.image.layers, &mut record.layer_ids, &mut record.saved]
                .into_iter()
                .for_each(|list| list.push(id.clone()));
        } else if record.layer_ids.is_empty() {
            record.layer_ids.push(blueprint::empty_root_id());
        }
        let mut step = serde_json::json!({"created_by": created_by, "empty_layer": layer.is_none()});
        if let Some(author) = author {
            step["author"] = author.into();
        }
        let from =
            base.filter(|base| !base.image().layers.is_empty()).map(Held::configuration).transpose()?;
        let document = configuration(&config, &record.image.layers, from.as_deref(), Some(step))?;
        let media_type = Some(oci::MANIFEST_TYPE.into());
        let config_blob = Descriptor::of(oci::CONFIG_TYPE, &document);
        record.config_digest = config_blob.digest.clone();
        let manifest = Manifest { schema_version: 2, media_type, config: config_blob, layers };
        let manifest = serde_json::to_vec(&manifest).cannot("write the manifest")?;
        let digest = Digest::of(&manifest);
        if let Some(held) = self.try_hold(&digest)? {
            return Ok((held, false));
        }
        record.image = Image { digest, config, added_at: Time::now(), is_made_here: true, ..record.image };

        let _lease = self.lease(&record.pieces())?;
        let disk = Disk::of(self)?;
        let mut batch = Vec::new();
        let mut borrowed = Vec::new();
        let piece = Area::Layers.piece(record.layer_ids.last().expect("an image has a layer"));
        if let Some(draft) = Draft::of(self, &piece, || Ok(()))? {
            let nothing = NewLayer { borrowed: Vec::new(), write: &mut |_| Ok(()), go_on: &|| Ok(()) };
            let making = Making { store: self, id: &piece.id, draft: &draft, disk: &disk, limits };
            let made = match layer {
                Some(layer) => making.layer(base, layer, is_over_container)?,
                None => making.layer(None, nothing, false)?,
            };
            record.image.size_bytes += made.bytes;
            borrowed = made.borrowed;
            batch.push((draft, piece));
        }
        limits.check_image(record.image.size_bytes)?;
        let piece = Area::Images.piece(&record.image.digest);
        if let Some(draft) = Draft::of(self, &piece, || Ok(()))? {
            record.write(&draft.content(), (&manifest, &document), &disk)?;
            batch.push((draft, piece));
        }
        let borrowed: Vec<_> = borrowed.iter().map(|name| self.session_layer(name)).collect();
        draft::publish(self, &disk.directory, &batch, &borrowed)?;
        Ok((self.hold(&record.image.digest)?, true))
    }
}

struct Making<'a> {
    store: &'a Store,
    id: &'a Digest,
    draft: &'a Draft,
    disk: &'a Disk,
    limits: Limits,
}

impl Making<'_> {
    fn layer(
        &self,
        base: Option<&Held>,
        layer: NewLayer<'_>,
        is_over_container: bool,
    ) -> Result<LayerRecord> {
        let NewLayer { borrowed, write, go_on } = layer;
        let mut roots = base.map_or(Ok(Vec::new()), Held::open_layers).cannot("open the image's layers")?;
        let (mut bytes, mut has_sockets) = (0, false);
        let mut own = Stack(Vec::new());
        for name in &borrowed {
            let root = self.store.borrow(name, self.id).cannot(format_args!("keep the layer {name}"))?;
            let measured = tree::walk(&root, &mut |meta| {
                bytes += meta.allocated;
                has_sockets |= meta.kind == FileType::Socket;
            });
            own.0.insert(0, measured.and_then(|()| root.try_clone()).cannot("measure a layer")?);
            roots.push(root);
        }
        // An export has no sockets, and one that was left here would refuse its server's next `bind`.
        let write = &mut |members: &mut NewMembers| {
            if has_sockets {
                members.delete_sockets(&own).cannot("leave out the sockets")?;
            }
            write(members)
        };
        let mut charge = |amount: Amount| {
            bytes += amount.bytes;
            self.limits.check_layer(bytes)?;
            self.limits.check_image(bytes)?;
            go_on().and_then(|()| self.disk.take(amount))
        };
        charge(Amount { bytes: 3 * DISK_BLOCK_BYTES, inodes: 3 })?;
        let root = self.draft.content().join(LAYER_ROOT);
        roots.push(
            fs::create_dir_all(&root).and_then(|()| tree::open_trusted_dir(&root)).cannot("make a layer")?,
        );
        let stack = Stack(roots.into_iter().rev().collect());
        let has_members = unpack((&stack, is_over_container), &self.draft.path, &mut charge, write)?;
        // Every directory of an image slows each lookup that misses.
        if !has_members && !borrowed.is_empty() {
            fs::remove_dir(&root).cannot("make a layer")?;
        }
        let record = LayerRecord { bytes, borrowed };
        layout::write_json(&self.draft.content().join(LAYER_RECORD), &record)
            .cannot("write a layer's record")?;
        Ok(record)
    }
}

/// Fills the top of `stack` with what `write` gives, and says whether that was anything. Going through a tar makes the
/// layer just what another store gets from an export.
pub(super) fn unpack(
    (stack, is_over_container): (&Stack, bool),
    scratch: &Path,
    charge: &mut (dyn FnMut(Amount) -> Result<()> + Send),
    write: &mut dyn FnMut(&mut NewMembers) -> Result<()>,
) -> Result<bool> {
    let (tar, sink) = io::pipe().cannot("make a pipe")?;
    thread::scope(|scope| {
        let unpacking = scope.spawn(move || {
            let mut unpacker = Unpacker::new(stack, is_over_container, scratch, charge)?;
            let mut has_members = false;
            members::for_each_in(
                io::BufReader::with_capacity(CHUNK_BYTES, tar),
                Convention::Root,
                u64::MAX,
                |member| {
                    has_members = true;
                    unpacker.unpack(member)
                },
            )?;
            unpacker.finish().map(|()| has_members)
        });
        let mut members = LayerWriter::new(BufWriter::with_capacity(CHUNK_BYTES, sink));
        let written = write(&mut members);
        let ended = members.finish().and_then(|mut sink| sink.flush());
        let unpacked = unpacking.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match ended {
            // The pipe breaks only once unpacking has failed, and that is then why writing did.
            Err(error) => unpacked.and(Err(stream::failure_in(&error, Kind::Internal, "write a layer"))),
            Ok(()) => written.and(unpacked),
        }
    })
}
