//! The room that images take: sharing, eviction, a full disk, and what a killed import leaves.

use std::fs;
use std::process::Command;

use isoexec_integration::{Gateway, Image, Registry, host, json};

use super::layer::{self, file, tar};
use super::{contents, count, in_memory, names, noise, store_of, try_import};
use crate::disk::on_small_disk;
use crate::fixtures::assert_shortage;

const MIB: usize = 1 << 20;

fn kibibytes(gateway: &Gateway) -> usize {
    host::sh(store_of(gateway), "du -sk | cut -f1").trim().parse().unwrap()
}

fn small_files(count: usize) -> Vec<u8> {
    tar((0..count).map(|number| file(&format!("many/{number}"), "")))
}

#[test]
fn two_hundred_images_on_one_base_store_it_once() {
    let gateway = in_memory().start();
    let base = Image::default().tar(tar([file("base", noise(MIB / 8))]));
    std::thread::scope(|scope| {
        for first in 0..4 {
            let (gateway, base) = (&gateway, &base);
            scope.spawn(move || {
                for number in (first..200).step_by(4) {
                    let image = base.clone().tar(tar([file("task", number.to_string())]));
                    gateway.import(&format!("task:{number}"), image.archive());
                }
            });
        }
    });
    assert_eq!((names(&gateway).len(), count(&gateway, "layers"), count(&gateway, "blobs")), (200, 201, 201));
    assert_eq!(host::sh(store_of(&gateway), "find . -type f -size +100k | wc -l"), "2\n");
}

#[test]
fn eviction_takes_the_least_recently_used_of_the_pulled_images_that_no_session_needs() {
    let registry = Registry::start();
    // The shell takes under 5 MiB, packed and unpacked, and each image 8 MiB more.
    let gateway = in_memory().arg("--image-store-max-bytes").arg((30 * MIB).to_string()).start();
    let image = |mib| Image::default().tar(layer::shell()).tar(tar([file("data", noise(mib * MIB))]));
    let pull = |tag| {
        let name = registry.push(&format!("app:{tag}"), &image(4));
        (gateway.create(json!({"image": name})), name)
    };
    let (running, oldest) = pull("oldest");
    let (ended, _) = pull("older");
    ended.end();
    let (ended, old) = pull("old");
    ended.end();
    let (newest, new) = pull("new");
    assert_eq!(names(&gateway), [&*new, &old, &oldest]);
    assert!(kibibytes(&gateway) <= 30 << 10);
    assert_eq!(running.sh("busybox wc -c </data"), format!("{}\n", 4 * MIB));

    let before = contents(&gateway);
    for mib in [8, 16] {
        try_import(&gateway, "large", image(mib).archive()).expect_error_naming(
            413,
            "TOO_LARGE",
            "--image-store-max-bytes",
        );
        assert!(contents(&gateway).keys().eq(before.keys()));
    }
    running.end();
    newest.end();
    gateway.import("large", image(11).archive());
    assert_eq!(names(&gateway), ["large:latest"]);
}

#[test]
fn an_import_stops_at_the_floor_of_the_disk_and_leaves_nothing() {
    let gateway = on_small_disk().start();
    let base = Image::default().tar(layer::shell());
    gateway.import("base", base.archive());
    let before = contents(&gateway);
    let large = |mib| tar([file("large", vec![1; mib * MIB])]);
    // The first does not fit even packed, and the second only packed.
    for (cause, layer) in [("bytes", large(30)), ("bytes", large(16)), ("inodes", small_files(2100))] {
        assert_shortage(&try_import(&gateway, "large", base.clone().tar(layer).archive()), &[cause]);
        assert!(contents(&gateway) == before);
    }
    gateway.import("fits", base.tar(large(8)).archive());
}

#[test]
fn on_a_disk_that_is_full_an_import_fails_and_an_image_can_still_be_removed() {
    let gateway = on_small_disk().start();
    gateway.import("base", Image::default().tar(layer::shell()).archive());
    let before = contents(&gateway);
    let fill = "cat /dev/zero >ballast/rest 2>/dev/null || true; cd ballast; touch $(seq 5000 10000) 2>/dev/null || true";
    host::sh(gateway.reach(gateway.upper_root()), fill);
    assert_shortage(
        &try_import(&gateway, "more", Image::default().tar(small_files(1)).archive()),
        &["no space"],
    );
    assert!(contents(&gateway) == before);
    gateway.request("DELETE", "/images").query("name", "base").send().expect(200);
    assert!(contents(&gateway).is_empty());
}

#[test]
fn an_import_that_is_killed_at_any_step_leaves_no_half_layer() {
    let gateway = in_memory().start();
    gateway.import("other", Image::default().tar(small_files(1)).archive());
    let before = contents(&gateway);
    let archive = gateway.root().join("archive");
    fs::write(&archive, Image::default().tar(layer::shell()).tar(small_files(50)).archive()).unwrap();
    let import = gateway.command();

    // strace counts the calls of each thread apart, and kills the worker as it enters the one that is named.
    let steps = [("rename", 1), ("symlinkat", 1), ("fchown", 25), ("fsync", 1), ("rename", 3), ("rename", 5)];
    for (call, number) in steps {
        let calls = if call == "rename" { "/^rename" } else { call };
        let mut traced = Command::new("strace");
        traced.args(["-f", "-o", "/dev/null", "-e", &format!("inject={calls}:signal=KILL:when={number}")]);
        traced
            .arg(import.get_program())
            .args(import.get_args())
            .args(["image", "import"])
            .arg(&archive)
            .arg("killed");
        let output =
            traced.envs(import.get_envs().filter_map(|(name, value)| Some((name, value?)))).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("signal 9"), "{call} {number}: {output:?}");
        assert_eq!(names(&gateway), ["other:latest"]);
        gateway.post("/images/prune", json!({})).expect(200);
        assert!(contents(&gateway) == before, "killed at {call} {number}");
    }
    gateway.import("killed", fs::read(archive).unwrap());
    assert_eq!(gateway.create(json!({"image": "killed"})).sh("busybox ls /many | busybox wc -l"), "50\n");
}
