//! What a commit means to the other sessions on its workspace.

use isoexec_integration::{Gateway, Session, json, snapshot};

use super::{PROJECT, edited_session};
use crate::fixtures::persisted;
use crate::trees::{Calls, Place, layer, overwrite, workspace_with};

const CHANGES_TO_THE_SOURCE: [&str; 3] = ["rm -r dir", "mv dir theirs", "rm dir/sub/two"];

fn is_stale(session: &Session) -> bool {
    session.get("/changes").expect(200).json()["stale"].as_bool().unwrap()
}

#[test]
fn a_commit_marks_the_others_on_its_workspace_and_no_more() {
    let mut gateway = Gateway::start();
    let (committer, workspace) = edited_session(&gateway, json!({}));
    let [live, closed] = [json!({}), persisted()].map(|fields| gateway.session_over(&workspace, fields));
    let (fork, elsewhere) = (committer.fork(), gateway.session());
    closed.end();
    committer.commit(json!({}));
    let later = gateway.session_over(&workspace, json!({}));
    assert_eq!([&live.state()["stale"], &committer.state()["stale"]], [true, false]);

    let sessions = [live, closed, fork, committer, elsewhere, later];
    let expected = [true, true, true, false, false, false];
    assert_eq!(sessions.each_ref().map(is_stale), expected);
    gateway.restart();
    assert_eq!(sessions.map(|session| is_stale(&gateway.attach(&session.id))), expected);
}

#[test]
fn a_commit_that_writes_nothing_marks_nobody() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, json!({}));
    let other = gateway.session_over(&workspace, json!({}));
    workspace.edit("put edited theirs");
    session.post("/commit", json!({"strategy": "fail-on-conflict"})).expect(409);
    assert!(!is_stale(&other));
}

#[test]
fn a_stale_session_still_gives_what_is_complete() {
    let gateway = Gateway::start();
    let (first, workspace) = edited_session(&gateway, json!({}));
    let second = gateway.session_over(&workspace, json!({}));
    second.edit("put edited second; put own");
    first.commit(json!({}));
    assert_eq!(layer::file_names(&second.diff()), ["edited", "own"]);
    let refusal = second.post("/commit", json!({"strategy": "fail-on-conflict"})).expect(409).json();
    assert_eq!(refusal["paths"], json!(["edited"]));
    second.commit(overwrite());
    assert_eq!(workspace.edit("cat edited own new/file"), "secondownnew/file");
    assert!(is_stale(&first));
}

#[test]
fn a_live_session_s_rename_outlasts_a_commit_to_its_source() {
    let gateway = Gateway::start();
    for theirs in CHANGES_TO_THE_SOURCE {
        println!("-- {theirs}");
        let (workspace, original) = (workspace_with(&gateway, PROJECT), workspace_with(&gateway, PROJECT));
        let [renamer, committer] = [(); 2].map(|()| gateway.session_over(&workspace, persisted()));
        renamer.edit("mv dir moved; put own");
        let view = renamer.tree().without_times();
        committer.edit(theirs);
        committer.commit(json!({}));
        let patched = layer::applied(&gateway, &original, &renamer.diff());
        patched.tree().without_times().assert_is(&view, "the diff");
        renamer.commit(json!({}));
        assert_eq!(workspace.edit("test ! -e dir; cat moved/one moved/sub/two"), "dir/onedir/sub/two");
    }
}

#[test]
fn a_closed_session_s_rename_whose_source_has_changed_is_409_stale() {
    let gateway = Gateway::start();
    for theirs in CHANGES_TO_THE_SOURCE {
        println!("-- {theirs}");
        let workspace = workspace_with(&gateway, PROJECT);
        let [renamer, committer] = [(); 2].map(|()| gateway.session_over(&workspace, persisted()));
        renamer.edit("mv dir moved; put own");
        renamer.end();
        committer.edit(theirs);
        committer.commit(json!({}));
        let before = snapshot(&workspace);
        renamer.get("/diff").expect_error(409, "STALE");
        renamer.post("/commit", json!({})).expect_error(409, "STALE");
        assert_eq!(snapshot(&workspace), before);
    }
}

#[test]
fn a_rename_whose_source_is_untouched_still_commits() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let [renamer, committer] = [(); 2].map(|()| gateway.session_over(&workspace, json!({})));
    renamer.sh("mv dir moved");
    committer.edit("put edited theirs");
    committer.commit(json!({}));
    renamer.commit(json!({}));
    assert_eq!(workspace.edit("test ! -e dir; cat edited moved/sub/two"), "theirsdir/sub/two");
}

#[test]
fn a_diff_keeps_deletions_that_the_workspace_no_longer_shows() {
    let gateway = Gateway::start();
    let edits = "rm removed dir/one; rm -r old; put old/anew; put own";
    for is_removed in [false, true] {
        let (workspace, original) = (workspace_with(&gateway, PROJECT), workspace_with(&gateway, PROJECT));
        let [session, other] = [(); 2].map(|()| gateway.session_over(&workspace, persisted()));
        session.edit("put passing; rm edited; put edited");
        session.checkpoint();
        session.edit(&format!("rm passing; {edits}"));
        let view = session.tree().without_times();
        session.end();
        if is_removed {
            std::fs::remove_dir_all(&workspace).unwrap();
        } else {
            other.sh("rm -r removed dir old");
            other.commit(json!({}));
        }
        layer::applied(&gateway, &original, &session.diff())
            .tree()
            .without_times()
            .assert_is(&view, "the diff");
        let deletions: Vec<_> =
            session.changes().into_iter().filter(|line| line.starts_with("deleted")).collect();
        assert_eq!(deletions, ["deleted dir/one", "deleted old/three", "deleted removed"]);
    }
}

#[test]
fn a_copied_layer_keeps_a_deletion_that_another_session_committed() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let [session, other] = [(); 2].map(|()| gateway.session_over(&workspace, json!({})));
    session.sh("exec 5>/tmp/open; rm removed");
    let fork = session.fork();
    other.sh("rm removed");
    other.commit(json!({}));
    assert_eq!([session.changes(), fork.changes()], [["deleted removed"]; 2]);
    assert_eq!(session.fork().changes(), ["deleted removed"]);
}
