//! Tests of the store that need no privilege. What becomes of a layer's members is tested against umoci in the suite.

mod archives;
mod format;
mod keeping;
mod sharing;

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use isoexec_protocol::Result;
use isoexec_tree::Attributes;
use isoexec_tree::archive::{Archive, Body, Entry};
use rustix::process::{getegid, geteuid};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::oci::{self, Platform};

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

/// A tar of these files, which belong to whoever runs the test.
fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let attributes = Attributes::plain(0o755, (geteuid().as_raw(), getegid().as_raw()));
    let attributes = Attributes {
        times: rustix::fs::Timestamps {
            last_access: Default::default(),
            last_modification: Default::default(),
        },
        ..attributes
    };
    let mut archive = Archive::new(Vec::new());
    let root = Entry { path: "./".into(), attributes, size: 0, body: Body::Directory };
    archive.add(&root, &[][..]).unwrap();
    for (path, content) in files {
        let size = content.len() as u64;
        let body = Body::File(std::iter::once(0..size).collect());
        archive
            .add(&Entry { path: path.into(), attributes: root.attributes.clone(), size, body }, *content)
            .unwrap();
    }
    archive.finish().unwrap()
}

/// A layer with one file, which has its name for its content, `times` over.
fn layer(file: &str, times: usize) -> Vec<u8> {
    tar(&[(file, file.repeat(times).as_bytes())])
}

type Hook<'a> = Box<dyn Fn(&Digest) -> Result<()> + Sync + 'a>;

/// An image as a registry has it.
struct Sample<'a> {
    manifest: Vec<u8>,
    blobs: HashMap<Digest, Vec<u8>>,
    opened: Mutex<Vec<Digest>>,
    /// Is called before a blob is given out.
    on_open: Hook<'a>,
}

impl Sample<'_> {
    fn of(layers: &[&Vec<u8>]) -> Self {
        Self::claiming(layers, &Vec::from_iter(layers.iter().map(Digest::of)))
    }

    fn claiming(layers: &[&Vec<u8>], diff_ids: &[Digest]) -> Self {
        let Platform { architecture, os, .. } = Platform::host();
        let config = json!({"architecture": architecture, "os": os, "rootfs": {"diff_ids": diff_ids}});
        let config = config.to_string().into_bytes();
        let manifest = json!({
            "schemaVersion": 2,
            "config": Descriptor::of(oci::CONFIG_TYPE, &config),
            "layers": Vec::from_iter(layers.iter().map(|layer| Descriptor::of("", layer))),
        });
        let blobs = layers.iter().copied().chain([&config]).map(|blob| (Digest::of(blob), blob.clone()));
        Self {
            manifest: manifest.to_string().into_bytes(),
            blobs: blobs.collect(),
            opened: Mutex::default(),
            on_open: Box::new(|_| Ok(())),
        }
    }

    fn add_within(&self, store: &Store, text: &str, origin: Origin, store_bytes: u64) -> Result<Held> {
        store.add((&name(text), origin), &self.manifest, self, Limits { store_bytes, layer_bytes: 0 }, &drop)
    }

    fn add(&self, store: &Store, text: &str) -> Result<Held> {
        self.add_within(store, text, Origin::Pulled, 0)
    }

    fn times_opened(&self, blob: &[u8]) -> usize {
        self.opened.lock().unwrap().iter().filter(|opened| **opened == Digest::of(blob)).count()
    }
}

impl Blobs for Sample<'_> {
    fn open(&self, blob: &Descriptor) -> Result<Box<dyn Read + Send + '_>> {
        self.opened.lock().unwrap().push(blob.digest.clone());
        (self.on_open)(&blob.digest)?;
        Ok(Box::new(&self.blobs[&blob.digest][..]))
    }
}

/// It is in memory, where a sync does not wait for what a build has just written.
fn empty_store() -> (TempDir, Store) {
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::under(scratch.path());
    (scratch, store)
}

fn names(store: &Store) -> Vec<String> {
    store.list().unwrap().into_iter().map(|(name, ..)| name.to_string()).collect()
}

/// Every path beneath `directory`, in order.
fn paths(directory: &Path) -> Vec<PathBuf> {
    let mut children: Vec<_> =
        fs::read_dir(directory).into_iter().flatten().map(|it| it.unwrap().path()).collect();
    children.sort();
    children.into_iter().flat_map(|child| [vec![child.clone()], paths(&child)].concat()).collect()
}

/// The names in the root of each layer, oldest first.
fn files_of(image: &Held) -> Vec<String> {
    let names =
        |root| isoexec_tree::entries(root).unwrap().into_iter().map(|(name, _)| name.into_string().unwrap());
    image.open_layers().unwrap().into_iter().map(|root| names(root).collect()).collect()
}
