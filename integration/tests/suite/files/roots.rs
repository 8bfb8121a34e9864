//! The file routes over a whole writable root, with the session's shell as the oracle.

use isoexec_integration::{Gateway, Image, Multipart, Reply, Session, Value, host, json, merged, text};

use super::{
    FileCalls, assert_denied, assert_invalid, assert_is_a_directory, every_read, every_write, tar_of,
};
use crate::fixtures::{read, with_media};
use crate::trees::{Place, workspace_with};

fn on_image(gateway: &Gateway, image: Image, fields: Value) -> Session {
    gateway.import("files", image.archive());
    gateway.create(merged(json!({"image": "files", "pull": "never"}), fields))
}

/// Runs a test on an image, and on the container's own root.
fn on_both_roots(test: impl Fn(&Gateway, &Session)) {
    let gateway = Gateway::start();
    println!("-- an image");
    test(&gateway, &on_image(&gateway, Image::busybox(), json!({})));
    println!("-- the container's root");
    test(&gateway, &gateway.create(json!({"workspace": {"path": "/"}})));
}

fn members(archive: &[u8]) -> Vec<String> {
    let mut archive = tar::Archive::new(archive);
    archive.entries().unwrap().map(|member| member.unwrap().path().unwrap().display().to_string()).collect()
}

#[test]
fn a_path_leads_where_it_does_for_the_shell() {
    on_both_roots(|gateway, session| {
        let outside = workspace_with(gateway, "echo secret > secret");
        let outside = outside.display();
        session.sh(&format!(
            "mkdir -p /a/b /c; echo a > /a/f; echo b > /a/b/f; echo top > /f; echo shm > /dev/shm/f; cd /c
            ln -s /a/b abs; ln -s ../../../../a far; ln -s / root; ln -s abs/../f last; ln -s /dev/shm shm
            ln -s ../../../../..{outside} out; cd /"
        ));
        let starts = ["/", "/../..", "/a/b/../..", "/c/root", "/c/abs/../..", "/dev/shm/../..", "/tmp/.."];
        let ends = [
            "f",
            "a",
            "a/f/x",
            "a/f/",
            "c/abs/f",
            "c/abs/../f",
            "c/far/f",
            "c/last",
            "c/shm/f",
            "c/out/secret",
        ];
        let paths: Vec<_> =
            starts.iter().flat_map(|start| ends.map(|end| format!("{start}/{end}"))).collect();
        let by_shell = session.sh(&format!("for path in {}; do cat $path 2>&1; done; true", paths.join(" ")));
        assert_eq!(by_shell.lines().count(), paths.len());
        for (path, line) in paths.iter().zip(by_shell.lines()) {
            let reply = session.download(path);
            let seen = match reply.status {
                200 => reply.text().trim_end().to_owned(),
                _ => text(&reply.json()["code"]).to_owned(),
            };
            let expected = match line.rsplit(": ").next().unwrap() {
                "No such file or directory" => "FILE_NOT_FOUND",
                "Is a directory" => "IS_A_DIRECTORY",
                "Not a directory" => "NOT_A_DIRECTORY",
                content => content,
            };
            assert_eq!(seen, expected, "{path}");
        }
    });
}

#[test]
fn a_link_in_an_image_never_reaches_the_containers_files() {
    let gateway = Gateway::start();
    let outside = workspace_with(&gateway, "put secret");
    let image = Image::busybox().layer(&format!("ln -s ../../../../..{} out", outside.display()));
    let session = on_image(&gateway, image, json!({}));
    session.download("/out/secret").expect_error(404, "FILE_NOT_FOUND");
    session.upload("/out/secret", "inside ").expect(200);
    session.unpack("/out", &tar_of(&["new"])).expect(200);
    assert_eq!(session.sh("cat /out/secret /out/new"), "inside new");
    assert_eq!(host::entries(&outside), ["secret"]);
    assert_eq!(read(outside.join("secret")), "secret");
}

#[test]
fn relative_paths_start_where_the_shell_does_and_may_leave_a_workspace() {
    let gateway = Gateway::start();
    let image = || Image::busybox().config(json!({"WorkingDir": "/home/app"}));
    let workspace = workspace_with(&gateway, "put file");
    for fields in [json!({}), json!({"cwd": "/made"}), json!({"workspace": {"path": workspace}})] {
        let session = on_image(&gateway, image(), fields);
        session.upload("here", "1").expect(200);
        session.upload("../above", "2").expect(200);
        assert_eq!(session.sh("cat here ../above"), "12");
    }
}

