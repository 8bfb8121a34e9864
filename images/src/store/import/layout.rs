//! Finding the image in an archive of OCI's layout.

use isoexec_protocol::{Kind, Result};
use serde::Deserialize;

use super::spool::{self, Spool};
use super::{FULL_NAME_ANNOTATION, Found, NAME_ANNOTATION, blob_path, several};
use crate::oci::{self, Descriptor};
use crate::store::blueprint;
use crate::store::writer::Written;
use crate::{Name, Version};

pub const INDEX: &str = "index.json";
/// Tools write one index in another at most.
const MAX_NESTING: usize = 8;

/// An index, or with no `manifests`, a manifest.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
}

/// What the archive calls an entry of its index.
fn label(entry: &Descriptor) -> Option<&str> {
    [FULL_NAME_ANNOTATION, NAME_ANNOTATION]
        .iter()
        .find_map(|key| entry.annotations.get(*key))
        .map(String::as_str)
}

/// `None` for a tag alone.
fn name_of(entry: &Descriptor) -> Option<Name> {
    label(entry).filter(|label| label.contains([':', '/']))?.parse().ok()
}

/// Whether it is a signature or the like, which speaks of an image and is none.
fn is_attestation(entry: &Descriptor) -> bool {
    entry.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
        || entry.annotations.contains_key("io.containerd.manifest.subject")
}

/// The entry of the archive's own index to follow.
fn choose(mut entries: Vec<Descriptor>, wanted: Option<&Name>) -> Result<Descriptor> {
    entries.retain(|entry| !is_attestation(entry));
    let is_wanted = |entry: &Descriptor| match (wanted, name_of(entry)) {
        (Some(wanted), Some(name)) => name == *wanted,
        (Some(wanted), None) => matches!(wanted.version(), Version::Tag(tag) if label(entry) == Some(tag)),
        (None, _) => false,
    };
    if entries.iter().any(is_wanted) {
        entries.retain(is_wanted);
    }
    let chosen = oci::choose_platform(&entries)?;
    let is_rival = |entry: &Descriptor| entry.digest != chosen.digest && entry.platform == chosen.platform;
    match entries.iter().any(is_rival) {
        true => Err(several(entries.iter().map(|entry| label(entry).unwrap_or("one with no name")))),
        false => Ok(chosen.clone()),
    }
}

pub fn find(spool: &Spool<'_>, wanted: Option<&Name>) -> Result<Found> {
    let mut entry = choose(spool.parse::<Document>(INDEX)?.manifests.unwrap_or_default(), wanted)?;
    let name = name_of(&entry);
    for _ in 0..MAX_NESTING {
        let json = spool::read_document(blob(spool, &entry)?, "the manifest")?;
        if let Some(entries) = oci::parse::<Document>("the manifest", &json)?.manifests {
            entry = oci::choose_platform(&entries)?.clone();
            continue;
        }
        let manifest = blueprint::read_manifest(&json)?;
        let blobs = manifest.layers.iter().chain([&manifest.config]).map(|it| blob(spool, it).cloned());
        return Ok(Found { name, blobs: blobs.collect::<Result<_>>()?, manifest: json });
    }
    Err(Kind::Invalid.because(format!("the archive's indexes are nested more than {MAX_NESTING} deep")))
}

fn blob<'a>(spool: &'a Spool<'_>, blob: &Descriptor) -> Result<&'a Written> {
    let written = spool.member(&blob_path(&blob.digest))?;
    blueprint::check_blob(blob, written.size, &written.digest).map(|()| written)
}
