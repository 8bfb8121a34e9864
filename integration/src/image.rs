//! Images that tests make for themselves.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{API, Client, host, merged, text};

/// Lays out a root with BusyBox for every command, and the users `root` and `app`.
const BUSYBOX: &str = r#"
    mkdir -p bin etc root home/app; mkdir -m 1777 tmp; chown 1000:1000 home/app
    cp "$(command -v busybox)" bin/
    for applet in $(busybox --list); do [ -e "bin/$applet" ] || ln -s busybox "bin/$applet"; done
    printf '%s\n' root:x:0:0::/root:/bin/sh app:x:1000:1000::/home/app:/bin/sh >etc/passwd
    printf '%s\n' root:x:0: app:x:1000: staff:x:50:app >etc/group
"#;

/// `sha256:` and the digest of `content`.
pub fn digest(content: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(content))
}

/// An image in the making. The default has no layers.
#[derive(Clone, Default)]
#[must_use]
pub struct Image {
    /// Plain tars, oldest first. With one that is compressed, `overrides` must give `rootfs.diff_ids`.
    pub layers: Vec<Vec<u8>>,
    /// Laid over its configuration.
    pub overrides: Value,
}

impl Image {
    /// One layer, with BusyBox and nothing else.
    pub fn busybox() -> Self {
        Self::default().layer(BUSYBOX)
    }

    /// Adds a layer with this machine's bash and its libraries.
    pub fn with_bash(self) -> Self {
        self.layer("cp -L --parents /bin/bash $(ldd /bin/bash | grep -o '/[^ ]*') .")
    }

    /// Adds a layer of what `script` leaves in an empty directory. A file called `.wh.NAME` deletes `NAME`.
    #[track_caller]
    pub fn layer(self, script: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        host::sh(&scratch, &format!("umask 022; chmod 755 .; {script}"));
        let options =
            ["-c", "--format=pax", "--xattrs", "--xattrs-include=*", "--numeric-owner", "--sort=name", "."];
        let tar = Command::new("tar").args(options).current_dir(&scratch).output().unwrap();
        assert!(tar.status.success(), "{}", String::from_utf8_lossy(&tar.stderr));
        self.tar(tar.stdout)
    }

    /// Adds a layer as it is.
    pub fn tar(mut self, layer: Vec<u8>) -> Self {
        self.layers.push(layer);
        self
    }

    /// Sets how it is to be run: `Env`, `User`, `WorkingDir` and their like.
    pub fn config(self, config: Value) -> Self {
        Self { overrides: merged(self.overrides, json!({"config": config})), ..self }
    }

    /// Its manifest, and its other blobs by their digests.
    pub fn blobs(&self) -> (Vec<u8>, BTreeMap<String, Vec<u8>>) {
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let diff_ids: Vec<_> = self.layers.iter().map(|layer| digest(layer)).collect();
        let mut config = json!({"architecture": architecture, "os": "linux", "rootfs": {"type": "layers", "diff_ids": diff_ids}});
        if !self.overrides.is_null() {
            config = merged(config, self.overrides.clone());
        }
        let config = config.to_string().into_bytes();
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": descriptor("config.v1+json", &config),
            "layers": self.layers.iter().map(|layer| descriptor(layer_kind(layer), layer)).collect::<Vec<_>>(),
        });
        let blobs = self.layers.iter().cloned().chain([config]).map(|blob| (digest(&blob), blob));
        (manifest.to_string().into_bytes(), blobs.collect())
    }

    /// It as an OCI archive, in which it is called `latest`.
    pub fn archive(&self) -> Vec<u8> {
        let (manifest, blobs) = self.blobs();
        let name = json!({"annotations": {"org.opencontainers.image.ref.name": "latest"}});
        let index = json!({"schemaVersion": 2, "manifests": [merged(descriptor("manifest.v1+json", &manifest), name)]});
        let documents = [("oci-layout", json!({"imageLayoutVersion": "1.0.0"})), ("index.json", index)];
        let documents = documents.map(|(path, json)| (path.to_owned(), json.to_string().into_bytes()));
        let blobs = blobs.into_iter().chain([(digest(&manifest), manifest)]);
        let blobs = blobs.map(|(digest, blob)| (format!("blobs/{}", digest.replace(':', "/")), blob));
        let mut archive = tar::Builder::new(Vec::new());
        for (path, content) in documents.into_iter().chain(blobs) {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, path, &content[..]).unwrap();
        }
        archive.into_inner().unwrap()
    }
}

fn layer_kind(layer: &[u8]) -> &'static str {
    if layer.starts_with(b"\x1f\x8b") { "layer.v1.tar+gzip" } else { "layer.v1.tar" }
}

fn descriptor(kind: &str, content: &[u8]) -> Value {
    json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(content), "size": content.len()})
}

impl Client {
    /// Imports an archive, which must succeed, and returns the image's digest.
    #[track_caller]
    pub fn import(&self, name: &str, archive: Vec<u8>) -> String {
        let request = self.at(API).request("POST", "/images/import").query("name", name).body(archive);
        text(&request.send().expect(201).json()["digest"]).into()
    }

    /// Exports an image, which must succeed.
    #[track_caller]
    pub fn export(&self, name: &str) -> Vec<u8> {
        self.at(API).request("GET", "/images/export").query("name", name).send().expect(200).bytes
    }
}
