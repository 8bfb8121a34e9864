//! File routes in the session's private directories.

use isoexec_integration::{Gateway, json};

use super::{FileCalls, PROJECT, assert_invalid, every_read, every_write};
use crate::fixtures::{STRANGER, owned_by, with_media};
use crate::trees::{Place, workspace_with};

#[test]
fn every_private_directory_is_served_directly_and_through_links() {
    let gateway = with_media("mkdir home").env("HOME", "/media/home").start();
    let session = gateway.session_over(&workspace_with(&gateway, PROJECT), json!({}));
    for place in ["~", "/media/home", "/tmp", "/var/tmp", "/run", "/dev/shm"] {
        for directory in [&format!("{place}/own"), "absolute", "relative"] {
            session.edit(&format!(
                "rm -rf {place}/own; cp -r src {place}/own; ln -sfn {place}/own absolute; ln -sfnr {place}/own relative"
            ));
            let file = format!("{directory}/main.py");
            for reply in every_read(&session, directory, &file)
                .into_iter()
                .chain(every_write(&session, directory, &file))
            {
                reply.expect(200);
            }
            assert_eq!(session.sh(&format!("cat {place}/own/moved")), "overwrotten");
        }
    }
    assert!(!gateway.reach("/media/home/own").exists());
    assert_invalid([session.download("~/../../etc/passwd"), session.download("/etc/passwd")]);
}

#[test]
fn a_tilde_is_the_home_of_any_uid_and_only_at_the_start() {
    let gateway = Gateway::start();
    let workspace = gateway.workspace();
    let session = gateway.session_over(&workspace, owned_by(STRANGER, &workspace));
    for (path, content) in [("~/f", "home "), ("./~/f", "dot "), ("~f", "name")] {
        session.upload(path, content).expect(200);
    }
    assert_eq!(session.sh("cat ~/f './~/f' './~f'"), "home dot name");
    assert_eq!(session.info("~")["type"], "directory");
}

#[test]
fn a_writable_file_is_replaced_where_a_rename_is_not_allowed() {
    let gateway = Gateway::start();
    let files = "put fixed/f old; put sticky/f old; chmod 666 */f; chmod 555 fixed; chmod 1777 sticky";
    for mode in super::writable_modes() {
        let fields = json!({"workspace": mode, "uid": STRANGER, "gid": STRANGER});
        let session = gateway.session_over(&workspace_with(&gateway, files), fields);
        for file in ["fixed/f", "sticky/f"] {
            session.upload(file, vec![b'x'; 2 << 20]).expect(200);
            assert_eq!(session.info(file)["size"], 2 << 20);
            session.upload(file, "new text").expect(200);
            session.replace(file, "new", "newer").expect(200);
            session.upload_with(json!({"path": file, "mode": 600}), "lost").expect(403);
            assert_eq!(session.sh(&format!("stat -c '%a %u' {file}; cat {file}")), "666 0\nnewer text");
        }
        session.upload("fixed/other", "x").expect(403);
    }
}
