//! Commit: its strategies, `paths`, reset, and the processes that live through it.

use isoexec_integration::{Gateway, json, snapshot};

use super::{PROJECT, contents, edited_session, sorted};
use crate::fixtures::{assert_has, persisted};
use crate::trees::{Calls, Gate, Place, copy_of, layer, on_each_upper, overwrite, workspace_with};

#[test]
fn overwrite_wins_and_leaves_alone_what_the_session_did_not_change() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, &format!("{PROJECT}; chmod 2770 .; chown 7:8 ."));
        let session = gateway.session_over(&workspace, fields);
        session.edit(super::EDITS);
        workspace.edit("put edited theirs; put dir/theirs");
        let identities =
            || workspace.edit("stat -c '%i %z' kept dir/one dir/theirs; stat -c '%i %a %u:%g' . dir");
        let before = identities();
        assert_has(&session.commit(overwrite()), json!({"committed": 6, "skipped": []}));
        assert_eq!(workspace.edit("cat edited; echo ' ' *"), "changed  dir edited kept new\n");
        assert_eq!(identities(), before);
    });
}

#[test]
fn a_file_is_replaced_and_not_written_in_place() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, json!({}));
    let reader = std::fs::File::open(workspace.join("edited")).unwrap();
    session.commit(json!({}));
    assert_eq!(std::io::read_to_string(reader).unwrap(), "edited");
}

#[test]
fn skip_existing_only_adds() {
    for reset in [false, true] {
        on_each_upper(|gateway, fields| {
            let (session, workspace) = edited_session(gateway, fields);
            session.edit("rm kept; put kept/inside");
            let (view, expected) = (session.tree(), copy_of(gateway, &workspace));
            expected.edit("put dir/added; put new/file");
            let reply = session.commit(json!({"strategy": "skip-existing", "reset_upper_after": reset}));
            let mut skipped = sorted(&reply["skipped"]);
            skipped.retain(|path| path != "kept/inside");
            assert_eq!(skipped, ["edited", "kept", "old", "removed"]);
            assert_eq!(contents(&workspace), contents(&expected));
            session.tree().assert_is(&view, "the session's view");
            session.commit(json!({}));
            workspace.tree().assert_is(&view, "the workspace after the rest is committed");
        });
    }
}

#[test]
fn fail_on_conflict_names_the_paths_and_writes_nothing() {
    let gateway = Gateway::start();
    for (theirs, conflicts) in [
        ("put edited theirs; put dir/added theirs; put kept theirs", vec!["dir/added", "edited"]),
        ("cp -p edited t; put edited EDITED; touch -r t edited; rm t", vec!["edited"]),
        ("put removed theirs", vec!["removed"]),
        ("rm edited", vec!["edited"]),
        ("put old/three theirs", vec!["old/three"]),
    ] {
        println!("-- {theirs}");
        let (session, workspace) = edited_session(&gateway, json!({}));
        workspace.edit(theirs);
        let before = snapshot(&workspace);
        let reply = session.post("/commit", json!({"strategy": "fail-on-conflict"}));
        let paths = reply.json()["paths"].take();
        reply.expect_error(409, "CONFLICT");
        assert_eq!(sorted(&paths), conflicts);
        assert_eq!(snapshot(&workspace), before);
        session.commit(json!({"strategy": "fail-on-conflict", "paths": ["new"]}));
    }
}

#[test]
fn neither_other_paths_nor_a_session_s_own_commits_are_conflicts() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, persisted());
    workspace.edit("put kept theirs; put dir/theirs");
    let careful = json!({"strategy": "fail-on-conflict"});
    session.commit(careful.clone());
    session.edit("put edited again; rm new/file");
    session.commit(careful.clone());
    session.edit("put edited last");
    session.end();
    session.commit(careful.clone());
    assert_eq!(workspace.edit("cat edited kept; ls new"), "lasttheirs");
    workspace.edit("put edited theirs");
    assert_eq!(session.commit(careful)["committed"], 0);
    assert_eq!(workspace.edit("cat edited"), "theirs");
}

