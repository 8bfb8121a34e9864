//! The container's own root, copy-on-write: it shows no more than it does read-only.

use isoexec_integration::{Gateway, json, merged};

use super::container_root;
use crate::fixtures::{STRANGER, assert_fails, assert_read_only, with_media};
use crate::trees::Calls;

/// Becomes the command `$@` in a root of BusyBox that, like a plain host's, holds the gateway's state and the home.
const ENTER_ROOT: &str = r#"
    mkdir "$0/root"; mount --bind "$0/root" "$0/root"; cd "$0/root"
    mkdir -p bin etc proc dev tmp var/tmp run/secrets old root/.ssh srv/tests state ".$0"
    cp "$(command -v busybox)" bin/
    for applet in $(busybox --list); do [ -e bin/$applet ] || ln -s busybox bin/$applet; done
    echo root:x:0:0::/root:/bin/sh > etc/passwd
    for file in tmp/file var/tmp/file run/secrets/token root/.ssh/key srv/tests/answers; do echo hunter2 > $file; done
    cp "$1" isoexec; shift
    mount --rbind /proc proc; mount --rbind /dev dev
    mkdir -p "$0/run" ".$0/run"; mount --bind "$0/run" ".$0/run"
    pivot_root . old; cd /; PATH=/bin HOME=/root; umount -l /old
    exec /isoexec "$@"
"#;

#[test]
fn nothing_hidden_shows_wherever_its_parents_are_moved() {
    let builder = Gateway::builder().args(["--isolation-upper-root", "/state/upper"]);
    let root = builder.root().to_owned();
    let gateway = builder.prefix(["unshare", "--mount", "sh", "-ec", ENTER_ROOT]).prefix([root]).start();
    let neighbour = gateway.create(container_root());
    neighbour.sh("echo hunter2 > /file");
    let session = gateway.create(merged(container_root(), json!({"hide": ["/srv/tests"]})));
    let search = "grep -rl hunter2 $(ls -d /* | grep -v '^/\\(proc\\|dev\\|bin\\|isoexec\\)$'); :";
    assert_eq!(session.sh(search), "");
    session.sh("for place in tmp var run root srv state; do mv /$place /moved-$place 2>/dev/null; done; :");
    for _ in 0..2 {
        assert_eq!(session.sh(search), "");
        session.checkpoint();
        session.sh("date >> /written");
    }
    assert_eq!(session.fork().sh(search), "");
    let diff = crate::trees::layer::members(&session.diff());
    assert!(diff.iter().any(|member| member.path.starts_with("moved-root")));
    assert!(
        diff.iter().all(|member| ["file", "token", "key", "answers"]
            .iter()
            .all(|name| !member.path.ends_with(name)))
    );
}

#[test]
fn the_operators_list_of_workspaces_governs_it() {
    let builder = Gateway::builder();
    let root = builder.root().to_owned();
    let gateway = builder.arg("--isolation-allowed-workspace").arg(root).start();
    gateway.post("/session", container_root()).expect_error_naming(
        400,
        "INVALID_REQUEST_BODY",
        "allowed-workspace",
    );
}

#[test]
fn it_takes_only_an_overlay() {
    let gateway = Gateway::start();
    for more in [json!({"mode": "rw"}), json!({"mode": "ro"}), json!({"own": true})] {
        let body = merged(container_root(), json!({"workspace": more}));
        gateway.post("/session", body).expect_error_naming(400, "INVALID_REQUEST_BODY", "root directory");
    }
}

#[test]
fn other_mounts_show_read_only_and_a_workspace_keeps_its_own_changes() {
    let gateway = with_media("echo data > file").start();
    let workspace = gateway.workspace();
    let session = gateway.session_over(&workspace, json!({"overlays": [{"path": "/"}]}));
    assert_eq!(session.sh("cat /media/file; pwd"), format!("data\n{}\n", workspace.display()));
    assert_read_only(&session, "/media/file");
    session.sh("echo x > mine; mkdir /isoexec-app");
    session.checkpoint();
    assert_eq!(session.changes(), ["added mine"]);
    let of_root = session.get("/changes?workspace=/").expect(200).json();
    assert_eq!(
        of_root["changes"].as_array().unwrap().iter().map(|one| &one["path"]).collect::<Vec<_>>(),
        ["isoexec-app"]
    );
    session.commit(json!({}));
    assert!(workspace.join("mine").exists());
    assert_eq!(session.sh("ls -d /isoexec-app mine"), "/isoexec-app\nmine\n");
}

#[test]
fn a_stranger_has_a_name_and_a_home_and_gains_nothing() {
    let gateway = Gateway::start();
    let session = gateway.create(merged(container_root(), json!({"uid": STRANGER, "gid": STRANGER})));
    assert_eq!(session.created["warnings"], json!([]));
    let facts = "touch ~/file /tmp/file; id -un; grep NoNewPrivs /proc/self/status; grep -c ' / .*nosuid' /proc/mounts";
    assert_eq!(session.sh(facts), "sandbox\nNoNewPrivs:\t1\n1\n");
    assert_fails(&session, "touch /file", "Permission denied");
    assert_eq!(session.changes(), ["added run/home/file", "added tmp/file"]);
}
