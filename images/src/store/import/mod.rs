//! Adding an image from an archive.

mod docker;
mod layout;
mod spool;

use std::io::Read;

use isoexec_protocol::{Context, Failure, Kind, Result};
use serde_json::json;

use self::spool::{Received, Spool};
use super::add::Source;
use super::draft::Draft;
use super::room::Disk;
use super::writer::Written;
use super::{Held, Limits, Origin, Progress, Store, names};
use crate::oci::{self, Descriptor, Manifest, Platform};
use crate::{Digest, Name};

/// On an entry of `index.json`: a tag, or as Podman writes it, a whole name.
pub const NAME_ANNOTATION: &str = "org.opencontainers.image.ref.name";
/// Where Docker and containerd put the whole name.
pub const FULL_NAME_ANNOTATION: &str = "io.containerd.image.name";

/// Where an OCI archive keeps a blob.
pub fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

/// The image that an archive is found to hold.
struct Found {
    name: Option<Name>,
    manifest: Vec<u8>,
    /// Its configuration and its layers.
    blobs: Vec<Written>,
}

impl Store {
    /// Adds an OCI archive, a `docker save` archive or a plain root tar, compressed or not. Without `name`, the
    /// archive must have one. Returns the name that it got.
    pub fn import(
        &self,
        name: Option<&Name>,
        archive: &mut (dyn Read + Send),
        limits: Limits,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<(Name, Held)> {
        self.create()?;
        let disk = Disk::of(self)?;
        let draft = Draft::unnamed(self).cannot("write to the image store")?;
        let mut spool = Spool::new(&draft.path, &disk, limits);
        let found = match spool.receive(archive)? {
            Received::Layout => layout::find(&spool, name)?,
            Received::Docker => docker::find(&spool, name)?,
            Received::Root { blob, diff_id } => {
                let Platform { architecture, os, .. } = Platform::host();
                let rootfs = json!({"type": "layers", "diff_ids": [diff_id]});
                let config = json!({"architecture": architecture, "os": os, "config": {}, "rootfs": rootfs});
                assemble(None, spool.write(config.to_string().as_bytes())?, vec![blob])?
            }
        };
        let name = (name.cloned().or(found.name)).ok_or_else(|| {
            Kind::Invalid.because("the archive has no name for its image, so one must be given")
        })?;
        names::check_digest(&name, &Digest::of(&found.manifest))?;
        let files = found.blobs.into_iter().map(|blob| (blob.digest, blob.path)).collect();
        let held =
            self.add_from((&name, Origin::Kept), &found.manifest, Source::Spooled(&files), limits, progress)?;
        Ok((name, held))
    }
}

/// Gives a manifest to an image that came without one.
fn assemble(name: Option<Name>, config: Written, mut blobs: Vec<Written>) -> Result<Found> {
    let describe = |media_type, blob: &Written| Descriptor::new(media_type, blob.digest.clone(), blob.size);
    let layers = blobs.iter().map(|blob| Ok(describe(oci::layer_type(spool::compression_of(blob)?), blob)));
    let manifest = Manifest {
        schema_version: 2,
        media_type: Some(oci::MANIFEST_TYPE.into()),
        config: describe(oci::CONFIG_TYPE, &config),
        layers: layers.collect::<Result<_>>()?,
    };
    blobs.push(config);
    Ok(Found { name, manifest: serde_json::to_vec(&manifest).cannot("write a manifest")?, blobs })
}

/// The error for an archive of several images, which it calls by `labels`.
fn several<'a>(labels: impl Iterator<Item = &'a str>) -> Failure {
    const MAX_LISTED: usize = 16;
    let labels: Vec<_> =
        labels.take(MAX_LISTED).map(|label| format!("{:.300}", label.escape_debug().to_string())).collect();
    Kind::Invalid
        .because(format!("the archive holds several images ({}); give the name of one", labels.join(", ")))
}
