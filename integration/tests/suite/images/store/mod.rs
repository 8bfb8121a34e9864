//! The store of images: what it unpacks, what it reads and writes, what it refuses and what it keeps.

mod generated;
mod layer;
pub mod oracle;
mod refusals;
mod room;
mod tools;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use isoexec_integration::{Gateway, GatewayBuilder, Reply, eventually, host, snapshot, text};

use crate::fixtures::without_spares;

/// A gateway whose upper root is in memory, where a sync does not wait for what other tests have written.
fn in_memory() -> GatewayBuilder {
    without_spares().mounts("mkdir upper; mount -t tmpfs tmpfs upper")
}

fn store_of(gateway: &Gateway) -> PathBuf {
    gateway.reach(gateway.upper_root()).join("images")
}

/// How many layers or blobs the store has.
fn count(gateway: &Gateway, area: &str) -> usize {
    host::entries(store_of(gateway).join(area)).len()
}

/// All that the store holds, once no work is under way. The times of its own directories are left out.
fn contents(gateway: &Gateway) -> BTreeMap<PathBuf, String> {
    eventually("nothing is half made", || count(gateway, "work") == 0);
    let mut contents = snapshot(&store_of(gateway));
    contents.retain(|path, _| path.iter().count() > 1);
    contents
}

fn try_import(gateway: &Gateway, name: &str, archive: Vec<u8>) -> Reply {
    gateway.request("POST", "/images/import").query("name", name).body(archive).send()
}

fn names(gateway: &Gateway) -> Vec<String> {
    let listed = gateway.get("/images").expect(200).json();
    listed["images"].as_array().unwrap().iter().map(|image| text(&image["name"]).into()).collect()
}

pub fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}
