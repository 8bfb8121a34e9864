//! What an image's manifest and configuration say, once they are checked.

use std::cmp::Ordering;
use std::collections::HashSet;

use isoexec_protocol::{Kind, Result};

use crate::config::Configuration;
use crate::oci::{self, Config, Descriptor, MAX_DOCUMENT_BYTES, Manifest, Platform};
use crate::{Digest, Snapshot};

/// Docker's limit.
pub const MAX_LAYERS: usize = 127;
const CONFIG_TYPES: [&str; 4] =
    [oci::CONFIG_TYPE, "application/vnd.docker.container.image.v1+json", "application/octet-stream", ""];

pub struct Blueprint {
    pub config_digest: Digest,
    pub config: Config,
    /// Oldest first.
    pub layers: Vec<Layer>,
    /// Whether they are changes to the container's root.
    pub is_over_container: bool,
}

pub struct Layer {
    pub blob: Descriptor,
    /// The digest of its tar.
    pub diff_id: Digest,
    pub id: Digest,
}

/// Stands for a layer and all beneath it. OCI's chain id will not do: a first layer's is whatever diff id its image
/// states, which may be the chain id of another image's upper layer.
pub fn layer_id(parent: Option<&Digest>, diff_id: &Digest) -> Digest {
    Digest::of(format!("isoexec layer {diff_id} over {}", parent.map_or("nothing", Digest::hex)))
}

/// That of the one layer of an image that lists none.
pub fn empty_root_id() -> Digest {
    Digest::of("isoexec empty root")
}

/// Refuses what is not an image that could be unpacked.
pub fn read_manifest(json: &[u8]) -> Result<Manifest> {
    check_document_size("the manifest", json.len() as u64)?;
    let manifest: Manifest = oci::parse("the manifest", json)?;
    let refuse = |why: String| Err(Kind::Invalid.because(why));
    if manifest.schema_version != 2 {
        return refuse(format!(
            "the manifest has schema version {}, and only 2 is read",
            manifest.schema_version
        ));
    }
    if !CONFIG_TYPES.contains(&&*manifest.config.media_type) {
        let kind = manifest.config.media_type.escape_debug().to_string();
        return refuse(format!("this is not a container image: its configuration is {kind:.100}"));
    }
    check_document_size("the configuration", manifest.config.size)?;
    check_layer_count(manifest.layers.len())?;
    for Descriptor { media_type, digest, size, .. } in &manifest.layers {
        if media_type.contains(".foreign.") || media_type.contains(".nondistributable.") {
            return refuse(format!("layer {digest} is a foreign layer, which is not fetched"));
        } else if media_type.ends_with("+encrypted") {
            return refuse(format!("layer {digest} is encrypted"));
        } else if i64::try_from(*size).is_err()
            || manifest.layers.iter().any(|it| it.digest == *digest && it.size != *size)
        {
            return refuse(format!("the manifest gives a wrong size for layer {digest}"));
        }
    }
    Ok(manifest)
}

pub fn check_layer_count(count: usize) -> Result<()> {
    match count {
        ..=MAX_LAYERS => Ok(()),
        _ => {
            Err(Kind::Invalid.because(format!("the image has {count} layers, and the most is {MAX_LAYERS}")))
        }
    }
}

pub fn check_document_size(what: &str, bytes: u64) -> Result<()> {
    match bytes {
        ..=MAX_DOCUMENT_BYTES => Ok(()),
        _ => {
            Err(Kind::TooLarge
                .because(format!("{what} has {bytes} bytes, and the most is {MAX_DOCUMENT_BYTES}")))
        }
    }
}

/// Fails unless content of `size` bytes, which has the digest `found`, is what `blob` describes.
pub fn check_blob(blob: &Descriptor, size: u64, found: &Digest) -> Result<()> {
    let Descriptor { digest, size: stated, .. } = blob;
    Err(Kind::Invalid.because(match size.cmp(stated) {
        Ordering::Less => format!("blob {digest} is cut off: it has {size} of its {stated} bytes"),
        Ordering::Greater => format!("blob {digest} is longer than its stated size of {stated} bytes"),
        Ordering::Equal if found == digest => return Ok(()),
        Ordering::Equal => format!("blob {digest} has the wrong digest: its content has {found}"),
    }))
}

impl Blueprint {
    pub fn new(manifest: Manifest, config: &[u8]) -> Result<Self> {
        check_blob(&manifest.config, config.len() as u64, &Digest::of(config))?;
        let Configuration { platform, config, diff_ids } = Configuration::parse(config)?;
        if !platform.runs_here() {
            let host = Platform::host();
            return Err(
                Kind::Invalid.because(format!("the image is for {platform}, and this machine is {host}"))
            );
        }
        if diff_ids.len() != manifest.layers.len() {
            return Err(Kind::Invalid.because(format!(
                "the manifest has {} layers, but the image's configuration has {}",
                manifest.layers.len(),
                diff_ids.len()
            )));
        }
        let is_over_container = Snapshot::of(&config)?.is_some_and(|snapshot| snapshot.over_container);
        // The same tar unpacks to another layer there, since its deletions are kept.
        let beneath = is_over_container.then(|| Digest::of("isoexec container root"));
        let mut layers: Vec<Layer> = Vec::new();
        for (blob, diff_id) in manifest.layers.into_iter().zip(diff_ids) {
            let id = layer_id(layers.last().map(|parent| &parent.id).or(beneath.as_ref()), &diff_id);
            layers.push(Layer { blob, diff_id, id });
        }
        Ok(Self { config_digest: manifest.config.digest, config, layers, is_over_container })
    }

    /// Oldest first. An image with no layers gets an empty one, so that it has a root.
    pub fn layer_ids(&self) -> Vec<Digest> {
        match self.layers.is_empty() {
            true => vec![empty_root_id()],
            false => self.layers.iter().map(|layer| layer.id.clone()).collect(),
        }
    }

    /// Each once, in the order in which they are needed.
    pub fn blobs(&self) -> Vec<&Descriptor> {
        let mut seen = HashSet::new();
        self.layers.iter().map(|layer| &layer.blob).filter(|blob| seen.insert(&blob.digest)).collect()
    }
}
