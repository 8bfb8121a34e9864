//! Changes told from a checkpoint, or from where a fork began.

use isoexec_integration::{Gateway, Image, json, new_id, text};

use super::{EDITS, PROJECT};
use crate::trees::{Calls, Gate, Place, git, layer, on_each_upper, overwrite, workspace_with};

/// What [`EDITS`] does to [`PROJECT`].
const CHANGES: [&str; 6] =
    ["added dir/added", "added new", "added new/file", "deleted old", "deleted removed", "modified edited"];

fn retained() -> isoexec_integration::Value {
    json!({"workspace": {"persist": {"enabled": true, "retain_seconds": 600}}})
}

#[test]
fn a_one_line_fix_in_a_prepared_project_is_one_change() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "seq 9 > index.js; echo node_modules > .gitignore");
    git::run(&workspace, git::INIT);
    let parent = gateway.session_over(&workspace, json!({}));
    parent.edit("mkdir -p node_modules/{1..40}; touch node_modules/{1..40}/{1..100}.js");
    let fork = parent.fork();
    fork.edit("sed -i s/5/five/ index.js");
    assert_eq!(fork.changes().len(), 4042);
    assert_eq!(fork.changes_since("fork"), ["modified index.js"]);
    assert_eq!(layer::file_names(&fork.diff_since("fork")), ["index.js"]);

    fork.edit("echo built | tee node_modules/1/*.js > node_modules/cache; rm -r node_modules/2");
    let expected = git::run(&fork, "git diff --full-index");
    for query in [&[("since", "fork")][..], &[]] {
        assert_eq!(String::from_utf8(fork.patch(query)).unwrap(), expected);
    }
}

#[test]
fn a_sibling_that_applies_the_diff_equals_the_fork() {
    on_each_upper(|gateway, fields| {
        let parent =
            gateway.session_over(&workspace_with(gateway, "put base/deep/file; put base/other"), fields);
        parent.edit(PROJECT);
        let forks = parent.forks(json!({"count": 2}));
        forks[0].edit(EDITS);
        assert_eq!(forks[0].changes_since("fork"), CHANGES);
        forks[0].edit("mv base moved; mv dir moved/deep; ln kept linked; rm moved/other");
        forks[1].apply(&forks[0].diff_since("fork")).expect(200);
        forks[1].tree().assert_is(&forks[0].tree(), "the sibling");
        assert_eq!(forks[1].sh("stat -c %h kept"), "2\n");
    });
}

#[test]
fn so_does_one_that_is_not_root_s_among_read_only_directories() {
    let gateway = Gateway::start();
    let parent = gateway
        .session_over(&gateway.workspace(), json!({"uid": 1000, "gid": 1000, "workspace": {"own": true}}));
    parent
        .edit("for top in gone thinned replaced; do put $top/in/one; put $top/in/two; done; chmod -R a-w *");
    let forks = parent.forks(json!({"count": 2}));
    forks[0].edit(
        "chmod -R u+w *; rm -r gone replaced thinned/in/one; put replaced; chmod -R a-w *; chmod 700 .",
    );
    forks[1].apply(&forks[0].diff_since("fork")).expect(200);
    forks[1].tree().assert_is(&forks[0].tree(), "the sibling");
    assert_eq!(forks[1].sh("stat -c %a . thinned/in"), "700\n555\n");
}

#[test]
fn only_real_differences_count() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, "put base/file"), json!({}));
    session.edit(&format!("{PROJECT}; touch -d @1000 edited"));
    let checkpoint = session.checkpoint();
    assert_eq!(session.changes_since(&checkpoint), [""; 0]);
    session.edit(
        "cp -a kept copy; mv copy kept; chmod 600 removed; chmod 644 removed
        mv dir away; mv away dir; mv base away; mv away base; put passing; rm passing",
    );
    assert_eq!(session.changes_since(&checkpoint), [""; 0]);
    session.edit("put edited EDITED; touch -d @1000 edited; touch kept");
    assert_eq!(session.changes_since(&checkpoint), ["modified edited", "modified kept"]);
    assert_eq!(git::paths(&gateway, &session.patch(&[("since", &checkpoint)])), ["edited"]);
}

