//! Finding the image in what `docker save` wrote before it took to OCI's layout.

use std::path::Path;

use isoexec_protocol::{Kind, Result};
use serde::Deserialize;

use super::spool::Spool;
use super::{Found, assemble, several};
use crate::oci::Descriptor;
use crate::store::blueprint;
use crate::{Digest, Name};

pub const MANIFEST: &str = "manifest.json";

/// One image of `manifest.json`, by the paths of its members.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Entry {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl Entry {
    fn tags(&self) -> impl Iterator<Item = &str> {
        self.repo_tags.iter().flatten().map(String::as_str)
    }

    fn names(&self) -> impl Iterator<Item = Name> {
        self.tags().filter_map(|tag| tag.parse().ok())
    }
}

pub fn find(spool: &Spool<'_>, wanted: Option<&Name>) -> Result<Found> {
    let entries: Vec<Entry> = spool.parse(MANIFEST)?;
    let named = entries.iter().find(|entry| entry.names().any(|name| Some(&name) == wanted));
    let entry = match (named, &entries[..]) {
        (Some(entry), _) | (None, [entry]) => entry,
        (None, []) => return Err(Kind::Invalid.because("the archive holds no image")),
        (None, _) => return Err(several(entries.iter().flat_map(Entry::tags))),
    };
    let config = spool.member(&entry.config)?;
    // Nothing else vouches for the configuration, which vouches for the layers.
    let stem = Path::new(&entry.config).file_stem().unwrap_or_default().to_string_lossy();
    if let Ok(digest) = format!("sha256:{}", stem.trim_start_matches("sha256:")).parse::<Digest>() {
        blueprint::check_blob(&Descriptor::new("", digest, config.size), config.size, &config.digest)?;
    }
    let paths = entry.layers.as_deref().unwrap_or_default();
    blueprint::check_layer_count(paths.len())?;
    let layers = paths.iter().map(|path| spool.member(path).cloned()).collect::<Result<_>>()?;
    assemble(entry.names().next(), config.clone(), layers)
}
