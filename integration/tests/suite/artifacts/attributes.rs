//! Modes, owners, times and extended attributes: what `changes` shows of them, and what a commit writes.

use isoexec_integration::{Gateway, Session, Value, json};

use super::{PROJECT, sorted};
use crate::fixtures::assert_has;
use crate::trees::{Calls, Place, layer, on_disk, on_each_upper, workspace_with};

/// Gives the file `$1` the capability `cap_net_bind_service=p`.
const SET_CAPABILITY: &str =
    r#"py 'os.setxattr(sys.argv[1], "security.capability", bytes([0, 0, 0, 2, 0, 4] + [0] * 14))'"#;

#[track_caller]
fn entry(session: &Session, path: &str) -> Value {
    let reply = session.get("/changes").expect(200).json();
    let found = reply["changes"].as_array().unwrap().iter().find(|entry| entry["path"] == path);
    found.unwrap_or_else(|| panic!("{path} is not in {reply}")).clone()
}

#[test]
fn changes_show_mode_and_owner_where_they_are_new() {
    on_each_upper(|gateway, fields| {
        let session = gateway.session_over(&workspace_with(gateway, PROJECT), fields);
        session.edit("put new; chmod 4755 kept; chown 7:8 dir; echo more >> edited; rm removed");
        for (path, expected) in [
            ("new", json!({"change": "added", "mode": 644, "uid": 0, "gid": 0})),
            ("kept", json!({"change": "modified", "mode": 4755, "uid": 0, "gid": 0})),
            ("dir", json!({"change": "modified", "mode": 755, "uid": 7, "gid": 8})),
            ("edited", json!({"change": "modified", "mode": null, "uid": null, "gid": null})),
            ("removed", json!({"change": "deleted", "mode": null, "uid": null, "gid": null})),
        ] {
            assert_has(&entry(&session, path), expected);
        }
    });
}

#[test]
fn a_change_to_the_workspace_s_own_directory_is_listed() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, PROJECT);
        let session = gateway.session_over(&workspace, fields);
        session.sh("chown 4242 .; chmod 2777 .");
        assert_eq!(session.changes(), ["modified ."]);
        assert_has(&entry(&session, "."), json!({"type": "directory", "mode": 2777, "uid": 4242, "gid": 0}));
        session.commit(json!({}));
        assert_eq!(workspace.edit("stat -c '%a %u' ."), "2777 4242\n");
        session.assert_unchanged();
    });
}

#[test]
fn a_directory_s_time_is_a_change_only_if_it_was_set() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, &format!("{PROJECT}; touch -d @1500000000 . * dir/sub"));
        let session = gateway.session_over(&workspace, fields);
        session.sh("touch brief dir/brief dir/sub; rm brief dir/brief");
        session.assert_unchanged();
        session.sh("touch -d @1000000000 old; touch kept");
        assert_eq!(session.changes(), ["modified kept", "modified old"]);
    });
}

#[test]
fn a_commit_clears_the_special_bits_that_the_session_added() {
    on_each_upper(|gateway, fields| {
        let workspace = workspace_with(gateway, &format!("{PROJECT}; put found; chmod 4755 found"));
        let session = gateway.session_over(&workspace, fields);
        session.edit("put new; chmod 6755 new; chmod 2755 kept dir; touch -d @1000 found");
        assert_eq!(sorted(&session.commit(json!({}))["cleared"]), ["kept", "new"]);
        let modes = "stat -c %a new kept dir found | xargs";
        assert_eq!(workspace.edit(modes), "755 755 2755 4755\n");
        session.commit(json!({}));
        assert_eq!(workspace.edit(modes), "755 755 2755 4755\n", "after a second commit");
    });
}

#[test]
fn special_bits_and_capabilities_are_kept_only_on_request() {
    let gateway = Gateway::start();
    for (keep, cleared, expected) in
        [(false, vec!["able", "setuid"], "755\n[]\n"), (true, vec![], "4755\n['security.capability']\n")]
    {
        // A session may lack the right to set a capability, but it can move a file that has one.
        let workspace = workspace_with(&gateway, &format!("put found; {SET_CAPABILITY} found"));
        let session = gateway.session_over(&workspace, on_disk());
        session.edit("put setuid; chmod 4755 setuid; mv found able");
        let reply = session.commit(json!({"keep_special_bits": keep}));
        assert_eq!(reply.get("cleared").map(sorted).unwrap_or_default(), cleared);
        assert_eq!(workspace.edit(r#"stat -c %a setuid; py 'print(os.listxattr("able"))'"#), expected);
    }
}

/// Before Linux 6.6, tmpfs cannot hold the attributes of what is copied up to it.
#[test]
fn an_upper_in_memory_keeps_the_workspace_s_extended_attributes() {
    let gateway = Gateway::start();
    let setup = "put dir/file; for path in . dir dir/file; do xattr $path user.k $path; done";
    let show =
        r#"py 'print(*(os.getxattr(path, "user.k").decode() for path in sys.argv[1:]))' . dir dir/file"#;
    let workspace = workspace_with(&gateway, setup);
    let session = gateway.session_over(&workspace, json!({"workspace": {"persist": false}}));
    session.edit("echo more >> dir/file; put top");
    assert_eq!(session.changes(), ["added top", "modified dir/file"]);
    let patched = layer::applied(&gateway, &workspace, &session.diff());
    assert_eq!(patched.edit(show), ". dir dir/file\n", "the diff");
    session.commit(json!({}));
    assert_eq!(workspace.edit(&format!("{show}; cat dir/file")), ". dir dir/file\ndir/filemore\n");
}
