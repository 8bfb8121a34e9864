//! The proposal's simulated gVisor: no overlayfs, and none of the calls that gVisor lacks.

use std::fs;
use std::process::Command;

use isoexec_integration::{Gateway, eventually, host, json, process, write_file};

use crate::fixtures::{STRANGER, assert_fails, assert_has, assert_read_only, await_process, with_media};

const SIMULATION: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/hosts/gvisor.py");

fn simulated(script: &str) -> Gateway {
    with_media(script).prefix([SIMULATION]).allow_writable().start()
}

/// `isoexec doctor` with the directories of `gateway`, started through `prefix`.
fn doctor(gateway: &Gateway, prefix: &[&str]) -> Command {
    let plain = gateway.command();
    let mut command = Command::new(prefix[0]);
    command.args(&prefix[1..]).arg(plain.get_program()).arg("doctor");
    command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

#[test]
fn rw_and_ro_sessions_work_and_are_as_confined_as_elsewhere() {
    let gateway = simulated(
        "mkdir -p volume ro/inner; echo 42 > key; mount -t tmpfs tmpfs volume; mount -t tmpfs -o noexec tmpfs ro/inner",
    );
    let lacking = json!({"available": true, "overlay_supported": false, "commit_supported": false});
    assert_has(&gateway.capabilities(), lacking);
    let workspace = gateway.workspace();
    gateway.post("/session", json!({"workspace": {"path": workspace}})).expect_error_naming(
        503,
        "NOT_SUPPORTED",
        "overlay",
    );

    let rw = gateway.session_over(&workspace, json!({"workspace": {"mode": "rw"}, "hide": ["/media/key"]}));
    rw.upload("sent", "up\n").expect(200);
    assert_eq!(rw.sh("cat sent /media/key; echo down > made; touch /tmp/own"), "up\n");
    assert_eq!(fs::read_to_string(workspace.join("made")).unwrap(), "down\n");
    assert_eq!(rw.download("made").expect(200).text(), "down\n");
    rw.post("/commit", json!({})).expect_error_naming(503, "NOT_SUPPORTED", "overlayfs");

    let ro = gateway.session_over("/media/ro".as_ref(), json!({"workspace": {"mode": "ro"}}));
    for session in [&rw, &ro] {
        for path in ["/file", "/media/volume/file", "/media/ro/file", "/media/ro/inner/file", "/dev/file"] {
            assert_read_only(session, path);
        }
        assert_eq!(session.sh("[ -w /proc/sys/kernel/core_pattern ] || echo no"), "no\n");
        let options = session.sh("grep ' /media/ro/inner ' /proc/self/mounts | tail -1");
        assert!(options.contains("ro,nosuid,nodev,noexec"), "{options}");
    }
    assert_fails(&ro, "cat /tmp/own", "No such file");
    let stranger = gateway.session_over(&workspace, json!({"workspace": {"mode": "ro"}, "uid": STRANGER}));
    assert_eq!(stranger.sh("id -u"), format!("{STRANGER}\n"));
}

#[test]
fn a_timeout_kills_its_own_run_and_nothing_older() {
    let gateway = simulated("");
    let session = gateway.session_with(json!({"workspace": {"mode": "rw"}}));
    session.sh("kept=yes; f() { ulimit -Sn; }; ulimit -Sn 99; sleep 1000 &");
    let older = await_process(&session, "sleep 1000");
    let run = session.stream(json!({"code": "setsid sleep 1001 & wait", "timeout_seconds": 2}));
    let own = await_process(&session, "sleep 1001");
    assert_eq!(run.finish().completion["reason"], "timeout");
    eventually("the run's own process ends", || !process::is_alive(own));
    assert!(process::is_alive(older));
    assert_eq!(session.sh("echo $kept; f"), "yes\n99\n");
}

#[test]
fn doctor_names_what_is_missing() {
    let gateway = Gateway::start();
    let report = host::output(&mut doctor(&gateway, &[SIMULATION]));
    for missing in ["overlayfs", "mount_setattr", "copy_file_range", "RLIMIT_LOCKS"] {
        assert!(report.contains(missing), "{missing}: {report}");
    }
}

#[test]
fn doctor_names_a_masked_proc_in_a_user_namespace() {
    let gateway = Gateway::start();
    let script = gateway.root().join("masked.sh");
    write_file(
        &script,
        "mount --bind /dev/null /proc/version && exec unshare --map-root-user --mount \"$@\"",
    );
    let output = doctor(&gateway, &["unshare", "--mount", "sh", script.to_str().unwrap()]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(!output.status.success() && report.contains("/proc is masked"), "{output:?}");
}
