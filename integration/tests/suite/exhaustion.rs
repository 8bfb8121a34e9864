//! Running out of descriptors or disk, and clients that hold connections without using them.
//! Running out of PIDs needs a cgroup, and is in `limits`.

use std::fs;
use std::io::Read;

use isoexec_integration::{
    Client, Gateway, TOKEN, eventually, eventually_some, host, json, progress_timeout,
};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::fixtures::{
    AWAIT_GATE, assert_shortage, await_exit, await_no_state, listed, open_gate, persisted, processes_of,
    try_create, without_spares,
};

fn open_descriptors(pid: u32) -> u64 {
    host::entries(format!("/proc/{pid}/fd")).len() as u64
}

/// Sets the soft limit of a process's descriptors, and returns the old one.
fn limit_descriptors(pid: u32, limit: u64) -> u64 {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let pid = Pid::from_raw(pid.try_into().unwrap()).unwrap();
    prlimit(Some(pid), Resource::Nofile, Rlimit { current: Some(limit), maximum }).unwrap().current.unwrap()
}

#[test]
fn a_gateway_short_of_descriptors_refuses_and_recovers() {
    let gateway = without_spares().start();
    let resident = gateway.session();
    let usual = limit_descriptors(gateway.pid(), 0);
    assert_shortage(&try_create(&gateway), &["descriptor", "open files"]);

    // Each limit lets a create get one step further before it fails.
    let mut limit = open_descriptors(gateway.pid());
    let created = eventually_some("a create succeeds", || {
        limit += 1;
        limit_descriptors(gateway.pid(), limit);
        let reply = try_create(&gateway);
        if reply.status != 201 {
            assert_shortage(&reply, &["descriptor", "open files"]);
        }
        reply.json()["session_id"].as_str().map(|id| gateway.attach(id))
    });

    // The new session's processes inherited the shortage.
    for pid in [vec![gateway.pid()], processes_of(&created)].concat() {
        limit_descriptors(pid, usual);
    }
    for session in [resident, created] {
        assert_eq!(session.sh("echo served"), "served\n");
        session.delete("?purge=true").expect(200);
    }
    await_no_state(&gateway);
    eventually("no supervisor is left", || gateway.supervisors().is_empty());
}

#[test]
fn a_supervisor_short_of_descriptors_refuses_and_recovers() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.sh("KEPT=yes");
    let supervisor = session.supervisor_pid();

    let usual = limit_descriptors(supervisor, 3);
    assert_shortage(&session.upload("file", "data"), &["descriptor", "open files"]);
    limit_descriptors(supervisor, usual);

    session.upload("file", "data").expect(200);
    assert_eq!(session.sh("echo $KEPT $(<file)"), "yes data\n");
}

#[test]
fn a_low_soft_limit_does_not_bound_the_sessions() {
    let gateway = without_spares().prefix(["prlimit", "--nofile=40:"]).start();
    let sessions: Vec<_> = (0..48).map(|_| gateway.session()).collect();
    assert_eq!(listed(&gateway).len(), sessions.len());
    assert_eq!(sessions[0].sh("echo served"), "served\n");
}

#[test]
fn a_full_upper_root_refuses_and_recovers() {
    let gateway = without_spares().mounts("mkdir upper; mount -t tmpfs -o size=4m tmpfs upper").start();
    let session = gateway.session_with(persisted());
    session.upload("file", "old").expect(200);
    let large = vec![b'x'; 1 << 16];

    gateway.namespace().sh(gateway.upper_root(), "! cat /dev/zero > ballast");
    assert_shortage(&session.upload("file", &large), &["space"]);
    assert_shortage(&try_create(&gateway), &["space"]);
    let run = session.run("head -c 65536 /dev/zero > other");
    assert!(run.ending() == (1, "exited") && run.stderr.contains("No space"), "{run:?}");
    assert_eq!(session.sh("cat file"), "old");

    fs::remove_file(gateway.reach(gateway.upper_root().join("ballast"))).unwrap();
    session.upload("file", &large).expect(200);
    assert_eq!(listed(&gateway), [session.id]);
    try_create(&gateway).expect(201);
}

