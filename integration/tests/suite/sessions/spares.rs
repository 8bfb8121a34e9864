//! Supervisors that wait for a session.

use std::io::Read;
use std::net::Shutdown;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, Image, eventually, eventually_some, json, merged};

use crate::fixtures::{
    STRANGER, await_exit, await_nothing_left, listed, owned_by, with_media, without_spares,
};

fn named(supervisor: u32, name: &str) -> Option<u32> {
    let has_name = |pid: &u32| process::status_field(*pid, "Name").is_some_and(|found| found == name);
    process::descendants(supervisor).into_iter().find(has_name)
}

/// Waits for `count` supervisors whose namespace is up, other than `taken`.
fn await_spares(gateway: &Gateway, count: usize, taken: &[u32]) -> Vec<u32> {
    eventually_some("the spares are ready", || {
        let is_up = |pid: &u32| !taken.contains(pid) && named(*pid, "bash").is_some();
        let spares: Vec<_> = gateway.supervisors().into_iter().filter(is_up).collect();
        (spares.len() >= count).then_some(spares)
    })
}

/// Waits for a spare that listens, and so is ready, in a gateway without sessions.
pub fn await_ready_spare(gateway: &Gateway) -> u32 {
    let listens = |id| gateway.runtime_dir().join(format!("sessions/{id}.sock")).exists();
    let is_ready = |pid: &u32| process::supervised_session(*pid).is_some_and(listens);
    eventually_some("a spare is ready", || gateway.supervisors().into_iter().find(is_ready))
}

