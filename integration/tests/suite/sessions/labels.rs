//! Telling sessions apart, and ending many at once.

use isoexec_integration::{API, Gateway, Image, Session, Value, eventually, host, json, merged, text};

use crate::cli::{json_of, ls, outcome};
use crate::fixtures::{assert_has, await_nothing_left, listed, persisted, without_spares};
use crate::trees::Calls;

fn labelled(gateway: &Gateway, labels: Value) -> Session {
    gateway.session_with(json!({"labels": labels}))
}

fn found(gateway: &Gateway, query: &str) -> Vec<String> {
    let reply = gateway.at(API).get(&format!("/sessions?{query}")).expect(200).json();
    reply["sessions"].as_array().unwrap().iter().map(|one| text(&one["session_id"]).into()).collect()
}

#[test]
fn forks_inherit_labels_and_name_their_parent_across_a_restart() {
    let mut gateway = Gateway::start();
    let parent = labelled(&gateway, json!({"job": "a", "role": "base", "note": "x=1, \n€"}));
    let [fork] = &parent.forks(json!({"labels": {"role": "rollout"}}))[..] else { panic!("expected one") };
    let by_hand = host::output(gateway.command().args(["fork", &fork.id, "--label", "by=hand"]));
    gateway.restart();

    let state = |id: &str| gateway.attach(id).state();
    assert_eq!(state(&parent.id).get("parent_id"), None);
    let labels = json!({"job": "a", "role": "rollout", "note": "x=1, \n€"});
    assert_has(&state(&fork.id), json!({"labels": labels, "parent_id": parent.id}));
    assert_has(
        &state(by_hand.trim()),
        json!({"labels": merged(labels, json!({"by": "hand"})), "parent_id": fork.id}),
    );
    assert_eq!(found(&gateway, "label=note%3Dx%3D1,+%0A%E2%82%AC&label=role=base"), [parent.id]);
}

#[test]
fn sessions_are_listed_and_deleted_by_label() {
    let gateway = without_spares().start();
    let all = [json!({"job": "a"}), json!({"job": "b"}), json!({"job": "a", "gpu": ""}), json!({})];
    let [a, b, also_a, bare] = all.map(|labels| labelled(&gateway, labels).id);
    assert_eq!(found(&gateway, "label=job=a"), [&*a, &also_a]);
    assert_eq!(found(&gateway, "label=job"), [&*a, &b, &also_a]);
    assert_eq!(found(&gateway, "label=job=a&label=gpu="), [&*also_a]);
    assert!(found(&gateway, "label=job=").is_empty());

    let delete = |query: &str| gateway.at(API).delete(&format!("/sessions{query}"));
    for slip in ["", "?label=", "?label==a", "?purge=true", "?lable=job=a"] {
        delete(slip).expect_error_naming(400, "INVALID_REQUEST_BODY", "la");
    }
    assert_eq!(delete("?label=job=a").expect(200).json(), json!({"deleted": [a, also_a]}));
    assert_eq!(delete("?label=job=a").expect(200).json(), json!({"deleted": []}));
    assert_eq!(found(&gateway, ""), [b, bare]);
}

#[test]
fn a_retained_session_keeps_its_labels_and_is_listed_on_request() {
    let mut gateway = without_spares().start();
    let session = gateway.session_with(merged(persisted(), json!({"labels": {"job": "a"}})));
    gateway.at(API).delete("/sessions?label=job=a").expect(200);
    gateway.restart();
    assert!(listed(&gateway).is_empty());
    let list = gateway.at(API).get("/sessions?retained=true&label=job=a").json();
    assert_has(
        &list["sessions"][0],
        json!({"session_id": session.id, "status": "retained", "labels": {"job": "a"}}),
    );
    assert!(list["sessions"][0]["expires_at"].is_string());
    assert_eq!(ls(&gateway)[0]["labels"], json!({"job": "a"}));

    let purged = gateway.at(API).delete("/sessions?label=job=a&purge=true").expect(200).json();
    assert_eq!(purged, json!({"deleted": [session.id]}));
    await_nothing_left(&gateway);
}

