//! Memory, CPU and process limits.
//!
//! Cgroups are made only in the test VM. Elsewhere the tests that need one are ignored.

use std::fs;
use std::path::{Path, PathBuf};

use isoexec_integration::{
    Gateway, GatewayBuilder, Session, Value, eventually, eventually_some, host, json, new_id, process, text,
};

use crate::crashes::{crash_inner_gateway, in_container};
use crate::fixtures::{assert_shortage, processes_of, try_create, without_spares};

const MIB: u64 = 1 << 20;
/// Holds 256 MiB in one process.
const HOG: &str = "dd if=/dev/zero of=/dev/null bs=256M count=1";

/// Settings that put a gateway alone in a fresh cgroup, and that cgroup. It ends with the VM.
fn in_own_cgroup(builder: GatewayBuilder) -> (GatewayBuilder, PathBuf) {
    assert!(host::is_vm(), "a real machine's cgroups are not ours to change");
    let cgroup = Path::new("/sys/fs/cgroup").join(new_id());
    fs::create_dir(&cgroup).unwrap();
    let enter = format!("echo $$ > {}/cgroup.procs && exec \"$@\"", cgroup.display());
    (builder.prefix(["sh", "-c", &enter, "sh"]), cgroup)
}

/// A gateway that sees no cgroup v2, as on an older node.
fn without_cgroups(builder: GatewayBuilder) -> Gateway {
    builder.mounts("for path in $(findmnt -nt cgroup2 -o TARGET); do umount --lazy $path; done").start()
}

fn limited(limits: Value) -> (Gateway, Session) {
    let gateway = in_own_cgroup(Gateway::builder().args(["--spares", "1"])).0.start();
    assert_eq!(gateway.capabilities()["limits_supported"], true);
    let session = gateway.session_with(json!({"limits": limits}));
    (gateway, session)
}

fn cgroup_of(pid: u32) -> PathBuf {
    let line = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    format!("/sys/fs/cgroup{}", line.trim().strip_prefix("0::").unwrap()).into()
}

#[test]
fn without_writable_cgroups_limits_are_refused_and_never_ignored() {
    let gateway = without_cgroups(without_spares());
    let capabilities = gateway.capabilities();
    assert_eq!(
        (&capabilities["available"], &capabilities["limits_supported"]),
        (&json!(true), &json!(false))
    );
    assert!(capabilities["unavailable"].to_string().contains("cgroup"), "{capabilities}");
    let body = json!({"workspace": {"path": gateway.workspace()}, "limits": {"pids": 64}});
    gateway.post("/session", body).expect_error_naming(503, "NOT_SUPPORTED", "cgroup");

    let gateway = without_cgroups(without_spares().args(["--default-pids", "64"]));
    assert_eq!(try_create(&gateway).status, 503, "the operator's default is not ignored either");
}

#[test]
fn the_kernel_kills_session_processes_before_any_of_ours() {
    let gateway = without_cgroups(Gateway::builder());
    let score = |text: String| text.trim().parse::<i32>().unwrap();
    let score_of = |pid: u32| score(fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap());
    for uid in [0, 4321] {
        let session = gateway.session_with(json!({"uid": uid}));
        let background = session.background(json!({"code": "cat /proc/self/oom_score_adj"}));
        session.wait_for(&background);
        let ours = score_of(gateway.pid()).max(score_of(session.supervisor_pid()));
        for theirs in [session.sh("cat /proc/self/oom_score_adj"), session.logs(&background)].map(score) {
            assert!(theirs >= ours + 500, "the session has {theirs} and the daemon {ours}");
        }
    }
}

#[test]
fn senseless_limits_are_refused() {
    let gateway = without_cgroups(without_spares());
    for (field, value) in
        [("memory_bytes", json!(-1)), ("cpus", json!(-0.5)), ("pids", json!("9")), ("swap", json!(1))]
    {
        let body = json!({"workspace": {"path": gateway.workspace()}, "limits": {field: value}});
        gateway.post("/session", body).expect_error_naming(400, "INVALID_REQUEST_BODY", field);
    }
}

