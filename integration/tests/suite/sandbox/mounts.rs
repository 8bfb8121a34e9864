//! Several workspaces, binds, writable paths and the network.

use isoexec_integration::{Gateway, Session, json, merged, write_file};

use crate::fixtures::{STRANGER, assert_fails, assert_read_only, owned_by, read, with_media};

/// Asserts that the shell and the file routes see each other's writes in `directory`.
#[track_caller]
fn assert_served(session: &Session, directory: &str) {
    session.upload(&format!("{directory}/uploaded"), "from the API").expect(200);
    assert_eq!(
        session.sh(&format!("cd {directory}; printf 'from the shell' > written; cat uploaded")),
        "from the API"
    );
    assert_eq!(session.download(format!("{directory}/written")).expect(200).text(), "from the shell");
}

#[test]
fn deeper_workspaces_cover_shallower_ones_in_any_order() {
    let gateway =
        with_media("mkdir -p project/out/cache project/vendor other; echo library > project/vendor/lib")
            .start();
    let overlays = json!([
        {"path": "/media/project/out/cache", "persist": false},
        {"path": "/media/project/out", "mode": "rw"},
        {"path": "/media/project/vendor", "mode": "ro"},
        {"path": "/media/other"},
    ]);
    let session = gateway.create(json!({"workspace": {"path": "/media/project"}, "overlays": overlays}));
    let state = session.state();
    assert!(state["workspace"].is_null() && state["overlays"].as_array().unwrap().len() == 5, "{state}");
    assert_eq!(session.sh("pwd; cat vendor/lib"), "/media/project\nlibrary\n");
    assert_read_only(&session, "vendor/lib");
    session.upload("vendor/lib", "").expect_error(403, "PERMISSION_DENIED");

    for (directory, reaches_host) in
        [("project", false), ("project/out", true), ("project/out/cache", false), ("other", false)]
    {
        assert_served(&session, &format!("/media/{directory}"));
        assert_eq!(
            gateway.reach(format!("/media/{directory}/written")).exists(),
            reaches_host,
            "{directory}"
        );
    }
    assert_eq!(session.changes(), ["added uploaded", "added written"]);
}

#[test]
fn the_most_workspaces_and_binds_all_work() {
    let gateway = Gateway::builder().allow_writable().start();
    let overlays: Vec<_> = (0..16).map(|_| json!({"path": gateway.workspace()})).collect();
    let data = gateway.directory("data");
    write_file(data.join("file"), "x");
    let binds: Vec<_> = (0..64).map(|n| json!({"source": data, "dest": format!("/data/{n}")})).collect();
    let session = gateway.create(json!({"overlays": overlays, "binds": binds}));
    assert_eq!(
        session.sh(
            "for path in ../workspace-*; do touch $path/made && echo; done | wc -l; cat /data/*/file | wc -c"
        ),
        "16\n64\n"
    );
}

#[test]
fn binds_land_anywhere_and_leave_no_mount_point_behind() {
    let builder = with_media("mkdir existing; echo image > neighbour; echo image > config");
    let gateway = builder.allow_writable().start();
    let source = gateway.directory("source");
    write_file(source.join("file"), "bound\n");
    let workspace = gateway.workspace();
    let in_workspace = workspace.join("data");
    let places =
        ["/media/existing", "/media/new/deep", "/brand-new", "/tmp/data", in_workspace.to_str().unwrap()];
    let mut binds = places.map(|dest| json!({"source": source, "dest": dest})).to_vec();
    binds.extend(
        ["/media/config", "/media/new-file"].map(|dest| json!({"source": source.join("file"), "dest": dest})),
    );
    binds.push(json!({"source": source}));
    let session = gateway.session_over(&workspace, json!({"binds": binds}));

    for dest in places.into_iter().chain(source.to_str()) {
        assert_served(&session, dest);
        assert_eq!(read(source.join("written")), "from the shell");
        session.sh("rm written uploaded");
    }
    assert_eq!(session.sh("cd /media; cat config new-file neighbour"), "bound\nbound\nimage\n");
    for file in ["/media/made", "/media/neighbour", "/media/new/made"] {
        assert_read_only(&session, file);
    }
    assert_eq!(gateway.namespace().sh("/media", "ls"), "config\nexisting\nneighbour\n");
    assert!(!in_workspace.exists() && !std::fs::exists("/brand-new").unwrap());
    assert_eq!(session.changes(), [""; 0]);
}

