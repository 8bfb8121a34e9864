//! The session's uid, name and home.

use std::os::unix::fs::MetadataExt;

use isoexec_integration::{Gateway, json, merged, write_file};

use crate::fixtures::{STRANGER, assert_fails, owned_by, read, with_media};
use crate::trees::Calls;

#[test]
fn a_uid_with_no_passwd_entry_is_real_and_has_a_name_and_a_home() {
    let gateway = Gateway::builder().prefix(["setpriv", "--groups", "4,27"]).start();
    let workspace = gateway.workspace();
    let fields = merged(owned_by(STRANGER, &workspace), json!({"gid": 777, "workspace": {"mode": "rw"}}));
    let session = gateway.session_over(&workspace, fields);
    assert_eq!(session.created["warnings"], json!([]));
    assert_eq!(
        session.sh("touch made ~/made; id -u; id -ru; id -G"),
        format!("{STRANGER}\n{STRANGER}\n777\n")
    );
    let made = workspace.join("made").metadata().unwrap();
    assert_eq!((made.uid(), made.gid()), (STRANGER, 777));
    assert_eq!(
        session.sh("id -gn >/dev/null && getent passwd $(whoami) | cut -d: -f3,6"),
        format!("{STRANGER}:/run/home\n")
    );
    assert_eq!(session.sh("id -u root; ls -A ~"), "0\nmade\n");
    session.run("exit 1");
    assert_eq!(session.sh("id -u"), format!("{STRANGER}\n"));
}

#[test]
fn real_permissions_apply_and_create_warns_of_them() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    isoexec_integration::host::sh(&workspace, "echo text > private; chmod 600 private; chmod 755 .");
    for mode in ["overlay", "rw"] {
        let session = gateway.session_over(&workspace, json!({"uid": STRANGER, "workspace": {"mode": mode}}));
        assert!(
            session.created["warnings"].to_string().contains(workspace.to_str().unwrap()),
            "{}",
            session.created
        );
        assert_eq!(session.sh("id -g"), "0\n");
        assert_fails(&session, "touch made", "Permission denied");
        assert_fails(&session, "cat private", "Permission denied");
    }
}

#[test]
fn a_home_shows_what_is_there_and_keeps_writes_private() {
    let users = "mkdir builder; echo settings > builder/.profile; chown -R 4321 builder; chmod 700 builder
        { cat /etc/passwd; echo builder:x:4321:4321::/media/builder:/bin/sh; } > passwd; mount --bind passwd /etc/passwd";
    let gateway = with_media(users).start();
    for _ in 0..2 {
        let session = gateway.session_with(json!({"uid": 4321, "gid": 4321}));
        assert_eq!(
            session.sh("whoami; echo ~; ls -A ~; cat ~/.profile"),
            "builder\n/media/builder\n.profile\nsettings\n"
        );
        assert_eq!(session.sh("mkdir ~/.cache; echo more >> ~/.profile; cat ~/.profile"), "settings\nmore\n");
        assert!(session.changes().is_empty());
    }
    assert_eq!(read(gateway.reach("/media/builder/.profile")), "settings\n");

    let inside = json!({"uid": 4321, "workspace": {"mode": "rw"}});
    gateway.namespace().sh("/media", "install -d -o 4321 builder/project");
    gateway.session_over("/media/builder/project".as_ref(), inside).sh("echo through > ~/project/file");
    assert_eq!(read(gateway.reach("/media/builder/project/file")), "through\n");
}

#[test]
fn userns_maps_the_ids_onto_the_daemons_own() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    write_file(workspace.join("old"), "");
    for mode in ["overlay", "rw"] {
        let fields = json!({"uid_mode": "userns", "uid": 1234, "gid": 5678, "workspace": {"mode": mode}});
        let session = gateway.session_over(&workspace, fields);
        let look = "echo more >> old && touch made ~/made && id -u && id -g && stat -c %u:%g old made";
        assert_eq!(session.sh(look), "1234\n5678\n1234:5678\n1234:5678\n");
        assert_eq!(session.sh("grep CapEff /proc/self/status"), "CapEff:\t0000000000000000\n");
        session.upload("uploaded", "text").expect(200);
        session.run("exit 1");
        assert_eq!(session.sh("stat -c %u uploaded; id -u"), "1234\n1234\n");
    }
    assert_eq!(workspace.join("made").metadata().unwrap().uid(), 0);
}

#[test]
fn a_known_user_has_its_own_groups_unless_a_gid_is_given() {
    let accounts =
        "{ cat /etc/passwd; echo builder:x:4321:4322::/:/bin/sh; } > passwd; mount --bind passwd /etc/passwd
        { cat /etc/group; echo team:x:4400:other,builder; echo rivals:x:4401:builders; } > group
        mount --bind group /etc/group; mkdir -m 777 work; install -m 640 -g 4400 passwd work/teams";
    let gateway = with_media(accounts).start();
    let create = |fields| gateway.session_over("/media/work".as_ref(), fields);
    let parent = create(json!({"uid": 4321}));
    for session in [&parent, &parent.fork()] {
        assert_eq!(session.sh("id -G; test -r teams"), "4322 4400\n");
        assert_eq!(session.state()["gid"], 4322);
        session.download("teams").expect(200);
        session.upload("uploaded", "").expect(200);
        assert_eq!(session.sh("stat -c %u:%g uploaded; rm uploaded"), "4321:4322\n");
    }
    for gid in [0, 4322] {
        let session = create(json!({"uid": 4321, "gid": gid}));
        assert_eq!(session.sh("id -G"), format!("{gid}\n"));
        session.download("teams").expect(403);
    }
    assert_eq!(create(json!({"uid": 4321, "uid_mode": "userns"})).sh("id -G"), "4322\n");
}
