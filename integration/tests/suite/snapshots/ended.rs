//! Saving what is persisted of a session that has ended.

use isoexec_integration::process::{self, Signal};
use isoexec_integration::{Value, json, text};

use super::{gateway_with_base, on_base, resume, save, try_save};
use crate::fixtures::{await_death, cli_output, limited_to_2_mib, persisted, without_spares};
use crate::trees::{Calls, Place, workspace_with};

fn persisted_root() -> Value {
    json!({"workspace": {"path": "/", "persist": {"enabled": true}}, "user": "app", "cwd": "/home/app"})
}

#[test]
fn a_root_is_saved_after_a_delete_or_a_crash_and_outlives_its_record() {
    let gateway = gateway_with_base();
    for is_killed in [false, true] {
        let session = on_base(&gateway, persisted_root());
        session.sh("echo one > file");
        session.checkpoint();
        session.sh("echo two >> file");
        if is_killed {
            process::signal(session.supervisor_pid(), Signal::KILL);
            await_death(&session);
        } else {
            session.end();
        }
        let saved = save(&session, "saved");
        assert!(text(&saved["warnings"][0]).contains("only what was persisted (\"/\")"), "{saved}");
        session.delete("?purge=true").expect(200);
        assert_eq!(resume(&gateway, "saved").sh("id -un; cat file"), "app\none\ntwo\n");
    }
}

#[test]
fn a_workspace_is_saved_whole_unless_it_has_changed_since() {
    let mut gateway = gateway_with_base();
    for image in [json!({}), json!({"image": "base"})] {
        let workspace = workspace_with(&gateway, "put kept; put gone");
        let session = gateway.session_over(&workspace, isoexec_integration::merged(persisted(), image));
        session.sh("rm gone; printf new > new");
        session.end();
        gateway.restart();
        let session = gateway.attach(&session.id);
        cli_output(&gateway, &["snapshot", &session.id, "saved"]);
        assert_eq!(resume(&gateway, "saved").sh("ls; cat *"), "kept\nnew\nkeptnew");
        workspace.edit("sleep 0.02; put kept other");
        try_save(&session, "later").expect_error_naming(409, "STALE", "kept");
    }
}

#[test]
fn so_is_one_that_died_of_its_size_and_a_rollback_leaves_the_snapshot_alone() {
    let gateway = without_spares().start();
    let session = gateway.session_with(limited_to_2_mib());
    session.run("echo kept > file; head -c 3M /dev/urandom > large; sleep 100");
    await_death(&session);
    save(&session, "saved");
    session.rollback(None);
    session.sh("echo other > file");
    assert_eq!(resume(&gateway, "saved").sh("cat file"), "kept\n");
}

#[test]
fn one_that_was_not_persisted_is_unknown() {
    let gateway = gateway_with_base();
    let session = on_base(&gateway, json!({}));
    session.end();
    try_save(&session, "saved").expect_error(404, "SESSION_NOT_FOUND");
}
