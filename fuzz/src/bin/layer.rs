//! Unpacking one layer over another: nothing changes but the new layer, and after a refusal nothing at all.
#![no_main]

use std::io::Read;

use isoexec_fuzz::{LIMITS, build_jail, check_refusal, in_jail, survey_store, with_checksums};
use isoexec_images::oci::{self, Descriptor, Platform};
use isoexec_images::{Blobs, Digest, Origin, Store};
use isoexec_protocol::Result;
use serde_json::json;

/// What stands between the two layers of an input: the end of a tar.
const END: [u8; 1024] = [0; 1024];

struct Image(Vec<Vec<u8>>);

impl Blobs for Image {
    fn open(&self, blob: &Descriptor) -> Result<Box<dyn Read + Send + '_>> {
        Ok(Box::new(&self.0.iter().find(|content| Digest::of(content) == blob.digest).unwrap()[..]))
    }
}

/// Says whether the image was taken.
fn add(store: &Store, name: &str, layers: &[&[u8]]) -> bool {
    let Platform { architecture, os, .. } = Platform::host();
    let diff_ids: Vec<_> = layers.iter().map(Digest::of).collect();
    let config =
        json!({"architecture": architecture, "os": os, "rootfs": {"diff_ids": diff_ids}}).to_string();
    let manifest = json!({
        "schemaVersion": 2,
        "config": Descriptor::of(oci::CONFIG_TYPE, config.as_bytes()),
        "layers": Vec::from_iter(layers.iter().map(|layer| Descriptor::of("", layer))),
    });
    let image = Image(layers.iter().map(|layer| layer.to_vec()).chain([config.into()]).collect());

    let before = survey_store();
    let added = store.add(
        (&name.parse().unwrap(), Origin::Kept),
        manifest.to_string().as_bytes(),
        &image,
        LIMITS,
        &drop,
    );
    let after = survey_store();
    assert!(before.iter().all(|(inode, was)| after.get(inode) == Some(was)), "what was stored has changed");
    assert!(added.is_ok() || after == before, "a refused image left something");
    added.inspect_err(check_refusal).is_ok()
}

libfuzzer_sys::fuzz_target!(init: build_jail(), |input: &[u8]| {
    let tars = with_checksums(input);
    let end = (0..tars.len()).step_by(512).find(|&start| tars[start..].starts_with(&END));
    let (lower, upper) = tars.split_at(end.map_or(0, |end| end + END.len()));
    in_jail(|store| {
        if add(store, "lower", &[lower]) {
            add(store, "upper", &[lower, upper]);
        }
    });
});
