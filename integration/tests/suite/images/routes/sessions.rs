//! Creates that pull, and images that sessions and spares hold.

use std::thread;

use isoexec_integration::{Gateway, Image, Registry, Session, eventually, json, process};

use super::relay::Relay;
use super::{await_empty_store, by_name, entry, image_of, large_files, last_of, names, pull, start};
use crate::cli::assert_fails;
use crate::fixtures::{cli_output, listed, without_spares};
use crate::trees::Calls;
use crate::watching::metrics;

fn on(gateway: &Gateway, name: &str) -> Session {
    gateway.create(json!({"image": name, "pull": "never"}))
}

/// Leaves the image to spares alone: they are prepared for what recurs.
fn leave_to_spares(gateway: &Gateway, name: &str) {
    (0..3).for_each(|_| on(gateway, name).end());
    let store = gateway.upper_root().join("images");
    let holds_image = |pid: u32| {
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.flat_map(|fd| fd.path().read_link()).any(|target| target.starts_with(&store))
    };
    let has_socket = |pid: u32| {
        process::supervised_session(pid)
            .is_some_and(|id| gateway.runtime_dir().join(format!("sessions/{id}.sock")).exists())
    };
    eventually("only spares hold the image", || {
        let holders: Vec<_> = gateway.supervisors().into_iter().filter(|&pid| holds_image(pid)).collect();
        !holders.is_empty() && holders.into_iter().all(has_socket)
    });
}

#[test]
fn a_hundred_creates_of_a_missing_image_pull_it_once_though_the_first_hangs_up() {
    let (gateway, registry) = (Gateway::start(), Registry::start());
    registry.push("app:1", &Image::busybox().layer("echo here > proof"));
    let relay = Relay::to(&registry);
    let body = json!({"image": relay.name("app:1")}).to_string();
    let create = || {
        let mut connection = gateway.raw("POST", "/session", &[], body.len());
        connection.send(&body);
        connection
    };
    let first = create();
    relay.await_blob_request();
    drop(first);
    let others: Vec<_> = (0..100).map(|_| create()).collect();
    gateway.at("").get("/ping").expect(200);
    relay.open();
    others.into_iter().for_each(|mut connection| assert_eq!(connection.status(), 201));
    // The configuration and two layers.
    assert_eq!((relay.manifest_requests(), relay.blob_requests()), (1, 3));
    assert_eq!(entry(&gateway, &relay.name("app:1"))["sessions"], 100);
    assert_eq!(on(&gateway, &relay.name("app:1")).sh("cat /proof"), "here\n");
}

#[test]
fn a_create_behind_a_pull_with_a_login_takes_what_that_brought() {
    let (gateway, registry) = (without_spares().start(), Registry::with_login());
    registry.push("app:1", &Image::busybox());
    let relay = Relay::to(&registry);
    let name = relay.name("app:1");
    let auth = json!({"username": Registry::USER, "password": Registry::PASSWORD});
    let pulling = start(&gateway, "pull", json!({"name": name, "auth": auth}));
    relay.await_blob_request();
    let body = json!({"image": name}).to_string();
    let mut create = gateway.raw("POST", "/session", &[], body.len());
    create.send(&body);
    gateway.at("").get("/ping").expect(200);
    relay.open();
    assert_eq!(last_of(pulling)["type"], "complete");
    assert_eq!(create.status(), 201);
    assert_eq!(metrics(&gateway)["image_pulls_total"], 1.0);
}

#[test]
fn all_who_wait_hear_that_a_pull_failed() {
    let (gateway, registry) = (without_spares().start(), Registry::start());
    let name = registry.name("missing:1");
    let create = || {
        gateway.post("/session", json!({"image": name})).expect_error_naming(404, "IMAGE_NOT_FOUND", &name)
    };
    thread::scope(|scope| (0..10).for_each(|_| drop(scope.spawn(create))));
}

