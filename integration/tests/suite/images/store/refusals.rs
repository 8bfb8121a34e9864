//! Bad images: each gets an error that names the cause, leaves the store as it was, and writes nothing outside it.

use std::fs;

use isoexec_integration::{Image, digest, host, json, snapshot};
use tar::EntryType;

use super::layer::{self, Member, directory, file, hard_link, symlink, tar};
use super::{contents, gzip, in_memory, noise, store_of, try_import};
use crate::trees::Place;

/// A layer that the store has, and a good one that it lacks.
fn good() -> Image {
    Image::default().tar(tar([file("base", "stored")])).tar(tar([file("good", "new")]))
}

fn ending_in(members: impl IntoIterator<Item = Member>) -> Vec<u8> {
    good().tar(tar(members)).archive()
}

/// With a last layer of `blob`, which claims to hold `tar`.
fn ending_in_blob(blob: Vec<u8>, tar: &[u8]) -> Vec<u8> {
    let diff_ids: Vec<_> = good().layers.iter().map(|layer| digest(layer)).chain([digest(tar)]).collect();
    Image { overrides: json!({"rootfs": {"diff_ids": diff_ids}}), ..good().tar(blob) }.archive()
}

fn replaced(mut archive: Vec<u8>, old: &str, new: &str) -> Vec<u8> {
    let start = archive.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    archive[start..start + new.len()].copy_from_slice(new.as_bytes());
    archive
}

#[test]
fn each_bad_image_is_refused_by_its_cause_and_changes_nothing() {
    let gateway = in_memory().args(["--image-layer-max-bytes", "1048576"]).start();
    let outside = gateway.directory("outside");
    fs::write(outside.join("file"), "untouched").unwrap();
    let climb = format!("{}{}", "../".repeat(20), outside.display());
    let whole = tar([file("file", noise(100_000))]);
    let packed = gzip(&whole);
    let wide_window = outside.output("echo | zstd -q --long=30");
    let configured = |overrides| Image { overrides, ..good() }.archive();
    let invalid = [
        ("leaves the root", ending_in([file(&format!("{climb}/file"), "")])),
        ("leaves the root", ending_in([hard_link("link", &format!("{climb}/file"))])),
        ("leaves the root", ending_in([symlink("link", &climb), file("link/file", "")])),
        (
            "leaves the root",
            good().tar(tar([symlink("link", &climb)])).tar(tar([file("link/.wh.file", "")])).archive(),
        ),
        ("leaves the root", ending_in([symlink("link", &climb), hard_link("copy", "link/file")])),
        ("leaves the root", ending_in([file(".wh...", "")])),
        ("not in the image", ending_in([hard_link("link", outside.join("file").to_str().unwrap())])),
        ("a directory", ending_in([directory("a"), hard_link("link", "a")])),
        ("Too many levels", ending_in([symlink("loop", "loop"), file("loop/file", "")])),
        ("Not a directory", ending_in([file("base/file", "")])),
        ("too long", ending_in([file(&"n".repeat(256), "")])),
        ("has a device: \"base\"", ending_in([Member::new(EntryType::Char, "base")])),
        ("has a device", ending_in([Member::new(EntryType::Block, "dev")])),
        ("has a device", ending_in([Member::new(EntryType::Char, "var/devices/null")])),
        ("map is damaged", ending_in([layer::sparse("sparse", 1000, &[900])])),
        ("wrong digest", replaced(ending_in([file("file", "right")]), "right", "wrong")),
        ("wrong digest", replaced(good().archive(), "linux", "LINUX")),
        ("configuration says", ending_in_blob(packed.clone(), b"another")),
        (
            "configuration says",
            Image {
                layers: vec![whole.clone()],
                overrides: json!({"rootfs": {"diff_ids": [digest(&good().layers[0])]}}),
            }
            .archive(),
        ),
        ("truncated", ending_in_blob(packed[..50_000].into(), &whole)),
        ("truncated", good().tar(whole[..50_000].into()).archive()),
        ("truncated", good().archive()[..4096].into()),
        ("truncated", gzip(&good().tar(whole.clone()).archive())[..50_000].into()),
        ("too much memory", ending_in_blob(wide_window, b"\n")),
        ("xz", ending_in_blob(b"\xfd7zXZ\0".into(), b"")),
        ("linux/s390x", configured(json!({"architecture": "s390x"}))),
        ("windows/", configured(json!({"os": "windows"}))),
        ("configuration has 0", configured(json!({"rootfs": {"diff_ids": []}}))),
        ("128 layers", Image { layers: vec![tar([]); 128], ..Image::default() }.archive()),
        ("not a tar", b"hello".into()),
    ];
    let many = |member: fn(&str) -> Member| ending_in((0..300).map(|number| member(&number.to_string())));
    let too_large = [
        ending_in([file("large", vec![0; 2 << 20])]),
        many(|name| file(name, "1")),
        many(directory),
        ending_in([layer::sparse(
            "scattered",
            1 << 30,
            &Vec::from_iter((0..300).map(|number| number << 20)),
        )]),
        gzip(&tar([file("usr/large", vec![0; 2 << 20])])),
    ];

    gateway.import("app", Image { layers: good().layers[..1].into(), ..Image::default() }.archive());
    let before = (contents(&gateway), snapshot(&outside));
    let invalid = invalid.into_iter().map(|(cause, archive)| (400, "INVALID_REQUEST_BODY", cause, archive));
    let too_large = too_large.map(|archive| (413, "TOO_LARGE", "--image-layer-max-bytes", archive));
    for (number, (status, code, cause, archive)) in invalid.chain(too_large).enumerate() {
        println!("case {number}: {cause}");
        try_import(&gateway, "app", archive).expect_error_naming(status, code, cause);
        assert!((contents(&gateway), snapshot(&outside)) == before, "case {number} changed something");
    }
}

#[test]
fn an_absolute_link_leads_into_the_image_and_a_hard_link_leaves_its_lower_layer_alone() {
    let gateway = in_memory().start();
    let outside = gateway.directory("outside");
    let lower =
        Image::default().tar(tar([symlink("link", outside.to_str().unwrap()), file("file", "lower")]));
    gateway.import("lower", lower.archive());
    let stamps = || host::sh(store_of(&gateway), "find layers -name file -printf '%n %C@ %p\n' | sort");
    let before = stamps();

    let upper = tar([file("link/new", "inside"), hard_link("other", "file")]);
    gateway.import("upper", lower.tar(upper).tar(layer::shell()).archive());
    let read = format!("busybox cat {}/new /other", outside.display());
    assert_eq!(gateway.create(json!({"image": "upper"})).sh(&read), "insidelower");
    assert!(host::entries(&outside).is_empty());
    assert!(stamps().starts_with(&before), "{before}");
}
