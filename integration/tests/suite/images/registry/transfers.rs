//! Images to and from a real registry, with skopeo as the judge.

use std::fs;

use isoexec_integration::{Registry, host, json};

use super::*;

#[test]
fn what_skopeo_pushed_is_pulled_and_pushed_on_unchanged() {
    let source = Registry::start();
    let gateway = builder().start();
    let archive = gateway.root().join("image.tar");
    for (format, options) in
        [("oci", &[][..]), ("docker", &["--format", "v2s2"]), ("zstd", &["--dest-compress-format", "zstd"])]
    {
        let original = format!("{format}/app:1");
        fs::write(&archive, image(format).tar(image("shared").layers.remove(0)).archive()).unwrap();
        let name = source.copy(&format!("oci-archive:{}", archive.display()), &original, options);
        let expected = source.digest(&original);
        assert_eq!(pull(&gateway, &name).digest(), expected, "{format}");
        assert_eq!(pull(&gateway, &source.name(&format!("{format}/app@{expected}"))).digest(), expected);

        let copy = source.name(&format!("{format}/copy:1"));
        let tagged = gateway.post("/images/tag", json!({"source": name, "name": copy}));
        assert!(tagged.status < 300, "{tagged:?}");
        assert_eq!(push(&gateway, &copy).digest(), expected);
        // skopeo checks each blob against its digest as it copies.
        let read_back = gateway.root().join(format);
        let sides = [format!("docker://{copy}"), format!("dir:{}", read_back.display())];
        host::output(source.skopeo("copy", "src-").args(sides));
        assert_eq!(digest(&fs::read(read_back.join("manifest.json")).unwrap()), expected, "{format}");
    }
}

#[test]
fn an_unknown_repository_tag_or_digest_is_not_found() {
    let registry = Registry::start();
    let gateway = builder().start();
    gateway.import(&registry.name("app:1"), image("known").archive());
    push(&gateway, &registry.name("app:1")).digest();
    for unknown in ["other:1", "app:2", &format!("app@{}", digest(b""))] {
        let name = registry.name(unknown);
        pull(&gateway, &name).expect_error(NO_IMAGE, &[&name, "manifest unknown"]);
    }
}

#[test]
fn only_the_blobs_that_the_other_side_lacks_are_moved() {
    let base = image("base");
    let base_layer = digest(&base.layers[0]);
    let server = Scripted::with(&base);
    let gateway = builder().start();
    let own = image("own").layers.remove(0);
    let derived = base.tar(own.clone()).tar(own.clone());
    let name = format!("{}/team/app:2", server.host());
    gateway.import(&name, derived.archive());

    push(&gateway, &name).digest();
    assert_eq!(server.get("2"), Some(derived.blobs().0));
    assert_eq!(server.get(&digest(&own)), Some(own));
    assert_eq!(
        server.requests("/upload?state=a=b&digest=").len(),
        2,
        "the new layer once, and the configuration"
    );

    pull(&gateway, &server.name()).digest();
    assert!(server.requests(&base_layer).iter().all(|request| request.method == "HEAD"));
}

#[test]
fn tls_needs_an_authority_and_never_gives_way_to_plain_http() {
    for registry in [Registry::with_tls(), Registry::self_signed()] {
        let name = registry.name("app:1");
        let mut doubting = builder().start();
        let expected = doubting.import(&name, image("tls").archive());
        push(&doubting, &name).expect_error(REGISTRY_ERROR, &["certificate", "--registry-ca"]);

        doubting.set_env("SSL_CERT_FILE", registry.authority());
        doubting.restart();
        push(&doubting, &name).digest();

        let trusting = builder();
        let saved = trusting.root().join("ca.pem");
        let pem = fs::read_to_string(registry.authority()).unwrap();
        fs::write(&saved, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
        let trusting = trusting.arg("--registry-ca").arg(saved).start();
        assert_eq!(pull(&trusting, &name).digest(), expected);
    }
}

#[test]
fn a_system_without_authorities_is_named_as_the_cause() {
    let registry = Registry::with_tls();
    let gateway = builder().env("SSL_CERT_FILE", "/dev/null").start();
    pull(&gateway, &registry.name("app:1")).expect_error(REGISTRY_ERROR, &["no certificate authorities"]);
    let (plain, expected) = serving("plain");
    assert_eq!(pull(&gateway, &plain.name()).digest(), expected);
}
