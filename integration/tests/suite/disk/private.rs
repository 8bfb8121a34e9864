//! The private directories.

use isoexec_integration::{Gateway, json, text};

use super::assert_stopped;
use crate::fixtures::{STRANGER, await_no_state, owned_by, without_spares};
use crate::trees::layer_files_named;

#[test]
fn temporary_files_and_home_are_on_disk_and_go_with_their_last_user() {
    let gateway = without_spares().start();
    for id in [0, STRANGER] {
        let workspace = gateway.workspace();
        let session = gateway.session_over(&workspace, owned_by(id, &workspace));
        let places = "{/tmp,/var/tmp,~,/dev/shm,/run/lock}/mark";
        session.sh(&format!("echo x | tee {places}"));
        assert_eq!(layer_files_named(&gateway, "mark"), 3);

        let forks = session.post("/fork", json!({})).expect(201).json();
        let fork = gateway.attach(text(&forks["sessions"][0]["session_id"]));
        session.post("/rollback", json!({})).expect(200);
        assert_eq!(session.sh(&format!("cat {places} 2>&- || touch ~/new")), "");
        session.end();
        assert_eq!(fork.sh(&format!("touch ~/new; cat {places}")), "x\n".repeat(5));
        fork.end();
        await_no_state(&gateway);
    }
}

#[test]
fn those_on_disk_share_one_limit() {
    let gateway = Gateway::builder().args(["--isolation-upper-max-bytes", "5MiB"]).start();
    let session = gateway.session();
    session.sh("head -c 2M /dev/zero | tee /var/tmp/a ~/b > in-workspace");
    session.upload("/tmp/c", vec![0; 2 << 20]).expect_error(413, "TOO_LARGE");
    assert_stopped(&session, "head -c 2M /dev/zero > /tmp/c", "/tmp, /var/tmp and home");
}

#[test]
fn a_home_that_holds_the_upper_root_works() {
    let builder = without_spares();
    let home = builder.root().to_owned();
    let gateway = builder.env("HOME", &home).start();
    assert_eq!(gateway.session().sh("echo x > ~/mark; cat ~/mark"), "x\n");
    assert!(!home.join("mark").exists());
}
