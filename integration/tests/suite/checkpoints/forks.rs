//! A fork is a full session of its own.

use std::collections::BTreeSet;

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Gateway, eventually, json, text};

use super::{PROJECT, assert_marked, mark};
use crate::trees::{Calls, Gate, Place, layer, on_each_upper, workspace_with};

#[test]
fn forks_start_alike_and_then_go_their_own_ways() {
    on_each_upper(|gateway, fields| {
        let parent = gateway.session_with(fields);
        mark(&parent, "shared");
        let mut family = parent.forks(json!({"count": 5}));
        assert_eq!(parent.checkpoints(), [""; 0]);
        family.push(parent);
        for session in &family {
            assert_marked(session, "shared");
            mark(session, &session.id);
        }
        for session in &family {
            assert_marked(session, &session.id);
        }
        let supervisors: BTreeSet<_> = family.iter().map(|session| session.supervisor_pid()).collect();
        assert_eq!(supervisors.len(), 6);
    });
}

#[test]
fn a_fork_of_a_checkpoint_leaves_the_parent_where_it_is() {
    let gateway = Gateway::start();
    let parent = gateway.session();
    mark(&parent, "then");
    let checkpoint = parent.checkpoint();
    mark(&parent, "now");
    let forks = parent.forks(json!({"checkpoint_id": checkpoint}));
    parent.delete(&format!("/checkpoints/{checkpoint}")).expect(200);
    assert_eq!(forks.len(), 1);
    assert_marked(&forks[0], "then");
    assert_marked(&parent, "now");
}

#[test]
fn a_fork_as_created_is_the_state_it_was_forked_from() {
    let gateway = Gateway::start();
    let parent = gateway.session();
    mark(&parent, "prepared");
    let fork = parent.fork();
    mark(&fork, "episode");
    fork.rollback(None);
    assert_marked(&fork, "prepared");
}

#[test]
fn a_fork_inherits_the_spec_and_no_process() {
    let gateway = Gateway::builder().env("PASSED", "yes").env("WITHHELD", "no").start();
    let parent = gateway.session_with(json!({
        "workspace": {"persist": {"enabled": true, "retain_seconds": 77}},
        "uid": 1234, "gid": 99, "idle_timeout_seconds": 500,
        "env_passthrough": {"mode": "allow", "keys": ["PASSED"]},
    }));
    let mut process = Gate::process(&parent, "sleep 1000 & cd /tmp");
    let created = parent.post("/fork", json!({})).expect(201).json()["sessions"][0].take();
    assert_eq!(created["isolation"], parent.created["isolation"]);
    let fork = gateway.attach(text(&created["session_id"]));
    assert!(created["artifacts"]["diff_url"].as_str().unwrap().contains(&fork.id));
    for field in ["profile", "overlays", "uid", "gid", "idle_timeout_seconds", "env_passthrough"] {
        assert_eq!(fork.state()[field], parent.state()[field], "{field}");
    }
    assert_eq!(fork.sh("echo $(id -u):$(id -g) $PASSED $WITHHELD"), "1234:99 yes\n");
    assert!(!fork.sh("cat /proc/[0-9]*/comm").contains("sleep"));
    process.tell("true");
}

#[test]
fn a_fork_outlives_the_deletion_or_crash_of_its_parent() {
    on_each_upper(|gateway, fields| {
        for crash in [false, true] {
            let parent = gateway.session_with(fields.clone());
            mark(&parent, "inherited");
            let fork = parent.fork();
            if crash {
                process::signal(parent.supervisor_pid(), Signal::KILL);
                eventually("the parent is dead", || parent.state()["status"] == "dead");
                parent.post("/fork", json!({})).expect_error(409, "SESSION_DEAD");
            }
            parent.delete("?purge=true").expect(200);
            assert_marked(&fork, "inherited");
            let checkpoint = fork.checkpoint();
            mark(&fork, "own");
            fork.rollback(Some(&checkpoint));
            let grandchild = fork.fork();
            fork.end();
            assert_marked(&grandchild, "inherited");
            assert_eq!(grandchild.changes(), ["added mark"]);
        }
    });
}

#[test]
fn artifacts_of_a_fork_go_through_all_layers_to_the_original() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let mut session = gateway.session_over(&workspace, fields);
        for edit in
            ["mv dir a; put brief; rm doomed", "mv a/sub b; rm brief; put file new", "mv b c; rm -r a"]
        {
            session.edit(edit);
            session = session.fork();
        }
        let changes = ["added c", "added c/two", "deleted dir", "deleted doomed", "modified file"];
        assert_eq!(session.changes(), changes);
        let view = session.tree();
        layer::applied(gateway, &workspace, &session.diff()).tree().assert_is(&view, "the diff");
        session.commit(json!({"strategy": "fail-on-conflict"}));
        workspace.tree().assert_is(&view, "the workspace");
        session.tree().assert_is(&view, "the fork's view");
    });
}

#[test]
fn a_fork_gives_all_or_none() {
    let gateway = Gateway::builder().args(["--max-sessions", "4", "--spares", "0"]).start();
    let parent = gateway.session();
    mark(&parent, "kept");
    parent.post("/fork", json!({"count": 4})).expect_error(429, "TOO_MANY");
    assert_eq!(gateway.get("/sessions").json()["sessions"].as_array().unwrap().len(), 1);
    eventually("only the parent has a supervisor", || gateway.supervisors().len() == 1);
    assert_eq!(parent.forks(json!({"count": 3})).len(), 3);
    assert_marked(&parent, "kept");
}
