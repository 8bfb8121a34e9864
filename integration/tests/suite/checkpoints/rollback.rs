//! Taking checkpoints and returning to them.

use isoexec_integration::{Gateway, json, snapshot, text};

use super::{PROJECT, assert_marked, mark};
use crate::trees::{Calls, Gate, Place, on_each_upper, workspace_with};

#[test]
fn rollback_goes_to_any_checkpoint_as_often_as_wanted() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let untouched = snapshot(&workspace);
        let session = gateway.session_over(&workspace, fields);
        let stages =
            [("first", "rm doomed; mv dir moved"), ("second", "mv moved/sub dir"), ("third", "rm -r dir")];
        let taken = stages.map(|(word, edit)| {
            mark(&session, word);
            session.edit(edit);
            let (view, changes) = (session.tree(), session.changes());
            let checkpoint = session.checkpoint();
            assert_marked(&session, word);
            (checkpoint, word, view, changes)
        });
        for (checkpoint, word, view, changes) in [0, 2, 1, 1, 0, 2].map(|stage| &taken[stage]) {
            session.rollback(Some(checkpoint));
            assert_marked(&session, word);
            session.tree().assert_is(view, word);
            assert_eq!(&session.changes(), changes);
            assert_eq!(session.download("/tmp/mark").expect(200).text().trim(), *word);
            session.sh("rm -r *");
            mark(&session, "spoiled");
        }
        assert_eq!(snapshot(&workspace), untouched);
    });
}

#[test]
fn a_checkpoint_holds_the_directory_umask_aliases_and_arrays() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), json!({}));
    session.sh("mkdir new; cd new; umask 027; alias hi='echo hello'; declare -A map=([k]='a b'); unset HOME");
    let describe =
        "pwd; umask; alias; declare -p map; echo ${HOME-unset} ${later-unset}; touch here; ls ../new";
    let checkpoint = session.checkpoint();
    let before = session.sh(describe);
    assert!(before.contains("/new\n0027\n") && before.ends_with("unset unset\nhere\n"), "{before}");
    session.sh("cd ..; rm -r new; umask 0; unalias hi; map[k]=c; HOME=/; readonly later=1");
    session.rollback(Some(&checkpoint));
    assert_eq!(session.sh(describe), before);
}

#[test]
fn rollback_with_no_id_leaves_nothing_of_the_episode() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let session = gateway.session_over(&workspace, fields);
        let describe =
            "pwd; umask; alias; ulimit -n; ls -A /dev/shm /var/tmp /tmp; ipcs; env | grep -v ^_= | sort";
        let fresh = session.sh(describe);
        for with_checkpoint in [false, true, false] {
            mark(&session, "episode");
            session
                .edit("rm doomed; mv dir moved; touch /dev/shm/segment; ipcmk -M 4096; ipcmk -Q; ipcmk -S 1");
            let process = Gate::process(&session, "trap '' TERM HUP; cd /");
            let run = session.background(json!({"code": "sleep 1000"}));
            session.sh("cd moved; umask 077; alias a=b; ulimit -n 100");
            if with_checkpoint {
                session.checkpoint();
            }
            session.request("POST", "/rollback").send().expect(200);
            process.assert_killed();
            assert_eq!(session.wait_for(&run)["exit_code"], 137);
            assert_eq!(session.sh(describe), fresh);
            assert_marked(&session, "");
            session.tree().assert_is(&workspace.tree(), "the session's view");
            assert_eq!(session.changes(), [""; 0]);
        }
        session.rollback(Some(&session.checkpoints()[0]));
        assert_eq!(session.sh("cat ../mark"), "episode\n");
    });
}

