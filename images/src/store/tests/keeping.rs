//! What stays in the store, and what goes.

use isoexec_protocol::{Kind, new_id};

use super::*;

const LARGE: usize = 100_000;

#[test]
fn a_store_that_was_never_written_is_empty_and_reading_it_makes_nothing() {
    let (scratch, store) = empty_store();
    assert!(store.find(&name("a")).unwrap().is_none());
    assert_eq!(store.hold(&Digest::of("")).unwrap_err().kind, Kind::NoImage);
    assert_eq!(store.remove(&name("a")).unwrap_err().kind, Kind::NoImage);
    assert_eq!((names(&store).len(), store.size_bytes(), store.prune()), (0, Ok(0), Ok(Pruned::default())));
    assert!(paths(scratch.path()).is_empty());
}

#[test]
fn an_image_stays_while_it_has_a_name_a_holder_or_a_pin() {
    let (scratch, store) = empty_store();
    let held = Sample::of(&[&layer("a", 1)]).add(&store, "a").unwrap();
    let digest = held.image().digest.clone();
    let size = store.size_bytes().unwrap();
    store.tag(&held, &name("b")).unwrap();
    drop(held);
    assert_eq!(store.remove(&name("a")).unwrap().freed_bytes, 0);

    let held = store.find(&name("b")).unwrap().unwrap();
    assert_eq!(store.remove(&name("b")).unwrap().freed_bytes, 0);
    let record = scratch.path().join("record");
    held.pin(new_id(), &record).unwrap();
    assert_eq!(store.collect().unwrap().freed_bytes, 0);
    fs::write(&record, "").unwrap();
    drop(held);
    assert_eq!(store.prune().unwrap().freed_bytes, 0);
    assert_eq!(files_of(&store.find(&name(&format!("any@{digest}"))).unwrap().unwrap()), ["a"]);

    fs::remove_file(record).unwrap();
    assert_eq!(store.collect().unwrap().freed_bytes, size);
    assert_eq!(paths(&store.path).len(), 6, "{:?}", paths(&store.path));
}

#[test]
fn a_name_moves_to_a_newer_image_and_the_older_goes() {
    let (_scratch, store) = empty_store();
    let older = Sample::of(&[&layer("a", 1)]).add(&store, "a").unwrap().image().digest.clone();
    let newer = Sample::of(&[&layer("b", 1)]).add(&store, "a").unwrap();
    assert_eq!(store.find(&name("a")).unwrap().unwrap().image(), newer.image());
    assert_eq!(store.hold(&older).unwrap_err().kind, Kind::NoImage);
    assert_eq!(store.tag(&newer, &name(&format!("a@{older}"))).unwrap_err().kind, Kind::Invalid);
}

#[test]
fn prune_takes_only_pulled_images_that_are_not_in_use() {
    let (_scratch, store) = empty_store();
    let sample = |file| Sample::of(&[&layer(file, 1)]);
    sample("a").add(&store, "idle").unwrap();
    let _held = sample("b").add(&store, "held").unwrap();
    sample("c").add_within(&store, "kept", Origin::Kept, 0).unwrap();
    sample("c").add(&store, "kept").unwrap();
    assert_eq!(store.prune().unwrap().names, [name("idle")]);
    assert_eq!(names(&store), ["held:latest", "kept:latest"]);
}

#[test]
fn eviction_goes_by_last_use_and_counts_what_is_shared_once() {
    let (_scratch, store) = empty_store();
    let base = layer("z", 5 * LARGE);
    let sample = |file| Sample::of(&[&base, &layer(file, LARGE)]);
    sample("k").add_within(&store, "kept", Origin::Kept, 0).unwrap();
    let _held = sample("h").add(&store, "held").unwrap();
    for file in ["a", "b", "c"] {
        sample(file).add(&store, file).unwrap();
    }
    let limit = store.size_bytes().unwrap();
    store.find(&name("a")).unwrap();

    assert_eq!(sample("d").add_within(&store, "d", Origin::Pulled, limit).unwrap().evicted(), [name("b")]);
    assert_eq!(names(&store), ["a:latest", "c:latest", "d:latest", "held:latest", "kept:latest"]);
    assert_eq!(store.size_bytes(), Ok(limit));

    let before = paths(&store.path);
    for times in [4 * LARGE, 20 * LARGE] {
        let refusal = Sample::of(&[&base, &layer("e", times)]).add_within(&store, "a", Origin::Pulled, limit);
        let refusal = refusal.unwrap_err();
        assert!(
            refusal.kind == Kind::TooLarge && refusal.message.contains("--image-store-max-bytes"),
            "{refusal}"
        );
        assert_eq!(paths(&store.path), before);
    }
}

#[test]
fn a_blob_that_is_not_as_described_leaves_the_store_as_it_was() {
    let (_scratch, store) = empty_store();
    let [base, good, bad] = ["a", "b", "c"].map(|file| layer(file, 1));
    Sample::of(&[&base]).add(&store, "a").unwrap();
    let before = paths(&store.path);
    type Damage = fn(&mut Vec<u8>);
    let damages: [(_, Damage); 3] = [
        ("cut off", |blob| blob.truncate(600)),
        ("longer", |blob| blob.push(0)),
        ("wrong digest", |blob| blob[0] ^= 1),
    ];
    for (cause, damage) in damages {
        let mut sample = Sample::of(&[&base, &good, &bad]);
        damage(sample.blobs.get_mut(&Digest::of(&bad)).unwrap());
        let refusal = sample.add(&store, "a").unwrap_err();
        assert!(refusal.kind == Kind::Invalid && refusal.message.contains(cause), "{refusal}");
        assert_eq!(paths(&store.path), before);
    }
}

#[test]
fn what_is_no_image_to_unpack_is_refused_before_a_blob_is_asked_for() {
    let (_scratch, store) = empty_store();
    for (cause, old, new) in [
        (
            "foreign",
            r#""mediaType":"""#,
            r#""mediaType":"application/vnd.docker.image.rootfs.foreign.diff.tar.gzip""#,
        ),
        (
            "encrypted",
            r#""mediaType":"""#,
            r#""mediaType":"application/vnd.oci.image.layer.v1.tar+encrypted""#,
        ),
        ("not a container image", oci::CONFIG_TYPE, "application/vnd.cncf.helm.config.v1+json"),
        ("schema version 1", r#""schemaVersion":2"#, r#""schemaVersion":1"#),
        ("is not sha256:", "sha256:", "sha256:../"),
    ] {
        let mut sample = Sample::of(&[&layer("a", 1)]);
        sample.manifest = String::from_utf8(sample.manifest).unwrap().replace(old, new).into();
        let refusal = sample.add(&store, "a").unwrap_err();
        assert!(refusal.kind == Kind::Invalid && refusal.message.contains(cause), "{refusal}");
        assert!(sample.opened.lock().unwrap().is_empty());
    }
}
