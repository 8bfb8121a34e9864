//! The gateway ends or is replaced, and the next one adopts its sessions.

use std::fs;
use std::process::{Command, Stdio};

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, eventually, eventually_some, host, json, new_id, short_timeout};

use crate::fixtures::{
    AWAIT_GATE, await_death, await_exit, await_no_state, listed, open_gate, persisted, processes_of,
    without_spares,
};
use crate::trees::Calls;

/// A busy gateway gets SIGCHLD all the time, one for each session that ends.
#[test]
fn a_signal_to_the_gateway_is_not_taken_for_the_end_of_a_session() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let pid = gateway.pid();
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            for _ in 0..10 {
                (0..30).for_each(|_| session.assert_unchanged());
                let fork = session.fork();
                assert_eq!(fork.sh("echo alive"), "alive\n");
                fork.end();
            }
        });
        while !caller.is_finished() {
            process::signal(pid, Signal::CHILD);
            std::thread::yield_now();
        }
    });
}

#[test]
fn sessions_and_their_state_outlive_the_gateway() {
    let mut gateway = Gateway::start();
    for signal in [Signal::KILL, Signal::TERM] {
        let session = gateway.session_with(json!({"profile": "strict", "uid": 0}));
        session.sh(
            "mkdir sub; cd sub; echo data > file; KEPT=yes; greet() { echo hello; }; sleep 1000 & JOB=$!",
        );
        let checkpoint = session.post("/checkpoints", json!({})).expect(201).json();
        let before = session.state();

        let status = gateway.stop(signal);
        assert_eq!(status.success(), signal == Signal::TERM, "{status}");
        gateway.restart();

        assert!(listed(&gateway).contains(&session.id));
        let session = gateway.attach(&session.id);
        assert_eq!(session.state(), before);
        assert_eq!(session.sh("kill -0 $JOB && greet && echo $KEPT && cat file"), "hello\nyes\ndata\n");
        session.sh("rm file");
        session.post("/rollback", json!({"checkpoint_id": checkpoint["checkpoint_id"]})).expect(200);
        assert_eq!(session.sh("cat file"), "data\n");
    }
}

#[test]
fn a_signal_to_the_gateways_process_group_spares_the_sessions() {
    let mut gateway = Gateway::builder().prefix(["setsid"]).start();
    let session = gateway.session();
    session.sh("KEPT=yes");

    // What Ctrl-C does in the gateway's terminal.
    host::sh("/", &format!("kill -INT -- -{}", gateway.pid()));
    await_exit(&[gateway.pid()]);
    gateway.restart();

    assert_eq!(gateway.attach(&session.id).sh("echo $KEPT"), "yes\n");
}

#[test]
fn background_and_durable_runs_go_on() {
    let mut gateway = Gateway::start();
    let session = gateway.session();
    let background =
        session.background(json!({"code": format!("echo before; {AWAIT_GATE}; echo after; exit 4")}));
    let code = format!("echo once >> count; echo before; {AWAIT_GATE}; echo after");
    let durable = json!({"run_id": new_id(), "code": code});
    let mut stream = session.stream(durable.clone());
    let last_seen = stream.until_output("before").id.unwrap();

    gateway.restart();

    assert!(stream.try_finish().is_err(), "the stream broke with the gateway");
    let session = gateway.attach(&session.id);
    let resumed = session.request("POST", "/run").header("Last-Event-ID", &last_seen.to_string());
    let resumed = resumed.json(&durable).events();
    open_gate(&session);
    assert_eq!(resumed.finish().success(), "after\n");
    assert_eq!(session.wait_for(&background)["exit_code"], 4);
    assert_eq!(session.logs(&background), "before\nafter\n");
    assert_eq!(session.sh("cat count"), "once\n");
}

#[test]
fn a_run_that_is_not_durable_ends_with_the_gateway() {
    let mut gateway = Gateway::start();
    for signal in [Signal::KILL, Signal::TERM] {
        let session = gateway.session();
        let mut stream = session.stream(json!({"code": "echo up; sleep 1000"}));
        stream.until_output("up");

        gateway.stop(signal);
        gateway.restart();

        let session = gateway.attach(&session.id);
        assert_eq!(session.wait_for(&stream.run_id())["reason"], "interrupted");
        assert_eq!(session.sh("echo next"), "next\n");
    }
}

