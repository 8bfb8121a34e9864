//! What a snapshot holds, and what a create may say over it.

use isoexec_integration::{Gateway, Image, Session, json, text};

use super::{elsewhere, gateway_with_base, on_base, resume, resume_over_container, save};
use crate::fixtures::{assert_fails, assert_has, cli_output, without_spares};
use crate::trees::{Calls, Gate, Place, workspace_with};

const PREPARE: &str = r#"
    mkdir -p /tmp/venv ~/.cache; echo a > /tmp/venv/file; echo b > ~/.cache/file; echo c > /dev/shm/file
    export PATH=/tmp/venv:$PATH ODD=$'it\'s\n\xff'; local_only=1; declare -a list=(x 'y z'); readonly fixed=2
    greet() { echo "hello $1"; }; alias short='echo long'; shopt -s globstar expand_aliases
    umask 027; ulimit -Sn 321; pushd /tmp/venv > /dev/null; unset HOSTNAME
"#;
const DESCRIBE: &str = r#"
    cat /tmp/venv/file ~/.cache/file /dev/shm/file; declare -p PATH ODD local_only list fixed
    greet you; alias; shopt globstar; umask; ulimit -Sn; dirs; pwd; echo "${HOSTNAME-unset}"; id
"#;

#[track_caller]
fn assert_resumed_whole(mut gateway: Gateway, session: &Session, resume_moved: fn(&Gateway) -> Session) {
    session.sh(PREPARE);
    let expected = session.sh(DESCRIBE);
    save(session, "saved");
    session.sh("rm -r /tmp/venv/file /dev/shm/file; unset -f greet");
    session.end();
    gateway.restart();

    let resumed = resume(&gateway, "saved");
    resumed.assert_unchanged();
    assert_eq!(resumed.fork().sh(DESCRIBE), expected, "a fork that comes before any run");
    assert_eq!(resumed.sh(DESCRIBE), expected);
    resumed.sh("cd /; list=(); echo later > /dev/shm/file");
    resumed.rollback(None);
    assert_eq!(resumed.sh(DESCRIBE), expected, "as created");
    let fresh = resumed.run_with(json!({"code": "echo ${ODD-none}; type greet || true", "fresh": true}));
    assert_eq!(fresh.success(), "none\n");

    save(&resumed, "saved");
    let other = elsewhere(&gateway, "saved");
    assert_eq!(resume_moved(&other).sh(DESCRIBE), expected, "the second generation, on another gateway");
}

#[test]
fn an_image_session_is_resumed_with_its_files_and_its_shell() {
    let gateway = gateway_with_base();
    let session = on_base(&gateway, json!({"user": "app"}));
    assert_resumed_whole(gateway, &session, |other| resume(other, "saved"));
}

#[test]
fn so_is_a_plain_session_and_one_on_the_container_s_root() {
    for fields in [json!({}), json!({"uid": 54_321}), json!({"overlays": [{"path": "/"}]})] {
        let gateway = without_spares().start();
        let session = gateway.session_with(fields);
        assert_resumed_whole(gateway, &session, |other| resume_over_container(other, "saved"));
    }
}

