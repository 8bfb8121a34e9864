//! Listing, tagging, removing and pruning.

use isoexec_integration::{Gateway, Registry, Value, digest, json};

use super::{await_empty_store, by_name, entry, image_of, large_files, names, pull};
use crate::fixtures::{assert_has, without_spares};
use crate::watching::metrics;

fn tag(gateway: &Gateway, source: &str, name: &str) -> Value {
    gateway.post("/images/tag", json!({"source": source, "name": name})).expect(201).json()
}

#[test]
fn an_image_is_listed_under_each_name_and_goes_with_its_last() {
    let mut gateway = without_spares().start();
    assert_eq!(gateway.get("/images").expect(200).json(), json!({"images": []}));
    let config = json!({"Env": ["A=1"], "Labels": {"team": "rl"}});
    let image = image_of("data", 200).config(config.clone());
    let id = digest(&image.blobs().0);
    assert_eq!(gateway.import("docker.io/library/app", image.archive()), id);
    assert_eq!(tag(&gateway, "app", "team/app:2"), json!({"name": "team/app:2", "digest": id}));

    gateway.restart();
    assert_eq!(names(&gateway), ["app:latest", "team/app:2"]);
    let listed = entry(&gateway, "team/app:2");
    let layers = [digest(&image.layers[0])];
    assert_has(
        &listed,
        json!({"digest": id, "layers": layers, "config": config, "sessions": 0, "origin": "kept"}),
    );
    assert!((200 << 10..300 << 10).contains(&listed["size_bytes"].as_u64().unwrap()), "{listed}");
    assert_has(&entry(&gateway, &format!("app@{id}")), json!({"digest": id, "origin": "kept"}));
    let counted = metrics(&gateway);
    assert!(counted["images"] == 1.0 && counted["image_store_bytes"] > 200e3, "{counted:?}");

    let removed = by_name(&gateway, "DELETE", "", "app").expect(200).json();
    assert_eq!(removed, json!({"names": ["app:latest"], "freed_bytes": 0}));
    let removed = by_name(&gateway, "DELETE", "", "team/app:2").expect(200).json();
    assert!(removed["freed_bytes"].as_u64().unwrap() >= 200 << 10, "{removed}");
    assert_eq!((names(&gateway).len(), large_files(&gateway)), (0, 0));
    assert_eq!(metrics(&gateway)["images"], 0.0);
}

#[test]
fn an_image_that_loses_its_name_to_another_is_collected() {
    let gateway = without_spares().start();
    gateway.import("by-import", image_of("data", 200).archive());
    gateway.import("by-tag", image_of("data", 200).archive());
    let small = gateway.import("by-import", image_of("data", 1).archive());
    assert_eq!(tag(&gateway, "by-import", "by-tag")["digest"], small);
    await_empty_store(&gateway);
}

#[test]
fn prune_takes_what_was_pulled_and_leaves_what_a_user_named() {
    let (gateway, registry) = (without_spares().start(), Registry::start());
    let [pulled, tagged] = ["pulled:1", "tagged:1"].map(|name| registry.push(name, &image_of("data", 200)));
    pull(&gateway, &pulled);
    pull(&gateway, &tagged);
    assert_eq!(entry(&gateway, &pulled)["origin"], "pulled");
    tag(&gateway, &tagged, "mine");
    gateway.import("imported", image_of("data", 1).archive());

    let pruned = gateway.request("POST", "/images/prune").send().expect(200).json();
    assert!(pruned["names"].as_array().unwrap().contains(&json!(pulled)), "{pruned}");
    assert!(pruned["freed_bytes"].as_u64().unwrap() >= 200 << 10, "{pruned}");
    let mut left = names(&gateway);
    left.retain(|name| *name != tagged);
    assert_eq!(left, ["imported:latest", "mine:latest"]);
}
