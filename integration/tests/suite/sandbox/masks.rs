//! A mask holds, whatever the container does to its path afterwards.

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, Session, eventually, json};

use crate::fixtures::{assert_fails, with_media};
use crate::trees::Calls;

const LAYOUT: &str = "mkdir -p top/conf/dir top/other; cd top
    echo classified | tee conf/file conf/dir/key other/target; ln -s ../other/target conf/link; echo plain > conf/public";
const HIDDEN: [&str; 5] = ["conf/file", "conf/dir", "conf/link", "conf/later", "conf/not/yet/there"];
const REPLACEMENTS: [&str; 5] = [
    "sed -i s/$/!/ conf/file other/target",
    "rm -r conf/dir; mkdir conf/dir; echo classified > conf/dir/key",
    "mkdir -p conf/not/yet/there; echo classified | tee conf/later conf/not/yet/there/key",
    "sed -i s/$/!/ conf/link",
    "mv conf ../old; cp -a ../old conf; rm -r ../old",
];
/// Prints whatever it can read of the hidden files.
const LOOK: &str =
    "(cd /media/top; cat conf/{file,dir/key,link,later,not/yet/there/key} other/target 2>/dev/null; true)";

/// Shell text that does what Kubernetes does to update the volume at `/media/volume`.
fn update_volume(generation: u32) -> String {
    format!(
        "cd /media/volume; old=$(readlink ..data || true); mkdir ..{generation}
         echo 'access_token = \"classified\"' > ..{generation}/settings; echo plain > ..{generation}/public
         ln -s ..{generation} ..data_tmp; mv -T ..data_tmp ..data; ln -sf ..data/settings ..data/public .
         [ -z \"$old\" ] || rm -r \"$old\""
    )
}

fn hiding(gateway: &Gateway, workspace: &str, mode: &str) -> Session {
    let hide = HIDDEN.map(|path| format!("/media/top/{path}"));
    gateway.session_over(workspace.as_ref(), json!({"hide": hide, "workspace": {"mode": mode}}))
}

/// Runs `look` in a process that was there before `meanwhile`, so that no request comes between the two.
fn seen_by_a_running_process(session: &Session, look: &str, meanwhile: impl FnOnce()) -> String {
    let waiting = format!("echo started; until [ -e /media/work/go ]; do sleep 0.01; done; {look}");
    let mut stream = session.stream(json!({"code": waiting}));
    stream.until_output("started");
    meanwhile();
    stream.finish().stdout.replace("started\n", "")
}

#[test]
fn no_run_or_file_call_sees_a_hidden_path_that_was_replaced_or_made_later() {
    for (workspace, mode) in
        [("/media/work", "overlay"), ("/media/top", "overlay"), ("/media/top", "ro"), ("/media/top", "rw")]
    {
        let gateway = with_media(&format!("mkdir work; {LAYOUT}")).start();
        let session = hiding(&gateway, workspace, mode);
        for replacement in REPLACEMENTS {
            gateway.namespace().sh("/", &format!("cd /media/top; {replacement}"));
            for path in ["conf/file", "conf/dir/key", "conf/link", "conf/later"] {
                let sent = session.download(format!("/media/top/{path}")).text();
                assert!(!sent.contains("classified"), "{mode} {workspace}: {path} after {replacement}");
            }
            assert_eq!(session.sh(LOOK), "", "{mode} {workspace}: {replacement}");
        }
        // It is no longer what the link leads to.
        gateway.namespace().sh("/", "rm /media/top/other/target");
        assert_eq!(hiding(&gateway, workspace, mode).sh(LOOK), "");
    }
}

#[test]
fn where_the_session_cannot_write_the_container_s_change_never_shows_at_all() {
    for workspace in ["/media/elsewhere", "/media/top"] {
        let gateway = with_media(&format!("mkdir work elsewhere; {LAYOUT}")).start();
        let session = hiding(&gateway, workspace, "ro");
        let supervisor = session.supervisor_pid();
        // With its supervisor stopped, nothing can mend a mask.
        let seen = seen_by_a_running_process(
            &session,
            &format!("{LOOK}; cat /media/top/conf/public; sleep 1000 &"),
            || {
                process::signal(supervisor, Signal::STOP);
                gateway
                    .namespace()
                    .sh("/", &format!("cd /media/top; {}; touch /media/work/go", REPLACEMENTS.join("; ")));
                eventually("it has looked", || {
                    process::descendants(supervisor)
                        .into_iter()
                        .any(|pid| process::command_line(pid) == "sleep 1000")
                });
                process::signal(supervisor, Signal::CONT);
            },
        );
        assert_eq!(seen, "plain\n", "{workspace}");
    }
}

#[test]
fn in_a_writable_directory_create_warns_and_the_mask_returns_unasked() {
    let gateway = with_media(LAYOUT).start();
    let fields = json!({"hide": ["/media/top/conf/file"], "workspace": {"mode": "rw"}});
    let session = gateway.session_over("/media/top".as_ref(), fields);
    assert!(session.created["warnings"].to_string().contains("writable in place"), "{}", session.created);
    let waiting = "echo started; until [ -e replaced ]; do sleep 0.01; done; while [ -s conf/file ]; do sleep 0.01; done";
    let mut stream = session.stream(json!({"code": waiting}));
    stream.until_output("started");
    gateway.namespace().sh("/", "cd /media/top; sed -i s/$/!/ conf/file; touch replaced");
    assert_eq!(stream.finish().exit_code, 0);
}

#[test]
fn masks_are_no_changes_and_hold_in_checkpoints_and_forks() {
    let gateway = with_media(LAYOUT).start();
    let session = hiding(&gateway, "/media/top", "overlay");
    session.sh("touch made");
    let checkpoint = session.checkpoint();
    assert_eq!(session.changes(), ["added made"]);
    session.rollback(Some(&checkpoint));
    gateway.namespace().sh("/", &format!("cd /media/top; {}", REPLACEMENTS[..3].join("; ")));
    assert_eq!(session.fork().sh(LOOK), "");
    session.commit(json!({}));
    assert_eq!(
        gateway.namespace().sh("/", "cd /media/top; ls made; cat conf/later conf/file"),
        "made\nclassified\nclassified!\n"
    );
}

#[test]
fn a_path_that_is_not_there_is_hidden_at_the_top_of_the_tree_too() {
    let gateway = with_media("").start();
    let session = gateway.session_with(json!({"hide": ["/isoexec-test-absent/key"]}));
    session.sh("touch made /tmp/made; cd /tmp");
    let checkpoint = session.checkpoint();
    session.sh("rm made");
    session.rollback(Some(&checkpoint));
    assert_eq!(session.sh("ls made; [ -w / ] || echo read-only"), "made\nread-only\n");
}

#[test]
fn an_update_of_a_kubernetes_volume_shows_neither_the_settings_nor_a_hidden_key() {
    let look = "cd /media/volume; cat settings ..*/settings public 2>/dev/null; grep -rs classified .; true";
    for is_settings in [true, false] {
        let script = format!("mkdir work volume; mount -t tmpfs tmpfs volume; {}", update_volume(1));
        let config = if is_settings { "/media/volume/settings" } else { "" };
        let gateway = with_media(&script).env("EXECD_ISOLATION_CONFIG", config).start();
        let hide = if is_settings { json!([]) } else { json!(["/media/volume/settings"]) };
        let session = gateway.session_with(json!({"hide": hide}));
        let seen = seen_by_a_running_process(&session, look, || {
            gateway.namespace().sh("/", &format!("{}; touch /media/work/go", update_volume(2)));
        });
        assert_eq!(seen, "plain\n");
        let workspace = gateway.workspace();
        // The later of these come from spares that were made before an update.
        for generation in 3..9 {
            gateway.namespace().sh("/", &update_volume(generation));
            assert_eq!(gateway.session_over(&workspace, json!({"hide": hide})).sh(look), "plain\n");
        }
        assert_eq!(session.fork().sh(look), "plain\n");
    }
}

#[test]
fn a_parent_that_was_made_again_cannot_be_renamed_and_one_that_is_gone_does_no_harm() {
    let gateway = with_media(LAYOUT).start();
    let session = hiding(&gateway, "/media/top", "rw");
    gateway.namespace().sh("/media/top", "rm -r conf; mkdir conf; echo classified > conf/file");
    assert_fails(&session, "cat conf/file; mv conf moved", "busy");
    gateway.namespace().sh("/media/top", "rm -r conf; sed -i s/$/!/ other/target");
    assert_eq!(session.sh("cat other/target; echo alive"), "alive\n");
}
