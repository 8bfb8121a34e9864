//! Uploads: whole, malformed, cut off and too large.

use std::io::Read;
use std::net::Shutdown;

use isoexec_integration::{Gateway, Multipart, eventually, json};

use super::{FileCalls, PROJECT, assert_is_a_directory, assert_not_a_directory, in_writable_modes};
use crate::trees::{Place, workspace_with};

const MIB: usize = 1 << 20;

#[test]
fn one_request_carries_many_files_with_their_metadata() {
    in_writable_modes(|session, _| {
        let form = Multipart::default()
            .file(json!({"path": "a/b/plain", "owner": null, "group": null}), "1")
            .file(json!({"path": "tool", "mode": 777, "owner": "daemon", "group": "99"}), "22")
            .file(json!({"path": "notes.txt"}), "333")
            .file(json!({"path": "lines.txt", "mode": 600}), "");
        session.request("POST", "/files/upload").multipart(&form).send().expect(200);
        let seen = session.sh("stat -c '%a %U %g %s' a/b/plain tool notes.txt lines.txt; stat -c %a a a/b");
        assert_eq!(seen, "644 root 0 1\n777 daemon 99 2\n640 root 0 3\n600 root 0 0\n755\n755\n");
    });
}

#[test]
fn a_malformed_upload_says_which_part_is_wrong() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), json!({}));
    let before = session.tree();
    let form = Multipart::default;
    for (form, code) in [
        (form().part("file", "x"), "INVALID_FILE_METADATA"),
        (form().part("metadata", "{").part("file", "x"), "INVALID_FILE_METADATA"),
        (form().file(json!({"path": ""}), "x"), "INVALID_FILE_METADATA"),
        (form().part("metadata", r#"{"path": "a"}"#), "INVALID_FILE_CONTENT"),
    ] {
        session.request("POST", "/files/upload").multipart(&form).send().expect_error(400, code);
    }
    session.post("/files/upload", json!({"path": "a"})).expect_error(400, "INVALID_FILE");
    session.upload_with(json!({"path": "a", "mode": 999}), "x").expect(400);
    assert_is_a_directory([session.upload("src", "x")]);
    assert_not_a_directory([session.upload("notes.txt/a", "x")]);
    session.tree().assert_is(&before, "the workspace");
}

#[test]
fn the_old_file_stays_until_the_upload_is_whole() {
    in_writable_modes(|session, _| {
        let (mut connection, rest) = session.begin_upload("notes.txt", 16 * MIB);
        assert_eq!(session.sh("cat notes.txt"), "0123456789");
        connection.send(rest);
        assert_eq!(connection.status(), 200);
        assert_eq!(session.sh("tr -d x < notes.txt; wc -c < notes.txt"), format!("{}\n", 16 * MIB));
    });
}

#[test]
fn an_upload_that_is_cut_off_leaves_no_trace() {
    in_writable_modes(|session, _| {
        let before = session.tree();
        let (mut connection, _) = session.begin_upload("notes.txt", 4 * MIB);
        connection.socket.shutdown(Shutdown::Write).unwrap();
        // The connection closes, or is reset, once the gateway has given the upload up.
        let _ = connection.socket.read_to_end(&mut Vec::new());
        eventually("nothing is left of the upload", || session.tree().0 == before.0);

        let form = Multipart::default().file(json!({"path": "notes.txt"}), [b'x'; 5000]);
        let request = session.request("POST", "/files/upload").header("Content-Type", &form.content_type());
        request.body(&form.bytes()[..4000]).send().expect_error(400, "INVALID_FILE");
        eventually("nothing is left of the unfinished form", || session.tree().0 == before.0);
    });
}

#[test]
fn an_upload_over_the_limit_is_413_and_the_session_lives() {
    let gateway = Gateway::builder().args(["--isolation-upper-max-bytes", "2MiB"]).start();
    let own_limit = json!({"enabled": true, "max_size_bytes": MIB});
    for (persist, size) in [(json!(true), 3 * MIB), (json!(false), 3 * MIB), (own_limit, 3 * MIB / 2)] {
        println!("-- {persist}");
        let workspace = workspace_with(&gateway, PROJECT);
        let session = gateway.session_over(&workspace, json!({"workspace": {"persist": persist}}));
        session.upload("notes.txt", vec![b'x'; size]).expect_error(413, "TOO_LARGE");
        session.tree().assert_is(&workspace.tree(), "the session's view");
        session.upload("fits", vec![b'x'; MIB / 2]).expect(200);
        assert_eq!(session.state()["status"], "active");
    }
}

#[test]
fn uploads_add_up_to_the_limit() {
    let gateway = Gateway::start();
    let session =
        gateway.session_with(json!({"workspace": {"persist": {"enabled": true, "max_size_bytes": MIB}}}));
    let statuses = ["a", "b", "c"].map(|name| session.upload(name, vec![b'x'; 400_000]).status);
    assert_eq!(statuses, [200, 200, 413]);
    session.delete("/files?path=a").expect(200);
    session.upload("c", vec![b'x'; 400_000]).expect(200);
}

#[test]
fn racing_uploads_and_downloads_never_show_a_mixture() {
    in_writable_modes(|session, _| {
        let versions =
            [b'a', b'b', b'c'].map(|byte| vec![byte; 200_000 + usize::from(byte - b'a') * 600_000]);
        session.upload("shared", &versions[0]).expect(200);
        std::thread::scope(|scope| {
            for version in &versions {
                scope.spawn(|| {
                    for _ in 0..8 {
                        session.upload("shared", &*version).expect(200);
                        assert!(versions.contains(&session.download("shared").expect(200).bytes));
                    }
                });
            }
        });
    });
}
