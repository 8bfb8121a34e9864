//! A fork has its parent's account, home and environment, whatever surrounds the process that makes it.

use isoexec_integration::{Gateway, Session, Value, host, json};

use crate::fixtures::{STRANGER, with_media};
use crate::trees::Calls;

/// The account, the home's files, the variables, and the environment that the shell was started with.
const LOOK: &str = r"id; getent passwd $(id -u); echo ~; grep -r '' ~ | sort; ls -A /media/other-home
    env | sort; echo started with; tr '\0' '\n' < /proc/$$/environ | sort";

/// What the gateway has when it makes the parent.
const FIRST_ENVIRONMENT: [(&str, &str); 4] = [
    ("HOME", "/media/home"),
    ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),
    ("CHANGED", "first"),
    ("USER", "first"),
];

/// What the maker of the fork has.
const OTHER_ENVIRONMENT: [(&str, &str); 5] = [
    ("HOME", "/media/other-home"),
    ("PATH", "/media/other-tools:/usr/sbin:/usr/bin:/sbin:/bin"),
    ("CHANGED", "other"),
    ("USER", "other"),
    ("ADDED", "other"),
];

/// Runs a test on a parent that has written to its home, for each kind of account and environment.
fn on_each_parent(test: impl Fn(Gateway, Session)) {
    let allowing = json!({"mode": "allow", "keys": ["CHANGED", "ADDED"]});
    for (uid, passthrough) in [(0, Value::Null), (0, allowing), (STRANGER, Value::Null)] {
        println!("-- uid {uid} with {passthrough}");
        let mut builder = with_media(&format!(
            "mkdir home other-home; echo settings > home/.profile; touch other-home/foreign; chown -R {uid} ."
        ));
        for (name, value) in FIRST_ENVIRONMENT {
            builder = builder.env(name, value);
        }
        let gateway = builder.start();
        let parent = gateway.session_with(json!({"uid": uid, "gid": uid, "env_passthrough": passthrough}));
        parent.sh("echo written > ~/note; export OWN=parent");
        test(gateway, parent);
    }
}

/// What a foreground run, a background run, and a shell that replaces a killed one each see.
fn views(session: &Session) -> [String; 3] {
    let foreground = session.sh(LOOK);
    let background = session.background(json!({"code": LOOK}));
    assert_eq!(session.wait_for(&background)["exit_code"], 0);
    session.run("kill -9 $$");
    [foreground, session.logs(&background), session.sh(LOOK)]
}

/// The views of a fork that the parent's own gateway makes.
fn expected_views(parent: &Session) -> [String; 3] {
    let expected = views(&parent.fork());
    for view in &expected {
        for line in
            ["/media/home/.profile:settings", "/media/home/note:written", "CHANGED=first", "OWN=parent"]
        {
            assert!(view.lines().any(|seen| seen == line), "{line} is not in:\n{view}");
        }
    }
    expected
}

/// Asserts the views of a fork, of a fork of it, and of the fork after a rollback.
#[track_caller]
fn assert_views(fork: &Session, expected: &[String; 3]) {
    let grandchild = fork.fork();
    assert_eq!(&views(fork), expected, "the fork");
    assert_eq!(&views(&grandchild), expected, "the fork's fork");
    fork.rollback(None);
    assert_eq!(&views(fork), expected, "the fork after a rollback");
}

#[test]
fn the_command_line_in_another_environment_makes_the_same_fork_as_the_api() {
    on_each_parent(|gateway, parent| {
        let expected = expected_views(&parent);
        let id = host::output(gateway.command().envs(OTHER_ENVIRONMENT).args(["fork", &parent.id]));
        assert_views(&gateway.attach(id.trim_end()), &expected);
    });
}

#[test]
fn a_gateway_restarted_in_another_environment_makes_the_same_fork() {
    on_each_parent(|mut gateway, parent| {
        let expected = expected_views(&parent);
        for (name, value) in OTHER_ENVIRONMENT {
            gateway.set_env(name, value);
        }
        gateway.restart();
        assert_views(&gateway.attach(&parent.id).fork(), &expected);
        assert_eq!(gateway.session().sh("echo $CHANGED $ADDED"), "other other\n", "a new session");
    });
}