#[test]
fn the_kernels_directories_are_refused() {
    on_both_roots(|_, session| {
        session.sh("ln -s /proc/1 /way");
        let places = [
            ("/proc", "/proc/version"),
            ("/sys", "/sys/kernel"),
            ("/dev", "/dev/null"),
            ("/dev/shell", "/dev/shell/x"),
        ];
        for (directory, file) in places.into_iter().chain([("/way/root/etc", "/way/root/etc/passwd")]) {
            assert_invalid(every_read(session, directory, file));
            assert_invalid(every_write(session, directory, file));
        }
        assert_invalid([session.unpack("/", &tar_of(&["first", "dev/new"]))]);
        session.unpack("/", &tar_of(&["second", "dev/shm/new"])).expect(200);
        assert_eq!(session.sh("test ! -e /first && cat /second /dev/shm/new"), "seconddev/shm/new");
    });
}

#[test]
fn a_walk_from_the_root_does_not_enter_the_kernels_directories() {
    let gateway = Gateway::start();
    let session = on_image(
        &gateway,
        Image::busybox().layer("mkdir -p opt/proc; touch opt/proc/file; ln -s opt/proc proc; ln -s /etc dev"),
        json!({}),
    );
    session.sh("ln -s / /top");
    let paths = |reply: Reply| -> Vec<String> {
        reply.expect(200).json().as_array().unwrap().iter().map(|info| text(&info["path"]).into()).collect()
    };
    for top in ["/", "/top/", "/etc/../"] {
        let listed =
            paths(session.request("GET", "/directories/list").query("path", top).query("depth", "9").send());
        let packed = members(&session.pack(top).expect(200).bytes);
        for found in [listed, paths(session.search(top, "*")), packed] {
            let names: Vec<_> = found.iter().map(|path| path.strip_prefix(top).unwrap_or(path)).collect();
            assert!(names.contains(&"opt/proc/file"), "{names:?}");
            let is_kernels =
                |name: &&&str| ["proc/", "sys/", "dev/"].iter().any(|start| name.starts_with(start));
            assert_eq!(names.iter().find(is_kernels), None);
        }
    }
    let archive = workspace_with(&gateway, "mkdir proc sys dev; put opt/new");
    session.unpack("/", &archive.output("tar -c .")).expect(200);
    assert_eq!(session.sh("cat /opt/new"), "opt/new");
}

#[test]
fn the_root_and_mount_points_are_neither_removed_nor_moved() {
    let gateway = Gateway::start();
    let workspace = workspace_with(&gateway, "put file");
    let parent = workspace.parent().unwrap().to_str().unwrap();
    let image = Image::busybox().layer("mkdir -p opt/secret; touch opt/beside opt/secret/key");
    let session =
        on_image(&gateway, image, json!({"workspace": {"path": workspace}, "hide": ["/opt/secret"]}));
    let view =
        || session.sh("find / -path /proc -prune -o -path /sys -prune -o -path /dev -prune -o -print | sort");
    let before = view();
    let workspace = workspace.to_str().unwrap();
    for point in ["/", "/..", "/bin/..", workspace, "/dev/shm", "/opt/secret"] {
        assert_invalid([
            session.on_path("DELETE", "/directories", point),
            session.rename(point, "/new/name"),
        ]);
    }
    assert_invalid([parent, "/opt"].map(|holder| session.on_path("DELETE", "/directories", holder)));
    assert_is_a_directory([
        session.on_path("DELETE", "/files", "/"),
        session.upload("/.", "x"),
        session.download("/"),
    ]);
    session.rename("/root", "/").expect(400);
    session.post("/directories", json!({"/": {}})).expect(200);
    assert_eq!(view(), before);
}

#[test]
fn a_move_between_tmp_and_the_home_works() {
    on_both_roots(|_, session| {
        session.upload("/tmp/dir/file", "moved").expect(200);
        session.rename("/tmp/dir", "~/dir").expect(200);
        session.rename("~/dir/file", "/var/tmp/file").expect(200);
        assert_eq!(session.sh("rmdir ~/dir && cat /var/tmp/file"), "moved");
    });
}

