//! The documents that describe an image, in OCI's form or Docker's, as far as we read them.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;

use isoexec_protocol::{Context, Failure, Kind, Result};
use isoexec_tree::Compression;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Digest;
pub use crate::config::Config;

/// Docker's `PATH` for an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The media type of an OCI manifest.
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
/// The media type of an OCI configuration.
pub const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
/// Documents are held in memory. This is the size of manifest that OCI asks every registry to take.
pub const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

/// Names a blob or a manifest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// What an image runs on, in Go's names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Platform {
    pub architecture: String,
    pub os: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
}

/// One image for one platform.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Manifest {
    pub schema_version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub media_type: Option<String>,
    pub config: Descriptor,
    /// Oldest first.
    #[serde(deserialize_with = "or_empty")]
    pub layers: Vec<Descriptor>,
}

/// Go writes `null` for a list with nothing in it.
fn or_empty<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<Descriptor>, D::Error> {
    Ok(Option::deserialize(list)?.unwrap_or_default())
}

/// A list of images: one for each platform, or those of an archive. A manifest reads as one with no `manifests`, which
/// is the way to tell them apart, since no digest covers a `Content-Type`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Index {
    pub schema_version: Option<u32>,
    pub manifests: Option<Vec<Descriptor>>,
}

impl Descriptor {
    /// Describes content of this digest and size, and says no more.
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self { media_type: media_type.into(), digest, size, platform: None, annotations: BTreeMap::new() }
    }

    /// Describes `content`.
    pub fn of(media_type: &str, content: &[u8]) -> Self {
        Self::new(media_type, Digest::of(content), content.len() as u64)
    }
}

impl Platform {
    /// This machine's.
    pub fn host() -> Self {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Self { architecture: architecture.into(), os: "linux".into(), variant: None }
    }

    /// Whether it has this machine's system and architecture.
    pub fn runs_here(&self) -> bool {
        let host = Self::host();
        self.os == host.os && [&host.architecture, std::env::consts::ARCH].contains(&&*self.architecture)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [&self.os, &self.architecture].into_iter().chain(&self.variant);
        let parts: Vec<_> = parts.map(|part| format!("{:.32}", part.escape_debug().to_string())).collect();
        formatter.write_str(&parts.join("/"))
    }
}

/// The entry of an index to use on this machine. It may be another index.
///
/// The lowest variant wins, since every processor runs it. An entry that names no platform is the last resort.
pub fn choose_platform(manifests: &[Descriptor]) -> Result<&Descriptor> {
    const MAX_LISTED: usize = 16;
    let platforms = || manifests.iter().filter_map(|entry| Some((entry, entry.platform.as_ref()?)));
    let best = platforms().filter(|(_, it)| it.runs_here()).min_by_key(|(_, it)| &it.variant);
    let unmarked = || manifests.iter().find(|entry| entry.platform.is_none());
    best.map(|(entry, _)| entry).or_else(unmarked).ok_or_else(|| {
        // An attestation is listed as an image for `unknown/unknown`.
        let others = platforms().filter(|(_, it)| it.os != "unknown").take(MAX_LISTED);
        let others: Vec<_> = others.map(|(_, it)| it.to_string()).collect();
        Kind::Invalid.because(match others.is_empty() {
            true => "the index lists no image".into(),
            false => {
                format!("the image is for {}, and this machine is {}", others.join(", "), Platform::host())
            }
        })
    })
}

/// This machine's manifest: `document` itself, or what `read` gives for an entry if that is an index.
pub(crate) fn find_manifest(
    mut document: Vec<u8>,
    mut read: impl FnMut(&Descriptor) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    /// Tools write one index in another at most.
    const MAX_DEPTH: usize = 4;
    let mut depth = 0;
    while let Some(entries) = parse::<Index>("the manifest", &document)?.manifests {
        depth += 1;
        if depth > MAX_DEPTH {
            return Err(Kind::Invalid.because(format!("the indexes are nested more than {MAX_DEPTH} deep")));
        }
        document = read(choose_platform(&entries)?)?;
    }
    Ok(document)
}

/// The media type of an OCI layer.
pub(crate) fn layer_type(compression: Compression) -> &'static str {
    match compression {
        Compression::Gzip => "application/vnd.oci.image.layer.v1.tar+gzip",
        Compression::Zstd => "application/vnd.oci.image.layer.v1.tar+zstd",
        Compression::None | Compression::Other(_) => "application/vnd.oci.image.layer.v1.tar",
    }
}

/// That of the layer in `blob`.
pub(crate) fn layer_type_of(blob: &mut impl Read) -> Result<&'static str> {
    Ok(layer_type(Compression::of(&crate::stream::read_start(blob).cannot("read a layer")?)))
}

/// Reads a document, which `what` names in the error.
pub fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
        .map_err(|error| invalid(what, &error))
}

pub(crate) fn invalid(what: &str, error: &serde_json::Error) -> Failure {
    Kind::Invalid.because(format!("{what} is not valid: {:.300}", error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(platform: &str) -> Descriptor {
        let mut parts = platform.split('/').map(String::from);
        let mut entry = Descriptor::of(MANIFEST_TYPE, platform.as_bytes());
        entry.platform = (parts.next().zip(parts.next())).map(|(os, architecture)| Platform {
            os,
            architecture,
            variant: parts.next(),
        });
        entry
    }

    #[test]
    fn the_plainest_image_for_this_machine_is_chosen() {
        let host = Platform::host();
        let platforms = ["unknown/unknown", "linux/s390x", "", &format!("{host}/v3"), &host.to_string()];
        let entries = platforms.map(entry);
        for last in 2..entries.len() {
            assert_eq!(choose_platform(&entries[..=last]), Ok(&entries[last]));
        }
        let refusal = choose_platform(&entries[..2]).unwrap_err().message;
        assert_eq!(refusal, format!("the image is for linux/s390x, and this machine is {host}"));
    }
}