#[test]
fn a_gateway_that_starts_on_a_full_upper_root_keeps_its_retained_uppers() {
    let mut gateway =
        without_spares().mounts("mkdir upper; mount -t tmpfs -o nr_inodes=128 tmpfs upper").start();
    let session = gateway.session_with(persisted());
    session.sh("touch file");
    let processes = processes_of(&session);
    session.end();
    await_exit(&processes);
    gateway.kill();

    gateway.namespace().sh(gateway.upper_root(), "! touch $(seq -f ballast-%g 128)");
    gateway.restart();
    gateway.namespace().sh(gateway.upper_root(), "rm ballast-*");
    assert_eq!(gateway.attach(&session.id).changes(), ["added file"]);
    try_create(&gateway).expect(201);
}

#[test]
fn a_full_runtime_directory_refuses_and_recovers() {
    let gateway = without_spares().mounts("mkdir run; mount -t tmpfs -o nr_inodes=64 tmpfs run").start();
    let session = gateway.session();

    gateway.namespace().sh(gateway.runtime_dir(), "! touch $(seq -f ballast-%g 64)");
    assert_shortage(&try_create(&gateway), &["space"]);
    assert_eq!(session.sh("echo served"), "served\n");

    gateway.namespace().sh(gateway.runtime_dir(), "rm ballast-*");
    try_create(&gateway).expect(201);
}

#[test]
fn idle_and_slow_connections_do_not_starve_the_gateway() {
    let gateway = without_spares().prefix(["prlimit", "--nofile=256"]).start();
    let session = gateway.session();
    let mut running = session.stream(json!({"code": format!("echo up; {AWAIT_GATE}")}));
    running.until_output("up");

    // More than the gateway has descriptors for, and none of them shows a token.
    let mut idlers: Vec<_> = (0..320).map(|_| gateway.connect()).collect();
    for slow in idlers.iter_mut().step_by(2) {
        // The gateway may have closed it already.
        let _ = std::io::Write::write_all(&mut slow.socket, b"GET /ping HTTP/1.1\r\nHost: slo");
    }

    let newcomer = Client::new(gateway.address(), Some(TOKEN));
    assert_eq!(newcomer.raw("GET", "/capabilities", &[], 0).status(), 200);
    assert_eq!(newcomer.create(json!({"workspace": {"path": gateway.workspace()}})).sh("echo new"), "new\n");
    open_gate(&newcomer.attach(&session.id));
    running.finish().success();
}

#[test]
fn stalled_requests_hold_up_neither_their_session_nor_its_delete() {
    let gateway = without_spares().start();
    let session = gateway.session();
    session.sh("head -c 32M /dev/zero > large");
    let _upload = session.begin_upload("stalled", 4096);
    let _run = session.raw("POST", "/run", &[], 100);
    let mut download = session.raw("GET", "/files/download?path=large", &[], 0);
    assert_eq!(download.status(), 200);

    assert_eq!(session.sh("ls"), "large\n");
    session.end();
    await_no_state(&gateway);
}

#[test]
fn a_refusal_leaves_the_connection_usable_or_says_that_it_does_not() {
    let gateway = without_spares().start();
    let stranger = gateway.with_token(None);
    let ends = |head: &str| head.contains("connection: close");
    for client in [&stranger, &gateway.at("/nothing"), &gateway.at("/v1/isolated/session/no-id")] {
        let mut connection = client.raw("POST", "/run", &[], 1 << 16);
        connection.send([b' '; 1 << 16]);
        if !ends(&connection.read_until("}")) {
            connection.send("GET /ping HTTP/1.1\r\nHost: gateway\r\n\r\n");
            assert_eq!(connection.status(), 401);
        }
    }
    // Neither body ever comes, and the second is not asked for.
    for headers in [&[][..], &[("Expect", "100-continue")]] {
        let head = stranger.raw("POST", "/run", headers, 1).read_until("\r\n\r\n");
        assert!(head.starts_with("HTTP/1.1 401") && ends(&head), "{head}");
    }
}

#[test]
#[ignore = "waits for a minute, so only `make test-vm` runs it"]
fn a_minute_of_silence_ends_a_request() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let mut half_a_head = gateway.connect();
    half_a_head.send("GET /ping HTTP/1.1\r\n");
    let bodies = [gateway.raw("POST", "/session", &[], 100), session.begin_upload("stalled", 4096).0];

    for mut connection in bodies {
        connection.socket.set_read_timeout(Some(progress_timeout() * 4)).unwrap();
        assert_eq!(connection.status(), 408);
    }
    half_a_head.socket.read_to_end(&mut Vec::new()).expect("the gateway closes the connection");
    assert_eq!(session.sh("ls -A"), "");
}
