//! Bad names, bodies and settings, and a host that cannot hold images.

use isoexec_integration::{Reply, json};

use super::{by_name, image_of, names};
use crate::cli::assert_fails;
use crate::fixtures::{assert_has, without_spares};

#[track_caller]
fn assert_invalid(reply: Reply, culprit: &str) {
    reply.expect_error_naming(400, "INVALID_REQUEST_BODY", culprit);
}

#[test]
fn a_bad_name_is_400_and_an_unknown_one_404() {
    let gateway = without_spares().start();
    gateway.import("known", image_of("data", 1).archive());
    let long = format!("localhost/{}", "a".repeat(20_000));
    for name in [
        "",
        "localhost/Capitals",
        "localhost/../up",
        "localhost/a b",
        "localhost/a\n",
        "localhost/a@sha256:0",
        &long,
    ] {
        for (method, route) in [("GET", ""), ("DELETE", ""), ("GET", "/export"), ("POST", "/import")] {
            assert_invalid(by_name(&gateway, method, route, name), "name: ");
        }
        for route in ["/images/pull", "/images/push"] {
            assert_invalid(gateway.post(route, json!({"name": name})), "name: ");
        }
        assert_invalid(gateway.post("/images/tag", json!({"source": name, "name": "a"})), "source: ");
        assert_invalid(gateway.post("/images/tag", json!({"source": "known", "name": name})), "name: ");
    }
    let unknown = "localhost/unknown:1";
    for reply in [
        by_name(&gateway, "GET", "", unknown),
        by_name(&gateway, "DELETE", "", unknown),
        by_name(&gateway, "GET", "/export", unknown),
        gateway.post("/images/push", json!({"name": unknown})),
        gateway.post("/images/tag", json!({"source": unknown, "name": "a"})),
    ] {
        reply.expect_error_naming(404, "IMAGE_NOT_FOUND", unknown);
    }
    assert_eq!(names(&gateway), ["known:latest"]);
}

#[test]
fn a_bad_query_or_body_is_refused_by_name_and_no_secret_is_quoted() {
    let gateway = without_spares().start();
    assert_invalid(gateway.delete("/images"), "name: is missing");
    assert_invalid(gateway.get("/images/export"), "name: is missing");
    assert_invalid(gateway.delete("/images?name=a&name=b"), "twice");
    assert_invalid(gateway.post("/images/prune?name=a", json!({})), "unknown key `name`");
    assert_invalid(gateway.post("/images/prune", json!({"name": "a"})), "unknown field `name`");
    assert_invalid(gateway.post("/images/pull", json!({})), "missing field `name`");
    assert_invalid(gateway.post("/images/tag", json!({"name": "a"})), "missing field `source`");
    assert_invalid(gateway.request("POST", "/images/pull").body("name=a").send(), "body");
    for auth in [
        json!({}),
        json!({"password": "hunter2"}),
        json!({"username": "a", "password": "hunter2", "token": "hunter2"}),
        json!({"username": "a:b", "password": "hunter2"}),
        json!({"token": "hunter2\r\nHost: other"}),
        json!({"token": "hunter2".repeat(5000)}),
        json!({"secret": "hunter2"}),
        json!("a:hunter2"),
    ] {
        // The image is unknown, so a login that wrongly passed would reach no registry.
        let reply = gateway.post("/images/push", json!({"name": "localhost/unknown", "auth": auth}));
        let message = reply.expect_error(400, "INVALID_REQUEST_BODY");
        assert!(message.starts_with("auth") && !message.contains("hunter2"), "{message}");
    }
    gateway.with_token(None).get("/images").expect(401);
}

#[test]
fn a_bad_setting_keeps_the_gateway_from_starting() {
    for (flag, value, culprit) in [
        ("--image-store-max-bytes", "much", "not a size"),
        ("--registry-ca", "/no/such.pem", "/no/such.pem"),
        ("--registry-mirror", "ftp://localhost", "--registry-mirror"),
    ] {
        let Err((_, log)) = without_spares().args([flag, value]).try_start() else { panic!("{flag} passed") };
        assert!(log.contains(culprit), "{log}");
    }
}

#[test]
fn with_no_usable_upper_root_all_about_images_is_503_with_the_remedy() {
    let gateway = without_spares().mounts("mkdir upper; mount -t tmpfs -o ro tmpfs upper").start();
    assert_has(&gateway.capabilities(), json!({"available": true, "images_supported": false}));
    let name = "localhost/app";
    for reply in [
        gateway.get("/images"),
        by_name(&gateway, "DELETE", "", name),
        by_name(&gateway, "GET", "/export", name),
        by_name(&gateway, "POST", "/import", name),
        gateway.post("/images/pull", json!({"name": name})),
        gateway.post("/images/push", json!({"name": name})),
        gateway.post("/images/tag", json!({"source": name, "name": "b"})),
        gateway.post("/images/prune", json!({})),
        gateway.post("/session", json!({"image": name, "pull": "never"})),
    ] {
        let message = reply.expect_error(503, "NOT_SUPPORTED");
        assert!(message.contains("Read-only") && message.contains("--isolation-upper-root"), "{message}");
    }
    assert_fails(gateway.command().args(["image", "ls"]), "--isolation-upper-root");
    gateway.get("/metrics").expect(200);
}
