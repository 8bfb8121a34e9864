//! The flat and the wrapped body, and what each takes for granted.

use isoexec_integration::{Gateway, Session, Value, json, merged};

use crate::fixtures::{assert_has, assert_read_only, read};
use crate::trees::layer_files_named;

fn wrapped(gateway: &Gateway, fields: Value) -> Session {
    gateway.create(json!({"isolation": merged(json!({"workspace": {"path": gateway.workspace()}}), fields)}))
}

#[test]
fn each_body_and_profile_has_its_defaults() {
    let gateway = Gateway::builder().env("DEMO_API_KEY", "visible").start();
    let balanced = json!({"profile": "balanced"});
    let cases = [
        (gateway.session(), "strict", "overlay", 0, ""),
        (gateway.session_with(balanced.clone()), "balanced", "overlay", 0, ""),
        (wrapped(&gateway, json!({})), "strict", "overlay", 1800, ""),
        (wrapped(&gateway, balanced), "balanced", "rw", 1800, "visible"),
    ];
    for (session, profile, mode, idle, secret) in cases {
        let isolation = json!({"profile": profile, "workspace": {"path": session.workspace(), "mode": mode}});
        assert_has(&session.created["isolation"], isolation.clone());
        assert_has(
            &session.state(),
            merged(isolation, json!({"idle_timeout_seconds": idle, "uid_mode": "setpriv"})),
        );
        assert_eq!(session.sh("touch made; printf %s \"$DEMO_API_KEY\""), secret);
        assert_eq!(session.workspace().join("made").exists(), mode == "rw");
    }
}

#[test]
fn the_upper_is_on_disk_for_the_flat_body_and_in_memory_for_the_wrapped() {
    let gateway = Gateway::start();
    let retained = json!({"workspace": {"persist": {"enabled": true}}});
    let cases = [
        (gateway.session(), true),
        (gateway.session_with(json!({"workspace": {"persist": false}})), false),
        (wrapped(&gateway, json!({})), false),
        (wrapped(&gateway, retained), true),
    ];
    for (session, on_disk) in cases {
        let name = format!("written-by-{}", session.id);
        session.sh(&format!("touch {name}"));
        assert_eq!(layer_files_named(&gateway, &name), usize::from(on_disk), "{}", session.created);
    }
}

#[test]
fn rw_writes_through_and_ro_refuses() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let writer = gateway.session_over(&workspace, json!({"workspace": {"mode": "rw"}}));
    let reader = gateway.session_over(&workspace, json!({"workspace": {"mode": "ro"}}));
    writer.sh("echo through > file");
    assert_eq!(read(workspace.join("file")), "through\n");
    assert_eq!(reader.sh("cat file"), "through\n");
    assert_read_only(&reader, "file");
}

#[test]
fn the_state_repeats_the_create_fields_of_either_body() {
    let gateway = Gateway::builder().allow_writable().start();
    let (cache, data) = (gateway.directory("cache"), gateway.directory("data"));
    let fields = json!({
        "profile": "balanced", "workspace": {"mode": "ro"}, "extra_writable": [cache], "hide": [data],
        "binds": [{"source": data, "dest": "/data", "readonly": true}], "share_net": true, "uid": 7, "gid": 8,
        "env_passthrough": {"mode": "allow", "keys": ["LANG"]}, "idle_timeout_seconds": 600,
    });
    assert_has(&gateway.session_with(fields.clone()).state(), fields.clone());
    assert_has(&wrapped(&gateway, fields.clone()).state(), fields);
}

#[test]
fn null_is_absent_hooks_are_ignored_and_the_content_type_is_free() {
    let gateway = Gateway::start();
    let body = json!({"workspace": {"path": gateway.workspace(), "mode": null, "persist": null},
        "isolation": null, "profile": null, "overlays": null, "binds": null, "uid": null, "share_net": null});
    let request = gateway.request("POST", "/session").header("Content-Type", "text/plain");
    let created = request.body(body.to_string()).send().expect(201).json();
    let session = gateway.attach(created["session_id"].as_str().unwrap());
    let run = json!({"code": "echo ran", "envs": null, "cwd": null, "hooks": {"on_stdout": "anything"}});
    assert_eq!(session.run_with(run).success(), "ran\n");
}
