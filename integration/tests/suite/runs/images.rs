//! Images without bash: the gateway runs in a root that holds BusyBox and little else.

use isoexec_integration::{Gateway, json};

use crate::fixtures::{STRANGER, await_exit, await_process, owned_by};

/// Lays out an image, runs `$CUSTOMISE` in it, and becomes the command `$@` there. `$0` is the scratch directory.
const ENTER_IMAGE: &str = r#"
    mkdir "$0/image"; mount -t tmpfs -o mode=755 tmpfs "$0/image"; cd "$0/image"
    mkdir -p bin proc dev tmp var/tmp run old ".$0"
    cp "$(command -v busybox)" bin/
    for applet in $(busybox --list); do [ -e bin/$applet ] || ln -s busybox bin/$applet; done
    eval "$CUSTOMISE"; unset CUSTOMISE
    cp "$1" isoexec; shift
    mount --rbind /proc proc; mount --rbind /dev dev; mount --bind "$0" ".$0"
    pivot_root . old; cd /; PATH=/bin; umount -l /old
    exec /isoexec "$@"
"#;

const BUSYBOX: &str = "";
const DASH: &str = r"rm bin/sh; cp /bin/dash bin/sh; cp --parents $(ldd /bin/dash | grep -o '/[^ ]*') .";

fn gateway_in_image(customise: &str) -> Gateway {
    let builder = Gateway::builder().env("CUSTOMISE", customise);
    let root = builder.root().to_owned();
    builder.prefix(["unshare", "--mount", "sh", "-ec", ENTER_IMAGE]).prefix([root]).start()
}

fn assert_runs_work(customise: &str) {
    let gateway = gateway_in_image(customise);
    let session = gateway.session();
    assert_eq!(session.sh("command -v bash; echo $$ ${BASH_VERSION-no bash}"), "2 no bash\n");
    let awkward = "it's \"a\"\n$(value) \\";
    let set_up = "mkdir sub; cd sub; plain=$GIVEN; export EXPORTED=yes; sleep 1000 &";
    session.run_with(json!({"code": set_up, "envs": {"GIVEN": awkward}})).success();
    let older = await_process(&session, "sleep 1000");

    let cases = [
        (json!({"code": "echo out; printf end; echo error >&2"}), 0, "out\nend"),
        (json!({"code": "echo before; exit 3"}), 3, "before\n"),
        (json!({"code": "set -eu; false; echo after"}), 1, ""),
        (json!({"code": "echo 'open"}), 2, ""),
        (json!({"code": "cat"}), 0, ""),
        (json!({"code": "cat", "stdin": "input"}), 0, "input"),
        (json!({"code": "pwd; echo $GIVEN", "cwd": "/bin", "envs": {"GIVEN": "given"}}), 0, "/bin\ngiven\n"),
        (json!({"code": "exec 3>&1 4>&1 5>&- 6>&- 7>&- 8>&- 9>&-; echo three >&3"}), 0, "three\n"),
        (json!({"code": "set -x; trap 'echo bye' EXIT; exit 4"}), 4, "bye\n"),
        (json!({"code": "exec sh -c 'exit 7'"}), 7, ""),
        (json!({"code": "cd /; echo $0 ${plain-unseen}; exit 5", "fresh": true}), 5, "/bin/sh unseen\n"),
        (json!({"code": "head -n 1", "stdin": "open\n", "stdin_open": true}), 0, "open\n"),
        (json!({"code": "kill -9 $$"}), 137, ""),
        (json!({"code": "setsid sleep 1001 & while :; do sleep 1; done", "timeout_seconds": 1}), 137, ""),
    ];
    for (body, exit_code, stdout) in cases {
        let run = session.run_with(body.clone());
        assert_eq!((run.exit_code, &*run.stdout), (exit_code, stdout), "{body}: {run:?}");
        let next = session.run("printf '%s|' \"$plain\" ${PWD##*/} ${GIVEN-unset}; env | grep EXPORTED");
        assert_eq!(
            (next.stdout, next.stderr),
            (format!("{awkward}|sub|unset|EXPORTED=yes\n"), String::new()),
            "after {body}"
        );
    }
    assert_eq!(session.sh("ps | grep -o 'sleep 100[01]$'"), "sleep 1000\n");

    session.run("later=set; exit 1");
    let background = session.background(json!({"code": "echo $later $EXPORTED ${PWD##*/}"}));
    session.wait_for(&background);
    assert_eq!(session.logs(&background), "set yes sub\n");
    session.end();
    await_exit(&[older]);

    let workspace = gateway.workspace();
    let stranger = gateway.session_over(&workspace, owned_by(STRANGER, &workspace));
    assert_eq!(
        stranger.sh("touch file ~/file /tmp/file /var/tmp/file && whoami >/dev/null && id -u"),
        format!("{STRANGER}\n")
    );
}

#[test]
fn busybox_serves() {
    assert_runs_work(BUSYBOX);
}

#[test]
fn dash_serves() {
    assert_runs_work(DASH);
}

#[test]
fn an_image_with_no_shell_is_unavailable_and_says_so() {
    let capabilities = gateway_in_image("rm bin/sh").capabilities();
    assert!(
        capabilities["available"] == false && capabilities["message"].to_string().contains("bash"),
        "{capabilities}"
    );
}
