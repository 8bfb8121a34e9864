//! Shared layers: stored once, counted once, and kept for as long as they have a user.

use isoexec_integration::{Gateway, Session, eventually, host, json};

use super::{PROJECT, assert_marked, mark};
use crate::fixtures::{limited_to_2_mib, persisted, without_spares};
use crate::trees::{Calls, Place, layer, layer_files_named, on_disk, workspace_with};

fn await_removal(gateway: &Gateway, name: &str) {
    eventually(&format!("the layer with {name} is removed"), || layer_files_named(gateway, name) == 0);
}

/// Deletes a session and waits until its own top layer has gone, and so any that would go with it.
fn end_and_settle(gateway: &Gateway, session: &Session) {
    session.sh("touch last-words");
    session.delete("?purge=true").expect(200);
    await_removal(gateway, "last-words");
}

#[test]
fn a_shared_layer_is_stored_once_and_goes_with_its_last_user() {
    let gateway = without_spares().start();
    let parent = gateway.session_with(on_disk());
    parent.edit("put payload");
    let mut family = parent.forks(json!({"count": 3}));
    family.push(family[0].fork());
    family.insert(0, parent);
    for session in &family {
        assert_eq!(layer_files_named(&gateway, "payload"), 1);
        assert_eq!(session.sh("cat payload"), "payload");
        end_and_settle(&gateway, session);
    }
    eventually("no layer is left", || host::entries(gateway.upper_root().join("layers")).is_empty());
}

#[test]
fn layers_that_nothing_can_reach_are_removed() {
    let gateway = without_spares().start();
    let session = gateway.session_with(on_disk());
    session.edit("put saved");
    let checkpoint = session.checkpoint();
    session.edit("put abandoned");
    session.rollback(None);
    await_removal(&gateway, "abandoned");
    assert_eq!(layer_files_named(&gateway, "saved"), 1);
    session.delete(&format!("/checkpoints/{checkpoint}")).expect(200);
    await_removal(&gateway, "saved");
}

#[test]
fn shared_layers_count_once_toward_the_limit() {
    let gateway = Gateway::start();
    let parent = gateway.session_with(limited_to_2_mib());
    parent.sh("head -c 1200K /dev/zero > payload");
    for n in 0..4 {
        parent.sh(&format!("touch {n}"));
        parent.checkpoint();
    }
    for session in parent.forks(json!({"count": 3})).iter().chain([&parent]) {
        session.upload("fits", vec![0; 400 << 10]).expect(200);
        session.upload("too-much", vec![0; 800 << 10]).expect_error(413, "TOO_LARGE");
        assert_eq!(session.sh("wc -c < payload"), "1228800\n");
    }
}

#[test]
fn what_only_deleted_checkpoints_held_stops_counting() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), limited_to_2_mib());
    session.edit("put payload; mv dir moved; rm doomed");
    let mut latest = session.checkpoint();
    for round in 0..20 {
        session.sh(&format!("yes {round} | head -c 300K > output"));
        let earlier = std::mem::replace(&mut latest, session.checkpoint());
        session.delete(&format!("/checkpoints/{earlier}")).expect(200);
    }
    let view = session.tree();
    session.sh("rm -r *");
    session.rollback(Some(&latest));
    session.tree().assert_is(&view, "the last checkpoint");
    assert_eq!(session.sh("head -1 output; cat payload; test -d moved -a ! -e doomed"), "19\npayload");
}

#[test]
fn a_checkpoint_straight_after_a_run_copies_nothing() {
    let gateway = Gateway::start();
    let session = gateway.session_with(on_disk());
    // Last in line for a CPU, the shell often gets no further than its report before the checkpoint comes.
    session.sh("renice -n 19 $$");
    for (round, code) in ["true", "cd .", "eval :"].into_iter().cycle().take(21).enumerate() {
        session.sh(&format!("touch file-{round}; {code}"));
        session.checkpoint();
    }
    assert_eq!((0..21).map(|round| layer_files_named(&gateway, &format!("file-{round}"))).max(), Some(1));
}

#[test]
fn a_copy_that_would_exceed_the_limit_is_refused() {
    let gateway = Gateway::start();
    let session = gateway.session_with(limited_to_2_mib());
    session.sh("exec 5>payload; head -c 1200K /dev/zero >&5");
    session.post("/checkpoints", json!({})).expect_error(413, "TOO_LARGE");
    session.sh("exec 5>&-");
    session.checkpoint();
    assert_eq!(session.sh("wc -c < payload"), "1228800\n");
}

#[test]
fn checkpoints_and_shared_layers_survive_a_restart() {
    for persist in [true, false] {
        let mut gateway = without_spares().start();
        let parent = gateway.session_with(json!({"workspace": {"persist": persist}}));
        mark(&parent, "inherited");
        let fork = parent.fork();
        parent.end();
        let checkpoint = fork.checkpoint();
        mark(&fork, "later");

        gateway.restart();
        end_and_settle(&gateway, &gateway.session_with(on_disk()));
        let fork = gateway.attach(&fork.id);
        assert_marked(&fork, "later");
        assert_eq!(fork.checkpoints(), [&*checkpoint]);
        fork.rollback(Some(&checkpoint));
        let grandchild = fork.fork();
        fork.end();
        assert_marked(&grandchild, "inherited");
        grandchild.end();
        await_removal(&gateway, "mark");
    }
}

#[test]
fn a_retained_fork_keeps_the_layers_beneath_it() {
    let mut gateway = without_spares().start();
    let workspace = workspace_with(&gateway, PROJECT);
    let parent = gateway.session_over(&workspace, persisted());
    parent.edit("put payload; mv dir moved; rm doomed");
    let fork = parent.fork();
    fork.edit("mv moved/sub sub");
    fork.checkpoint();
    fork.edit("put top");
    let view = fork.tree();
    fork.end();
    end_and_settle(&gateway, &parent);

    gateway.restart();
    let fork = gateway.attach(&fork.id);
    layer::applied(&gateway, &workspace, &fork.diff()).tree().assert_is(&view, "the diff");
    fork.commit(json!({}));
    workspace.tree().assert_is(&view, "the workspace");
    fork.delete("?purge=true").expect(200);
    await_removal(&gateway, "payload");
}
