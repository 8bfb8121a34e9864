//! What `changes` lists and what a diff holds.

use isoexec_integration::{Gateway, json, text};

use super::{PROJECT, contents, edited_session};
use crate::fixtures::{assert_has, persisted};
use crate::trees::{Calls, Place, layer, on_disk, on_each_upper, workspace_with};

#[test]
fn changes_give_path_change_type_and_size() {
    on_each_upper(|gateway, fields| {
        let (session, _) = edited_session(gateway, fields);
        session.sh("ln -s kept link; cat kept dir/sub/two; touch brief; rm brief");
        let expected = "added dir/added, added link, added new, added new/file, deleted old, deleted removed";
        assert_eq!(session.changes().join(", "), format!("{expected}, modified edited"));

        let reply = session.get("/changes").expect(200).json();
        assert_eq!(reply["stale"], false);
        let entry =
            |path| reply["changes"].as_array().unwrap().iter().find(|one| one["path"] == path).unwrap();
        assert_eq!(
            entry("edited"),
            &json!({"path": "edited", "change": "modified", "type": "file", "size": 7})
        );
        let types = ["link", "new", "old", "removed"].map(|path| text(&entry(path)["type"]));
        assert_eq!(types, ["symlink", "directory", "directory", "file"]);
    });
}

#[test]
fn changes_see_through_renamed_and_replaced_directories() {
    let gateway = Gateway::start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), json!({}));
    session.edit("mv old moved; rm -r dir; put dir/one again");
    let expected = "added moved, added moved/three, deleted dir/sub, deleted old, modified dir/one";
    assert_eq!(session.changes().join(", "), expected);
    assert_eq!(layer::file_names(&session.diff()), [".wh.old", "dir/.wh.sub", "dir/one", "moved/three"]);
}

#[test]
fn an_untouched_session_has_no_changes_and_an_empty_diff() {
    on_each_upper(|gateway, fields| {
        let session = gateway.session_over(&workspace_with(gateway, PROJECT), fields);
        session.sh("grep -r . .; touch /tmp/a /var/tmp/b ~/c");
        session.assert_unchanged();
        assert_has(&session.commit(json!({})), json!({"committed": 0, "skipped": []}));
    });
}

#[test]
fn a_diff_holds_only_the_changes_with_whiteouts_as_plain_names() {
    let gateway = Gateway::start();
    let (session, _) = edited_session(&gateway, on_disk());
    let reply = session.get("/diff").expect(200);
    assert_eq!(reply.header("Content-Type"), Some("application/gzip"));
    assert_eq!(
        layer::file_names(&reply.bytes),
        [".wh.old", ".wh.removed", "dir/added", "edited", "new/file"]
    );

    session.edit("mv dir moved; put old/again");
    for member in layer::members(&session.diff()) {
        assert!(member.kind.is_dir() || member.kind.is_file(), "{:?} is {:?}", member.path, member.kind);
        assert!(!member.records.keys().any(|key| key.contains("overlay")), "{:?}", member.records);
    }
}

#[test]
fn a_file_named_like_a_whiteout_never_turns_into_a_deletion() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, json!({}));
    session.edit("put .wh.kept");
    session.get("/diff").expect_error_naming(409, "CONFLICT", ".wh.kept");
    assert!(session.changes().contains(&"added .wh.kept".into()));
    let rest = session.get("/diff?exclude=.wh.kept").expect(200).bytes;
    assert_eq!(layer::file_names(&rest), [".wh.old", ".wh.removed", "dir/added", "edited", "new/file"]);
    assert_eq!(layer::file_names(&session.get("/diff?path=new").expect(200).bytes), ["new/file"]);
    session.commit(json!({}));
    assert_eq!(workspace.edit("cat kept .wh.kept"), "kept.wh.kept");
}

#[test]
fn a_diff_keeps_a_deletion_that_the_host_has_made_too() {
    for has_checkpoint in [false, true] {
        on_each_upper(|gateway, fields| {
            let workspace = workspace_with(gateway, PROJECT);
            let session = gateway.session_over(&workspace, fields);
            session.sh("rm -r removed old dir/one");
            if has_checkpoint {
                session.checkpoint();
            }
            workspace.edit("rm -r removed old dir/one");
            assert_eq!(session.changes(), ["deleted dir/one", "deleted old", "deleted removed"]);
            assert_eq!(layer::file_names(&session.diff()), [".wh.old", ".wh.removed", "dir/.wh.one"]);
            session.commit(json!({}));
        });
    }
}

