//! Indexes, and manifests that are not what they should be.

use isoexec_integration::merged;

use super::scripted::Answer;
use super::*;

const THIS_ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

fn index(entries: &[(&str, &str)]) -> Vec<u8> {
    let entry = |(architecture, digest): &(&str, &str)| json!({"digest": digest, "size": 1, "platform": {"os": "linux", "architecture": architecture}});
    json!({"schemaVersion": 2, "manifests": entries.iter().map(entry).collect::<Vec<_>>()}).to_string().into()
}

#[test]
fn an_index_leads_to_the_image_for_this_machine() {
    let (server, expected) = serving("index");
    let gateway = builder().start();
    let name = |version: &str| format!("{}/app{version}", server.host());
    let foreign = digest(b"foreign");
    let inner = server.put("inner", index(&[("s390x", &foreign), (THIS_ARCHITECTURE, &expected)]));
    server.put("outer", index(&[(THIS_ARCHITECTURE, &inner)]));
    for version in [":inner", ":outer", &format!("@{inner}")] {
        assert_eq!(pull(&gateway, &name(version)).digest(), expected, "{version}");
    }
    gateway.request("GET", "/images").query("name", name(&format!("@{inner}"))).send().expect(200);

    server.put("foreign", index(&[("s390x", &foreign)]));
    pull(&gateway, &name(":foreign")).expect_error(REGISTRY_ERROR, &["linux/s390x", THIS_ARCHITECTURE]);
    (0..5).fold(inner, |digest, _| server.put("deep", index(&[(THIS_ARCHITECTURE, &digest)])));
    pull(&gateway, &name(":deep")).expect_error(REGISTRY_ERROR, &["deep"]);
}

#[test]
fn a_manifest_must_have_the_digest_that_it_is_known_by() {
    let (server, expected) = serving("true");
    server.put("index", index(&[(THIS_ARCHITECTURE, &expected)]));
    let gateway = builder().start();
    server.script(|request, mut answer| {
        if !request.is_for("/index") {
            answer.body.push(b' ');
        }
        // The header vouches for the changed bytes, except where it is all that there is to go by.
        if request.is_for("sha256:") {
            answer.headers = vec![("Docker-Content-Digest", digest(&answer.body))];
        }
        answer
    });
    for version in [":1", ":index", &format!("@{expected}")] {
        let name = format!("{}/app{version}", server.host());
        pull(&gateway, &name).expect_error(REGISTRY_ERROR, &[&format!("not {expected}")]);
    }
}

#[test]
fn what_is_no_usable_manifest_is_refused_at_once() {
    let (server, _) = serving("unusable");
    let gateway = builder().start();
    let padded = merged(json!({"schemaVersion": 2}), json!({"padding": " ".repeat(4 << 20)}));
    for (body, cause) in [
        (json!({"schemaVersion": 1, "fsLayers": []}).to_string(), "schema 1"),
        ("<html>Please sign in</html>".into(), "its manifest is not valid"),
        (padded.to_string(), "more than 4194304 bytes"),
    ] {
        server.script(move |_, _| Answer::new(200, &*body));
        pull(&gateway, &server.name()).expect_error(REGISTRY_ERROR, &[&server.host(), cause]);
        assert_eq!(server.requests("").len(), 1);
    }
}
