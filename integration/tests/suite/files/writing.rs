//! Delete, move, permissions, replace and the directory routes.

use isoexec_integration::{Gateway, json, snapshot};

use super::{
    FileCalls, PROJECT, assert_denied, assert_invalid, assert_is_a_directory, assert_not_a_directory,
    every_write, in_modes, in_writable_modes,
};
use crate::trees::{Place, workspace_with};

#[test]
fn delete_removes_files_and_links_but_no_directory() {
    in_writable_modes(|session, _| {
        session.delete("/files?path=lines.txt&path=absent&path=link&path=src-link").expect(200);
        assert_is_a_directory([session.delete("/files?path=empty")]);
        assert_eq!(session.sh("echo * src/*"), "empty notes.txt src src/deep src/main.py\n");
    });
}

#[test]
fn move_makes_parents_and_replaces_its_destination() {
    in_writable_modes(|session, _| {
        let moves = json!([{"src": "notes.txt", "dest": "a/b/c"}, {"src": "a/b/c", "dest": "lines.txt"}]);
        session.post("/files/mv", moves).expect(200);
        session.rename("link", "a/link").expect(200);
        session.rename("lines.txt", "lines.txt").expect(200);
        let seen = session.edit("cat lines.txt; stat -c ' %a' lines.txt; readlink a/link; echo * a/*");
        assert_eq!(seen, "0123456789 640\nnotes.txt\na empty lines.txt src src-link a/b a/link\n");
        session.rename("absent", "x/y").expect_error_naming(404, "FILE_NOT_FOUND", "absent");
        assert_invalid([session.rename("src", "src/deep/inside")]);
    });
}

#[test]
fn a_batch_stops_at_its_first_failure() {
    in_writable_modes(|session, _| {
        let moves =
            ["notes.txt", "absent", "lines.txt"].map(|src| json!({"src": src, "dest": format!("to/{src}")}));
        session.post("/files/mv", json!(moves)).expect(404);
        assert_eq!(session.sh("echo *.txt to/*"), "lines.txt to/notes.txt\n");
    });
}

#[test]
fn a_batch_of_too_many_paths_is_refused_whole() {
    let gateway = Gateway::start();
    let session = gateway.session();
    let directories = (0..10_001).map(|name| (name.to_string(), json!({}))).collect();
    assert_invalid([session.post("/directories", serde_json::Value::Object(directories))]);
    assert_eq!(session.sh("ls"), "");
}

#[test]
fn permissions_set_mode_owner_and_group() {
    in_writable_modes(|session, _| {
        let changes = json!({
            "notes.txt": {"mode": 755, "owner": "daemon", "group": "4321"},
            "src": {"mode": 700, "owner": null, "group": null},
            "lines.txt": {"mode": 0, "owner": "77"},
        });
        session.post("/files/permissions", changes).expect(200);
        let seen = session.sh("stat -c '%a %U %g' notes.txt src; stat -c '%a %u' lines.txt; cat notes.txt");
        assert_eq!(seen, "755 daemon 4321\n700 root 0\n644 77\n0123456789");
        let info = session.info("notes.txt");
        assert_eq!((&info["owner"], &info["group"]), (&json!("daemon"), &json!("4321")));

        let change = |path: &str, fields| session.post("/files/permissions", json!({path: fields}));
        assert_invalid([
            change("src", json!({"mode": 789})),
            change("src", json!({"owner": "no-such-user"})),
        ]);
        change("absent", json!({"mode": 644})).expect_error(404, "FILE_NOT_FOUND");
    });
}

#[test]
fn replace_is_literal_counts_and_keeps_mode_and_owner() {
    in_writable_modes(|session, _| {
        session.sh("printf 'a.c abc a.ca.c' > notes.txt; chown 5:6 notes.txt");
        let edits =
            json!({"notes.txt": {"old": "a.c", "new": "$0a.c"}, "lines.txt": {"old": "?", "new": ""}});
        let counts = session.post("/files/replace", edits).expect(200).json();
        assert_eq!(counts, json!({"notes.txt": {"replacedCount": 3}, "lines.txt": {"replacedCount": 0}}));
        let seen = session.sh("cat notes.txt; stat -c ' %a %u:%g' notes.txt");
        assert_eq!(seen, "$0a.c abc $0a.c$0a.c 640 5:6\n");
        assert_invalid([session.replace("notes.txt", "", "x")]);
        session.replace("absent", "a", "b").expect_error(404, "FILE_NOT_FOUND");
    });
}