#[test]
fn a_user_of_an_image_has_its_own_home_and_groups_even_without_tmp() {
    let gateway = Gateway::start();
    let setup = "touch .wh.tmp; mkdir opt; touch opt/shared; chown 0:50 opt/shared; chmod 660 opt/shared";
    let session = on_image(&gateway, Image::busybox().layer(setup), json!({"user": "app"}));
    let upload = |user, path: &str, size| {
        let form = Multipart::default().file(json!({"path": path}), vec![b'x'; size]);
        session.request("POST", "/files/upload").query("user", user).multipart(&form).send()
    };
    session.request("DELETE", "/directories?user=root&path=/tmp&path=/var/tmp").send().expect(200);
    // The user may write the file but not its directory, so the content has to wait somewhere else.
    upload("app", "/opt/shared", 2 << 20).expect(200);
    upload("app", "~/mine", 1).expect(200);
    upload("root", "~/roots", 2).expect(200);
    assert_denied([upload("app", "/opt/new", 1), upload("app:app", "/opt/shared", 1)]);
    let seen = session.sh("stat -c '%U %s' /opt/shared /home/app/mine /root/roots");
    assert_eq!(seen, "root 2097152\napp 1\nroot 2\n");
}

#[test]
fn masks_hold() {
    let gateway = with_media("mkdir secret; echo private > secret/key; echo private > token").start();
    let image =
        Image::busybox().layer("mkdir -p media/secret; echo private | tee media/token > media/secret/key");
    let hide = json!({"hide": ["/media/secret", "/media/token"]});
    let on_own_root = gateway.create(merged(json!({"workspace": {"path": "/"}}), hide.clone()));
    for session in [on_image(&gateway, image, hide), on_own_root] {
        session.download("/media/secret/key").expect_error(404, "FILE_NOT_FOUND");
        assert_eq!(session.download("/media/token").expect(200).text(), "");
        let archive = session.pack("/media").expect(200);
        assert!(!archive.text().contains("private"));
        assert_eq!(members(&archive.bytes), [".", "secret", "token"]);
        assert_denied([
            session.upload("/media/secret/key", "x"),
            session.upload("/media/token", "x"),
            session.unpack("/media", &tar_of(&["secret/key"])),
        ]);
        let state = gateway.runtime_dir().join("token");
        session.download(state.to_str().unwrap()).expect_error(404, "FILE_NOT_FOUND");
    }
}

#[test]
fn a_sibling_that_applies_the_diff_has_the_same_root() {
    let gateway = Gateway::start();
    let setup = "mkdir -p opt/old/deep opt/emptied usr/lib; touch opt/old/deep/file opt/emptied/file; ln -s /usr/lib lib";
    let image = Image::busybox().layer(setup);
    let [first, second] = [(); 2].map(|()| on_image(&gateway, image.clone(), json!({})));
    first.sh("rm -r /opt/emptied /bin/vi; mkdir /opt/emptied /app; mv /opt/old /opt/renamed
        echo a > /lib/new; echo b > /tmp/file; echo c >> /etc/passwd; ln /tmp/file /root/twin; ln -s ../../etc /app/up
        chown app:staff /app; chmod 4755 /tmp/file");
    let able = workspace_with(&gateway, "put able; setcap cap_net_bind_service=p able");
    first.unpack("/app", &able.output("tar -c --xattrs able")).expect(200);
    second.request("POST", "/apply").body(first.get("/diff").expect(200).bytes).send().expect(200);

    let tree = |session: &Session| {
        let unpacked = gateway.workspace();
        std::fs::write(gateway.root().join("root.tar"), session.pack("/").expect(200).bytes).unwrap();
        let untar = format!("tar -xpf {:?} --xattrs --xattrs-include='*'", gateway.root().join("root.tar"));
        let check = "test tmp/file -ef root/twin; getcap app/able | grep -q bind";
        unpacked.edit(&format!("{untar}; {check}; rm -f etc/hosts etc/hostname etc/resolv.conf"));
        unpacked.tree()
    };
    tree(&second).assert_is(&tree(&first), "the sibling's root");
}
