//! Import and export as streams: large, cut off and refused.

use std::io::Read;

use isoexec_integration::{Gateway, Image, RawConnection, eventually, host, process, write_file};

use super::{await_empty_store, await_worker, by_name, image_of, large_files, names, workers};
use crate::fixtures::{await_exit, without_spares};

fn peak_kibibytes(pid: u32) -> u64 {
    process::status_field(pid, "VmHWM").unwrap().trim_end_matches(" kB").parse().unwrap()
}

/// Sends a plain tar as far as the end of its first file, where it could pass for whole, and waits until it is on disk.
pub fn begin_import(gateway: &Gateway) -> RawConnection {
    let mut connection = gateway.raw("POST", "/images/import?name=half", &[], 8 << 20);
    let tar = image_of("data", 2048).layers.remove(0);
    let end = tar.iter().rposition(|&byte| byte != 0).unwrap().next_multiple_of(512);
    connection.send(&tar[..end]);
    eventually("the import has written something", || large_files(gateway) > 0);
    connection
}

#[test]
fn an_export_is_read_by_skopeo_and_imports_as_the_same_image() {
    let gateway = without_spares().start();
    let digest = gateway.import("team/app:1", image_of("a", 300).layer("echo b > b").archive());
    let exported = by_name(&gateway, "GET", "/export", "team/app:1").expect(200);
    assert_eq!(exported.header("content-type"), Some("application/x-tar"));
    write_file(gateway.root().join("app.tar"), &exported.bytes);
    let manifest = host::sh(gateway.root(), "skopeo --tmpdir $PWD inspect --raw oci-archive:app.tar");
    assert_eq!(isoexec_integration::digest(manifest.as_bytes()), digest);

    by_name(&gateway, "DELETE", "", "team/app:1").expect(200);
    let imported = gateway.request("POST", "/images/import").body(exported.bytes).send().expect(201).json();
    assert_eq!(imported, isoexec_integration::json!({"name": "team/app:1", "digest": digest}));
}

#[test]
fn a_large_archive_passes_both_ways_in_little_memory_and_a_broken_export_does_not_look_whole() {
    const SIZE: usize = 32 << 20;
    let gateway = without_spares().start();
    let before = peak_kibibytes(gateway.pid());
    gateway.import("large", Image::default().layer(&format!("yes | head -c {SIZE} > data")).archive());
    assert!(by_name(&gateway, "GET", "/export", "large").expect(200).bytes.len() > SIZE);

    // This client reads nothing, so the worker cannot finish.
    let mut stalled = gateway.raw("GET", "/images/export?name=large", &[], 0);
    assert_eq!(stalled.status(), 200);
    process::signal(await_worker(&gateway, "export"), process::Signal::KILL);
    let mut received = Vec::new();
    stalled.socket.read_to_end(&mut received).ok();
    assert!(received.len() < SIZE && !received.ends_with(b"\r\n0\r\n\r\n"));
    let growth = peak_kibibytes(gateway.pid()) - before;
    assert!(growth < 16 << 10, "the gateway grew by {growth} KiB");

    let mut leaving = gateway.raw("GET", "/images/export?name=large", &[], 0);
    assert_eq!(leaving.status(), 200);
    let worker = await_worker(&gateway, "export");
    drop(leaving);
    await_exit(&[worker]);
}

#[test]
fn an_import_whose_client_hangs_up_leaves_nothing() {
    let gateway = without_spares().start();
    drop(begin_import(&gateway));
    await_empty_store(&gateway);
    assert!(workers(gateway.pid(), "import").is_empty() && names(&gateway).is_empty());
}

#[test]
fn what_is_no_image_or_over_the_limit_is_refused_and_leaves_nothing() {
    let gateway = without_spares().env("ISOEXEC_IMAGE_LAYER_MAX_BYTES", "1MiB").start();
    let import =
        |body: Vec<u8>| gateway.request("POST", "/images/import").query("name", "app").body(body).send();
    import(Vec::new()).expect_error(400, "INVALID_REQUEST_BODY");
    import(b"<html>Not found</html>".repeat(100_000)).expect_error(400, "INVALID_REQUEST_BODY");
    let large = image_of("data", 2048);
    import(large.archive()).expect_error_naming(413, "TOO_LARGE", "--image-layer-max-bytes");
    let nameless = gateway.request("POST", "/images/import").body(image_of("data", 200).layers.remove(0));
    nameless.send().expect_error_naming(400, "INVALID_REQUEST_BODY", "name");
    await_empty_store(&gateway);
    assert!(names(&gateway).is_empty());
}
