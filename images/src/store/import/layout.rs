//! Finding the image in an archive of OCI's layout.

use isoexec_protocol::Result;

use super::spool::{self, Spool};
use super::{FULL_NAME_ANNOTATION, Found, NAME_ANNOTATION, blob_path, several};
use crate::oci::{self, Descriptor, Index};
use crate::store::blueprint;
use crate::store::writer::Written;
use crate::{Name, Version};

pub const INDEX: &str = "index.json";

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
    let entry = choose(spool.parse::<Index>(INDEX)?.manifests.unwrap_or_default(), wanted)?;
    let read = |entry: &Descriptor| spool::read_document(blob(spool, entry)?, "the manifest");
    let json = oci::find_manifest(read(&entry)?, read)?;
    let manifest = blueprint::read_manifest(&json)?;
    let blobs = manifest.layers.iter().chain([&manifest.config]).map(|it| blob(spool, it).cloned());
    Ok(Found { name: name_of(&entry), blobs: blobs.collect::<Result<_>>()?, manifest: json })
}

fn blob<'a>(spool: &'a Spool<'_>, blob: &Descriptor) -> Result<&'a Written> {
    let written = spool.member(&blob_path(&blob.digest))?;
    blueprint::check_blob(blob, written.size, &written.digest).map(|()| written)
}
