//! Snapshots that lie over the container's root.

use isoexec_integration::{Gateway, json};

use super::{elsewhere, resume, resume_over_container, save};
use crate::fixtures::{STRANGER, assert_fails, assert_read_only, owned_by, with_media, without_spares};
use crate::roots::container_root;
use crate::trees::{Calls, Place, git, workspace_with};

#[test]
fn nothing_done_to_the_workspace_afterwards_changes_it() {
    let gateway = without_spares().start();
    let workspace = workspace_with(&gateway, "put kept; put edited; put gone; put dir/file");
    let session = gateway.session_over(&workspace, owned_by(STRANGER, &workspace));
    session.edit("echo more >> edited; rm gone; mv dir moved; put new");
    let expected = session.tree();
    save(&session, "saved");
    session.end();

    for damage in ["put kept other; put added; put dir/added".into(), format!("rm -r {workspace:?}")] {
        workspace.edit(&damage);
        let resumed = resume(&gateway, "saved");
        resumed.tree().assert_is(&expected, &damage);
        resumed.sh("echo again > edited");
        assert_eq!(resumed.changes(), [format!("modified {}/edited", &workspace.to_str().unwrap()[1..])]);
    }
    assert!(!workspace.exists());
}

#[test]
fn a_workspace_on_or_in_another_mount_is_a_part_of_the_root_and_its_neighbours_still_show() {
    let script = "mkdir -p inner/project whole data; echo data > data/file; echo inner > inner/project/file
        mount -t tmpfs tmpfs whole; echo whole > whole/file";
    let gateway = with_media(script).start();
    let overlays = json!([{"path": "/media/inner/project"}, {"path": "/media/whole"}]);
    let session = gateway.create(json!({"overlays": overlays}));
    save(&session, "saved");
    session.end();

    for damage in ["echo other | tee inner/project/file whole/file", "umount whole; rm -r inner whole"] {
        gateway.namespace().sh("/media", damage);
        let resumed = resume(&gateway, "saved");
        assert_eq!(resumed.sh("cat file /media/whole/file /media/data/file"), "inner\nwhole\ndata\n");
        assert_read_only(&resumed, "/media/data/file");
        resumed.sh("echo one > new");
        let checkpoint = resumed.checkpoint();
        resumed.sh("rm new file");
        resumed.rollback(Some(&checkpoint));
        resumed.upload("/media/whole/file", "two\n").expect(200);
        assert_eq!(resumed.changes(), ["added media/inner/project/new", "modified media/whole/file"]);
        assert_eq!(resumed.changes_since("fork"), resumed.changes());
        let patch = |path| String::from_utf8(resumed.patch(&[("since", "fork"), ("path", path)])).unwrap();
        assert!(patch("/media/whole").ends_with("\n-whole\n+two\n"));
        assert!(patch("/media/inner/project").ends_with("\n+one\n"));
        save(&resumed, "again");
        assert_eq!(resume(&gateway, "again").sh("cat file new /media/whole/file"), "inner\none\ntwo\n");
    }
}

#[test]
fn a_home_on_a_mount_of_its_own_keeps_its_changes_and_the_workspace_inside_it() {
    let gateway = with_media("mkdir -p home/project; cd home; touch kept gone project/file")
        .env("HOME", "/media/home")
        .start();
    let session = gateway.create(json!({"workspace": {"path": "/media/home/project"}}));
    session.sh("rm ~/gone; touch ~/new");
    save(&session, "saved");
    let resumed = resume(&gateway, "saved");
    assert_eq!(
        resumed.sh("touch ~/later added; ls ~ ."),
        ".:\nadded\nfile\n\n/media/home:\nkept\nlater\nnew\nproject\n"
    );
    assert_eq!(resumed.changes(), ["added media/home/project/added"]);
    assert_eq!(resumed.changes_since("fork"), resumed.changes());
    assert_eq!(git::paths(&gateway, &resumed.patch(&[("path", "/media/home/project")])), ["added"]);

    let fork = resume(&gateway, "saved");
    fork.sh("chmod 700 .");
    assert_eq!(fork.fork().sh("stat -c %a ."), "700\n");
}

#[test]
fn deletions_and_renames_of_the_container_s_files_hold_on_another_gateway() {
    let gateway = without_spares().start();
    let session = gateway.create(container_root());
    session.sh("rm /usr/bin/tac; mv /etc/skel /etc/moved; rm -r /etc/default; mkdir /etc/default
        echo newcomer:x:4321:4321::/srv/newcomer:/bin/sh >> /etc/passwd; install -d -o 4321 /srv/newcomer");
    let describe = "ls -A /etc/moved /etc/default; ls -d /usr/bin/tac /etc/skel 2>&1 || true";
    let expected = session.sh(describe);
    save(&session, "saved");
    assert_eq!(resume(&gateway, "saved").sh(describe), expected);
    let other = elsewhere(&gateway, "saved");
    assert_eq!(resume_over_container(&other, "saved").sh(describe), expected);
    let newcomer = gateway.create(json!({"image": "saved", "user": "newcomer"}));
    assert_eq!(newcomer.sh("id -u; echo $HOME"), "4321\n/srv/newcomer\n");
}

#[test]
fn one_from_elsewhere_sees_the_container_only_if_the_create_and_the_operator_allow_it() {
    let builder = Gateway::builder();
    let scratch = builder.root().to_owned();
    let gateway = builder.arg("--isolation-allowed-workspace").arg(scratch).start();
    save(&gateway.session(), "own");
    resume(&gateway, "own").sh("true");

    gateway.import("foreign", gateway.export("own"));
    gateway.post("/images/tag", json!({"source": "foreign", "name": "tagged"})).expect(201);
    for name in ["foreign", "tagged"] {
        gateway.post("/session", json!({"image": name})).expect_error_naming(
            400,
            "INVALID_REQUEST_BODY",
            "overlays",
        );
        let listed = gateway.post("/session", json!({"image": name, "overlays": [{"path": "/"}]}));
        listed.expect_error_naming(400, "INVALID_REQUEST_BODY", "--isolation-allowed-workspace");
    }
    let refused = gateway.cli(["run", "--image", "foreign", "--", "true"]);
    assert!(String::from_utf8_lossy(&refused.stderr).contains("container's root"), "{refused:?}");
}

#[test]
fn it_has_the_rights_and_the_masks_of_any_session_on_the_container_s_root() {
    let gateway = with_media("mkdir state").args(["--isolation-upper-root", "/media/state"]).start();
    save(&gateway.session_with(json!({"uid": STRANGER})), "saved");
    let resumed = resume(&gateway, "saved");
    assert_eq!(resumed.sh("ls -A /media/state; grep NoNewPrivs /proc/self/status"), "NoNewPrivs:\t1\n");
    assert_fails(&resumed, "touch /etc/file", "Permission denied");
    resumed.post("/run", json!({"code": "id", "user": "root"})).expect_error(403, "PERMISSION_DENIED");
}
