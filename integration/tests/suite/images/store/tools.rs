//! Archives that skopeo, umoci and buildah write, and those that they must read.

use std::fs;
use std::path::Path;

use isoexec_integration::{Gateway, Image, Value, digest, host, json, text};

use super::layer::{self, file, tar};
use super::oracle::assert_as_umoci;
use super::{count, in_memory};

/// The tools keep to the directory, and read none of this machine's logins.
const TOOLS: &str = r#"
    export HOME=$PWD XDG_RUNTIME_DIR=$PWD TMPDIR=$PWD
    skopeo() { command skopeo --insecure-policy --tmpdir "$PWD" "$@"; }
    buildah() { command buildah --storage-driver vfs --root "$PWD/storage" --runroot "$PWD/state" "$@"; }
"#;

#[track_caller]
fn run(directory: &Path, script: &str) -> String {
    host::sh(directory, &format!("{TOOLS}\n{script}"))
}

/// An image with `/greeting` and a variable, in whose second layer `/gone` is deleted.
fn sample() -> Image {
    let lower = tar([file("greeting", "hello\n"), file("gone", "")]);
    let image = Image::default().tar(lower).tar(tar([file(".wh.gone", "")])).tar(tar([])).tar(tar([]));
    image.tar(layer::shell()).config(json!({"Env": ["WHO=world"]}))
}

/// Imports a file under the name that it has for its image, and returns the reply.
#[track_caller]
fn import_unnamed(gateway: &Gateway, archive: &Path) -> Value {
    gateway.request("POST", "/images/import").body(fs::read(archive).unwrap()).send().expect(201).json()
}

#[track_caller]
fn assert_is_sample(gateway: &Gateway, name: &str) {
    let session = gateway.create(json!({"image": name}));
    assert_eq!(session.sh("busybox cat /greeting; echo $WHO; test ! -e /gone"), "hello\nworld\n", "{name}");
    session.end();
}

fn export(gateway: &Gateway, name: &str) -> Vec<u8> {
    gateway.request("GET", "/images/export").query("name", name).send().expect(200).bytes
}

#[test]
fn skopeos_archives_import_in_every_form_and_share_their_layers() {
    let gateway = in_memory().start();
    let scratch = gateway.workspace();
    fs::write(scratch.join("sample"), sample().archive()).unwrap();
    let script = "
        skopeo copy oci-archive:sample docker-archive:docker:team/docker:1
        skopeo copy --dest-compress-level 1 oci-archive:sample oci-archive:gzip:team/gzip:1
        skopeo copy --dest-compress-format zstd oci-archive:sample oci-archive:zstd:team/zstd:1
        gzip -1 <docker >docker.gz; zstd -q <gzip >gzip.zst
        mkdir parts; tar -xf docker -C parts; cd parts; find . ! -type d | sort -r | tar -cf ../reversed -T -";
    run(&scratch, script);
    let forms = [
        ("zstd", "zstd"),
        ("docker", "docker"),
        ("gzip", "gzip"),
        ("docker.gz", "docker"),
        ("gzip.zst", "gzip"),
        ("reversed", "docker"),
    ];
    for (archive, name) in forms {
        let name = format!("team/{name}:1");
        assert_eq!(import_unnamed(&gateway, &scratch.join(archive))["name"], name);
        assert_is_sample(&gateway, &name);
    }
    assert_eq!((count(&gateway, "images"), count(&gateway, "layers")), (3, 5));
}

