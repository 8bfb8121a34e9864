//! Requests that cannot be served, and snapshots from elsewhere that are not what they should be.

use isoexec_integration::{Gateway, Image, Value, json, new_id};

use super::{base, gateway_with_base, on_base, resume, save, try_save};
use crate::fixtures::{with_media, without_spares};
use crate::trees::{Calls, Place, workspace_with};

const INVALID: &str = "INVALID_REQUEST_BODY";

#[track_caller]
fn assert_no_snapshot(gateway: &Gateway) {
    gateway.get("/images?name=saved").expect_error(404, "IMAGE_NOT_FOUND");
}

#[test]
fn a_bad_request_names_its_cause() {
    let gateway = without_spares().start();
    let session = gateway.session();
    session.post("/snapshot", json!({})).expect_error_naming(400, INVALID, "name");
    for name in ["", "Upper Case", &format!("a@sha256:{}", "0".repeat(64))] {
        try_save(&session, name).expect_error_naming(400, INVALID, "name");
    }
    let unknown = session.post("/snapshot", json!({"name": "saved", "checkpoint_id": new_id()}));
    unknown.expect_error(404, "CHECKPOINT_NOT_FOUND");
    let in_place = gateway.session_with(json!({"workspace": {"mode": "rw"}}));
    try_save(&in_place, "saved").expect_error_naming(409, "CONFLICT", "real directory");
    assert_no_snapshot(&gateway);
}

#[test]
fn a_checkpoint_is_saved_as_it_was_or_not_at_all() {
    let gateway = without_spares().start();
    let workspace = workspace_with(&gateway, "put file old");
    let (session, sibling) =
        (gateway.session_over(&workspace, json!({})), gateway.session_over(&workspace, json!({})));
    let request = json!({"name": "saved", "checkpoint_id": session.checkpoint()});
    sibling.sh("printf committed > file");
    sibling.commit(json!({}));
    session.post("/snapshot", request.clone()).expect(201);
    assert_eq!(resume(&gateway, "saved").sh("cat file"), "old");

    workspace.edit("put added");
    session.post("/snapshot", request).expect_error_naming(409, "STALE", "added");
    save(&session, "now");
    assert_eq!(resume(&gateway, "now").sh("cat added file"), "addedold");
}

#[test]
fn a_name_that_would_be_read_as_a_deletion_is_never_exported() {
    let gateway = gateway_with_base();
    let plain = gateway.session();
    plain.sh("touch file .wh.file");
    try_save(&plain, "saved").expect_error_naming(409, "CONFLICT", ".wh.file");
    assert_no_snapshot(&gateway);

    let session = on_base(&gateway, json!({}));
    session.sh("touch /opt/old/.wh.one");
    save(&session, "saved");
    assert_eq!(resume(&gateway, "saved").sh("cat /opt/old/one"), "one\n");
    gateway.get("/images/export?name=saved").expect_error_naming(409, "CONFLICT", "/opt/old/.wh.one");
}

fn labelled(image: Image, label: &Value) -> Vec<u8> {
    image.config(json!({"Labels": {"io.isoexec.snapshot": label.to_string()}})).archive()
}

#[test]
fn a_damaged_or_later_snapshot_is_refused_by_name() {
    let gateway = without_spares().start();
    let later =
        gateway.request("POST", "/images/import?name=odd").body(labelled(base(), &json!({"version": 2})));
    later.send().expect_error_naming(400, INVALID, "version 2");

    let label = json!({"version": 1, "has_shell_state": true});
    for state in [":", "echo [ > state.json", "ln -s /etc/passwd state.json", "mkfifo state.json"] {
        gateway.import(
            "odd",
            labelled(base().layer(&format!("mkdir -p dev/shell; cd dev/shell; {state}")), &label),
        );
        gateway.post("/session", json!({"image": "odd"})).expect_error_naming(400, INVALID, "state.json");
    }
}

#[test]
fn no_label_or_link_of_a_snapshot_uncovers_what_the_container_hides() {
    let script = "mkdir -p state covered tests secret; echo hunter2 | tee covered/file state/file tests/file secret/file
        mount -t tmpfs tmpfs covered";
    let gateway = with_media(script).args(["--isolation-upper-root", "/media/state"]).start();
    let workspaces =
        ["/media/covered", "/media/state", "/media/state/images", "/media/tests", "/proc/1", "/tmp", "/dev"];
    let label = json!({"version": 1, "over_container": true, "workspaces": workspaces});
    let layer = "mkdir -p media/covered media/state/images media/tests; ln -s /media/secret media/tests/link; ln -s /media/state other";
    gateway.import("odd", labelled(Image::default().layer(layer), &label));
    let session =
        gateway.create(json!({"image": "odd", "overlays": [{"path": "/"}], "hide": ["/media/tests/link"]}));
    assert_eq!(session.sh("find /media /other/ /tmp -type f"), "");
}
