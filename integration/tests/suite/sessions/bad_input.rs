//! Requests that are refused, by name, and start nothing.

use std::os::unix::fs::symlink;

use isoexec_integration::{Gateway, Reply, Value, json, merged, write_file};

use crate::fixtures::{await_nothing_left, one_session, read, without_spares};

const MIB: usize = 1 << 20;

/// Asserts that each body gets a 400 with `code` whose message holds the text beside it; reports all that do not.
#[track_caller]
fn assert_refused(code: &str, cases: Vec<(Value, &str)>, send: impl Fn(Value) -> Reply) {
    let mut wrong = Vec::new();
    for (body, culprit) in cases {
        let reply = send(body.clone());
        let names = |error: Value| error["code"] == code && error["message"].to_string().contains(culprit);
        if reply.status != 400 || !names(reply.json()) {
            wrong.push(format!(
                "{:.200} should be a 400 {code} naming {culprit}: {reply:?}",
                body.to_string()
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_bad_create_field_is_named_in_either_body() {
    let gateway = without_spares().allow_writable().start();
    let (workspace, data) = (gateway.root().join("never-made"), gateway.directory("data"));
    let overlays: Vec<_> = (0..16).map(|n| json!({"path": workspace.join(n.to_string())})).collect();
    let binds: Vec<_> = (0..65).map(|n| json!({"source": data, "dest": format!("/data/{n}")})).collect();
    let cases = vec![
        (json!({"workspace": null}), "workspace"),
        (json!({"workspace": {"path": null}}), "path"),
        (json!({"workspace": {"path": ""}}), "path"),
        (json!({"workspace": {"path": "relative"}}), "path"),
        (json!({"workspace": {"path": "/tmp/a\0b"}}), "path"),
        (json!({"workspace": {"mode": "copy"}}), "mode"),
        (json!({"workspace": {"mdoe": "rw"}}), "mdoe"),
        (json!({"workspace": {"mode": "rw", "persist": true}}), "persist"),
        (json!({"workspace": {"mode": "ro", "own": true}}), "own"),
        (json!({"workspace": {"persist": {"enabled": true, "retain_seconds": -1}}}), "retain_seconds"),
        (json!({"sharenet": false}), "sharenet"),
        (json!({"share_net": "no"}), "share_net"),
        (json!({"uid": -1}), "uid"),
        (json!({"uid": u32::MAX}), "uid"),
        (json!({"gid": 1_u64 << 32}), "gid"),
        (json!({"uid_mode": "sudo"}), "uid_mode"),
        (json!({"idle_timeout_seconds": -1}), "idle_timeout_seconds"),
        (json!({"idle_timeout_seconds": u64::MAX}), "idle_timeout_seconds"),
        (json!({"env_passthrough": {"mode": "some"}}), "mode"),
        (json!({"env_passthrough": {"mode": "allow", "keys": ["A=B"]}}), "keys"),
        (json!({"extra_writable": ["relative"]}), "extra_writable"),
        (json!({"hide": ["relative"]}), "hide"),
        (json!({"devices": ["relative"]}), "devices"),
        (json!({"binds": [{"dest": "/data"}]}), "source"),
        (json!({"binds": [{"source": data, "dest": "relative"}]}), "dest"),
        (json!({"binds": binds}), "binds"),
        (json!({"overlays": [{"path": workspace}]}), "overlays"),
        (json!({"overlays": overlays}), "overlays"),
    ];
    let flat = |fields| merged(json!({"workspace": {"path": workspace}}), fields);
    assert_refused("INVALID_REQUEST_BODY", cases.clone(), |fields| gateway.post("/session", flat(fields)));
    assert_refused("INVALID_REQUEST_BODY", cases, |fields| {
        gateway.post("/session", json!({"isolation": flat(fields)}))
    });
    let mixed = json!({"isolation": flat(json!({})), "uid": 1});
    gateway.post("/session", mixed).expect_error_naming(400, "INVALID_REQUEST_BODY", "isolation");
    gateway.post("/session", flat(json!({"profile": "lax"}))).expect_error_naming(
        400,
        "RUNTIME_ERROR",
        "profile",
    );
    assert!(!workspace.exists());
    await_nothing_left(&gateway);
}

#[test]
fn a_body_that_is_not_a_json_object_is_refused() {
    let (gateway, session) = one_session();
    for body in [&b""[..], b"{", b"[]", b"null", b"{} {}", b"{\"code\": \"\xff\"}", &b"[".repeat(100_000)] {
        for request in [gateway.request("POST", "/session"), session.request("POST", "/run")] {
            request.body(body).send().expect_error(400, "INVALID_REQUEST_BODY");
        }
    }
}

#[test]
fn an_oversized_body_is_refused_before_it_is_sent() {
    let (gateway, session) = one_session();
    assert_eq!(gateway.raw("POST", "/session", &[], 16 * MIB + 1).status(), 413);
    assert_eq!(session.raw("POST", "/run", &[], 16 * MIB + 1).status(), 413);
    for field in ["code", "stdin"] {
        let body = merged(json!({"code": "true"}), json!({field: "#".repeat(8 * MIB + 1)}));
        session.post("/run", body).expect_error_naming(413, "TOO_LARGE", field);
    }
}

#[test]
fn a_workspace_must_be_an_ordinary_directory() {
    let gateway = without_spares().start();
    let root = gateway.root();
    write_file(root.join("file"), "");
    symlink("/", root.join("to-root")).unwrap();
    symlink(gateway.runtime_dir(), root.join("to-state")).unwrap();
    symlink("loop", root.join("loop")).unwrap();
    let ours =
        ["file", "file/below", "to-root", "to-state", "loop", "run", "run/sessions", "upper", "upper/new"];
    let paths =
        ours.map(|name| root.join(name)).into_iter().chain(["/proc", "/sys/kernel", "/dev"].map(Into::into));
    let cases = paths.map(|path| (json!({"workspace": {"path": path, "mode": "ro"}}), "workspace")).collect();
    assert_refused("INVALID_REQUEST_BODY", cases, |body| gateway.post("/session", body));
    assert!(!root.join("upper/new").exists());
    await_nothing_left(&gateway);
}

#[test]
fn allowlists_hold_through_links_and_lookalike_names() {
    let builder = without_spares();
    let (allowed, lookalike) = (builder.directory("allowed"), builder.directory("allowed-not"));
    symlink(&lookalike, allowed.join("link")).unwrap();
    let builder = builder.arg("--isolation-allowed-workspace").arg(&allowed);
    let gateway = builder.arg("--isolation-allowed-writable").arg(&allowed).start();
    let create = |fields| gateway.post("/session", merged(json!({"workspace": {"path": allowed}}), fields));

    for path in [lookalike.clone(), allowed.join("link"), allowed.join("link/new")] {
        assert_refused(
            "INVALID_REQUEST_BODY",
            vec![(json!({"workspace": {"path": path}}), "workspace")],
            create,
        );
    }
    create(json!({"workspace": {"path": allowed.join("../allowed-not")}})).expect(400);
    for path in [lookalike.clone(), allowed.join("link"), allowed.join("absent")] {
        let bind = json!({"binds": [{"source": path, "dest": "/data", "readonly": true}]});
        assert_refused(
            "RUNTIME_ERROR",
            vec![(json!({"extra_writable": [path]}), "extra_writable"), (bind, "binds")],
            create,
        );
    }
    assert!(!lookalike.join("new").exists());
    await_nothing_left(&gateway);
    assert_eq!(gateway.session_over(&allowed.join("new"), json!({})).sh("echo allowed"), "allowed\n");
}

#[test]
fn nothing_is_writable_without_an_allowlist() {
    let gateway = Gateway::start();
    let body =
        json!({"workspace": {"path": gateway.workspace()}, "extra_writable": [gateway.directory("cache")]});
    gateway.post("/session", body).expect_error_naming(400, "RUNTIME_ERROR", "--isolation-allowed-writable");
}

#[test]
fn a_create_that_fails_half_way_leaves_nothing() {
    // The kernel stacks overlays two deep, so the session's own on top of these fails, after its first is mounted.
    let stacked = "mkdir base one two scratch; mount -t tmpfs tmpfs scratch; cd scratch; mkdir a b c d
        mount -t overlay overlay -o lowerdir=a:b ../one; mount -t overlay overlay -o lowerdir=c:../one ../two";
    let gateway = without_spares().mounts(stacked).start();
    let mounts = || read(format!("/proc/{}/mountinfo", gateway.pid()));
    let before = mounts();
    let (first, second) = (gateway.workspace(), gateway.root().join("two"));
    let reply = gateway.post("/session", json!({"overlays": [{"path": first}, {"path": second}]}));
    assert!(reply.status >= 400 && reply.text().contains(second.to_str().unwrap()), "{reply:?}");
    await_nothing_left(&gateway);
    assert_eq!(mounts(), before);
    assert_eq!(gateway.session_over(&first, json!({})).sh("echo fine"), "fine\n");
}

#[test]
fn a_bad_run_field_is_named_and_nothing_runs() {
    let (_gateway, session) = one_session();
    let cases = vec![
        (json!({"code": null}), "code"),
        (json!({"code": ""}), "code"),
        (json!({"code": 7}), "code"),
        (json!({"code": "touch ran\0"}), "code"),
        (json!({"timeout": 5}), "timeout"),
        (json!({"timeout_seconds": -1}), "timeout_seconds"),
        (json!({"timeout_seconds": u64::MAX}), "timeout_seconds"),
        (json!({"envs": {"": "x"}}), "envs"),
        (json!({"envs": {"1ST": "x"}}), "envs"),
        (json!({"envs": {"A=B": "x"}}), "envs"),
        (json!({"envs": {"A;touch ran": "x"}}), "envs"),
        (json!({"envs": {"A": "x\0"}}), "envs"),
        (json!({"envs": {"A": 1}}), "envs"),
        (json!({"envs": {"A": "x".repeat(127 * 1024 + 1)}}), "envs"),
        (json!({"cwd": "a\0b"}), "cwd"),
        (json!({"output": "binary"}), "output"),
        (json!({"run_id": "seven"}), "run_id"),
        (json!({"timeout_seconds": -0.5}), "timeout_seconds"),
        (json!({"argv": ["touch", "ran"]}), "argv"),
        (json!({"code": null, "argv": []}), "argv"),
        (json!({"code": null, "argv": [""]}), "argv"),
        (json!({"code": null, "argv": ["touch", "ran\0"]}), "argv"),
        (json!({"user": ""}), "user"),
        (json!({"user": "root", "fresh": false}), "fresh"),
        (json!({"stdin_base64": "not base64!"}), "stdin_base64"),
        (json!({"stdin_base64": "", "stdin": ""}), "stdin_base64"),
        (json!({"max_output_bytes": -1}), "max_output_bytes"),
    ];
    let send = |fields| session.post("/run", merged(json!({"code": "touch ran"}), fields));
    assert_refused("INVALID_REQUEST_BODY", cases, send);
    assert_eq!(session.get("/runs").expect(200).json(), json!({"runs": []}));
    assert_eq!(session.sh("ls"), "");
}

#[test]
fn the_longest_timeouts_work() {
    const TEN_YEARS: u32 = 3650 * 24 * 3600;
    let gateway = Gateway::start();
    let session = gateway.session_with(json!({"idle_timeout_seconds": TEN_YEARS}));
    assert_eq!(
        session.run_with(json!({"code": "echo ran", "timeout_seconds": TEN_YEARS})).success(),
        "ran\n"
    );
}

#[test]
fn an_unknown_query_key_is_named_on_every_route_and_nothing_is_done() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.sh("touch new");
    let document = gateway.get("/openapi.json").expect(200).json();
    for (route, methods) in document["paths"].as_object().unwrap() {
        let path = route.replace("{session_id}", &session.id).replace(['{', '}'], "");
        for method in methods.as_object().unwrap().keys() {
            for query in ["workspce=B", "workspce", "&works%70ce="] {
                let reply = gateway.at("").request(&method.to_uppercase(), &format!("{path}?{query}")).send();
                reply.expect_error_naming(400, "INVALID_REQUEST_BODY", "workspce");
            }
        }
    }
    // A key of one route is unknown to another.
    session.post("/commit?path=other", json!({})).expect_error_naming(400, "INVALID_REQUEST_BODY", "`path`");
    assert_eq!(session.changes(), ["added new"]);
    assert!(!session.workspace().join("new").exists());

    // The generated part of OpenSandbox's Python SDK sends `verbose`.
    session.post("/files/replace?verbose=false", json!({})).expect(200);
    assert!(session.get("/files/info?p%61th=new&").expect(200).json()["new"].is_object());
}

#[test]
fn a_bad_filter_is_named() {
    let gateway = Gateway::start();
    let session = gateway.session();
    for route in ["changes", "diff"] {
        for (key, value) in [("path", ""), ("path", "a%00"), ("exclude", ""), ("exclude", "%ff")] {
            session.get(&format!("/{route}?{key}={value}")).expect_error_naming(
                400,
                "INVALID_REQUEST_BODY",
                key,
            );
        }
    }
    let cases = vec![
        (json!({"exclude": "*.pyc"}), "exclude"),
        (json!({"exclude": ["x".repeat(2000)]}), "exclude"),
        (json!({"keep_special_bits": "yes"}), "keep_special_bits"),
    ];
    assert_refused("INVALID_REQUEST_BODY", cases, |body| session.post("/commit", body));
}