#[test]
fn checkpoints_are_listed_and_deleting_one_harms_no_other() {
    on_each_upper(|gateway, fields| {
        let session = gateway.session_with(fields);
        assert_eq!(session.checkpoints(), [""; 0]);
        let taken = ["a", "b", "c"].map(|name| {
            session.edit(&format!("put {name}"));
            session.post("/checkpoints", json!({})).expect(201).json()
        });
        assert!(text(&taken[0]["created_at"]) >= text(&session.created["created_at"]));
        assert_eq!(session.get("/checkpoints").json(), json!({"checkpoints": taken}));
        let [first, second, third] = taken.each_ref().map(|one| text(&one["checkpoint_id"]));
        for checkpoint in [first, third] {
            session.delete(&format!("/checkpoints/{checkpoint}")).expect(200);
        }
        assert_eq!(session.checkpoints(), [second]);
        assert_eq!(session.sh("cat *"), "abc");
        session.rollback(Some(second));
        assert_eq!(session.sh("cat *"), "ab");
    });
}

#[test]
fn every_overlay_is_held_and_read_only_mounts_stay() {
    let gateway = Gateway::builder().allow_writable().start();
    let [outer, other, fixed, data] = [(); 4].map(|()| workspace_with(&gateway, PROJECT));
    let session = gateway.create(json!({
        "overlays": [{"path": outer}, {"path": outer.join("dir")}, {"path": other, "persist": false},
                     {"path": fixed, "mode": "ro"}],
        "binds": [{"source": data, "dest": outer.join("data"), "readonly": true}],
        "hide": [outer.join("doomed")],
    }));
    let files = format!("file dir/one {}/file", other.display());
    session.sh(&format!("echo saved | tee {files}"));
    let checkpoint = session.checkpoint();
    session.sh(&format!("rm {files}"));
    session.rollback(Some(&checkpoint));
    for session in [&session.fork(), &session] {
        let seen = session.edit(&format!("cat {files} doomed data/file {}/file", fixed.display()));
        assert_eq!(seen, "saved\nsaved\nsaved\nfilefile");
        assert_eq!(session.run("touch data/new").exit_code, 1);
    }
}

#[test]
fn another_uid_keeps_its_files_and_its_rights() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "chown 1234:1234 .; chmod 750 .");
    let session = gateway.session_over(&workspace, json!({"uid": 1234, "gid": 1234}));
    mark(&session, "saved");
    session.sh("chmod 700 .");
    let describe = "id -u; stat -c '%a %u' . mark /tmp /var/tmp ~";
    let before = session.sh(describe);
    let checkpoint = session.checkpoint();
    mark(&session, "spoiled");
    session.rollback(Some(&checkpoint));
    for session in [&session.fork(), &session] {
        assert_marked(session, "saved");
        assert_eq!(session.sh(describe), before);
        mark(session, "writable");
    }
}

#[test]
fn a_commit_drops_the_checkpoints() {
    let gateway = Gateway::start();
    let session = gateway.session();
    mark(&session, "committed");
    let checkpoint = session.checkpoint();
    session.commit(json!({}));
    assert_eq!(session.checkpoints(), [""; 0]);
    session.post("/rollback", json!({"checkpoint_id": checkpoint})).expect_error(404, "CHECKPOINT_NOT_FOUND");
    assert_marked(&session, "committed");
    session.sh("touch later");
    session.rollback(None);
    assert_eq!(session.sh("cat *"), "committed\n");
}

#[test]
fn after_a_commit_as_created_is_the_committed_workspace() {
    let gateway = Gateway::start();
    for is_fork in [false, true] {
        let workspace = workspace_with(&gateway, PROJECT);
        let parent = gateway.session_over(&workspace, json!({}));
        parent.edit("put file early; mv dir moved");
        let session = if is_fork { parent.fork() } else { parent };
        session.edit("put file late; put added; chmod 700 .");
        session.commit(json!({}));
        session.rollback(None);
        session.tree().assert_is(&workspace.tree(), "the session's view");
        assert_eq!(session.sh("stat -c %a ."), "700\n");
        session.sh("rm added");
        assert_eq!(session.changes(), ["deleted added"]);
    }
}
