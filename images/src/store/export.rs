//! Writing an image as an OCI archive.

use std::collections::HashSet;
use std::io::{self, BufWriter, Read, Write};

use isoexec_protocol::{Context, Result};
use isoexec_tree::members::BLOCK_BYTES;
use isoexec_tree::{CHUNK_BYTES, Compression};
use serde_json::json;

use super::Held;
use super::import::{FULL_NAME_ANNOTATION, NAME_ANNOTATION, blob_path};
use crate::oci::{self, Descriptor, Manifest};
use crate::{Digest, Name, Version};

impl Held {
    /// Writes it as an OCI archive, which `docker load` reads too.
    ///
    /// It is as [`Held::pack`] gives it, unless its manifest has Docker's media types, which umoci refuses.
    pub fn export(&self, name: &Name, to: &mut dyn Write) -> Result<()> {
        let packed = self.pack()?;
        let mut json = packed.manifest.clone();
        let mut manifest: Manifest = oci::parse("the manifest", &json)?;
        if !is_oci(&manifest) {
            manifest.media_type = Some(oci::MANIFEST_TYPE.into());
            manifest.config.media_type = oci::CONFIG_TYPE.into();
            for layer in &mut manifest.layers {
                layer.media_type = oci::layer_type_of(&mut packed.open_blob(&layer.digest)?)?.into();
            }
            json = serde_json::to_vec(&manifest).cannot("write the manifest")?;
        }
        let (tag, version) = match name.version() {
            Version::Tag(tag) => (Some(tag), format!(":{tag}")),
            Version::Digest(_) => (None, format!("@{}", Digest::of(&json))),
        };
        let mut entry = Descriptor::of(oci::MANIFEST_TYPE, &json);
        entry.annotations = [
            (FULL_NAME_ANNOTATION.into(), format!("{}/{}{version}", name.registry(), name.repository())),
            (NAME_ANNOTATION.into(), tag.map_or("latest", String::as_str).into()),
        ]
        .into();
        let for_docker = json!([{
            "Config": blob_path(&manifest.config.digest),
            "RepoTags": Vec::from_iter(tag.map(|_| name)),
            "Layers": Vec::from_iter(manifest.layers.iter().map(|layer| blob_path(&layer.digest))),
        }]);
        let documents = [
            ("oci-layout".into(), json!({"imageLayoutVersion": "1.0.0"}).to_string().into_bytes()),
            ("index.json".into(), json!({"schemaVersion": 2, "manifests": [entry]}).to_string().into_bytes()),
            ("manifest.json".into(), for_docker.to_string().into_bytes()),
            (blob_path(&entry.digest), json),
        ];

        let mut archive = BufWriter::with_capacity(CHUNK_BYTES, to);
        for (path, content) in documents {
            append(&mut archive, &path, content.len() as u64, &content[..]).cannot("write the archive")?;
        }
        let mut written = HashSet::new();
        for blob in [&manifest.config].into_iter().chain(&manifest.layers) {
            if written.insert(&blob.digest) {
                let content = packed.open_blob(&blob.digest)?;
                append(&mut archive, &blob_path(&blob.digest), blob.size, content)
                    .cannot("write the archive")?;
            }
        }
        archive.write_all(&[0; 2 * BLOCK_BYTES]).and_then(|()| archive.flush()).cannot("write the archive")
    }
}

fn is_oci(manifest: &Manifest) -> bool {
    manifest.media_type.as_deref().is_none_or(|kind| kind == oci::MANIFEST_TYPE)
        && manifest.config.media_type == oci::CONFIG_TYPE
        && manifest
            .layers
            .iter()
            .all(|layer| layer.media_type.starts_with(oci::layer_type(Compression::None)))
}

/// The library's builder would end the archive when it is dropped, and so make one that failed look whole.
fn append(archive: &mut impl Write, path: &str, size: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_path(path)?;
    header.set_entry_type(tar::EntryType::Regular);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    archive.write_all(header.as_bytes())?;
    if io::copy(&mut content.take(size), archive)? < size {
        return Err(io::Error::other(format!("{path} is cut off in the store")));
    }
    let padding = size.next_multiple_of(BLOCK_BYTES as u64) - size;
    io::copy(&mut io::repeat(0).take(padding), archive).map(drop)
}