#[test]
fn the_idle_timer_runs_without_a_gateway() {
    let mut gateway = without_spares().start();
    let session = gateway.session_with(json!({"idle_timeout_seconds": short_timeout()}));
    // A run holds the timer back until the gateway has gone.
    let mut stream = session.stream(json!({"code": "echo up; sleep 1000"}));
    stream.until_output("up");
    let processes = processes_of(&session);

    gateway.kill();

    await_exit(&processes);
    await_no_state(&gateway);
    gateway.restart();
    gateway.attach(&session.id).get("").expect_error(404, "SESSION_NOT_FOUND");
}

#[test]
fn retention_goes_on_under_the_next_gateway() {
    let mut gateway = without_spares().start();
    let [brief, lasting] = [2, 3600].map(|seconds| {
        let persist = json!({"enabled": true, "retain_seconds": seconds});
        let session = gateway.session_with(json!({"workspace": {"persist": persist}}));
        session.sh("echo kept > file");
        session.end();
        session.id
    });

    gateway.restart();

    let layers = || host::entries(gateway.upper_root().join("layers"));
    eventually("the expired upper is collected", || !layers().iter().any(|name| name.starts_with(&brief)));
    gateway.attach(&brief).get("/changes").expect_error(404, "SESSION_NOT_FOUND");
    assert_eq!(gateway.attach(&lasting).changes(), ["added file"]);
}

#[test]
fn a_supervisor_lost_before_or_after_adoption_shows_as_dead() {
    let mut gateway = without_spares().start();
    let sessions = [(); 2].map(|()| gateway.session_with(persisted()));
    let [early, late] = sessions.each_ref().map(|session| {
        session.sh("echo kept > file");
        session.supervisor_pid()
    });

    gateway.kill();
    process::signal(early, Signal::KILL);
    await_exit(&[early]);
    gateway.restart();
    process::signal(late, Signal::KILL);

    for session in sessions.map(|session| gateway.attach(&session.id)) {
        assert_eq!(await_death(&session)["reason"], "supervisor_lost");
        assert_eq!(session.changes(), ["added file"]);
        session.delete("?purge=true").expect(200);
    }
    await_no_state(&gateway);
}

#[test]
fn the_executable_can_be_replaced_beneath_running_sessions() {
    let builder = Gateway::builder();
    let installed = builder.root().join("isoexec");
    // Another process copies it: a descriptor open for writing here would leak into the forks of other tests.
    let install = || host::output(Command::new("install").arg(host::executable()).arg(&installed));
    install();
    let mut gateway = builder.executable(&installed).args(["--spares", "0"]).start();
    let old = gateway.session();
    old.sh("KEPT=yes");

    fs::remove_file(&installed).unwrap();
    assert_eq!(gateway.session().sh("echo served"), "served\n", "with no executable on disk");
    install();
    gateway.stop(Signal::TERM);
    gateway.restart();

    let old = gateway.attach(&old.id);
    assert_eq!(old.run("kill -9 $$").exit_code, 137);
    assert_eq!(old.sh("echo $KEPT"), "yes\n");
    let forks = old.post("/fork", json!({})).expect(201).json();
    let fork = gateway.attach(forks["sessions"][0]["session_id"].as_str().unwrap());
    assert_eq!(fork.sh("echo $KEPT"), "yes\n");
    assert_eq!(gateway.session().sh("echo new"), "new\n");
}

#[test]
fn spares_do_not_pile_up() {
    let mut gateway = Gateway::builder().args(["--spares", "2"]).start();
    let sockets = gateway.runtime_dir().join("sessions");
    for _ in 0..4 {
        gateway.restart();
        let only_its_own = || {
            let supervisors = gateway.supervisors();
            supervisors.len() == 2
                && supervisors.iter().all(|&pid| process::parent(pid) == Some(gateway.pid()))
        };
        eventually("two spares are left", || only_its_own() && host::entries(&sockets).len() == 2);
        assert!(listed(&gateway).is_empty(), "a spare is no session");
    }
}

#[test]
fn a_second_gateway_refuses_to_start() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let address = || fs::read_to_string(gateway.runtime_dir().join("address")).unwrap();
    let before = address();

    let mut second = gateway.serve_command().stderr(Stdio::piped()).spawn().unwrap();
    let outcome = eventually_some("the second gateway ends or listens", || {
        second.try_wait().unwrap().map(|status| status.code()).or((address() != before).then_some(None))
    });
    let _ = second.kill();

    assert_eq!(outcome, Some(1));
    let message = String::from_utf8(second.wait_with_output().unwrap().stderr).unwrap();
    assert!(message.contains(gateway.runtime_dir().to_str().unwrap()), "{message}");
    assert_eq!(address(), before);
    assert_eq!(session.sh("echo served"), "served\n");
}
