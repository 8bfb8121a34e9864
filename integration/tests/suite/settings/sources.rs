//! Flags, the environment and the TOML file.

use isoexec_integration::{Gateway, GatewayBuilder, eventually, json, write_file};

use crate::fixtures::{assert_fails, assert_has, read};

fn with_toml(toml: &str) -> GatewayBuilder {
    let builder = Gateway::builder();
    let file = builder.root().join("isolation.toml");
    write_file(&file, toml);
    builder.env("EXECD_ISOLATION_CONFIG", file)
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let file = || with_toml("access_token = 'file'\nupper_max_bytes = '1MiB'").without("--access-token");
    let environment =
        || file().env("EXECD_ACCESS_TOKEN", "environment").env("ISOEXEC_UPPER_MAX_BYTES", "2MiB");
    let flag = environment().args(["--access-token", "flag", "--isolation-upper-max-bytes", "3145728"]);
    for (builder, winner, mebibytes) in
        [(file(), "file", 1), (environment(), "environment", 2), (flag, "flag", 3)]
    {
        let gateway = builder.start();
        for token in ["file", "environment", "flag"] {
            gateway.with_token(Some(token)).get("/sessions").expect(if token == winner { 200 } else { 401 });
        }
        let capabilities = gateway.with_token(Some(winner)).get("/capabilities").json();
        assert_eq!(capabilities["persist"]["max_size_bytes_limit"], mebibytes << 20);
    }
}

#[test]
fn upstreams_file_and_one_dash_flags_work() {
    let builder =
        Gateway::builder().without("--isolation-upper-root").without("--access-token").without("--listen");
    let [file, uppers, log] = ["execd.toml", "uppers", "execd.log"].map(|name| builder.root().join(name));
    let data = builder.directory("data");
    let keys = format!(
        "upper_root = {uppers:?}\nupper_max_bytes = 0\ndiff_max_bytes = 1000\nallowed_writable = [{data:?}]"
    );
    write_file(&file, keys);
    let builder =
        builder.args(["-port", "0", "-access-token=old", "-log-level", "6", "-isolation-config"]).arg(file);
    let gateway = builder.env("EXECD_LOG_FILE", &log).start();

    let body = json!({"workspace": {"path": gateway.workspace()}, "extra_writable": [data]});
    gateway.with_token(Some("old")).create(body).sh(&format!("touch {data:?}/made"));
    assert!(data.join("made").exists() && uppers.join("layers").exists());
    let address = read(gateway.runtime_dir().join("address"));
    assert!(address.starts_with("0.0.0.0:"), "{address}");
    let announces = |line: &str| line.contains("listening") && line.contains(address.trim());
    eventually("the address is logged", || read(&log).lines().any(announces));
}

#[test]
fn a_missing_file_means_defaults() {
    let builder = Gateway::builder();
    let absent = builder.root().join("absent.toml");
    let gateway = builder.arg("--isolation-config").arg(absent).start();
    assert_has(&gateway.capabilities(), json!({"available": true, "allowed_extra_writable_prefixes": []}));
}

#[test]
fn a_bad_setting_stops_the_gateway_and_is_named() {
    let cases = [
        (with_toml("uper_root = '/x'"), 1, "uper_root"),
        (with_toml("[seccomp]\nallow = []"), 1, "allow"),
        (with_toml("spares = 'many'"), 1, "spares"),
        (with_toml("spares = = 1"), 1, "isolation.toml"),
        (Gateway::builder().args(["--isolator", "chroot"]), 2, "--isolator"),
        (Gateway::builder().args(["--isolation-upper-max-bytes", "lots"]), 2, "--isolation-upper-max-bytes"),
    ];
    for (builder, expected, culprit) in cases {
        let (status, log) =
            builder.try_start().err().unwrap_or_else(|| panic!("it started with a bad {culprit}"));
        assert!(status == Some(expected) && log.contains(culprit), "{culprit}: {status:?} {log}");
    }
}

#[test]
fn a_port_in_use_stops_the_gateway_and_is_named() {
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = holder.local_addr().unwrap().to_string();
    let (status, log) = Gateway::builder().args(["--listen", &address]).try_start().err().unwrap();
    assert!(status == Some(1) && log.contains(&address), "{status:?} {log}");
}

#[test]
fn merge_stderr_sets_the_default_of_runs() {
    let gateway = Gateway::builder().arg("--merge-stderr").start();
    let session = gateway.session();
    let code = "echo out; echo err >&2";
    assert_eq!(session.sh(code), "out\nerr\n");
    assert_eq!(session.run_with(json!({"code": code, "merge_stderr": false})).stderr, "err\n");
}

#[test]
fn an_operators_seccomp_list_replaces_the_builtin_one() {
    let gateway = with_toml("[seccomp]\ndeny = ['mkdir', 'mkdirat']").start();
    assert_fails(&gateway.session(), "mkdir made", "Permission denied");
    let digest = |gateway: &Gateway| gateway.capabilities()["seccomp_profile_sha256"].take();
    assert_ne!(digest(&gateway), digest(&Gateway::start()));
}

#[test]
fn a_seccomp_file_is_used_and_its_digest_reported() {
    // One instruction: return SECCOMP_RET_ALLOW.
    let builder = Gateway::builder();
    let file = builder.root().join("allow.bpf");
    write_file(&file, [6, 0, 0, 0, 0, 0, 0xff, 0x7f]);
    let gateway = builder.arg("--seccomp-file").arg(&file).start();
    let sum = isoexec_integration::host::sh(gateway.root(), "sha256sum allow.bpf");
    assert_eq!(gateway.capabilities()["seccomp_profile_sha256"], sum[..64]);
    // With no flags, `unshare` needs no capability: only the built-in filter refuses it.
    assert_eq!(gateway.session().sh("unshare echo allowed"), "allowed\n");
}

#[test]
fn execds_own_tables_are_passed_over_and_logged() {
    let toml = r#"# Shared with execd.
upper_max_bytes = 8589934592
allowed_writable = ["/workspace", "/mnt", "/media", "/data"]

[seccomp]
deny = ["mount", "iopl", "acct"]

[hardening]
enabled = true
keep_capabilities = []

[landlock]
enabled = true
extra_writable = ["/data"]

[ebpf]
enabled = false
observe = ["exec", "connect"]
"#;
    for saved in [toml.to_owned(), format!("\u{feff}{}", toml.replace('\n', "\r\n"))] {
        let gateway = with_toml(&saved).start();
        let capabilities = gateway.capabilities();
        assert_has(&capabilities, json!({"available": true, "setpriv_net_available": true}));
        assert_eq!(capabilities["userns_net_available"].as_bool().unwrap(), capabilities["userns_available"]);
        let names_them = |line: &str| line.contains("execd's") && line.contains("hardening, landlock, ebpf");
        eventually("the tables are logged", || gateway.log().lines().any(names_them));
        let body = json!({"workspace": {"path": gateway.workspace()}, "binds": [{"source": "/etc"}]});
        gateway.post("/session", body).expect_error_naming(400, "RUNTIME_ERROR", "allowlist");
    }
}