#[test]
fn without_writable_cgroups_each_kind_of_limit_is_refused() {
    let gateway = without_cgroups(without_spares());
    for limits in [
        json!({"memory_bytes": 48 * MIB}),
        json!({"cpus": 0.1}),
        json!({"pids": 24}),
        json!({"memory_bytes": 48 * MIB, "pids": 64}),
    ] {
        let body = json!({"workspace": {"path": gateway.workspace()}, "limits": limits});
        gateway.post("/session", body).expect_error_naming(503, "NOT_SUPPORTED", "cgroup");
    }
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn outside_a_container_a_shared_or_read_only_cgroup_is_left_alone() {
    let shared = in_own_cgroup(without_spares());
    let shared = (shared.0.prefix(["sh", "-c", "\"$@\"; exit", "sh"]), shared.1);
    let read_only = in_own_cgroup(without_spares());
    let remount = "mount -o remount,bind,ro /sys/fs/cgroup && exec \"$@\"";
    let read_only = (read_only.0.prefix(["unshare", "--mount", "sh", "-c", remount, "sh"]), read_only.1);
    for ((builder, cgroup), cause) in [(shared, "other processes share it"), (read_only, "read-only")] {
        fs::write(cgroup.join("memory.oom.group"), "1").unwrap();
        let capabilities = builder.start().capabilities();
        assert!(text(&capabilities["unavailable"]["limits"]).contains(cause), "{capabilities}");
        assert_eq!(
            host::sh(&cgroup, "find . -mindepth 1 -type d; cat cgroup.subtree_control memory.oom.group"),
            "1\n"
        );
    }
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn a_run_that_outgrows_its_memory_ends_and_the_session_lives() {
    let (gateway, session) = limited(json!({"memory_bytes": 48 * MIB}));
    let fitting = session.background(json!({"code": "dd if=/dev/zero of=/dev/null bs=16M count=1"}));
    let fitting = session.wait_for(&fitting);
    let peak = fitting["usage"]["peak_memory_bytes"].as_u64().expect("the peak is known");
    assert!(fitting["exit_code"] == 0 && (16 * MIB..=48 * MIB).contains(&peak), "{fitting}");

    session.sh("KEPT=yes");
    let shell_itself = "printf -v TEXT %200000000s";
    for code in [HOG, shell_itself] {
        assert_eq!(session.run(code).ending(), (137, "out_of_memory"), "{code}");
        assert_eq!(session.sh("echo $KEPT"), "yes\n");
    }
    assert_eq!(session.wait_for(&session.background(json!({"code": HOG})))["reason"], "out_of_memory");
    assert_eq!(
        session.run("sh -c 'kill -9 $$'").ending(),
        (137, "exited"),
        "no other kill is blamed on memory"
    );
    gateway.session().sh(HOG);
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn a_fork_bomb_stays_inside_its_session() {
    let (gateway, session) = limited(json!({"pids": 24}));
    let neighbour = gateway.session();
    session.sh("KEPT=yes");
    let mut bomb = session.stream(json!({"code": "bomb() { bomb | bomb; }; bomb; while :; do :; done"}));
    bomb.until(|event| event.kind == "stderr" && text(&event.data["text"]).contains("fork"));

    // Loose, since the listing is no snapshot of processes that come and go.
    assert!(processes_of(&session).len() <= 24 * 2);
    assert_eq!(neighbour.sh("/bin/echo served"), "served\n");

    session.post(&format!("/runs/{}/interrupt", bomb.run_id()), json!({})).expect(200);
    bomb.finish();
    assert_eq!(session.sh("/bin/echo $KEPT"), "yes\n");
    eventually("the bomb is gone", || processes_of(&session).len() <= 4);
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn a_busy_loop_gets_only_its_share_of_the_cpu() {
    let (_gateway, session) = limited(json!({"cpus": 0.1}));
    let run = session.run("END=$((SECONDS + 4)); while ((SECONDS < END)); do :; done");
    let [cpu, wall] = ["cpu_ms", "wall_ms"].map(|field| run.completion["usage"][field].as_u64().unwrap());
    assert!(cpu > 0 && cpu * 5 < wall, "{cpu} ms of CPU in {wall} ms");
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn the_operators_defaults_apply_unless_the_request_has_its_own() {
    let defaults = ["--default-memory-bytes", "48MiB", "--default-pids", "64", "--default-cpus", "1.5"];
    let (builder, cgroup) = in_own_cgroup(without_spares().args(defaults));
    let gateway = builder.start();
    assert_eq!(gateway.session().run(HOG).reason, "out_of_memory");

    let session = gateway.session_with(json!({"limits": {"memory_bytes": 512 * MIB}}));
    session.sh(HOG);
    let own = cgroup_of(*processes_of(&session).last().unwrap());
    assert!(own.starts_with(&cgroup), "{own:?} is not beneath the gateway's cgroup");
    assert_eq!(host::sh(&own, "cat pids.max cpu.max"), "64\n150000 100000\n");
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn forks_and_rollbacks_keep_the_limits() {
    let (gateway, session) = limited(json!({"memory_bytes": 48 * MIB}));
    let forks = session.post("/fork", json!({})).expect(201).json();
    session.post("/rollback", json!({})).expect(200);
    assert_eq!(session.run(HOG).reason, "out_of_memory");
    session.end();
    assert_eq!(gateway.attach(text(&forks["sessions"][0]["session_id"])).run(HOG).reason, "out_of_memory");
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn a_cgroup_goes_with_its_session_however_that_ends() {
    let limits = json!({"pids": 64});
    let (gateway, deleted) = limited(limits.clone());
    let killed = gateway.session_with(json!({"limits": limits}));
    let cgroups = [&deleted, &killed].map(|session| {
        session.sh("sleep 1000 &");
        cgroup_of(*processes_of(session).last().unwrap())
    });
    assert_ne!(cgroups[0], cgroups[1]);

    process::signal(killed.supervisor_pid(), process::Signal::KILL);
    for (session, cgroup) in [deleted, killed].iter().zip(cgroups) {
        session.end();
        eventually("the cgroup is removed", || !cgroup.exists());
    }
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn limits_work_in_a_container_and_after_its_gateway_crashes() {
    let limits = json!({"memory_bytes": 48 * MIB});
    let remount = "umount /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup && exec \"$@\"";
    let private_cgroups = ["unshare", "--cgroup", "--mount", "sh", "-c", remount, "sh"];
    let gateway = in_own_cgroup(in_container(without_spares())).0.prefix(private_cgroups).start();
    let old = gateway.session_with(json!({"limits": limits}));

    crash_inner_gateway(&gateway);

    for session in [old, gateway.session_with(json!({"limits": limits}))] {
        assert_eq!(session.run(HOG).reason, "out_of_memory");
    }
}

#[test]
#[ignore = "makes cgroups, so only `make test-vm` runs it"]
fn a_gateway_short_of_pids_refuses_and_recovers() {
    let (builder, cgroup) = in_own_cgroup(without_spares());
    let gateway = builder.start();
    let resident = gateway.session();
    resident.sh("KEPT=yes");

    // Each limit lets a create get one process further before it fails.
    let mut room = 0;
    eventually_some("a create succeeds", || {
        host::sh(&cgroup, &format!("echo $(($(<pids.current) + {room})) > pids.max"));
        let reply = try_create(&gateway);
        if reply.status == 201 {
            return Some(());
        }
        assert_shortage(&reply, &["process", "pid", "temporarily unavailable"]);
        assert_eq!(resident.sh("echo $KEPT"), "yes\n");
        eventually("the failed create leaves nothing", || gateway.supervisors().len() == 1);
        room += 1;
        None
    });
    assert!(room > 0, "a create succeeded with no PID to spare");

    fs::write(cgroup.join("pids.max"), "max").unwrap();
    assert_eq!(gateway.session().sh("/bin/echo served"), "served\n");
}
