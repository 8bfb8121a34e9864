//! What a snapshot must not hold.

use std::io::Read;

use flate2::read::GzDecoder;
use isoexec_integration::{Gateway, json};

use super::{base, elsewhere, resume, resume_over_container, save};
use crate::fixtures::{assert_read_only, persisted, with_media, without_spares};
use crate::trees::{Calls, Place, workspace_with};

const SECRET: &str = "hunter2";

/// Whether any of the image's documents or layers holds the secret, even in a file that a later one covers.
fn holds_secret(gateway: &Gateway, name: &str) -> bool {
    let archive = gateway.export(name);
    tar::Archive::new(&archive[..]).entries().unwrap().any(|member| {
        let mut blob = Vec::new();
        member.unwrap().read_to_end(&mut blob).unwrap();
        if blob.starts_with(b"\x1f\x8b") {
            let packed = std::mem::take(&mut blob);
            GzDecoder::new(&packed[..]).read_to_end(&mut blob).unwrap();
        }
        String::from_utf8_lossy(&blob).contains(SECRET)
    })
}

#[test]
fn the_daemon_s_variables_and_those_of_one_run_are_left_out() {
    let odd = format!("{SECRET} '\"\\$`\n\u{e9}\t");
    let function = format!("() {{  echo {SECRET};\n echo more\n}}");
    let builder = without_spares().env("PLAIN", SECRET).env("ODD", odd).env("FIXED", SECRET);
    let gateway = builder.env("BASH_FUNC_given%%", function).start();
    gateway.import("bash", base().archive());
    gateway.import("posix", isoexec_integration::Image::busybox().archive());
    let allowed = json!({"mode": "allow", "keys": ["PLAIN", "ODD", "FIXED"]});
    let on = |image| gateway.create(json!({"image": image, "env_passthrough": allowed}));
    for session in [gateway.session(), on("bash"), on("posix")] {
        save(&session, "unused");
        assert!(!holds_secret(&gateway, "unused"));
        assert_eq!(session.sh("readonly FIXED; echo $PLAIN"), format!("{SECRET}\n"));
        session.run_with(json!({"code": "own=1; readonly ONCE", "envs": {"ONCE": SECRET}})).success();
        assert_eq!(session.sh("echo ${ONCE-none}"), "none\n");
        session.run_with(json!({"code": "[[ $ONCE =~ .* ]]", "envs": {"ONCE": SECRET}}));
        save(&session, "saved");
        assert!(!holds_secret(&gateway, "saved"));
        assert_eq!(resume(&gateway, "saved").sh("echo $own ${PLAIN-none} ${ONCE-none}"), "1 none none\n");
        let asked = gateway.create(json!({"image": "saved", "env_passthrough": allowed}));
        assert_eq!(asked.sh("echo $PLAIN"), format!("{SECRET}\n"));

        session.sh("copy=$PLAIN");
        save(&session, "copied");
        assert!(holds_secret(&gateway, "copied"), "what a run has kept is its own");
    }
}

#[test]
fn hidden_paths_are_left_out_and_stay_hidden() {
    let gateway = with_media(&format!("mkdir answers; echo {SECRET} > answers/file")).start();
    let workspace =
        workspace_with(&gateway, &format!("put tests/answers {SECRET}; put key {SECRET}; put open"));
    let hide = json!([workspace.join("tests"), workspace.join("key"), "/media/answers"]);
    let session =
        gateway.session_over(&workspace, isoexec_integration::merged(persisted(), json!({"hide": hide})));
    save(&session, "live");
    session.end();
    save(&session, "ended");
    for name in ["live", "ended"] {
        assert!(!holds_secret(&gateway, name), "{name}");
        let resumed = resume(&gateway, name);
        assert_eq!(resumed.created["warnings"], json!([]));
        assert_eq!(resumed.sh("find tests /media/answers -mindepth 1; cat key open"), "open");
        ["key", "tests/new"].iter().for_each(|path| assert_read_only(&resumed, path));
    }
    let stricter = gateway.create(json!({"image": "live", "hide": [workspace.join("open")]}));
    assert_eq!(stricter.sh("cat open"), "");
    let other = elsewhere(&gateway, "live");
    assert_read_only(&resume_over_container(&other, "live"), "key");
}

#[test]
fn masks_follow_the_saved_workspace_and_not_what_became_of_the_real_one() {
    let gateway = with_media("mkdir answers; touch answers/file").start();
    let workspace = workspace_with(&gateway, "put tests/file; put src/file; ln -s /media/answers link");
    let session =
        gateway.session_over(&workspace, json!({"hide": [workspace.join("tests"), workspace.join("link")]}));
    session.sh("rm link");
    save(&session, "saved");
    session.end();
    for damage in ["rm -r tests link; ln -s src tests", "ln -sfn tests tests", "ln -sfn / tests"] {
        workspace.edit(damage);
        assert_eq!(
            resume(&gateway, "saved").sh("find src tests /media/answers -type f"),
            "src/file\n",
            "{damage}"
        );
    }
}

#[test]
fn what_is_hidden_in_an_image_is_masked_again_and_covered_for_other_runtimes() {
    let gateway = super::gateway_with_base();
    let session = super::on_base(&gateway, json!({"hide": ["/opt/old/deep", "/opt/old/one"]}));
    save(&session, "saved");
    let resumed = resume(&gateway, "saved");
    assert_eq!(resumed.sh("ls -A /opt/old/deep; cat /opt/old/one"), "");
    assert_read_only(&resumed, "/opt/old/one");
    let unpacked = super::moving::unpacked_by_umoci(&gateway, "saved");
    assert_eq!(isoexec_integration::host::sh(&unpacked, "ls -A opt/old/deep; cat opt/old/one"), "");
}

#[test]
fn neither_a_deleted_file_nor_the_container_s_hosts_travel() {
    let script = format!("echo 192.0.2.1 {SECRET} > hosts; mount --bind hosts /etc/hosts");
    let gateway = without_spares().mounts(&script).start();
    gateway.import("base", base().layer("mkdir etc; echo own > etc/hosts").archive());
    let on_disk = super::on_base(&gateway, json!({}));
    let in_memory = super::on_base(&gateway, json!({"workspace": {"path": "/", "persist": false}}));
    for session in [on_disk, in_memory] {
        session.sh(&format!("grep {SECRET} /etc/hosts > /token; echo 192.0.2.2 db >> /etc/hosts"));
        session.checkpoint();
        session.sh("rm /token");
        save(&session, "saved");
        assert!(!holds_secret(&gateway, "saved"));
        let unpacked = super::moving::unpacked_by_umoci(&gateway, "saved");
        assert_eq!(crate::fixtures::read(unpacked.join("etc/hosts")), "own\n");
    }
}

#[test]
fn another_mount_in_a_workspace_is_left_out_with_a_warning() {
    let script = format!(
        "mkdir -p project/data; mount -t tmpfs tmpfs project/data; echo {SECRET} > project/data/file"
    );
    let gateway = with_media(&script).start();
    let saved = save(&gateway.create(json!({"workspace": {"path": "/media/project"}})), "saved");
    assert!(saved["warnings"][0].as_str().unwrap().contains("/media/project/data"), "{saved}");
    assert!(!holds_secret(&gateway, "saved"));
}