#[test]
fn another_uid_can_write_beside_a_bind_in_its_home_and_workspace() {
    let gateway = Gateway::builder().allow_writable().start();
    let (source, workspace) = (gateway.directory("source"), gateway.workspace());
    let binds = ["/run/home/.cache/bound".into(), workspace.join("new/bound")]
        .map(|dest| json!({"source": source, "dest": dest}));
    let session =
        gateway.session_over(&workspace, merged(owned_by(STRANGER, &workspace), json!({"binds": binds})));
    session.sh("mkdir ~/.cache/pip; touch new/file");
    assert_eq!(session.sh("ls ~/.cache"), "bound\npip\n");
    assert_eq!(session.changes(), ["added new", "added new/file"]);
}

#[test]
fn read_only_holds_for_the_mounts_beneath_a_bind_or_workspace() {
    let builder =
        with_media("mkdir -p data/volume; mount -t tmpfs tmpfs data/volume; echo deep > data/volume/file");
    let gateway = builder.args(["--isolation-allowed-writable", "/media"]).start();
    let bind = json!({"binds": [{"source": "/media/data", "dest": "/data", "readonly": true}]});
    let workspace = json!({"workspace": {"path": "/media/data", "mode": "ro"}});
    for (fields, path) in [(bind, "/data"), (workspace, "/media/data")] {
        let session = gateway.session_with(fields);
        assert_eq!(session.sh(&format!("cat {path}/volume/file")), "deep\n");
        assert_read_only(&session, format!("{path}/made"));
        assert_read_only(&session, format!("{path}/volume/file"));
        session.upload(&format!("{path}/made"), "").expect_error(403, "PERMISSION_DENIED");
    }
}

#[test]
fn extra_writable_opens_exactly_its_paths() {
    let gateway = with_media("mkdir cache other").args(["--isolation-allowed-writable", "/media"]).start();
    let session = gateway.session_with(json!({"extra_writable": ["/media/cache"]}));
    assert_served(&session, "/media/cache");
    assert_served(&session, "/tmp");
    assert_eq!(read(gateway.reach("/media/cache/written")), "from the shell");
    assert_read_only(&session, "/media/other/made");
    assert_read_only(&gateway.session(), "/media/cache/made");
}

#[test]
fn tmp_itself_can_be_the_workspace() {
    // The gateway gets a `/tmp` of its own, with the scratch directory carried into it.
    let own_tmp = "mount -t tmpfs tmpfs /media; mkdir -p /media/tmp/${0#/tmp/}; echo there > /media/tmp/file
        case $0 in /tmp/*) mount --bind $0 /media$0;; esac; mount --rbind /media/tmp /tmp";
    let builder = Gateway::builder();
    let copy = builder.root().join("isoexec");
    isoexec_integration::host::sh("/", &format!("cp {:?} {copy:?}", isoexec_integration::host::executable()));
    let gateway = builder.executable(copy).mounts(own_tmp).start();
    for mode in ["overlay", "rw"] {
        let session = gateway.create(json!({"workspace": {"path": "/tmp", "mode": mode}}));
        assert_eq!(session.sh("pwd; cat file"), "/tmp\nthere\n");
        assert_served(&session, "/tmp");
        assert_eq!(gateway.reach("/tmp/written").exists(), mode == "rw");
    }
}

#[test]
fn a_workspace_reached_through_a_link_is_still_protected() {
    let gateway = with_media("mkdir real; echo old > real/file; ln -s real link").start();
    let session = gateway.session_over("/media/link".as_ref(), json!({}));
    assert_eq!(session.sh("echo new > file; cat /media/link/file /media/real/file"), "new\nnew\n");
    assert_eq!(read(gateway.reach("/media/real/file")), "old\n");
}

#[test]
fn resolv_conf_reads_when_it_links_into_run() {
    let linked =
        "mkdir upper work; mount -t overlay overlay -o lowerdir=/etc,upperdir=upper,workdir=work /etc
        mount -t tmpfs tmpfs /run; mkdir /run/resolve; echo 'nameserver 127.0.0.53' > /run/resolve/stub.conf
        touch /run/private; ln -sf ../run/resolve/stub.conf /etc/resolv.conf";
    let gateway = with_media(linked).start();
    for uid in [0, crate::fixtures::STRANGER] {
        let session = gateway.session_with(json!({"uid": uid}));
        assert_eq!(session.sh("cat /etc/resolv.conf"), "nameserver 127.0.0.53\n");
        assert_fails(&session, "ls /run/private", "No such file");
    }
}

#[test]
fn without_share_net_only_a_private_loopback_is_left() {
    let gateway = Gateway::start();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = format!(": <>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    gateway.session().sh(&connect);
    let session = gateway.session_with(json!({"share_net": false}));
    assert_fails(&session, &connect, "Connection refused");
    assert_eq!(session.sh("tail -n +2 /proc/net/route"), "");
}
