//! Supervisors that wait for a session.

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, eventually, eventually_some, json, merged};

use crate::fixtures::{STRANGER, await_exit, await_nothing_left, owned_by, without_spares};

/// Waits for `count` supervisors whose namespace is up, other than `taken`.
fn await_spares(gateway: &Gateway, count: usize, taken: &[u32]) -> Vec<u32> {
    eventually_some("the spares are ready", || {
        let has_shell = |pid: &u32| {
            process::descendants(*pid)
                .into_iter()
                .any(|child| process::status_field(child, "Name").is_some_and(|name| name == "bash"))
        };
        let spares: Vec<_> =
            gateway.supervisors().into_iter().filter(|pid| !taken.contains(pid)).filter(has_shell).collect();
        (spares.len() >= count).then_some(spares)
    })
}

#[test]
fn create_takes_a_spare_which_is_replaced_and_never_reused() {
    let gateway = Gateway::builder().args(["--spares", "2"]).start();
    let spares = await_spares(&gateway, 2, &[]);
    assert_eq!(gateway.get("/sessions").expect(200).json(), json!({"sessions": []}));

    let session = gateway.session();
    let supervisor = session.supervisor_pid();
    assert!(spares.contains(&supervisor));
    await_spares(&gateway, 2, &[supervisor]);
    session.end();
    await_exit(&[supervisor]);
}

#[test]
fn a_spare_is_no_session_until_it_is_taken() {
    let gateway = Gateway::builder().args(["--spares", "1"]).start();
    let id = process::supervised_session(await_spares(&gateway, 1, &[])[0]).unwrap();
    let spare = gateway.attach(&id);
    spare.get("").expect_error(404, "SESSION_NOT_FOUND");
    spare.post("/run", json!({"code": "true"})).expect_error(404, "SESSION_NOT_FOUND");
}

#[test]
fn another_uid_and_environment_still_get_a_spares_namespace() {
    let gateway = Gateway::builder().args(["--spares", "2"]).env("PLAIN", "inherited").start();
    let spares = await_spares(&gateway, 2, &[]);
    let workspace = gateway.workspace();
    let fields = merged(owned_by(STRANGER, &workspace), json!({"env_passthrough": {"mode": "allow"}}));
    let session = gateway.session_over(&workspace, fields);
    assert!(spares.contains(&session.supervisor_pid()));
    assert_eq!(session.sh("echo $(id -u) $(($$ <= 2)) ${PLAIN-unset}"), format!("{STRANGER} 1 unset\n"));
    assert_eq!(session.sh("cat /proc/[0-9]*/environ 2>/dev/null | grep -ac inherited || :"), "0\n");
}

#[test]
fn a_session_is_the_same_with_and_without_a_spare() {
    let view = |spares: usize| {
        let gateway = Gateway::builder().args(["--spares", &spares.to_string()]).start();
        await_spares(&gateway, spares, &[]);
        let look = "echo $$ $-; umask; id; hostname; env | sort; ls -A /run /dev; cut -d' ' -f5,6 /proc/self/mountinfo | sort";
        let seen = gateway.session().sh(look).replace(gateway.root().to_str().unwrap(), "ROOT");
        // Other tests' scratch directories come and go among the mounts.
        seen.lines().filter(|line| !line.contains("/isoexec-")).collect::<Vec<_>>().join("\n")
    };
    assert_eq!(view(0), view(1));
}

#[test]
fn dead_spares_do_not_fail_a_create() {
    let gateway = Gateway::builder().args(["--spares", "2"]).start();
    for spare in await_spares(&gateway, 2, &[]) {
        process::signal(spare, Signal::KILL);
    }
    assert_eq!(gateway.session().sh("echo served"), "served\n");
}

#[test]
fn with_zero_spares_none_is_ever_started() {
    let gateway = without_spares().start();
    for _ in 0..10 {
        gateway.session().end();
    }
    await_nothing_left(&gateway);
}

#[test]
fn sigterm_ends_the_spares_and_leaves_sessions_running() {
    let mut gateway = Gateway::builder().args(["--spares", "2"]).start();
    let supervisor = gateway.session().supervisor_pid();
    await_spares(&gateway, 2, &[supervisor]);
    assert!(gateway.stop(Signal::TERM).success());
    eventually("only the session is left", || gateway.supervisors() == [supervisor]);
}