#[test]
fn a_checkpoint_need_not_be_an_ancestor() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, &format!("{PROJECT}; touch -d @1000 . dir"));
    let session = gateway.session_over(&workspace, json!({}));
    session.edit(EDITS);
    let later = session.checkpoint();
    session.rollback(None);
    let undone = [
        "added old",
        "added old/three",
        "added removed",
        "deleted dir/added",
        "deleted new",
        "modified edited",
    ];
    assert_eq!(session.changes_since(&later), undone);
    let fork = session.forks(json!({"checkpoint_id": later})).remove(0);
    fork.apply(&session.diff_since(&later)).expect(200);
    fork.tree().assert_is(&workspace.tree(), "the fork");
}

#[test]
fn merged_and_copied_layers_make_no_difference() {
    on_each_upper(|gateway, fields| {
        for is_held in [false, true] {
            let session = gateway.session_over(&workspace_with(gateway, "put base/file"), fields.clone());
            let _holder = is_held.then(|| Gate::process(&session, ":"));
            session.edit(&format!("{PROJECT}; mv base renamed"));
            let checkpoints: Vec<_> = (0..30)
                .map(|step| {
                    session.sh(&format!("echo > step{step}"));
                    session.checkpoint()
                })
                .collect();
            for taken in [0, 10, 23, 28, 29] {
                let mut added: Vec<_> = (taken + 1..30).map(|step| format!("added step{step}")).collect();
                added.sort();
                assert_eq!(session.changes_since(&checkpoints[taken]), added);
            }
        }
    });
}

#[test]
fn on_an_image_a_path_of_the_session_picks_the_project() {
    let gateway = Gateway::start();
    gateway.import(
        "test",
        Image::default().with_bash().layer("mkdir -p app/src tmp; echo old > app/src/a").archive(),
    );
    let parent = gateway.create(json!({"image": "test", "cwd": "/app", "hide": ["/absent/secret"]}));
    parent.sh("echo prepared > b");
    let fork = parent.fork();
    assert_eq!(fork.changes_since("fork"), [""; 0]);
    fork.sh("echo new | { read -r line; echo $line > src/a; }; echo > /tmp/noise; echo > test_a; echo >> /etc/hosts");
    assert_eq!(fork.changes_since("fork"), ["added app/test_a", "added tmp/noise", "modified app/src/a"]);
    let patch = fork.patch(&[("since", "fork"), ("path", "/app"), ("exclude", "./test_*")]);
    assert_eq!(git::paths(&gateway, &patch), ["src/a"]);
    assert!(patch.ends_with(b"@@ -1 +1 @@\n-old\n+new\n"));
    assert_eq!(parent.changes_since("fork"), ["added app/b"]);
}

#[test]
fn a_session_from_a_snapshot_begins_with_what_that_holds() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let saved = gateway.session_over(&workspace, json!({}));
    saved.edit("put prepared; put edited again");
    saved.post("/snapshot", json!({"name": "prepared"})).expect(201);
    let session = gateway.create(json!({"image": "prepared"}));
    session.edit(EDITS);
    let path = workspace.display().to_string();
    for since in ["", "fork"] {
        let patch = session.patch(&[("since", since), ("path", &path)]);
        assert_eq!(git::paths(&gateway, &patch), ["dir/added", "edited", "new/file", "old/three", "removed"]);
        assert!(String::from_utf8_lossy(&patch).contains("\n-again\n"));
    }
}

#[test]
fn a_fork_that_has_ended_still_knows_where_it_began() {
    let gateway = Gateway::start();
    let parent = gateway.session_with(retained());
    for step in ["put early", PROJECT] {
        parent.edit(step);
        parent.checkpoint();
    }
    let fork = parent.fork();
    parent.delete("?purge=true").expect(200);
    fork.edit(EDITS);
    // Enough for the layers that it began with to be merged, and merged again.
    let mut checkpoint = String::new();
    for step in 0..30 {
        fork.sh(&format!("printf {step} > edited"));
        checkpoint = fork.checkpoint();
    }
    let patch = fork.patch(&[("since", "fork")]);
    fork.end();
    assert_eq!(fork.changes_since("fork"), CHANGES);
    assert_eq!(fork.patch(&[("since", "fork")]), patch);
    fork.ask("/changes", &[("since", &checkpoint)]).expect_error(404, "CHECKPOINT_NOT_FOUND");
    fork.commit(json!({"paths": ["edited"]}));
    fork.ask("/changes", &[("since", "fork")]).expect_error(409, "CONFLICT");
    assert!(fork.changes().contains(&"added kept".into()));
}