/// Waits until at least `count` spares are ready that have a process with `argument`.
pub fn await_spares_with(gateway: &Gateway, count: usize, argument: &str) {
    eventually("the spares are ready", || {
        let sessions = listed(gateway);
        let is_spare = |id: String| {
            !sessions.contains(&id) && gateway.runtime_dir().join(format!("sessions/{id}.sock")).exists()
        };
        let is_wanted = |&pid: &u32| {
            process::supervised_session(pid).is_some_and(is_spare)
                && process::descendants(pid)
                    .into_iter()
                    .any(|inner| process::command_line(inner).contains(argument))
        };
        gateway.supervisors().iter().filter(|pid| is_wanted(pid)).count() >= count
    });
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
fn a_settings_file_that_was_replaced_under_a_spare_stays_masked() {
    let builder = with_media("echo '# classified' > settings.toml");
    let gateway = builder.args(["--spares", "1", "--isolation-config", "/media/settings.toml"]).start();
    await_ready_spare(&gateway);
    gateway.namespace().sh("/media", "sed -i s/c/C/ settings.toml");
    assert_eq!(gateway.session().sh("cat /media/settings.toml"), "");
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
fn a_spare_prepared_for_another_uid_and_environment_leaves_no_trace() {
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
fn a_session_on_an_image_is_the_same_whatever_its_spare_was_prepared_for() {
    const LOOK: &str =
        "echo $$ $- $PWD $saved; id; env | sort; ls -A / /dev /dev/shm; cat /etc/hosts; ip -o address
        cut -d' ' -f5,6 /proc/self/mountinfo | grep -v /isoexec- | sort; touch /tmp/written";
    let views = |spares: usize| {
        let gateway = Gateway::builder().args(["--spares", &spares.to_string()]).start();
        let image = Image::busybox().with_bash();
        gateway.import("task", image.archive());
        let saved = gateway.create(json!({"image": "task"}));
        saved.sh("cd /etc; saved=yes; touch /dev/shm/kept");
        saved.post("/snapshot", json!({"name": "saved"})).expect(201);
        saved.end();
        // Those that recur get whole sessions, and those that differ each time only a namespace with its network.
        let recurring = ["task", "saved"].into_iter().flat_map(|name| vec![json!({"image": name}); 4]);
        let modes = ["private", "private", "private", "shared", "none", "private"].into_iter().enumerate();
        let differing =
            modes.map(|(uid, mode)| json!({"image": "task", "uid": uid, "network": {"mode": mode}}));
        let view = |(index, body)| {
            // By the fourth of a kind, the spare has been prepared for it.
            await_spares_with(
                &gateway,
                spares,
                if [3, 7].contains(&index) { "/dev/shell/commands" } else { "init" },
            );
            let session = gateway.create(body);
            let view = (session.run(LOOK).success(), session.changes(), session.created["warnings"].clone());
            session.end();
            view
        };
        recurring.chain(differing).enumerate().map(view).collect::<Vec<_>>()
    };
    let cold = views(0);
    assert!(cold[4].0.lines().next().unwrap().ends_with(" /etc yes"), "{}", cold[4].0);
    assert_eq!(cold, views(1));
}

#[test]
fn a_zygote_that_is_lost_or_hangs_costs_no_session_and_no_create() {
    let gateway = without_spares().start();
    let first = gateway.session();
    for signal in [Signal::KILL, Signal::STOP] {
        let zygote = process::zygote_of(gateway.pid()).unwrap();
        process::signal(zygote, signal);
        for session in [&gateway.session(), &first] {
            let supervisor = session.supervisor_pid();
            assert_eq!(process::command_line(supervisor), format!("isoexec supervise {}", session.id));
            assert_eq!(process::parent(supervisor), Some(gateway.pid()));
            assert_eq!(session.sh("echo served"), "served\n");
        }
        eventually("the zygote is reaped", || process::parent(zygote).is_none());
    }
}

#[test]
fn the_zygote_ends_with_its_gateway() {
    let mut gateway = without_spares().start();
    let _session = gateway.session();
    let zygote = process::zygote_of(gateway.pid()).unwrap();
    gateway.kill();
    await_exit(&[zygote]);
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
fn a_spare_that_dies_as_it_is_taken_does_not_fail_the_create() {
    let gateway = Gateway::builder().args(["--spares", "1"]).start();
    let spare = await_ready_spare(&gateway);
    process::signal(spare, Signal::STOP);
    std::thread::scope(|scope| {
        let create = scope.spawn(|| gateway.session());
        await_spares(&gateway, 1, &[spare]);
        process::signal(spare, Signal::KILL);
        assert_eq!(create.join().unwrap().sh("echo served"), "served\n");
    });
}

#[test]
fn a_spare_that_was_given_up_on_leaves_no_session() {
    let gateway = Gateway::builder().args(["--spares", "1"]).start();
    let spare = await_ready_spare(&gateway);
    process::signal(spare, Signal::STOP);
    let session = gateway.session();
    process::signal(spare, Signal::CONT);
    await_exit(&[spare]);
    assert_eq!(listed(&gateway), [session.id]);
}

#[test]
fn a_create_whose_client_hangs_up_leaves_no_session() {
    let gateway = Gateway::builder().args(["--spares", "1"]).start();
    let spare = await_ready_spare(&gateway);
    process::signal(spare, Signal::STOP);
    let body = json!({"workspace": {"path": gateway.workspace()}}).to_string();
    let mut create = gateway.raw("POST", "/session", &[], body.len());
    create.send(body);
    // A replacement shows that the create has taken the stopped spare.
    await_spares(&gateway, 1, &[spare]);

    create.socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(create.socket.read(&mut [0]).unwrap(), 0, "the gateway closes its end without a reply");
    process::signal(spare, Signal::CONT);

    await_exit(&[spare]);
    eventually("no session is listed", || listed(&gateway).is_empty());
}

#[test]
fn a_spare_that_lost_its_init_or_its_shell_does_not_fail_a_create() {
    for name in ["isoexec-init", "bash"] {
        let gateway = Gateway::builder().args(["--spares", "1"]).start();
        let workspace = gateway.workspace();
        // The last spares have the workspace ready, so that a create has nothing to ask of either.
        for _ in 0..5 {
            await_ready_spare(&gateway);
            let victims: Vec<_> =
                gateway.supervisors().into_iter().filter_map(|spare| named(spare, name)).collect();
            for &victim in &victims {
                process::signal(victim, Signal::KILL);
            }
            await_exit(&victims);
            let session = gateway.session_over(&workspace, json!({}));
            assert_eq!(session.sh("pwd"), format!("{}\n", workspace.display()));
            session.end();
        }
    }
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
