//! Runs that name a program, or a user.

use std::process::Command;

use isoexec_integration::{Gateway, Value, json, merged};

use crate::fixtures::{STRANGER, one_session, owned_by};

const PROGRAMS: &str = r"mkdir a b c; for d in a b c; do printf '#!/bin/sh\necho %s\n' $d > $d/tool; done
    echo echo text > text; echo '#!/no/such' > orphan; chmod +x b/tool c/tool text orphan";

#[test]
fn arguments_and_environment_arrive_untouched() {
    let (_gateway, session) = one_session();
    let argv = ["printf", "[%s]", "a b", "$HOME", "it's", "", "*", "two\nlines", "é"];
    let plain = Command::new(argv[0]).args(&argv[1..]).output().unwrap();
    assert_eq!(session.run_with(json!({"argv": argv})).bytes("stdout"), plain.stdout);
    let env = session.run_with(json!({"argv": ["env"], "envs": {"GIVEN": "$x"}})).success();
    let has = |start| env.lines().any(|line| line.starts_with(start));
    assert!(has("GIVEN=$x") && has("HOME=") && !has("SHLVL=") && !has("_="), "{env}");
}

#[test]
fn a_program_is_found_as_execvp_finds_it() {
    let (_gateway, session) = one_session();
    session.sh(PROGRAMS);
    let cases = [
        (json!({"argv": ["tool"], "envs": {"PATH": "none:text:a:b:c"}}), "b\n"),
        (json!({"argv": ["tool"], "envs": {"PATH": "/none:"}, "cwd": "c"}), "c\n"),
        (json!({"argv": ["./tool"], "cwd": "b"}), "b\n"),
    ];
    for (body, stdout) in cases {
        assert_eq!(session.run_with(body).success(), stdout);
    }
}

#[test]
fn what_cannot_start_ends_with_a_code_and_a_line_that_says_why() {
    let (_gateway, session) = one_session();
    session.sh(PROGRAMS);
    let cases = [
        (json!({"argv": ["tool"]}), 127, "\"tool\": not found in PATH"),
        (json!({"argv": ["exit", "3"]}), 127, "not found in PATH"),
        (json!({"argv": ["./none"]}), 127, "\"./none\": No such file"),
        (json!({"argv": ["./orphan"]}), 127, "interpreter"),
        (json!({"argv": ["tool"], "envs": {"PATH": "a"}}), 126, "\"a/tool\": Permission denied"),
        (json!({"argv": ["./a"]}), 126, "Permission denied"),
        (json!({"argv": ["./text"]}), 126, "Exec format error"),
        (json!({"argv": ["true", "x".repeat(200_000)]}), 126, "Argument list too long"),
        (json!({"argv": ["true"], "cwd": "/none"}), 126, "\"/none\": No such file"),
        (json!({"code": "echo ran", "fresh": true, "cwd": "text"}), 126, "Not a directory"),
    ];
    for (body, exit_code, cause) in cases {
        let run = session.run_with(body);
        assert!(run.ending() == (exit_code, "exited") && run.stdout.is_empty(), "{cause}: {run:?}");
        assert!(run.stderr.contains(cause) && run.stderr.lines().count() == 1, "{cause}: {run:?}");
    }
}

#[test]
fn no_path_leads_to_what_init_has_open() {
    let (_gateway, session) = one_session();
    let descriptors = (3..16).flat_map(|fd| [format!("/proc/self/fd/{fd}"), format!("/proc/1/fd/{fd}")]);
    for cwd in descriptors.chain(["/proc/1/root".into()]) {
        for user in [Value::Null, json!("nobody")] {
            let run = session.run_with(json!({"argv": ["true"], "cwd": cwd, "user": user}));
            assert_eq!(run.exit_code, 126, "{cwd} as {user}");
        }
    }
}

#[test]
fn the_executable_that_a_run_is_forked_from_is_read_only() {
    let (_gateway, session) = one_session();
    // `init` has the supervisor's executable, and cannot be looked at without `CAP_SYS_PTRACE`.
    let flags = rustix::fs::statvfs(format!("/proc/{}/exe", session.supervisor_pid())).unwrap().f_flag;
    assert!(flags.contains(rustix::fs::StatVfsMountFlags::RDONLY));
}

#[test]
fn a_program_that_the_session_holds_up_does_not_hold_up_the_session() {
    let (_gateway, session) = one_session();
    // Opening a leased file waits for the lease's holder, for 45 seconds.
    let lease = "import fcntl, os, signal, time\nsignal.signal(signal.SIGIO, lambda *_: os.write(1, b'wanted\\n'))\n\
                 file = open('/tmp/true')\nfcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)\n\
                 print('held', flush=True)\ntime.sleep(1000)";
    session.sh("cp /bin/true /tmp");
    let mut holder = session.stream(json!({"argv": ["/usr/bin/python3", "-c", lease]}));
    holder.until_output("held");
    let held_up = session.stream(json!({"argv": ["/tmp/true"]}));
    holder.until_output("wanted");
    assert_eq!(session.run_with(json!({"argv": ["echo", "served"]})).success(), "served\n");
    drop(holder);
    held_up.finish().success();
}

#[test]
fn a_user_has_its_ids_its_home_and_no_more_rights() {
    let gateway = Gateway::builder().env("USER", "daemon").env("LOGNAME", "daemon").start();
    let session = gateway.session();
    let home = session.sh("chmod 700 .; mkdir -m 755 open; echo $HOME");
    let cases = [
        (json!({"user": "nobody"}), "65534:65534 nobody nobody /nonexistent\n".into()),
        (json!({"user": "65534:1", "envs": {"HOME": "/given"}}), "65534:1 nobody nobody /given\n".into()),
        (json!({"user": "54321", "cwd": "open"}), "54321:0 54321 54321 /\n".into()),
        (json!({"user": "root"}), format!("0:0 root root {home}")),
    ];
    for (fields, expected) in cases {
        let code = "cat /dev/stdin >/dev/stderr; echo $(id -u):$(id -g) $USER $LOGNAME $HOME >/dev/stdout";
        let run = session.run_with(merged(json!({"code": code, "stdin": "input"}), fields));
        assert_eq!((run.stdout, &*run.stderr), (expected, "input"));
    }
    let run = session.run_with(
        json!({"code": "grep ^Cap /proc/self/status | cut -f2 | uniq; touch file", "user": "nobody"}),
    );
    assert_eq!((run.exit_code, &*run.stdout), (1, "0000000000000000\n"), "{run:?}");
}

#[test]
fn a_user_that_is_unknown_or_forbidden_is_refused_before_any_stream() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let session = gateway.session_over(&workspace, owned_by(STRANGER, &workspace));
    let run_id = isoexec_integration::new_id();
    for background in [false, true] {
        let send = |user: &str| {
            session
                .post("/run", json!({"code": "id", "user": user, "background": background, "run_id": run_id}))
        };
        for unknown in ["no-such-user", "root:no-such-group", "4294967295"] {
            send(unknown).expect_error_naming(400, "INVALID_REQUEST_BODY", "user");
        }
        for forbidden in ["root", "nobody", &format!("{STRANGER}:0")] {
            send(forbidden).expect(403);
        }
    }
    assert_eq!(session.get("/runs").expect(200).json(), json!({"runs": []}));
    let own = json!({"argv": ["id", "-u"], "user": STRANGER.to_string(), "run_id": run_id});
    assert_eq!(session.run_with(own).success(), format!("{STRANGER}\n"));
}