#[test]
fn a_second_commit_spares_what_others_put_in_a_directory_of_the_first() {
    let gateway = Gateway::start();
    for (ours, directory) in
        [("mkdir new", "new"), ("mv old moved", "moved"), ("rm -r old; mkdir old", "old")]
    {
        println!("-- {ours}");
        let workspace = workspace_with(&gateway, PROJECT);
        let session = gateway.session_over(&workspace, json!({}));
        session.edit(&format!("{ours}; cd {directory}; rm -f three; put first; put sub/stays"));
        session.commit(json!({}));
        workspace.edit(&format!("mv kept {directory}; cd {directory}; put theirs; put sub/theirs"));
        session.edit(&format!("cd {directory}; mv first second"));
        session.commit(json!({}));
        let left = workspace.edit(&format!("cd {directory}; echo * sub/*"));
        assert_eq!(left, "kept second sub theirs sub/stays sub/theirs\n");
    }
}

#[test]
fn a_workspace_that_was_moved_away_is_not_written_to() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, json!({}));
    let backup = workspace.with_extension("backup");
    std::fs::rename(&workspace, &backup).unwrap();
    std::fs::create_dir(&workspace).unwrap();
    let before = snapshot(&backup);
    session.post("/commit", json!({})).expect_error_naming(409, "STALE", "moved");
    assert_eq!(snapshot(&backup), before);
    assert!(layer::file_names(&session.diff()).contains(&"new/file".into()));
}

#[test]
fn paths_commit_only_what_they_name() {
    on_each_upper(|gateway, fields| {
        let (session, workspace) = edited_session(gateway, fields);
        session.edit("put new/other; put dir/sub/three; put dir-like");
        let (view, expected) = (session.tree(), copy_of(gateway, &workspace));
        session.commit(json!({"paths": ["new/file", "dir", "removed"], "reset_upper_after": true}));
        expected.edit("put new/file; put dir/added; put dir/sub/three; rm removed");
        assert_eq!(contents(&workspace), contents(&expected));
        session.tree().assert_is(&view, "the session's view");
        assert_eq!(
            session.changes(),
            ["added dir-like", "added new/other", "deleted old", "modified edited"]
        );
    });
}

#[test]
fn a_commit_of_chosen_deletions_can_be_repeated() {
    let gateway = Gateway::start();
    let (session, _) = edited_session(&gateway, json!({}));
    let counts = [(); 2].map(|()| session.commit(json!({"paths": ["removed", "old"]}))["committed"].take());
    assert_eq!(counts, [2, 0]);
}

#[test]
fn committing_one_end_of_a_rename_keeps_the_other() {
    for (first, listing) in
        [("dir", "edited kept old removed\n"), ("moved", "dir edited kept moved old removed\n")]
    {
        on_each_upper(|gateway, fields| {
            let workspace = workspace_with(gateway, PROJECT);
            let session = gateway.session_over(&workspace, fields);
            session.sh("mv dir moved");
            let view = session.tree();
            session.commit(json!({"paths": [first], "reset_upper_after": true}));
            assert_eq!(workspace.edit("echo *"), listing);
            session.tree().assert_is(&view, "the session's view");
            session.commit(json!({}));
            workspace.tree().assert_is(&view, "the workspace");
        });
    }
}

#[test]
fn bad_options_are_400_and_write_nothing() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, json!({}));
    let before = snapshot(&workspace);
    for (options, culprit) in [
        (json!({"strategy": "merge"}), "merge"),
        (json!({"paths": ["misspelt"]}), "misspelt"),
        (json!({"reset_upper": true}), "reset_upper"),
        (json!({"paths": ["edited", "../outside"]}), "../outside"),
    ] {
        session.post("/commit", options).expect_error_naming(400, "INVALID_REQUEST_BODY", culprit);
    }
    assert_eq!(snapshot(&workspace), before);
}

#[test]
fn changes_are_against_the_last_commit() {
    for reset in [false, true] {
        on_each_upper(|gateway, fields| {
            let (session, workspace) = edited_session(gateway, fields);
            session.commit(json!({"reset_upper_after": reset}));
            session.assert_unchanged();

            session.edit("rm -r new; put removed back; put old/other; mv dir moved");
            let view = session.tree();
            layer::applied(gateway, &workspace, &session.diff()).tree().assert_is(&view, "the diff");
            session.commit(json!({"reset_upper_after": reset}));
            workspace.tree().assert_is(&view, "the workspace");
            session.edit("put edited once-more");
            assert_eq!(session.changes(), ["modified edited"]);
        });
    }
}

