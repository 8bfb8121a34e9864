//! What of the container shows on an image, and what of the image can be hidden.

use isoexec_integration::{Gateway, Image, json};

use super::{gateway_with, on_image};
use crate::fixtures::{assert_fails, assert_read_only, read, with_media};
use crate::trees::{Calls, Place, workspace_with};

#[test]
fn nothing_of_the_container_shows() {
    let gateway = gateway_with(&Image::busybox().layer("mkdir -m 1777 tmp; echo left > tmp/file"));
    let session = on_image(&gateway, json!({"profile": "balanced"}));
    assert_eq!(session.sh("echo /* /tmp/*"), "/bin /dev /etc /home /proc /root /sys /tmp /tmp/file\n");
    assert_eq!(session.sh("cut -d' ' -f2 /proc/mounts | grep -v '^/\\(dev\\|proc\\|sys\\)'"), "/\n");
    assert_read_only(&session, "/sys/kernel");
    assert_fails(&session, "ls /proc/1/root/", "Permission denied");
}

#[test]
fn workspaces_and_binds_lie_where_the_image_s_links_lead() {
    let gateway = Gateway::builder().allow_writable().start();
    let workspace = workspace_with(&gateway, "put file; put tests/answers");
    let data = workspace_with(&gateway, "put data");
    let top = workspace.iter().nth(1).unwrap().display();
    let links = format!("mkdir -p real/data; ln -s /real/data mnt; ln -s ../../real {top}");
    gateway.import("test", Image::busybox().layer(&links).config(json!({"WorkingDir": "/etc"})).archive());
    let fields = json!({
        "workspace": {"path": workspace},
        "binds": [{"source": data, "dest": "/mnt/inputs", "readonly": true}],
        "hide": [workspace.join("tests")],
    });
    let session = on_image(&gateway, fields);
    let check = |session: &isoexec_integration::Session| {
        assert_eq!(
            session.sh("cat file /real/data/inputs/data; ls tests; pwd -P | cut -d/ -f2"),
            "filedatareal\n"
        );
        assert_read_only(session, "/mnt/inputs/new");
    };
    check(&session);
    assert_eq!(session.get("/changes?workspace=/").expect(200).json()["changes"], json!([]));
    session.sh("echo new > new; touch /elsewhere");
    session.upload(workspace.join("sent").to_str().unwrap(), "sent").expect(200);
    assert_fails(&session, "mv /real/data /moved", "busy");
    check(&session.fork());
    check(&session);
    assert_eq!(session.changes(), ["added new", "added sent"]);
    session.commit(json!({}));
    assert_eq!(read(workspace.join("new")), "new\n");
}

#[test]
fn a_workspace_that_is_writable_in_place_takes_no_setuid_program() {
    let gateway = gateway_with(&Image::busybox());
    let workspace = gateway.workspace();
    let session = on_image(&gateway, json!({"workspace": {"path": workspace, "mode": "rw"}}));
    session.sh("echo new > new");
    assert_eq!(workspace.edit("cat new"), "new\n");
    assert_eq!(
        session
            .sh("grep \" $PWD \" /proc/mounts | grep -c nosuid; grep -c '^overlay / .*nodev' /proc/mounts"),
        "1\n1\n"
    );
}

#[test]
fn the_daemons_state_stays_hidden_in_a_workspace_on_an_image() {
    let gateway = gateway_with(&Image::busybox());
    let session = on_image(&gateway, json!({"workspace": {"path": gateway.root(), "mode": "ro"}}));
    assert_eq!(session.sh("find run upper"), "run\nupper\n");
}

#[test]
fn a_part_of_the_image_can_be_hidden() {
    let gateway =
        gateway_with(&Image::busybox().layer(
            "mkdir -p task/tests; echo 42 | tee task/tests/answers > task/key; ln -s task/tests tests",
        ));
    let session = on_image(&gateway, json!({"hide": ["/tests", "/task/key"]}));
    assert_fails(&session, "mv /task /moved", "busy");
    session.sh("touch /task/mine");
    for session in [&session.fork(), &session] {
        assert_eq!(session.sh("ls /task/tests; cat /task/key"), "");
        assert_read_only(session, "/tests/new");
        session.download("/task/tests/answers").expect(404);
        assert_eq!(session.changes(), ["added task/mine"]);
    }
}

#[test]
fn an_images_links_neither_show_other_mounts_nor_lift_a_mask() {
    let layout = "mkdir -p data/inner other/inner; echo secret | tee data/key data/.env
        for place in data other; do mount -t tmpfs tmpfs $place/inner; echo $place > $place/inner/name; done";
    let gateway = with_media(layout).args(["--isolation-allowed-writable", "/media"]).start();
    let import = |script| gateway.import("test", Image::busybox().layer(script).archive());

    import("mkdir -p media/other; ln -s other media/data; ln -s /etc/passwd media/other/key");
    let session =
        on_image(&gateway, json!({"workspace": {"path": "/media/data"}, "hide": ["/media/data/key"]}));
    assert_eq!(session.sh("cat inner/name key"), "data\n");

    import(":");
    let bind = json!({"source": "/media/data", "dest": "/mnt", "readonly": true});
    let session =
        on_image(&gateway, json!({"binds": [bind], "hide": ["/media/data/key", "/mnt/.env", "/etc/hosts"]}));
    assert_eq!(session.created["warnings"], json!([]));
    assert_eq!(session.sh("cat /mnt/key /mnt/.env /etc/hosts /mnt/inner/name"), "data\n");
}

#[test]
fn a_link_to_nothing_yet_leads_to_where_a_directory_is_made() {
    let gateway = gateway_with(&Image::busybox().layer("ln -s /srv/app app; ln -s ../srv/data data"));
    let source = workspace_with(&gateway, "put file");
    let session = on_image(
        &gateway,
        json!({"cwd": "/app", "binds": [{"source": source, "dest": "/data", "readonly": true}]}),
    );
    assert_eq!(session.sh("pwd -P; readlink /app; cat /srv/data/file"), "/srv/app\n/srv/app\nfile");
}