#[test]
fn a_dead_session_keeps_its_checkpoints_for_this() {
    let gateway = Gateway::start();
    let session =
        gateway.session_with(json!({"workspace": {"persist": {"enabled": true, "max_size_bytes": 1 << 20}}}));
    session.edit(PROJECT);
    let checkpoint = session.checkpoint();
    session.run("head -c 3M /dev/zero > large");
    isoexec_integration::eventually("the session dies", || session.state()["status"] == "dead");
    assert_eq!(session.changes_since(&checkpoint), ["added large"]);
    assert_eq!(git::paths(&gateway, &session.patch(&[("since", &checkpoint)])), ["large"]);
}

#[test]
fn a_commit_ends_the_session_s_own_states_and_leaves_its_siblings_theirs() {
    let gateway = Gateway::start();
    let forks =
        gateway.session_over(&workspace_with(&gateway, PROJECT), json!({})).forks(json!({"count": 2}));
    let checkpoint = forks[0].checkpoint();
    forks[0].edit("put edited first; put dir/added first; put old/four");
    forks[1].edit(EDITS);
    let patch = forks[1].patch(&[("since", "fork")]);
    forks[0].commit(overwrite());
    assert_eq!(forks[1].changes_since("fork"), CHANGES);
    assert_eq!(forks[1].patch(&[("since", "fork")]), patch);
    assert_eq!(forks[1].patch(&[]), patch);

    forks[0].ask("/diff", &[("since", &checkpoint)]).expect_error(404, "CHECKPOINT_NOT_FOUND");
    let refusal = forks[0].ask("/diff", &[("since", "fork")]).expect(409).json();
    assert!(text(&refusal["message"]).contains("committed"), "{refusal}");
    let checkpoint = forks[0].checkpoint();
    forks[0].edit("put edited second");
    assert_eq!(forks[0].changes_since(&checkpoint), ["modified edited"]);
    for query in [&[("since", &*checkpoint)][..], &[]] {
        let patch = String::from_utf8(forks[0].patch(query)).unwrap();
        assert!(patch.contains("\n-first\n") && patch.matches("diff --git").count() == 1, "{patch}");
    }
}

#[test]
fn what_others_do_to_the_workspace_is_no_change_and_no_old_version() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, PROJECT);
    let session = gateway.session_over(&workspace, json!({}));
    let checkpoint = session.checkpoint();
    session.edit(EDITS);
    workspace.edit("put kept theirs; put dir/theirs; put dir/added theirs; put edited theirs; rm removed");
    assert_eq!(session.changes_since(&checkpoint), CHANGES);
    for since in [&*checkpoint, ""] {
        for (lost, other) in [("edited", "removed"), ("removed", "edited")] {
            let query = [("since", since), ("format", "patch"), ("exclude", other)];
            let refusal = session.ask("/diff", &query).expect(409).json();
            assert_eq!((&refusal["code"], &refusal["paths"]), (&json!("STALE"), &json!([lost])));
        }
        let patch = session.patch(&[("since", since), ("exclude", "edited"), ("exclude", "removed")]);
        assert_eq!(git::paths(&gateway, &patch), ["dir/added", "new/file", "old/three"]);
    }
}

#[test]
fn bad_values_are_named() {
    let gateway = Gateway::start();
    let session = gateway.session();
    for route in ["/changes", "/diff"] {
        session.ask(route, &[("since", &new_id())]).expect_error(404, "CHECKPOINT_NOT_FOUND");
    }
    for (route, key, value) in
        [("/changes", "since", "frok"), ("/diff", "format", "zip"), ("/changes", "format", "patch")]
    {
        let refusal = session.ask(route, &[(key, value)]).expect(400).json();
        assert!(text(&refusal["message"]).contains(key), "{refusal}");
    }
}
