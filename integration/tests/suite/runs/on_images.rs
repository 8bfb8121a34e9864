//! Runs in sessions on images: other users, programs that gain rights, and no shell.

use isoexec_integration::{Gateway, Image, Session, Value, json, merged};

use crate::fixtures::await_process;
use crate::trees::Calls;

fn session_on(image: &Image, fields: Value) -> (Gateway, Session) {
    let gateway = Gateway::start();
    gateway.import("image", image.archive());
    let session = gateway.create(merged(json!({"image": "image"}), fields));
    (gateway, session)
}

#[test]
fn a_user_is_looked_up_in_the_root_as_it_is_now() {
    let (gateway, session) = session_on(&Image::busybox(), json!({"user": "app"}));
    let run = |session: &Session, user, code| session.run_with(json!({"code": code, "user": user})).success();
    let describe = "echo $(id -u) $(id -G) $HOME";
    assert_eq!(run(&session, "app", describe), "1000 1000 50 /home/app\n");
    assert_eq!(run(&session, "root", describe), "0 0 /root\n");
    for user in ["app", "root", "7"] {
        assert_eq!(
            session.run_with(json!({"argv": ["pwd"], "user": user, "cwd": "/etc"})).success(),
            "/etc\n"
        );
    }
    run(&session, "root", "echo new:x:7:8::/srv:/bin/sh >> /etc/passwd");
    assert_eq!(run(&session, "new", describe), "7 8 /srv\n");

    for replace in ["mkfifo", "mkdir", "ln -s /proc/1/environ", "ln -s /proc/kmsg", "ln -s /dev/zero"] {
        session
            .run_with(json!({"code": format!("rm -r /etc/passwd; {replace} /etc/passwd"), "user": "0"}))
            .success();
        let refused = session.post("/run", json!({"code": "id", "user": "app"}));
        refused.expect_error_naming(400, "INVALID_REQUEST_BODY", "/etc/passwd");
    }

    let chosen = gateway.create(json!({"image": "image", "envs": {"HOME": "/chosen"}}));
    assert_eq!(run(&chosen, "app", "echo $HOME"), "/chosen\n");
}

#[test]
fn setuid_programs_and_file_capabilities_work_within_roots_rights() {
    // BusyBox gives up what it gains, so these are copies of this machine's `cat`.
    let image = Image::busybox().layer(
        "cp --parents $(ldd /bin/cat | grep -o '/[^ ]*') .
         for name in plain setuid capable; do cp /bin/cat $name; done; chmod u+s setuid; setcap cap_chown=ep capable",
    );
    let (_gateway, session) = session_on(&image, json!({"user": "app"}));
    let status = |body| {
        let text = session.run_with(body).success();
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned();
        ["Uid:", "CapEff:", "CapBnd:", "Seccomp:"].map(field)
    };
    let [_, roots, bound, _] = status(json!({"code": "/plain /proc/self/status", "user": "root"}));
    const SYS_ADMIN: u64 = 1 << 21;
    assert!(roots == bound && u64::from_str_radix(&bound, 16).unwrap() & SYS_ADMIN == 0, "{roots} {bound}");
    let cases = [
        ("/plain", "1000\t1000\t1000\t1000", "0000000000000000"),
        ("/capable", "1000\t1000\t1000\t1000", "0000000000000001"),
        ("/setuid", "1000\t0\t0\t0", &*roots),
    ];
    for (program, uids, effective) in cases {
        let expected = [uids, effective, &bound, "2"];
        assert_eq!(status(json!({"argv": [program, "/proc/self/status"]})), expected, "{program}");
        assert_eq!(status(json!({"code": format!("{program} /proc/self/status")})), expected, "{program}");
    }
}

#[test]
fn a_session_with_no_shell_runs_programs_and_can_be_checkpointed() {
    let image = Image::busybox().layer("mkdir bin; touch bin/.wh.sh").config(json!({"WorkingDir": "/root"}));
    let (_gateway, session) = session_on(&image, json!({}));
    let run = |session: &Session, argv: &[&str]| session.run_with(json!({"argv": argv})).success();
    for fields in [json!({}), json!({"fresh": true}), json!({"background": true})] {
        let refused = session.post("/run", merged(json!({"code": "true"}), fields));
        let message = refused.expect_error(400, "INVALID_REQUEST_BODY");
        assert!(message.contains("no shell") && message.contains("argv"), "{message}");
    }
    assert_eq!(run(&session, &["ps", "-o", "comm"]).lines().count(), 3, "a heading, init and ps");
    run(&session, &["touch", "then"]);
    let checkpoint = session.checkpoint();
    run(&session, &["touch", "now"]);
    let job = session.background(json!({"argv": ["sleep", "1000"]}));
    await_process(&session, "sleep 1000");
    assert_eq!(run(&session.fork(), &["ls"]), "now\nthen\n");
    session.rollback(Some(&checkpoint));
    assert_eq!(session.wait_for(&job)["reason"], "interrupted");
    assert_eq!(run(&session, &["ls", "/root"]), "then\n");
    assert_eq!(session.changes(), ["added root/then"]);
}

#[test]
fn a_run_as_another_user_can_neither_read_nor_speak_for_the_sessions_shell() {
    let (_gateway, session) = session_on(&Image::busybox(), json!({}));
    session.sh("TOKEN=hunter2");
    session.background(json!({"code": "sleep 1001 # hunter2"}));
    session.background(json!({"code": "sleep 1002 # hunter2", "fresh": true}));
    await_process(&session, "sleep 1001");
    await_process(&session, "sleep 1002");
    let probe = "grep -ls 'hunter[2]' /dev/.run-* /dev/shell/run-1 /dev/shell/state-1
        for name in commands reports dump out; do [ -r /dev/shell/$name -o -w /dev/shell/$name ] && echo $name; done; :";
    let as_user = |user| session.run_with(json!({"code": probe, "user": user})).success();
    assert_eq!(as_user("app"), "");
    assert_eq!(as_user("root").lines().count(), 7);
}

#[test]
fn mapped_ids_give_no_other_user() {
    let (_gateway, session) = session_on(&Image::busybox(), json!({"uid_mode": "userns"}));
    assert!(session.created["warnings"][0].as_str().unwrap().contains("userns"));
    assert_eq!(session.run_with(json!({"code": "id -u", "user": "root"})).success(), "0\n");
    session.post("/run", json!({"code": "id", "user": "app"})).expect_error_naming(
        403,
        "PERMISSION_DENIED",
        "setpriv",
    );
}