#[test]
fn umocis_layouts_import() {
    let gateway = in_memory().start();
    let scratch = gateway.workspace();
    fs::write(scratch.join("shell"), layer::shell()).unwrap();
    let script = "
        umoci init --layout oci; umoci new --image oci:empty
        umoci unpack --image oci:empty bundle; tar -xf shell -C bundle/rootfs; touch bundle/rootfs/gone
        umoci repack --image oci:made bundle
        echo hello >greeting; umoci insert --image oci:made greeting /greeting
        umoci insert --image oci:made --whiteout /gone; umoci config --image oci:made --config.env WHO=world
        tar -cf archive -C oci .";
    run(&scratch, script);
    let archive = fs::read(scratch.join("archive")).unwrap();
    super::try_import(&gateway, "app:other", archive.clone()).expect_error_naming(
        400,
        "INVALID_REQUEST_BODY",
        "empty, made",
    );
    gateway.import("app:made", archive.clone());
    assert_is_sample(&gateway, "app:made");
    gateway.import("app:empty", archive);
    let listed = gateway.request("GET", "/images").query("name", "app:empty").send().expect(200).json();
    assert_eq!(listed["images"][0]["layers"], json!([]));
}

#[test]
fn buildahs_archives_import_and_it_reads_ours() {
    let gateway = in_memory().start();
    let scratch = gateway.workspace();
    gateway.import("ours", sample().archive());
    fs::write(scratch.join("ours"), export(&gateway, "ours")).unwrap();
    let script = "
        container=$(buildah from oci-archive:ours)
        echo built >built; buildah copy $container built /built
        buildah commit -q $container oci-archive:oci:team/oci:1
        buildah commit -q --format docker $container docker-archive:docker:team/docker:1";
    run(&scratch, script);
    for archive in ["oci", "docker"] {
        let imported = import_unnamed(&gateway, &scratch.join(archive));
        let name = text(&imported["name"]);
        assert!(name.ends_with(&format!("team/{archive}:1")), "{name}");
        assert_is_sample(&gateway, name);
        assert_eq!(gateway.create(json!({"image": name})).sh("busybox cat /built"), "built\n");
    }
}

#[test]
fn an_export_has_the_digest_that_came_in_and_the_tools_read_it() {
    let gateway = in_memory().start();
    let scratch = gateway.workspace();
    let imported = gateway.import("team/app:1", sample().archive());
    fs::write(scratch.join("exported"), export(&gateway, "team/app:1")).unwrap();
    assert_eq!(digest(run(&scratch, "skopeo inspect --raw oci-archive:exported").as_bytes()), imported);
    run(&scratch, "skopeo copy oci-archive:exported dir:one; skopeo copy docker-archive:exported dir:other");
    let again = import_unnamed(&in_memory().start(), &scratch.join("exported"));
    assert_eq!(again, json!({"name": "team/app:1", "digest": imported}));

    // umoci reads only OCI's media types, and this image has Docker's.
    run(&scratch, "skopeo copy --format v2s2 oci-archive:exported oci-archive:v2s2:team/app:2");
    import_unnamed(&gateway, &scratch.join("v2s2"));
    for tag in ["1", "2"] {
        let name = format!("team/app:{tag}");
        assert_as_umoci(&gateway, &name, &export(&gateway, &name), tag);
    }
}

#[test]
fn a_root_tar_imports_plain_or_compressed_whatever_it_begins_with() {
    let gateway = in_memory().start();
    let scratch = gateway.workspace();
    fs::write(scratch.join("shell"), layer::shell()).unwrap();
    let script = "
        mkdir root; cd root; tar -xf ../shell; echo '{}' | tee index.json >manifest.json
        mkdir dev; tar -cf ../plain manifest.json index.json bin dev -C / dev/null
        cd ..; gzip -1 <plain >gzip; zstd -q <plain >zstd";
    run(&scratch, script);
    for name in ["plain", "gzip", "zstd"] {
        let archive = fs::read(scratch.join(name)).unwrap();
        gateway.import(name, archive.clone());
        assert_eq!(gateway.create(json!({"image": name})).sh("busybox cat /index.json"), "{}\n");
        fs::write(scratch.join("exported"), export(&gateway, name)).unwrap();
        let layers = run(&scratch, "skopeo inspect --format '{{.Layers}}' oci-archive:exported");
        assert_eq!(layers, format!("[{}]\n", digest(&archive)));
    }
    assert_eq!(count(&gateway, "layers"), 1);
}
