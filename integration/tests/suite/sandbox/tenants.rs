//! Many tenants in one Pod: `hide`, `own` and `devices`.

use isoexec_integration::{Gateway, git_repository, host, json, snapshot, write_file};

use crate::fixtures::{STRANGER, assert_fails, assert_read_only, with_media};

#[test]
fn hidden_paths_are_empty_and_read_only() {
    let gateway = with_media(
        "mkdir grader other; echo 42 | tee grader/answer other/answer key public; ln -s other link",
    )
    .start();
    let session = gateway
        .session_with(json!({"hide": ["/media/grader", "/media/key", "/media/link", "/media/absent"]}));
    let warnings = session.created["warnings"].as_array().unwrap();
    assert!(warnings.len() == 1 && warnings[0].to_string().contains("/media/absent"), "{warnings:?}");
    assert_eq!(session.sh("cd /media; find grader other -mindepth 1; cat key public"), "42\n");
    assert_read_only(&session, "/media/grader/made");
    assert_read_only(&session, "/media/key");
    assert_eq!(gateway.session().sh("cat /media/grader/answer"), "42\n");
}

#[test]
fn a_mount_inside_a_hidden_directory_is_hidden_with_it() {
    let script = "for top in home work; do
        mkdir -p $top/keys/volume; mount -t tmpfs tmpfs $top/keys/volume; echo classified > $top/keys/volume/key
        mkdir $top/keys/volume/inner; mount -t tmpfs tmpfs $top/keys/volume/inner
    done";
    let gateway = with_media(script).env("HOME", "/media/home").start();
    let session = gateway
        .session_over("/media/work".as_ref(), json!({"hide": ["/media/home/keys", "/media/work/keys"]}));
    assert_eq!(session.sh("find keys ~/keys -mindepth 1"), "");
    session.download("keys/volume/key").expect(404);
    assert_eq!(session.created["warnings"], json!([]));
}

#[test]
fn a_tenant_sees_its_own_workspace_beneath_a_hidden_parent() {
    let gateway =
        with_media("mkdir -p tenants/a tenants/b; echo a > tenants/a/file; echo b > tenants/b/file").start();
    let session = gateway.session_over("/media/tenants/a".as_ref(), json!({"hide": ["/media/tenants"]}));
    assert_eq!(session.sh("touch made; cat /media/tenants/*/file"), "a\n");
}

#[test]
fn a_path_hidden_in_the_workspace_is_hidden_from_the_file_routes_too() {
    let gateway = Gateway::start();
    for mode in ["overlay", "rw", "ro"] {
        let workspace = gateway.workspace();
        write_file(workspace.join("tests/hidden/answer"), "classified");
        write_file(workspace.join("key"), "classified");
        let hide = [workspace.join("tests/hidden"), workspace.join("key")];
        let session = gateway.session_over(&workspace, json!({"hide": hide, "workspace": {"mode": mode}}));
        assert_eq!(session.sh("mv tests moved; ln key alias; grep -r classified .; true"), "");
        for path in ["tests/hidden/answer", "moved/hidden/answer", "key"] {
            assert!(!session.download(path).text().contains("classified"), "{mode}: {path}");
        }
        let found = session.get("/files/search?path=.&pattern=answer").expect(200);
        assert_eq!(found.json(), json!([]), "{mode}");
    }
}

#[test]
fn own_lets_many_uids_work_on_one_repository_that_stays_roots() {
    let gateway = Gateway::start();
    let repository = gateway.workspace();
    git_repository(&repository);
    let before = snapshot(&repository);
    let owning = |uid: u32| {
        gateway.session_over(&repository, json!({"uid": uid, "gid": uid, "workspace": {"own": true}}))
    };
    for uid in STRANGER..STRANGER + 5 {
        let session = owning(uid);
        assert_eq!(session.created["warnings"], json!([]));
        let work = "echo more >> README.md && git mv docs manual && git commit -qam Rework && stat -c %u:%g . README.md manual/*";
        assert_eq!(session.sh(work), format!("{uid}:{uid}\n").repeat(3));
    }
    assert_eq!(snapshot(&repository), before);

    let session = owning(STRANGER);
    session.sh("echo more >> README.md; mkdir new; touch new/file");
    session.upload("uploaded", "text").expect(200);
    write_file(gateway.root().join("diff.tar.gz"), session.get("/diff").expect(200).bytes);
    assert_eq!(
        host::sh(gateway.root(), "tar --numeric-owner -tvf diff.tar.gz | cut -d' ' -f2 | uniq"),
        "0/0\n"
    );
    session.post("/commit", json!({})).expect(200);
    assert_eq!(host::sh(&repository, "stat -c %u:%g . README.md new new/file uploaded | uniq"), "0:0\n");
}

#[test]
fn own_lets_root_work_on_a_users_repository() {
    let gateway = Gateway::start();
    let repository = gateway.workspace();
    git_repository(&repository);
    crate::fixtures::owned_by(STRANGER, &repository);
    let session = gateway.session_over(&repository, json!({"workspace": {"own": true}}));
    assert_eq!(session.sh("touch new; git status --short"), "?? new\n");
    session.post("/commit", json!({})).expect(200);
    assert_eq!(host::sh(&repository, "stat -c %u new"), format!("{STRANGER}\n"));
}

#[test]
fn own_is_refused_with_the_cause_where_the_file_system_cannot() {
    let gateway = with_media("mkdir workspace; mount -t ramfs ramfs workspace").start();
    let body = json!({"uid": STRANGER, "workspace": {"path": "/media/workspace", "own": true}});
    assert!(!gateway.post("/session", body).expect_error(503, "NOT_SUPPORTED").is_empty());
}

#[test]
fn only_allowed_devices_that_were_asked_for_can_be_opened() {
    // Each node is another name for `/dev/zero`.
    let nodes = "mkdir dev; mount -t tmpfs -o mode=755 tmpfs dev; mkdir dev/pts dev/shm dev/dri
        for name in null zero full random urandom tty; do touch dev/$name; mount --bind /dev/$name dev/$name; done
        for node in dev/gpu0 dev/gpu1 dev/dri/card0 node; do mknod -m 666 $node c 1 5; done
        touch dev/plain; mount --rbind dev /dev";
    let allowed =
        ["/dev/gpu0", "/dev/dri/card0", "/dev/plain"].map(|path| ["--isolation-allowed-device", path]);
    let gateway = with_media(nodes).args(allowed.concat()).start();

    for uid in [0, STRANGER] {
        let session = gateway.session_with(json!({"uid": uid, "devices": ["/dev/gpu0", "/dev/dri/card0"]}));
        assert_eq!(session.sh("echo data > /dev/gpu0 && head -qc 2 /dev/gpu0 /dev/dri/card0"), "\0\0\0\0");
        assert_fails(&session, "head -c 1 /dev/gpu1", "No such file");
    }
    for mode in ["overlay", "rw", "ro"] {
        let plain = gateway.session_over("/media".as_ref(), json!({"workspace": {"mode": mode}}));
        assert_fails(&plain, "head -c 1 /dev/gpu0", "No such file");
        assert_fails(&plain, "head -c 1 /media/node", "Permission denied");
    }
    assert_fails(&gateway.session(), "head -c 1 /media/node", "Permission denied");
    for device in ["/dev/gpu1", "/dev/plain"] {
        let reply = gateway
            .post("/session", json!({"workspace": {"path": gateway.workspace()}, "devices": [device]}));
        assert!(reply.expect(400).text().contains(device));
    }
}
