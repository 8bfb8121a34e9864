//! The session's host name, and the files that give it.

use isoexec_integration::json;

use crate::fixtures::{STRANGER, with_media};
use crate::sessions::spares::await_ready_spare;
use crate::trees::Calls;

const POD_HOSTS: &str =
    "printf '127.0.0.1 localhost\\n127.0.0.7 database' > hosts; mount --bind hosts /etc/hosts";

#[test]
fn its_own_name_resolves_beside_the_pods_entries() {
    let gateway = with_media(POD_HOSTS).start();
    let look = "hostname -f; cat /etc/hostname; python3 -c 'from socket import *
print(gethostbyname(gethostname()), getfqdn(), gethostbyname(\"database\"))'";
    for fields in [json!({}), json!({"uid": STRANGER, "share_net": false})] {
        let session = gateway.session_with(fields);
        for session in [&session, &session.fork()] {
            assert_eq!(session.sh(look), "sandbox\nsandbox\n127.0.1.1 sandbox 127.0.0.7\n");
            assert!(session.changes().is_empty());
        }
    }
}

#[test]
fn a_spare_does_not_keep_entries_that_have_changed() {
    let gateway = with_media(POD_HOSTS).args(["--spares", "1"]).start();
    let body = json!({"workspace": {"path": gateway.workspace()}});
    for round in 0..5 {
        await_ready_spare(&gateway);
        gateway.namespace().sh("/media", &format!("echo 127.0.0.7 round{round} > hosts"));
        assert_eq!(
            gateway.create(body.clone()).sh("tail -n +2 /etc/hosts"),
            format!("127.0.0.7 round{round}\n")
        );
    }
}

#[test]
fn the_copies_give_way_to_what_the_request_asks_for() {
    let gateway = with_media(&format!("{POD_HOSTS}; echo mine > mine"))
        .args(["--isolation-allowed-writable", "/media"])
        .start();
    assert_eq!(gateway.session_with(json!({"hide": ["/etc/hosts"]})).sh("cat /etc/hosts"), "");
    assert_eq!(gateway.session_with(json!({"hide": ["/etc"], "uid": STRANGER})).sh("ls -A /etc"), "");
    let bound = gateway.session_with(json!({"binds": [{"source": "/media/mine", "dest": "/etc/hosts"}]}));
    assert_eq!(bound.sh("cat /etc/hosts"), "mine\n");
    let over = gateway.create(json!({"workspace": {"path": "/etc", "mode": "ro"}}));
    assert_eq!(over.sh("head -n 1 hosts"), "127.0.0.1 localhost\n");
}

#[test]
fn a_pod_with_no_such_files_or_with_dangling_links_still_has_sessions() {
    let empty = "mkdir etc; cp /etc/passwd /etc/group /etc/ld.so.cache etc; mount --bind etc /etc";
    let gateway = with_media(empty).start();
    assert_eq!(
        gateway.session().sh("hostname -i; getent hosts 127.0.0.1 | xargs"),
        "127.0.1.1\n127.0.0.1 localhost\n"
    );
    gateway.namespace().sh("/media/etc", "ln -s nowhere hosts; ln -s nowhere hostname");
    assert_eq!(gateway.session().sh("hostname"), "sandbox\n");
}
