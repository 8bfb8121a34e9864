//! One session's commit never changes what another, or a checkpoint of another, reads.

use isoexec_integration::{Gateway, Session, json, new_id, write_file};

use super::PROJECT;
use crate::trees::{Calls, Gate, Place, layer, on_each_upper, workspace_with};

const FIX: &str = "put file fixed; rm doomed; put added; mv dir/sub moved; put new/file; chmod 700 dir";

/// Asserts that the session refuses all that would read its workspace.
#[track_caller]
fn assert_blocked(session: &Session) {
    for reply in [
        session.post("/run", json!({"code": "true"})),
        session.post("/run", json!({"code": "true", "background": true})),
        session.download("file"),
        session.upload("uploaded", ""),
    ] {
        reply.expect_error(409, "STALE");
    }
}

#[test]
fn a_family_and_its_checkpoints_go_on_reading_what_they_had() {
    for reset in [false, true] {
        on_each_upper(|gateway, fields| {
            let workspace = workspace_with(gateway, PROJECT);
            let original = workspace.tree();
            let [parent, stranger] = [(); 2].map(|()| gateway.session_over(&workspace, fields.clone()));
            parent.edit("put own");
            let checkpoint = parent.checkpoint();
            let from_checkpoint = || parent.forks(json!({"checkpoint_id": checkpoint})).remove(0);
            let [winner, sibling] = [(); 2].map(|()| from_checkpoint());
            let view = parent.tree();
            winner.edit(FIX);
            winner.commit(json!({"reset_upper_after": reset}));
            assert_eq!(workspace.edit("cat file"), "fixed");

            for (session, what) in
                [(&sibling, "a sibling"), (&parent, "the parent"), (&from_checkpoint(), "a fork")]
            {
                session.tree().assert_is(&view, what);
                assert_eq!(session.download("file").expect(200).text(), "file");
                assert_eq!(session.changes(), ["added own"], "{what}");
                assert_eq!(session.state()["stale"], true, "{what}");
            }
            stranger.tree().assert_is(&original, "an unrelated session");
            parent.sh("rm -r *");
            parent.rollback(Some(&checkpoint));
            parent.tree().assert_is(&view, "the checkpoint");
            parent.rollback(None);
            parent.tree().assert_is(&original, "the start");
        });
    }
}

#[test]
fn a_checkpoint_holds_through_many_commits_and_the_end_of_their_sessions() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let session = gateway.session_over(&workspace, fields.clone());
        session.sh("cd dir; kept=variable");
        let view = session.tree();
        let checkpoint = session.checkpoint();
        for edit in
            [FIX, "put file again; put doomed back", "rm -r dir; put dir", "rm -r *; put dir/sub/other"]
        {
            let committer = gateway.session_over(&workspace, fields.clone());
            committer.edit(edit);
            committer.commit(json!({}));
            committer.delete("?purge=true").expect(200);
            session.tree().assert_is(&view, edit);
        }
        session.rollback(Some(&checkpoint));
        session.tree().assert_is(&view, "the checkpoint");
        assert_eq!(session.sh("echo $kept; cat ../file ../doomed"), "variable\nfiledoomed");
    });
}

#[test]
fn a_later_edit_of_what_another_committed_conflicts_and_no_other_does() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let [winner, other] = [(); 2].map(|()| gateway.session_over(&workspace, fields.clone()));
        winner.edit(FIX);
        winner.commit(json!({}));
        other.edit("put dir/own");
        other.commit(json!({}));
        assert_eq!(workspace.edit("cat file dir/own; stat -c %a dir; ls dir"), "fixeddir/own700\none\nown\n");

        let late = gateway.session_over(&workspace, fields);
        winner.edit("put file fixed-again");
        winner.commit(json!({}));
        late.edit("echo more >> file");
        assert_eq!(late.post("/commit", json!({})).expect(409).json()["paths"], json!(["file"]));
    });
}

#[test]
fn a_session_with_a_background_process_is_refused_until_it_rolls_back() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let [winner, session] = [(); 2].map(|()| gateway.session_over(&workspace, fields.clone()));
        session.edit("put own");
        let view = session.tree();
        let checkpoint = session.checkpoint();
        let process = Gate::process(&session, ":");
        winner.edit(FIX);
        winner.commit(json!({}));

        assert_blocked(&session);
        assert_eq!(session.changes(), ["added own"]);
        assert_eq!(layer::file_names(&session.diff()), ["own"]);
        session.rollback(Some(&checkpoint));
        process.assert_killed();
        session.tree().assert_is(&view, "the checkpoint");
    });
}