#[test]
fn pull_is_missing_always_or_never() {
    let (gateway, registry) = (without_spares().start(), Registry::start());
    let publish = |version: &str| {
        registry.push("app:1", &Image::busybox().layer(&format!("printf {version} > version")))
    };
    let relay = Relay::to(&registry);
    relay.open();
    let name = relay.name("app:1");
    let version = |pull: &str| gateway.create(json!({"image": name, "pull": pull})).sh("cat /version");

    publish("old");
    let refused = gateway.post("/session", json!({"image": name, "pull": "never"}));
    refused.expect_error_naming(404, "IMAGE_NOT_FOUND", "never");
    assert_eq!(version("missing"), "old");
    publish("new");
    assert_eq!([version("missing"), version("never")], ["old", "old"]);
    assert_eq!(relay.manifest_requests(), 1);
    assert_eq!([version("always"), version("never")], ["new", "new"]);
    let refused = gateway.post("/session", json!({"image": name, "pull": "sometimes"}));
    refused.expect_error_naming(400, "INVALID_REQUEST_BODY", "pull");
}

#[test]
fn the_last_name_of_an_image_in_use_stays_until_its_sessions_are_deleted() {
    let mut gateway = without_spares().start();
    gateway.import("app", Image::busybox().archive());
    gateway.post("/images/tag", json!({"source": "app", "name": "other"})).expect(201);
    let session = on(&gateway, "other");
    let fork = session.fork();
    by_name(&gateway, "DELETE", "", "other").expect(200);
    assert_eq!(entry(&gateway, "app")["sessions"], 2);
    session.end();
    by_name(&gateway, "DELETE", "", "app").expect_error_naming(409, "CONFLICT", &fork.id);

    gateway.kill();
    assert_fails(gateway.command().args(["image", "rm", "app"]), &fork.id);
    gateway.restart();
    by_name(&gateway, "DELETE", "", "app").expect_error_naming(409, "CONFLICT", &fork.id);
    gateway.attach(&fork.id).end();
    by_name(&gateway, "DELETE", "", "app").expect(200);
    await_empty_store(&gateway);
}

#[test]
fn an_image_with_no_name_goes_soon_after_its_last_session() {
    let gateway = Gateway::start();
    gateway.import("app", Image::busybox().archive());
    let sessions = [(); 3].map(|()| on(&gateway, "app"));
    gateway.import("app", image_of("data", 1).archive());
    gateway.post("/images/prune", json!({})).expect(200);
    assert_eq!(sessions[0].fork().run("busybox true").exit_code, 0);
    for id in listed(&gateway) {
        gateway.attach(&id).end();
    }
    await_empty_store(&gateway);
}

#[test]
fn spares_give_way_to_rm_and_prune_by_either_way_in() {
    let (gateway, registry) = (Gateway::start(), Registry::start());
    let name = registry.push("app:1", &Image::busybox());
    let removals: [&dyn Fn(); 4] = [
        &|| drop(by_name(&gateway, "DELETE", "", &name).expect(200)),
        &|| drop(gateway.post("/images/prune", json!({})).expect(200)),
        &|| drop(cli_output(&gateway, &["image", "rm", &name])),
        &|| drop(cli_output(&gateway, &["image", "prune"])),
    ];
    for remove in removals {
        pull(&gateway, &name);
        leave_to_spares(&gateway, &name);
        remove();
        assert_eq!((names(&gateway).len(), large_files(&gateway)), (0, 0));
    }
    assert_eq!(gateway.session().sh("echo served"), "served\n");
}

#[test]
fn a_bounded_store_evicts_what_only_spares_hold_and_never_what_a_session_does() {
    let registry = Registry::start();
    let gateway = Gateway::builder().args(["--image-store-max-bytes", "16MiB"]).start();
    let large = Image::busybox().layer("head -c 4M /dev/urandom > data");
    let first = registry.push("first:1", &large);
    let second = registry.push("second:1", &image_of("data", 4096));
    pull(&gateway, &first);
    let session = on(&gateway, &first);
    let refused = gateway.post("/session", json!({"image": second}));
    assert!(refused.status != 201 && refused.text().contains("--image-store-max-bytes"), "{refused:?}");
    session.sh("md5sum /data");
    session.end();

    leave_to_spares(&gateway, &first);
    pull(&gateway, &second);
    assert_eq!(names(&gateway), [second]);
    assert_eq!(metrics(&gateway)["image_evictions_total"], 1.0);
}
