//! What the start-up probes report, and hosts where they fail.

use isoexec_integration::{Gateway, eventually, host, json, text, write_file};

use crate::fixtures::{assert_has, await_nothing_left, without_spares};
use crate::trees::Calls;

#[test]
fn capabilities_describe_the_host_and_the_settings() {
    let builder = Gateway::builder().allow_writable().args(["--isolation-allowed-device", "/dev/null"]);
    let root = builder.root().to_owned();
    let gateway = builder.arg("--isolation-allowed-workspace").arg(&root).start();
    let capabilities = gateway.capabilities();
    let expected = json!({
        "available": true, "isolator": host::isolator(), "profiles": ["strict", "balanced"],
        "allowed_workspaces": [root], "allowed_extra_writable_prefixes": [root], "allowed_devices": ["/dev/null"],
        "setpriv_available": true, "overlay_supported": true, "diff_supported": true, "commit_supported": true,
        "images_supported": true, "snapshot_supported": true, "writable_root_supported": true, "fresh_runs_supported": true, "files_archive_supported": true,
        "patch_supported": true,
        "persist": {"available": true, "max_size_bytes_default": 2_u64 << 30, "max_size_bytes_limit": 8_u64 << 30,
            "retain_seconds_default": 3600},
    });
    assert_has(&capabilities, expected);
    assert!(!text(&capabilities["version"]).is_empty());
    assert_eq!(text(&capabilities["seccomp_profile_sha256"]).len(), 64);

    let optional = [
        "userns_available",
        "share_net_overridable",
        "private_network_supported",
        "checkpoint_supported",
        "own_supported",
        "limits_supported",
    ];
    let missing = optional.iter().filter(|flag| !capabilities[flag].as_bool().expect(flag)).count();
    let causes = capabilities["unavailable"].as_object().unwrap();
    assert_eq!(causes.len(), missing, "{capabilities}");
    assert!(causes.values().all(|cause| !text(cause).is_empty()));
}

#[track_caller]
fn assert_unavailable(gateway: &Gateway, cause: &str) {
    let capabilities = gateway.capabilities();
    assert_has(&capabilities, json!({"available": false, "setpriv_available": false}));
    assert!(text(&capabilities["message"]).contains(cause), "{capabilities}");
    eventually("the cause is logged", || gateway.log().contains(cause));
    gateway.at("").get("/ping").expect(200);
    for mode in ["overlay", "rw", "ro"] {
        let body = json!({"workspace": {"path": gateway.workspace(), "mode": mode}});
        gateway.post("/session", body).expect_error_naming(503, "SERVICE_UNAVAILABLE", cause);
    }
    eventually("no supervisor is left", || gateway.supervisors().is_empty());
}

fn lacking(capability: &str) -> Gateway {
    let bounding_set = format!("--bounding-set=-{capability}");
    Gateway::builder().prefix(["setpriv", &bounding_set, "--inh-caps=-all"]).start()
}

#[test]
fn without_a_needed_capability_the_gateway_starts_names_it_and_runs_nothing() {
    for name in "sys_admin chown dac_override fowner fsetid kill setgid setpcap sys_chroot".split(' ') {
        assert_unavailable(&lacking(name), &format!("missing CAP_{};", name.to_uppercase()));
    }
    assert_unavailable(&lacking("kill,-chown"), "missing CAP_CHOWN, CAP_KILL;");
}

#[test]
fn without_cap_setuid_or_cap_setfcap_root_sessions_work() {
    let gateway = lacking("setuid,-setfcap");
    assert_has(&gateway.capabilities(), json!({"available": true, "setpriv_available": false}));
    let workspace = gateway.workspace();
    let session = gateway.session_over(&workspace, json!({}));
    session.sh("echo kept > made");
    session.commit(json!({}));
    assert_eq!(std::fs::read_to_string(workspace.join("made")).unwrap(), "kept\n");
}

#[test]
fn a_broken_seccomp_file_makes_isolation_unavailable() {
    // The first is no whole instruction; the second is one that only the kernel can refuse.
    for program in [&b"bad"[..], &[0xff; 8]] {
        let builder = Gateway::builder();
        let file = builder.root().join("broken.bpf");
        write_file(&file, program);
        assert_unavailable(&builder.arg("--seccomp-file").arg(file).start(), "seccomp");
    }
}

#[test]
fn an_upper_root_on_an_overlay_leaves_uppers_in_memory() {
    let on_overlay = "mkdir upper disk; mount -t tmpfs tmpfs disk; mkdir disk/lower disk/upper disk/work
        mount -t overlay overlay -o lowerdir=disk/lower,upperdir=disk/upper,workdir=disk/work upper";
    let gateway = without_spares().mounts(on_overlay).start();
    assert_has(&gateway.capabilities(), json!({"available": true, "persist": {"available": false}}));

    let body = json!({"workspace": {"path": gateway.workspace(), "persist": {"enabled": true}}});
    gateway.post("/session", body).expect_error_naming(400, "INVALID_REQUEST_BODY", "--isolation-upper-root");
    await_nothing_left(&gateway);
    let session = gateway.session();
    session.sh("touch made");
    assert_eq!(session.changes(), ["added made"]);
}

#[test]
fn a_noexec_runtime_directory_and_ignored_signals_do_not_matter() {
    let builder = Gateway::builder().mounts("mkdir run; mount -t tmpfs -o noexec,mode=700 tmpfs run");
    let gateway =
        builder.prefix(["sh", "-c", "trap '' HUP INT QUIT PIPE; umask 077; exec \"$@\"", "sh"]).start();
    let session = gateway.session();
    let masks = session.sh("grep -E '^Sig(Ign|Blk)' /proc/self/status | cut -f2");
    // Signals 32 and 33 are libc's own, and its `posix_spawn` leaves them ignored.
    let masks: Vec<_> =
        masks.lines().map(|mask| u64::from_str_radix(mask, 16).unwrap() & !(0b11 << 31)).collect();
    assert_eq!(masks, [0, 0]);
    let stranger = gateway.session_with(json!({"uid": crate::fixtures::STRANGER}));
    assert_eq!(stranger.sh("whoami > ~/name && echo served"), "served\n");
}
