//! Requests that cannot be carried out leave the session as it was.

use isoexec_integration::{Gateway, eventually, json, new_id};

use super::{assert_marked, mark};
use crate::fixtures::without_spares;
use crate::trees::{Calls, Place, on_disk};

#[test]
fn a_writable_mount_is_409_and_is_named() {
    let gateway = Gateway::builder().allow_writable().start();
    let shared = gateway.directory("shared");
    for fields in [
        json!({"overlays": [{"path": shared, "mode": "rw"}]}),
        json!({"binds": [{"source": shared}]}),
        json!({"extra_writable": [shared]}),
    ] {
        let session = gateway.session_with(fields);
        mark(&session, "kept");
        for route in ["/checkpoints", "/rollback", "/fork"] {
            session.post(route, json!({})).expect_error_naming(409, "CONFLICT", shared.to_str().unwrap());
        }
        assert_marked(&session, "kept");
    }
}

#[test]
fn an_unknown_checkpoint_is_404() {
    let gateway = Gateway::start();
    assert_eq!(gateway.capabilities()["checkpoint_supported"], true);
    let session = gateway.session();
    let deleted = session.checkpoint();
    session.delete(&format!("/checkpoints/{deleted}")).expect(200);
    mark(&session, "kept");
    for id in [new_id(), deleted, gateway.session().checkpoint(), "nonsense".into()] {
        let body = json!({"checkpoint_id": id});
        let delete = session.delete(&format!("/checkpoints/{id}"));
        for reply in [session.post("/rollback", body.clone()), session.post("/fork", body), delete] {
            reply.expect_error_naming(404, "CHECKPOINT_NOT_FOUND", &id);
        }
    }
    assert_marked(&session, "kept");
}

#[test]
fn a_bad_count_or_a_misspelt_field_is_400() {
    let gateway = Gateway::start();
    let session = gateway.session();
    mark(&session, "kept");
    for count in [0, -1, 1025] {
        session.post("/fork", json!({"count": count})).expect_error_naming(
            400,
            "INVALID_REQUEST_BODY",
            "count",
        );
    }
    // Taken for a rollback with no id, this would throw the session's work away.
    session.post("/rollback", json!({"checkpoint": new_id()})).expect_error(400, "INVALID_REQUEST_BODY");
    assert_marked(&session, "kept");
}

/// Gives the upper root one more inode at a time, so that each step of an operation fails in turn.
#[test]
fn a_failure_half_way_leaves_the_session_as_it_was() {
    for (route, body) in
        [("/checkpoints", json!({})), ("/rollback", json!({})), ("/fork", json!({"count": 2}))]
    {
        let builder = without_spares();
        let gateway = builder.mounts("mkdir upper; mount -t tmpfs -o nr_inodes=10000 tmpfs upper").start();
        let allow = |inodes: &str| {
            // The session may make its next layer between the count and the remount.
            let remount = format!("mount -o remount,nr_inodes={inodes} upper");
            gateway
                .namespace()
                .sh(gateway.root(), &format!("{remount} || {remount} || {remount} || {remount}"));
        };
        let session = gateway.session_with(on_disk());
        let mut failures = 0;
        for spare in 1.. {
            let word = format!("attempt-{spare}");
            mark(&session, &word);
            allow(&format!("$(( $(df --output=iused upper | tail -1) + {spare} ))"));
            let reply = session.post(route, body.clone());
            allow("10000");
            if reply.status < 300 {
                break;
            }
            println!("{reply:?}");
            reply.expect_error(503, "SERVICE_UNAVAILABLE");
            assert_marked(&session, &word);
            assert_eq!(session.changes(), ["added mark"]);
            assert_eq!(session.checkpoints(), [""; 0]);
            eventually("no fork is left", || gateway.supervisors().len() == 1);
            failures += 1;
            assert!(failures < 100, "{route} never succeeds");
        }
        assert!(failures > 0, "{route} needed no room, so no failure was tested");
    }
}

#[test]
fn a_fork_is_refused_once_the_path_leads_to_another_directory() {
    let gateway = Gateway::start();
    for change in ["ln -sfn second current", "mv first away", "mv first away; mkdir first"] {
        let holder = gateway.workspace();
        holder.edit("mkdir first second; ln -s first current");
        let session = gateway.session_over(&holder.join("current"), json!({}));
        let before = holder.edit(&format!("{change}; ls"));
        session.post("/fork", json!({})).expect_error_naming(409, "STALE", "current");
        assert_eq!(holder.edit("ls"), before);
    }
}
