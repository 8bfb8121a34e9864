//! Pull and push as streams of events.

use isoexec_integration::{Event, Registry, eventually, json, text};

use super::relay::Relay;
use super::{await_worker, entry, image_of, last_of, names, pull, start, workers};
use crate::fixtures::{assert_has, await_exit, without_spares};
use crate::watching::metrics;

/// The size of each blob that came to its end.
#[track_caller]
fn finished_blobs(events: &[Event]) -> Vec<u64> {
    assert!(events.iter().all(|event| event.data["type"] == event.kind && event.data["timestamp"].is_u64()));
    let progress = events.iter().filter(|event| event.kind == "progress").map(|event| &event.data);
    let finished = progress.filter(|blob| blob["done_bytes"] == blob["total_bytes"]);
    finished.map(|blob| blob["total_bytes"].as_u64().unwrap()).collect()
}

#[test]
fn a_push_and_a_pull_tell_of_each_layer_and_end_with_the_digest() {
    let (gateway, registry) = (without_spares().start(), Registry::with_login());
    let name = registry.name("team/app:1");
    let digest = gateway.import(&name, image_of("a", 200).layer("head -c 300K /dev/urandom > b").archive());
    let request = json!({"name": name, "auth": {"username": Registry::USER, "password": Registry::PASSWORD}});
    let other = without_spares().start();
    for (client, route) in [(&gateway, "push"), (&other, "pull")] {
        let refused = last_of(start(client, route, json!({"name": name})));
        assert!(refused["type"] == "error" && text(&refused["message"]).contains(&name), "{refused}");
        let events: Vec<_> = start(client, route, request.clone()).collect();
        assert_eq!(
            finished_blobs(&events).iter().filter(|&&bytes| bytes > 200 << 10).count(),
            2,
            "{events:?}"
        );
        assert_has(&last_of(events), json!({"type": "complete", "name": name, "digest": digest}));
    }
    assert_eq!(registry.digest("team/app:1"), digest);

    let pulled_bytes = metrics(&other)["image_pulled_bytes_total"];
    assert!((500e3..600e3).contains(&pulled_bytes), "{pulled_bytes}");
    assert_eq!(last_of(start(&other, "pull", request.clone()))["digest"], digest);
    let missing = json!({"name": registry.name("missing:1"), "auth": request["auth"]});
    assert_has(&last_of(start(&other, "pull", missing)), json!({"type": "error", "code": "IMAGE_NOT_FOUND"}));
    let wrong = json!({"name": name, "auth": {"username": Registry::USER, "password": "wrong"}});
    assert_has(&last_of(start(&other, "pull", wrong)), json!({"type": "error", "code": "PERMISSION_DENIED"}));
    let counted = metrics(&other);
    assert_eq!(counted["image_pulled_bytes_total"], pulled_bytes, "what is stored is not pulled again");
    assert_eq!((counted["image_pulls_total"], counted["image_pull_seconds_count"]), (5.0, 2.0));
    let exposed = other.get("/metrics").text();
    for (result, count) in [("ok", 2), ("failed", 1), ("not_found", 2)] {
        assert!(exposed.contains(&format!("image_pulls_total{{result=\"{result}\"}} {count}")), "{exposed}");
    }
}

#[test]
fn a_silent_pull_sends_pings_and_ends_when_its_client_hangs_up() {
    let (gateway, registry) = (without_spares().start(), Registry::start());
    registry.push("app:1", &image_of("data", 1));
    let relay = Relay::to(&registry);
    let mut events = start(&gateway, "pull", json!({"name": relay.name("app:1")}));
    events.until(|event| event.kind == "ping");
    let worker = await_worker(&gateway, "pull");
    drop(events);
    await_exit(&[worker]);
    assert!(gateway.get("/metrics").text().contains("image_pulls_total{result=\"cancelled\"} 1"));
    assert!(names(&gateway).is_empty());
}

#[test]
fn a_pull_that_is_asked_for_after_a_tag_has_moved_gets_the_new_image() {
    let (gateway, registry) = (without_spares().start(), Registry::start());
    registry.push("app:1", &image_of("old", 1));
    let relay = Relay::to(&registry);
    let request = json!({"name": relay.name("app:1")});
    let early = start(&gateway, "pull", request.clone());
    relay.await_blob_request();
    let old = registry.digest("app:1");
    registry.push("app:1", &image_of("new", 1));
    let mut late: Vec<_> = (0..5).map(|_| start(&gateway, "pull", request.clone())).collect();
    // The first of them began the pull that the others share.
    late.remove(0);
    relay.open();

    let new = registry.digest("app:1");
    assert_eq!(last_of(early)["digest"], old);
    late.into_iter().for_each(|events| assert_eq!(last_of(events)["digest"], new));
    assert_eq!(entry(&gateway, &relay.name("app:1"))["digest"], new);
    assert_eq!(relay.manifest_requests(), 2);
}

#[test]
fn four_pulls_run_at_once_and_the_rest_wait_without_holding_up_other_jobs() {
    let (gateway, registry) = (without_spares().start(), Registry::start());
    gateway.import("stored", image_of("data", 1).archive());
    registry.push("app:1", &image_of("data", 1));
    let relays = [(); 6].map(|()| Relay::to(&registry));
    let pulls = relays.each_ref().map(|relay| start(&gateway, "pull", json!({"name": relay.name("app:1")})));
    eventually("four have begun", || relays.iter().map(Relay::manifest_requests).sum::<usize>() == 4);
    gateway.get("/images/export?name=stored").expect(200);
    gateway.delete("/images?name=stored").expect(200);
    assert_eq!(workers(gateway.pid(), "pull").len(), 4);
    relays.iter().for_each(Relay::open);
    pulls.into_iter().for_each(|events| assert_eq!(last_of(events)["type"], "complete"));
}

#[test]
fn slow_imports_hold_up_no_pull() {
    let (gateway, registry) = (without_spares().start(), Registry::start());
    let name = registry.push("app:1", &image_of("data", 1));
    let _imports = [(); 4].map(|()| gateway.raw("POST", "/images/import?name=slow", &[], 1 << 20));
    eventually("four have begun", || workers(gateway.pid(), "import").len() == 4);
    pull(&gateway, &name);
    assert_eq!(workers(gateway.pid(), "import").len(), 4);
}

#[test]
fn an_authority_comes_from_a_flag_the_environment_or_the_file() {
    let registry = Registry::with_tls();
    let name = registry.push("app:1", &image_of("data", 1));
    let authority = registry.authority();
    let by_file = without_spares();
    let file = by_file.root().join("settings.toml");
    let keys = "insecure_registries = ['mirror.test']\nregistry_mirrors = ['http://mirror.test']\nimage_store_max_bytes = '1GiB'";
    std::fs::write(&file, format!("registry_cas = [{authority:?}]\n{keys}")).unwrap();
    for builder in [
        without_spares().arg("--registry-ca").arg(&authority),
        without_spares().env("ISOEXEC_REGISTRY_CA", &authority).env("ISOEXEC_REGISTRY_MIRROR", ""),
        by_file.env("EXECD_ISOLATION_CONFIG", file),
    ] {
        pull(&builder.start(), &name);
    }
    let untrusting = last_of(start(&without_spares().start(), "pull", json!({"name": name})));
    assert_has(&untrusting, json!({"type": "error", "code": "REGISTRY_ERROR"}));
}
