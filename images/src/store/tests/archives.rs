//! The shapes of archive that Docker and containerd write, and that no tool on a machine without them does.

use isoexec_protocol::Kind;
use serde_json::Value;

use super::import::{FULL_NAME_ANNOTATION, blob_path};
use super::*;

/// An archive in the making, whose members come out in the reverse of their order.
#[derive(Default)]
struct Members(Vec<(String, Vec<u8>)>);

impl Members {
    fn document(&mut self, path: &str, content: Value) -> &mut Self {
        self.0.push((path.into(), content.to_string().into()));
        self
    }

    /// Returns its descriptor, with `more` fields.
    fn blob(&mut self, content: &[u8], more: Value) -> Value {
        self.0.push((blob_path(&Digest::of(content)), content.into()));
        let mut descriptor = json!(Descriptor::of("", content));
        descriptor.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        descriptor
    }

    fn image(&mut self, file: &str, more: Value) -> Value {
        let sample = Sample::of(&[&layer(file, 1)]);
        sample.blobs.values().for_each(|blob| drop(self.blob(blob, json!({}))));
        self.blob(&sample.manifest, more)
    }

    fn import(&self, wanted: Option<&str>) -> Result<(String, Vec<String>)> {
        let members: Vec<_> = self.0.iter().rev().map(|(path, content)| (&**path, &content[..])).collect();
        import(&tar(&members), wanted)
    }
}

fn import(mut archive: &[u8], wanted: Option<&str>) -> Result<(String, Vec<String>)> {
    let (_scratch, store) = empty_store();
    let (name, held) = store.import(wanted.map(name).as_ref(), &mut archive, Limits::default(), &drop)?;
    Ok((name.to_string(), files_of(&held)))
}

fn called(name: &str) -> Value {
    json!({"annotations": {FULL_NAME_ANNOTATION: name}})
}

#[test]
fn this_machines_image_is_found_among_platforms_and_attestations_in_a_nested_index() {
    let mut members = Members::default();
    let absent = json!({"digest": Digest::of("absent"), "size": 6, "platform": {"os": "linux", "architecture": "s390x"}});
    let attestation = members.image("x", json!({"platform": {"os": "unknown", "architecture": "unknown"}}));
    let ours = members.image("a", json!({"platform": Platform::host()}));
    let inner = json!({"schemaVersion": 2, "manifests": [absent, attestation, ours]}).to_string();
    let entry = members.blob(inner.as_bytes(), called("docker.io/library/app:1"));
    let signature =
        members.image("y", json!({"annotations": {"io.containerd.manifest.subject": entry["digest"]}}));
    members
        .document("index.json", json!({"manifests": [signature, entry]}))
        .document("oci-layout", json!({}));
    assert_eq!(members.import(None), Ok(("app:1".into(), vec!["a".into()])));
}

#[test]
fn of_several_images_the_name_chooses_one() {
    let mut members = Members::default();
    let entries = [members.image("a", called("a:1")), members.image("b", called("b:1"))];
    members.document("index.json", json!({"manifests": entries}));
    assert_eq!(members.import(Some("b:1")).unwrap().1, ["b"]);
    let refusal = Kind::Invalid.because("the archive holds several images (a:1, b:1); give the name of one");
    assert_eq!(members.import(Some("c:1")), Err(refusal.clone()));
    assert_eq!(members.import(None), Err(refusal));
}

#[test]
fn dockers_own_manifest_serves_where_the_index_is_empty_and_a_layer_may_be_a_link() {
    let blob = layer("a", 1);
    let sample = Sample::of(&[&blob, &blob]);
    let (digest, config) = sample.blobs.iter().find(|(_, content)| **content != blob).unwrap();
    let config_path = format!("{}.json", digest.hex());
    let manifest =
        json!([{"Config": config_path, "RepoTags": null, "Layers": ["1/layer.tar", "2/layer.tar"]}]);
    let archive = |config: &[u8]| {
        let mut link = Archive::new(Vec::new());
        let body = Body::Symlink("../2/layer.tar".into());
        let entry =
            Entry { path: "1/layer.tar".into(), attributes: Attributes::plain(0, (0, 0)), size: 0, body };
        link.add(&entry, &[][..]).unwrap();
        let link = link.finish().unwrap();
        let manifest = manifest.to_string();
        let rest = tar(&[
            ("index.json", br#"{"manifests": null}"#),
            ("manifest.json", manifest.as_bytes()),
            ("2/layer.tar", &blob),
            (&config_path, config),
        ]);
        [&link[..link.len() - 1024], &rest].concat()
    };
    assert_eq!(import(&archive(config), Some("a")).unwrap().1, ["a", "a"]);
    assert!(import(&archive(config), None).unwrap_err().message.contains("no name"));
    let changed = [config, &b" "[..]].concat();
    assert!(import(&archive(&changed), Some("a")).unwrap_err().message.contains("wrong digest"));
}

#[test]
fn a_missing_blob_is_named() {
    let mut members = Members::default();
    let entry = members.image("a", called("a:1"));
    let missing = blob_path(&Digest::of(layer("a", 1)));
    members.document("index.json", json!({"manifests": [entry]})).0.retain(|(path, _)| *path != missing);
    assert_eq!(members.import(None), Err(Kind::Invalid.because(format!("the archive lacks {missing}"))));
}
