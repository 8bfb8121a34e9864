//! File calls have the session's rights, not the daemon's.

use isoexec_integration::{Gateway, Session, json};

use super::{FileCalls, PROJECT, assert_denied, every_read, every_write, writable_modes};
use crate::trees::{Place, workspace_with};

/// Runs a test as uid 1234, which owns the workspace and `mine` but not `src`, and cannot enter `closed`.
fn as_another_user(test: impl Fn(&Session)) {
    let gateway = Gateway::start();
    let owners = "put closed/secret; chmod 700 closed; put mine/file; chown -R 1234:5678 mine; chown 1234 .";
    for mode in writable_modes() {
        println!("-- {mode}");
        let workspace = workspace_with(&gateway, &format!("{PROJECT}\n{owners}"));
        test(&gateway.session_over(&workspace, json!({"workspace": mode, "uid": 1234, "gid": 5678})));
    }
}

#[test]
fn what_the_uid_cannot_read_is_403() {
    as_another_user(|session| {
        assert_denied(every_read(session, "closed", "closed/secret"));
        // The file is readable by root's group, which the session must not have kept.
        assert_denied([session.download("notes.txt"), session.download("link")]);
        assert_eq!(session.download("src/main.py").expect(200).text(), "src/main.py");
        for reply in [session.search(".", "*"), session.get("/directories/list?path=.&depth=5")] {
            let found = reply.expect(200).text();
            assert!(found.contains("main.py") && !found.contains("secret"), "{found}");
        }
    });
}

#[test]
fn what_the_uid_cannot_write_is_403() {
    as_another_user(|session| {
        let view = || session.sh("find src mine -printf '%p %m %U\n' | sort; cat src/main.py mine/file");
        let before = view();
        assert_denied(every_write(session, "src", "src/main.py"));
        assert_denied([
            session.post("/files/permissions", json!({"mine/file": {"owner": "root"}})),
            session.upload_with(json!({"path": "mine/file", "owner": "root", "mode": 4755}), "x"),
        ]);
        assert_eq!(view(), before);
    });
}

#[test]
fn a_file_that_the_shell_cannot_write_is_not_replaced() {
    as_another_user(|session| {
        assert_eq!(session.run("echo x > lines.txt").exit_code, 1);
        assert_denied([session.upload("lines.txt", "x"), session.replace("lines.txt", "one", "1")]);
    });
}

#[test]
fn what_the_routes_make_belongs_to_the_uid() {
    as_another_user(|session| {
        session.upload("a/b/file", "x").expect(200);
        session.post("/directories", json!({"c/d": {}})).expect(200);
        session.rename("mine/file", "e/file").expect(200);
        session.replace("e/file", "mine", "ours").expect(200);
        assert_eq!(session.edit("find a c e -printf '%U:%G\n' | uniq"), "1234:5678\n");
        session.edit("echo more >> a/b/file; rm -r a c e");
    });
}