#[test]
fn bad_labels_are_refused_by_name() {
    let gateway = without_spares().start();
    let many = |count| (0..count).map(|number| (format!("k{number}"), "v")).collect::<Value>();
    let bad =
        [json!({"": "v"}), json!({"a=b": "v"}), json!({"k": 1}), json!({"k": "v".repeat(1025)}), many(65)];
    for labels in bad {
        let body = json!({"workspace": {"path": gateway.workspace()}, "labels": labels});
        gateway.at(API).post("/session", body).expect_error_naming(400, "INVALID_REQUEST_BODY", "labels");
    }
    let full = labelled(&gateway, many(64));
    full.post("/fork", json!({"labels": {"one": "more"}})).expect_error_naming(
        400,
        "INVALID_REQUEST_BODY",
        "labels",
    );
}

#[test]
fn the_command_line_lists_and_ends_by_label_or_by_many_ids() {
    let gateway = without_spares().start();
    let [a, also_a, b, c, d] =
        ["a", "a", "b", "c", "d"].map(|job| labelled(&gateway, json!({"job": job})).id);
    let ids = |args: &[&str]| host::output(gateway.command().args(["ls", "-q"]).args(args));
    assert_eq!(ids(&["--label", "job=a"]), format!("{a}\n{also_a}\n"));
    host::output(gateway.command().args(["rm", "-l", "job=a"]));
    let (code, _, said) = outcome(gateway.command().args(["kill", &b, "nothing", &c[..8]]));
    assert!(code == Some(1) && said.contains("ended 2 session") && said.contains("\"nothing\""), "{said}");
    assert_eq!(ids(&[]), format!("{d}\n"));
    assert_eq!(listed(&gateway), [d]);
}

#[test]
fn usage_counts_processes_that_no_run_waits_for_and_private_directories() {
    let gateway = without_spares().start();
    gateway.import("image", Image::busybox().archive());
    let on_image = gateway.create(json!({"image": "image", "labels": {"job": "b"}}));
    for session in [&labelled(&gateway, json!({"job": "a"})), &on_image] {
        let inspect = || json_of(gateway.command().args(["inspect", &session.id]));
        let mut expected = inspect()["upper_bytes"].as_u64().unwrap();
        for place in ["/tmp", "/dev/shm", "/run", "~", "."] {
            session.sh(&format!("mkdir -p {place}; head -c 2097152 /dev/zero > {place}/large-{expected}"));
            expected += 2 << 20;
            let counted = inspect()["upper_bytes"].as_u64().unwrap();
            assert!((expected..expected + (1 << 20)).contains(&counted), "{place}: {counted} for {expected}");
        }
        session.sh("sh -c 'while :; do :; done' &");
        let cpu_ms = || inspect()["usage"]["cpu_ms"].as_u64().unwrap();
        let before = cpu_ms();
        eventually("the spinning counts", || cpu_ms() >= before + 200);
        session.sh("kill $!");
        assert!(cpu_ms() >= before + 200);
    }

    on_image.background(json!({"code": "sleep 1000"}));
    let [idle, busy] = &ls(&gateway)[..] else { panic!("expected two") };
    let [idle, busy] = if idle["busy"] == true { [busy, idle] } else { [idle, busy] };
    assert_has(idle, json!({"busy": false, "image": null}));
    assert_has(busy, json!({"busy": true, "image": "image:latest"}));
    assert!(
        ["cpu_ms", "resident_bytes", "upper_bytes"].iter().all(|name| busy[name].as_u64() > Some(0)),
        "{busy}"
    );
    let table = host::output(gateway.command().args(["ls", "-l", "job=b"]));
    assert!(
        ["busy", "image:latest", "job=b", "10.", "MiB"].iter().all(|cell| table.contains(cell)),
        "{table}"
    );
}