#[test]
fn the_shell_keeps_its_state_through_a_commit() {
    let gateway = Gateway::start();
    for reset in [false, true] {
        let (session, workspace) = edited_session(&gateway, json!({}));
        session.sh("mv dir moved; cd moved/sub; kept=variable; echo scratch > /tmp/file");
        session.commit(json!({"reset_upper_after": reset}));
        let seen = session.sh("echo $kept $PWD; cat /tmp/file two; touch later");
        assert_eq!(seen, format!("variable {}/moved/sub\nscratch\ndir/sub/two", workspace.display()));
        session.download("moved/sub/later").expect(200);
        assert!(!workspace.join("moved/sub/later").exists());
    }
}

#[test]
fn a_background_process_lives_through_a_commit_and_its_later_writes_count() {
    on_each_upper(|gateway, fields| {
        let (session, workspace) = edited_session(gateway, fields);
        session.sh("mv dir moved");
        let mut process = Gate::process(&session, "exec 3>moved/log");
        process.tell("echo first >&3");
        let view = session.tree();
        session.commit(json!({}));
        workspace.tree().assert_is(&view, "the workspace");
        session.tree().assert_is(&view, "the session's view");

        process.tell("echo second >&3 && cp moved/sub/two moved/sub/copy");
        assert_eq!(workspace.edit("cat moved/log; ls moved/sub"), "first\ntwo\n");
        assert_eq!(session.sh("cat moved/log moved/sub/copy"), "first\nsecond\ndir/sub/two");
        session.commit(json!({}));
        workspace.tree().assert_is(&session.tree(), "the workspace after the second commit");
    });
}

#[test]
fn what_was_committed_under_a_background_process_can_be_deleted_again() {
    on_each_upper(|gateway, fields| {
        let (session, workspace) = edited_session(gateway, fields);
        let mut process = Gate::process(&session, "cd dir");
        session.commit(json!({}));
        process.tell("rm added");
        session.edit("mv new renamed; put removed back");
        let view = session.tree();
        assert_eq!(session.sh("echo * dir/*"), "dir edited kept removed renamed dir/one dir/sub\n");
        session.commit(json!({}));
        workspace.tree().assert_is(&view, "the workspace");
        session.tree().assert_is(&view, "the session's view");
    });
}

#[test]
fn a_reset_kills_background_processes() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, json!({}));
    let process = Gate::process(&session, "exec 3>log; echo written >&3");
    let run = session.background(json!({"code": "sleep 1000"}));
    session.commit(json!({"reset_upper_after": true}));
    process.assert_killed();
    assert_eq!(session.wait_for(&run)["exit_code"], 137);
    assert_eq!(workspace.edit("cat log"), "written\n");
    assert_eq!(session.changes(), [""; 0]);
}

#[test]
fn commit_follows_no_link_in_the_workspace() {
    let gateway = Gateway::start();
    let outside = workspace_with(&gateway, "put added; put three; put target");
    let before = snapshot(&outside);
    let (session, workspace) = edited_session(&gateway, json!({}));
    let to = outside.display();
    workspace
        .edit(&format!("rm -r dir old edited; ln -s {to} dir; ln -s {to} old; ln -s {to}/target edited"));
    session.post("/commit", json!({})).expect_error(409, "CONFLICT");
    session.commit(overwrite());
    assert_eq!(snapshot(&outside), before);
    assert_eq!(workspace.edit("find -type l; cat edited dir/added"), "changeddir/added");
}

#[test]
fn commit_makes_no_device_and_is_not_stopped_by_a_socket() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "put dev/file; mknod dev/null c 1 3");
    let session = gateway.session_over(&workspace, json!({}));
    session.edit("mv dev moved; py 'import socket; socket.socket(socket.AF_UNIX).bind(\"socket\")'");
    assert_eq!(layer::file_names(&session.diff()), [".wh.dev", "moved/file"]);
    session.commit(json!({}));
    assert_eq!(workspace.edit("find -type c; cat moved/file"), "dev/file");
}