#[test]
fn a_refused_session_still_commits() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let [winner, session] = [(); 2].map(|()| gateway.session_over(&workspace, json!({})));
    session.edit("put own");
    let _process = Gate::process(&session, ":");
    winner.edit(FIX);
    winner.commit(json!({}));
    session.commit(json!({}));
    assert_eq!(workspace.edit("cat file own; test ! -e doomed"), "fixedown");
}

#[test]
fn a_session_above_or_beneath_is_refused_only_if_it_shows_what_changed() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, &format!("{PROJECT}; put apart/file"));
    let [above, winner, beneath, apart] =
        ["", "dir", "dir/sub", "apart"].map(|path| gateway.session_over(&workspace.join(path), json!({})));
    winner.edit("put one fixed");
    winner.commit(json!({}));
    assert_blocked(&above);
    assert_eq!(beneath.sh("cat two"), "dir/sub/two");
    winner.edit("put sub/two fixed");
    winner.commit(json!({}));
    assert_blocked(&beneath);
    assert_eq!(apart.sh("cat file"), "apart/file");
}

#[test]
fn a_run_that_a_commit_overlapped_has_warnings() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let [winner, session] = [(); 2].map(|()| gateway.session_over(&workspace, json!({})));
    let has_warnings = |run: &isoexec_integration::Run| run.completion["warnings"].get(0).is_some();
    winner.edit(FIX);
    let (gate, run) = Gate::busy_run(&session, "true");
    winner.commit(json!({}));
    drop(gate);
    assert!(has_warnings(&run.finish()));

    let next = session.run("cat file");
    assert!(!has_warnings(&next), "{}", next.completion);
    assert_eq!(next.success(), "file");
}

#[test]
fn a_background_run_that_a_commit_overlapped_has_a_warning_in_its_log() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let [winner, session] = [(); 2].map(|()| gateway.session_over(&workspace, json!({})));
    let log_around = |meanwhile: &dyn Fn()| {
        let (gate, run) =
            Gate::open(|socket| session.background(json!({"code": format!("read <{socket}; echo over")})));
        meanwhile();
        drop(gate);
        session.wait_for(&run);
        session.logs(&run)
    };
    session.edit("put own");
    assert_eq!(log_around(&|| drop(session.commit(json!({})))), "over\n");

    winner.edit(FIX);
    let log = log_around(&|| drop(winner.commit(json!({}))));
    assert!(log.starts_with("over\nisoexec: warning: another session committed"), "{log}");
    assert_eq!(log_around(&|| {}), "over\n");
}

#[test]
fn a_refused_session_still_answers_for_a_run_that_it_knows() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let [winner, session] = [(); 2].map(|()| gateway.session_over(&workspace, json!({})));
    let durable = json!({"code": "cat file", "run_id": new_id()});
    let job = json!({"code": "true", "run_id": new_id()});
    assert_eq!(session.run_with(durable.clone()).success(), "file");
    let job_id = session.background(job.clone());
    session.wait_for(&job_id);
    let _process = Gate::process(&session, ":");
    winner.edit(FIX);
    winner.commit(json!({}));

    assert_blocked(&session);
    assert_eq!(session.run_with(durable).success(), "file");
    assert_eq!(session.background(job), job_id);
    session.post("/run", json!({"code": "true", "run_id": new_id()})).expect_error(409, "STALE");
}

#[test]
fn a_sibling_with_a_live_process_still_has_the_diff_of_a_renamed_directory() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    write_file(workspace.join("old/file"), "first");
    let sibling = gateway.session_over(&workspace, json!({}));
    sibling.sh("mv old new; sleep 1000 &");
    let changes = sibling.changes();
    let diff = sibling.diff();

    let committer = gateway.session_over(&workspace, json!({}));
    committer.sh("echo second > old/file; touch old/more");
    committer.commit(json!({}));
    assert_eq!(sibling.changes(), changes);
    assert!(sibling.diff() == diff);
}