#[test]
fn so_is_one_with_a_posix_shell_or_with_none() {
    let gateway = without_spares().start();
    gateway.import("posix", Image::busybox().archive());
    let session = resume(&gateway, "posix");
    session.sh(r#"export A="it's"; b=2; cd /tmp; umask 077; unset HOME"#);
    save(&session, "saved");
    let seen =
        resume(&gateway, "saved").sh(r#"env | grep -e ^A= -e ^b=; echo $b "${HOME-unset}"; pwd; umask"#);
    assert_eq!(seen, "A=it's\n2 unset\n/tmp\n0077\n");

    gateway.import("bare", Image::busybox().layer("mkdir bin; touch bin/.wh.sh").archive());
    let bare = resume(&gateway, "bare");
    bare.upload("/note", "kept").expect(200);
    save(&bare, "saved");
    assert_eq!(resume(&gateway, "saved").run_with(json!({"argv": ["cat", "/note"]})).success(), "kept");
}

#[test]
fn a_create_wins_over_what_was_saved() {
    let gateway = gateway_with_base();
    let session = on_base(&gateway, json!({"envs": {"GIVEN": "1", "CHANGED": "1"}, "cwd": "/made/here"}));
    session.sh("CHANGED=2; export OWN=2; cd /opt");
    save(&session, "saved");
    let describe = "echo $GIVEN $CHANGED $OWN $HOME $PWD; id -un; ls /made";

    let plain = resume(&gateway, "saved");
    assert_eq!(plain.sh(describe), "1 2 2 /root /opt\nroot\nhere\n");
    let fresh = plain.run_with(json!({"code": describe, "fresh": true}));
    assert_eq!(fresh.success(), "1 1 /root /made/here\nroot\nhere\n");
    let fields =
        json!({"image": "saved", "envs": {"CHANGED": "1", "OWN": "3"}, "cwd": "/tmp", "user": "app"});
    assert_eq!(gateway.create(fields).sh(describe), "1 1 3 /home/app /tmp\napp\nhere\n");
}

#[test]
fn a_checkpoint_is_saved_as_it_was_and_a_live_process_goes_on() {
    let gateway = gateway_with_base();
    let workspace = workspace_with(&gateway, "put file old");
    let session = on_base(&gateway, json!({"workspace": {"path": workspace}}));
    session.sh("echo first | tee file > /file; state=first");
    let first = session.checkpoint();
    let mut writer = Gate::process(&session, "exec 7>>/file 8>>file");
    writer.tell("echo second >&7; echo second >&8");
    session.sh("state=second");
    save(&session, "now");
    session.post("/snapshot", json!({"name": "then", "checkpoint_id": first})).expect(201);
    writer.tell("echo third >&7; echo third >&8");

    let describe = "echo $state $(cat file /file)";
    assert_eq!(resume(&gateway, "then").sh(describe), "first first first\n");
    assert_eq!(resume(&gateway, "now").sh(describe), "second first second first second\n");
    assert_eq!(session.checkpoints(), [first]);
}

#[test]
fn a_workspace_is_saved_whole_with_the_owners_that_the_session_saw() {
    let gateway = gateway_with_base();
    let script =
        "put a/b; put gone; ln a/b link; ln -s nowhere dangling; truncate -s 1G sparse; chown -R 77:77 .";
    let workspace = workspace_with(&gateway, script);
    let fields = json!({"workspace": {"path": workspace, "own": true}, "user": "app"});
    let session = on_base(&gateway, fields);
    session.sh("rm gone; mv a moved; mkfifo pipe");
    let describe =
        "find . | sort | xargs stat -c '%n %F %a %u %s %b %h %Y' | grep -v directory; stat -c %u . moved";
    let expected = session.sh(describe);
    save(&session, "saved");
    workspace.edit("rm -r ./*; put other");
    assert_eq!(resume(&gateway, "saved").sh(describe), expected);
}

#[test]
fn a_saved_file_has_one_name_still() {
    let gateway = gateway_with_base();
    let session = on_base(&gateway, json!({}));
    session.sh("echo text > /file");
    save(&session, "saved");
    for each in [&session, &resume(&gateway, "saved")] {
        assert_eq!(each.sh("stat -c %h /file"), "1\n");
    }
}

#[test]
fn so_it_has_whatever_is_merged_before_or_after() {
    let gateway = gateway_with_base();
    let session = on_base(&gateway, json!({}));
    let step = |name: &str| {
        session.sh(&format!("echo > /opt/{name}"));
        session.checkpoint()
    };
    step("bottom");
    step("early");
    save(&session, "early");
    let checkpoints: Vec<_> = (0..30).map(|number| step(&number.to_string())).collect();
    save(&session, "late");
    session.post("/snapshot", json!({"name": "between", "checkpoint_id": checkpoints[5]})).expect(201);
    for name in ["early", "between", "late"] {
        assert_eq!(
            resume(&gateway, name).sh("find /opt -type f | xargs stat -c %h | sort -u"),
            "1\n",
            "{name}"
        );
    }
}

#[test]
fn only_the_limits_that_a_run_has_set_travel() {
    let tight = without_spares().prefix(["prlimit", "--nofile=1500", "--cpu=9000"]).start();
    let session = tight.session();
    session.sh("ulimit -Ss 4321");
    save(&session, "saved");
    let other = elsewhere(&tight, "saved");
    let limits = "{ ulimit -Sa; ulimit -Ha; } | grep -v locks";
    let expected = other.session().sh(&format!("ulimit -Ss 4321; {limits}"));
    assert_ne!(session.sh("ulimit -Hn"), other.session().sh("ulimit -Hn"));
    assert_eq!(resume_over_container(&other, "saved").sh(limits), expected);
}

#[test]
fn odd_attributes_and_links_are_saved_as_they_are() {
    let gateway = without_spares().start();
    let session = gateway.session();
    session.edit(
        r#"touch file; ln -s file soft; ln -P soft soft2; mkfifo pipe; ln pipe pipe2
        py '[os.setxattr("file", name, b"v") for name in ["user.a=b", "user.%3D", "user.%25=%"]]'"#,
    );
    save(&session, "saved");
    let describe = r#"stat -c %h soft pipe; py 'print(sorted(os.listxattr("file")))'"#;
    assert_eq!(resume(&gateway, "saved").edit(describe), "2\n2\n['user.%25=%', 'user.%3D', 'user.a=b']\n");
}

#[test]
fn an_image_grants_nothing_that_its_session_was_given() {
    let gateway = gateway_with_base();
    let data = workspace_with(&gateway, "put file");
    let binds = json!([{"source": data, "dest": "/data", "readonly": true}]);
    let session = on_base(&gateway, json!({"binds": binds, "share_net": false, "idle_timeout_seconds": 999}));
    session.sh("cat /data/file");
    save(&session, "saved");
    let resumed = resume(&gateway, "saved");
    assert_fails(&resumed, "cat /data/file", "No such file");
    assert_has(
        &resumed.state(),
        json!({"image": "saved:latest", "network": {"mode": "private"}, "idle_timeout_seconds": 0}),
    );
}

#[test]
fn files_that_were_written_under_userns_stay_the_user_s() {
    let gateway = without_spares().start();
    let session = gateway.session_with(json!({"uid": 1234, "uid_mode": "userns"}));
    session.sh("echo one > file");
    save(&session, "saved");
    assert_eq!(resume(&gateway, "saved").sh("echo two >> file; id -u; stat -c %u file"), "1234\n1234\n");
}

#[test]
fn the_command_line_saves_a_session_and_runs_the_result() {
    let gateway = gateway_with_base();
    let session = on_base(&gateway, json!({}));
    session.sh("echo first > /file");
    let checkpoint = session.checkpoint();
    session.sh("echo second > /file");
    let printed =
        cli_output(&gateway, &["snapshot", &session.id[..8], "saved", "--checkpoint", &checkpoint[..8]]);
    let listed = gateway.get("/images?name=saved").json();
    assert_eq!(printed, format!("saved:latest {}\n", text(&listed["images"][0]["digest"])));
    assert_eq!(cli_output(&gateway, &["run", "--image", "saved", "--", "cat", "/file"]), "first\n");
}