#[test]
fn umoci_unpacks_a_diff_with_sparse_files_and_deletions() {
    let gateway = Gateway::start();
    let (session, workspace) = edited_session(&gateway, json!({}));
    session.edit("truncate -s 10M sparse void; echo x >> sparse; rm -r dir; put dir/anew");
    let archive = session.diff();
    let members = layer::members(&archive);
    let sparse = members.iter().find(|member| member.path.ends_with("sparse")).unwrap();
    assert!(sparse.kind.is_file(), "{:?}", sparse.kind);
    assert_eq!([&sparse.records["GNU.sparse.major"], &sparse.records["GNU.sparse.minor"]], [b"1", b"0"]);

    let scratch = gateway.directory("image");
    std::fs::write(scratch.join("diff.tar.gz"), archive).unwrap();
    scratch.edit(&format!(
        "tar -cf base.tar -C {workspace:?} .; gunzip diff.tar.gz
        umoci init --layout oci; umoci new --image oci:test
        for layer in base.tar diff.tar; do umoci raw add-layer --image oci:test $layer; done
        umoci unpack --image oci:test bundle"
    ));
    let unpacked = scratch.join("bundle/rootfs").tree().without_times();
    unpacked.assert_is(&session.tree().without_times(), "the image");
}

#[test]
fn a_diff_over_the_limit_is_413_and_commit_still_works() {
    let gateway = Gateway::builder().args(["--isolation-diff-max-bytes", "1MiB"]).start();
    let workspace = workspace_with(&gateway, "mkdir big; head -c 2M /dev/urandom > big/file");
    let session = gateway.session_over(&workspace, json!({}));
    session.sh("head -c 600K /dev/urandom > first");
    assert_eq!(layer::file_names(&session.diff()), ["first"]);
    for (grow, undo) in [("cp first second", "rm second"), ("mv big moved", "true")] {
        session.sh(grow);
        session.get("/diff").expect_error(413, "TOO_LARGE");
        session.sh(undo);
    }
    session.commit(json!({}));
    assert_eq!(workspace.edit("echo * */*"), "first moved moved/file\n");
}

#[test]
fn a_large_diff_is_one_valid_archive() {
    let gateway = Gateway::start();
    let session = gateway.session();
    session.edit(
        "head -c 5M /dev/urandom > noise; seq 600000 > numbers; for n in {1..300}; do echo $n > $n; done",
    );
    let patched = layer::applied(&gateway, &gateway.workspace(), &session.diff());
    assert_eq!(patched.edit("cksum *"), session.edit("cksum *"));
}

#[test]
fn the_workspace_parameter_picks_one_of_several_overlays() {
    let gateway = Gateway::start();
    let [direct, first, second] = [(); 3].map(|()| gateway.workspace());
    let overlays =
        json!([{"path": direct, "mode": "rw"}, {"path": first}, {"path": second, "persist": false}]);
    let session = gateway.create(json!({"overlays": overlays}));
    session.edit(&format!("put {}/one 1; put {}/two 2", first.display(), second.display()));
    let on_second =
        |method, route| session.request(method, route).query("workspace", second.to_str().unwrap());

    assert_eq!(session.changes(), ["added one"]);
    assert_eq!(on_second("GET", "/changes").send().json()["changes"][0]["path"], "two");
    assert_eq!(layer::file_names(&on_second("GET", "/diff").send().expect(200).bytes), ["two"]);
    on_second("POST", "/apply").body(session.diff()).send().expect(200);
    on_second("POST", "/commit").send().expect(200);
    assert_eq!([contents(&first), contents(&second)], ["", "one=1 two=2"]);
    assert_eq!(session.changes(), ["added one"]);
    session.get("/changes?workspace=/no/such").expect_error_naming(400, "INVALID_REQUEST_BODY", "/no/such");
}

#[test]
fn a_session_without_an_overlay_has_no_artifacts() {
    let gateway = Gateway::start();
    for mode in ["rw", "ro"] {
        let session = gateway.session_with(json!({"workspace": {"mode": mode}}));
        for reply in [session.get("/changes"), session.get("/diff"), session.post("/commit", json!({}))] {
            reply.expect_error_naming(400, "INVALID_REQUEST_BODY", "overlay");
        }
    }
}

#[test]
fn the_create_reply_links_to_the_artifacts_of_a_persisted_session() {
    let gateway = Gateway::start();
    assert!(gateway.session_with(on_disk()).created["artifacts"].is_null());
    let (session, workspace) = edited_session(&gateway, persisted());
    let (root, links) = (gateway.at(""), &session.created["artifacts"]);
    assert_eq!(layer::file_names(&root.get(text(&links["diff_url"])).expect(200).bytes).len(), 5);
    root.request("POST", text(&links["commit_url"])).send().expect(200);
    workspace.tree().assert_is(&session.tree(), "the workspace");
}

#[test]
fn an_owned_workspace_keeps_its_original_owners_in_diff_and_commit() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, &format!("{PROJECT}; chown -R 500:600 ."));
    let fields = json!({"workspace": {"own": true}, "uid": 1234, "gid": 5678});
    let session = gateway.session_over(&workspace, fields);
    session.edit(&format!("{}; mv dir moved", super::EDITS));
    session.upload("uploaded", "x").expect(200);
    let owners = "find . -printf '%U:%G\n' | sort -u";
    assert_eq!(layer::applied(&gateway, &workspace, &session.diff()).edit(owners), "500:600\n");
    session.commit(json!({}));
    assert_eq!(contents(&workspace), contents(&session));
    assert_eq!([workspace.edit(owners), session.edit(owners)], ["500:600\n", "1234:5678\n"]);
}
