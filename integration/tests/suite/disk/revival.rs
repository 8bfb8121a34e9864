//! Going on from a checkpoint of a session that died of its size.

use isoexec_integration::{Gateway, json, text};

use super::{assert_stopped, limited_to};

#[test]
fn its_checkpoints_can_be_forked_and_rolled_back_to() {
    let gateway = Gateway::start();
    let session = gateway.session_with(limited_to(2));
    session.sh("KEPT=yes; echo a > file; echo b > /tmp/file");
    let checkpoint = session.post("/checkpoints", json!({})).expect(201).json()["checkpoint_id"].clone();
    let from = json!({"checkpoint_id": checkpoint});
    let look = "echo $KEPT * $(cat file /tmp/file)";

    for _ in 0..2 {
        let outgrow = "KEPT=no; echo c >> /tmp/file; head -c 6M /dev/zero > large";
        assert_stopped(&session, outgrow, "over its limit");
        session.post("/checkpoints", json!({})).expect_error(409, "SESSION_DEAD");
        session.post("/fork", json!({})).expect_error(409, "SESSION_DEAD");
        let forks = session.post("/fork", from.clone()).expect(201).json();
        assert_eq!(gateway.attach(text(&forks["sessions"][0]["session_id"])).sh(look), "yes file a b\n");

        session.post("/rollback", from.clone()).expect(200);
        assert_eq!(session.state()["status"], "active");
        assert_eq!(session.sh(look), "yes file a b\n");
    }
}