#[test]
fn replace_finds_matches_all_through_a_large_file() {
    in_writable_modes(|session, _| {
        let content = "needle.".repeat(300_000);
        session.upload("large", &content).expect(200);
        let reply = session.replace("large", "needle", "pin").expect(200).json();
        assert_eq!(reply["large"]["replacedCount"], 300_000);
        assert!(session.download("large").text() == content.replace("needle", "pin"));
    });
}

#[test]
fn replaces_in_one_file_at_once_all_take_effect() {
    in_writable_modes(|session, _| {
        let filler = ".".repeat(4 << 20);
        session.upload("shared", format!("abcdefgh{filler}")).expect(200);
        std::thread::scope(|scope| {
            for letter in ('a'..='h').map(String::from) {
                scope.spawn(move || session.replace("shared", &letter, &letter.to_uppercase()).expect(200));
            }
        });
        assert_eq!(session.sh("head -c 9 shared"), "ABCDEFGH.");
    });
}

#[test]
fn a_replace_does_not_undo_an_upload_beside_it() {
    in_writable_modes(|session, _| {
        session.upload("shared", "old".repeat(1 << 20)).expect(200);
        std::thread::scope(|scope| {
            scope.spawn(|| session.replace("shared", "old", "edited").expect(200));
            session.info("shared");
            session.upload("shared", "new").expect(200);
        });
        assert_eq!(session.sh("head -c 9 shared"), "new");
    });
}

#[test]
fn a_file_cannot_go_to_a_path_that_ends_in_a_slash() {
    in_writable_modes(|session, _| {
        let to = |dest| [session.rename("notes.txt", dest), session.upload(dest, "text")];
        assert_is_a_directory(to("absent/"));
        assert_not_a_directory(to("lines.txt/"));
        session.rename("src/", "moved/").expect(200);
        assert_eq!(session.sh("test ! -e absent; head -qc 3 notes.txt lines.txt moved/main.py"), "012onesrc");
    });
}

#[test]
fn making_directories_leaves_existing_ones_as_they_are() {
    in_writable_modes(|session, _| {
        let wanted =
            json!({"a/b/c": {"mode": 770, "owner": "12", "group": "13"}, "d": {}, "src": {"mode": 700}});
        session.post("/directories", wanted).expect(200);
        let seen = session.sh("stat -c '%a %u:%g' a/b/c d src; echo src/*");
        assert_eq!(seen, "770 12:13\n755 0:0\n755 0:0\nsrc/deep src/main.py\n");
        assert_not_a_directory(
            ["notes.txt", "notes.txt/a"].map(|path| session.post("/directories", json!({path: {}}))),
        );
    });
}

#[test]
fn deleting_directories_is_recursive_and_follows_no_link() {
    in_writable_modes(|session, _| {
        session.sh("ln -s ../src empty/link; touch src/deep/new");
        session.delete("/directories?path=empty&path=absent&path=src-link&path=src/deep").expect(200);
        assert_eq!(session.sh("echo * src/*"), "lines.txt link notes.txt src src/main.py\n");
        session.post("/directories", json!({"src/deep": {}})).expect(200);
        assert_eq!(session.sh("ls -A src/deep"), "", "the deleted contents came back");
    });
}

#[test]
fn every_write_to_a_read_only_workspace_is_403() {
    in_modes(vec![json!({"mode": "ro"})], |session, workspace| {
        let before = snapshot(workspace);
        assert_denied(every_write(session, "src", "src/main.py"));
        assert_eq!(snapshot(workspace), before);
    });
}

#[test]
fn writes_reach_the_real_workspace_only_in_rw() {
    let gateway = Gateway::start();
    for mode in super::writable_modes() {
        let workspace = workspace_with(&gateway, PROJECT);
        let before = snapshot(&workspace);
        let session = gateway.session_over(&workspace, json!({"workspace": mode}));
        for reply in every_write(&session, "src", "src/main.py") {
            reply.expect(200);
        }
        assert_eq!(
            session.sh("echo src/*; cat src/moved"),
            "src/made src/moved src/new src/unpacked\noverwrotten"
        );
        if mode["mode"] == "rw" {
            workspace.tree().assert_is(&session.tree(), "the workspace");
        } else {
            assert_eq!(snapshot(&workspace), before);
        }
    }
}
