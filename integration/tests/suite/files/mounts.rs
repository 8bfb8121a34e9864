//! File routes on mounts other than the first workspace.

use std::fs;

use isoexec_integration::{Gateway, json, snapshot};

use super::{FileCalls, PROJECT, assert_denied, assert_invalid, every_read, every_write};
use crate::trees::{Place, workspace_with};

#[test]
fn every_writable_mount_is_served_as_the_shell_sees_it() {
    let gateway = Gateway::builder().allow_writable().start();
    let [first, second, direct, extra, source] = [(); 5].map(|()| workspace_with(&gateway, PROJECT));
    let bound = gateway.root().join("bound");
    let session = gateway.create(json!({
        "overlays": [{"path": first}, {"path": second, "persist": false}, {"path": direct, "mode": "rw"}],
        "extra_writable": [extra],
        "binds": [{"source": source, "dest": bound}],
    }));
    session.edit("mkdir /tmp/own; cp -r src /tmp/own");
    for mount in [&second, &direct, &extra, &bound, &"/tmp/own".into()] {
        let directory = format!("{}/src", mount.display());
        let file = format!("{directory}/main.py");
        let reads = every_read(&session, &directory, &file);
        for reply in reads.into_iter().chain(every_write(&session, &directory, &file)) {
            reply.expect(200);
        }
        assert_eq!(session.sh(&format!("cat {directory}/moved")), "overwrotten");
        assert_invalid([session.rename("notes.txt", &format!("{directory}/notes.txt"))]);
    }
    let written = [first, second, direct, extra, source].map(|host| host.join("src/moved").exists());
    assert_eq!(written, [false, false, true, true, true]);
    assert_eq!(session.changes(), [""; 0]);
}

#[test]
fn a_read_only_bind_is_read_and_not_written() {
    let gateway = Gateway::builder().allow_writable().start();
    let source = workspace_with(&gateway, PROJECT);
    let before = snapshot(&source);
    let workspace = gateway.workspace();
    let binds = json!([{"source": source, "dest": workspace.join("data"), "readonly": true}]);
    let session = gateway.session_over(&workspace, json!({"binds": binds}));
    assert_eq!(session.download("data/notes.txt").expect(200).text(), "0123456789");
    assert_denied(every_write(&session, "data/src", "data/src/main.py"));
    assert_eq!(snapshot(&source), before);
}

#[test]
fn a_deeper_workspace_covers_a_shallower_one() {
    let gateway = Gateway::start();
    let outer = workspace_with(&gateway, PROJECT);
    let session =
        gateway.create(json!({"overlays": [{"path": outer}, {"path": outer.join("src"), "mode": "rw"}]}));
    session.upload("src/inner", "real").expect(200);
    session.upload("src-outer", "private").expect(200);
    assert_eq!(session.sh("cat src/inner src-outer"), "realprivate");
    assert_eq!(fs::read_to_string(outer.join("src/inner")).unwrap(), "real");
    assert!(!outer.join("src-outer").exists());
}

#[test]
fn each_session_is_served_its_own_tmp() {
    let gateway = Gateway::start();
    let (one, other) = (gateway.session(), gateway.session());
    let path = format!("/tmp/{}", one.id);
    one.upload(&path, "private").expect(200);
    assert_eq!(one.sh(&format!("cat {path}")), "private");
    other.download(&path).expect_error(404, "FILE_NOT_FOUND");
    assert!(!fs::exists(&path).unwrap());
}

#[test]
fn what_is_hidden_from_the_shell_is_hidden_from_the_routes() {
    let gateway = Gateway::start();
    for mode in ["overlay", "rw"] {
        let workspace =
            workspace_with(&gateway, "put keys/secret.pem classified; put .env classified; put open");
        let before = snapshot(&workspace);
        let hide = [workspace.join("keys"), workspace.join(".env")];
        let session = gateway.session_over(&workspace, json!({"workspace": {"mode": mode}, "hide": hide}));
        let replies =
            [session.download("keys/secret.pem"), session.download(".env"), session.search(".", "*.pem")];
        for reply in replies {
            let leaked = reply.text().contains("classified") || reply.text().contains("modified_at");
            assert!(reply.status < 500 && !leaked, "{reply:?}");
        }
        for reply in
            [session.upload(".env", "x"), session.upload("keys/new", "x"), session.rename("keys", "k")]
        {
            assert!([400, 403].contains(&reply.status), "{reply:?}");
        }
        assert_eq!(session.download("open").expect(200).text(), "open");
        assert!(snapshot(&workspace).into_values().skip(1).eq(before.into_values().skip(1)));
    }
}
