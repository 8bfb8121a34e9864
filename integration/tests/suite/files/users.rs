//! `?user=`: a call has that user's rights, and what it makes is that user's.

use isoexec_integration::{Gateway, Multipart, Reply, Session, Value, json};

use super::{PROJECT, assert_denied, tar_of};
use crate::trees::workspace_with;

/// Calls every route as `user`, each on names of its own in `directory`, which holds `file`, `old` and `sub/file`.
fn every_call(session: &Session, user: &str, directory: &str) -> Vec<Reply> {
    let call = |method, route| session.request(method, route).query("user", user);
    let at = |name: &str| format!("{directory}/{name}");
    let on_path = |method, route, name| call(method, route).query("path", at(name)).send();
    let post = |route, body: Value| call("POST", route).json(&body).send();
    let form = Multipart::default().file(json!({"path": at("new/uploaded")}), "x");
    vec![
        on_path("GET", "/files/info", "file"),
        on_path("GET", "/files/download", "file"),
        on_path("GET", "/files/search", "sub"),
        on_path("GET", "/files/archive", "sub"),
        on_path("GET", "/directories/list", "sub"),
        call("POST", "/files/upload").multipart(&form).send(),
        call("POST", "/files/archive").query("path", at("unpacked")).body(tar_of(&["a/b"])).send(),
        post("/files/replace", json!({at("file"): {"old": "i", "new": "o"}})),
        post("/files/permissions", json!({at("file"): {"mode": 600}})),
        post("/directories", json!({at("made/here"): {}})),
        post("/files/mv", json!([{"src": at("file"), "dest": at("moved/file")}])),
        on_path("DELETE", "/files", "old"),
        on_path("DELETE", "/directories", "sub"),
    ]
}

#[test]
fn every_route_acts_as_the_user() {
    let gateway = Gateway::start();
    let setup = "for top in closed open; do put $top/file; put $top/old; put $top/sub/file; done
        chmod 700 closed; chmod 755 .; chown -R daemon:daemon open";
    let session = gateway.session_over(&workspace_with(&gateway, setup), json!({}));
    assert_denied(every_call(&session, "daemon", "closed"));
    for reply in every_call(&session, "daemon", "open") {
        reply.expect(200);
    }
    assert_eq!(session.sh("find open -printf '%u:%g\n' | uniq"), "daemon:daemon\n");
    assert_eq!(session.sh("cd open; echo */*"), "made/here moved/file new/uploaded unpacked/a\n");
    for reply in every_call(&session, "no-such-user", "open") {
        reply.expect_error_naming(400, "INVALID_REQUEST_BODY", "no-such-user");
    }
    session.post("/directories?user=1234:77", json!({"/tmp/numbered": {}})).expect(200);
    assert_eq!(session.sh("stat -c %u:%g /tmp/numbered"), "1234:77\n");
}

#[test]
fn on_the_pods_root_a_session_that_is_not_root_can_name_only_itself() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), json!({"uid": 1234, "gid": 1234}));
    for user in ["root", "0", "1234:0"] {
        assert_denied(every_call(&session, user, "/tmp"));
    }
    session.post("/directories?user=1234", json!({"~/own": {}})).expect(200);
    assert_eq!(session.sh("stat -c %u:%g ~/own"), "1234:1234\n");
}
