//! Images whose links, users or kernel directories point somewhere odd. Nothing resolves outside them.

use isoexec_integration::{Gateway, Image, Session, json, snapshot};

use super::on_image;
use crate::trees::{Calls, workspace_with};

fn works(session: &Session) {
    let facts = "echo x > /dev/null; cat /proc/1/comm /etc/hostname; ls /sys | grep -c '^kernel$'";
    assert_eq!(session.sh(facts), "isoexec-init\nsandbox\n1\n");
}

#[test]
fn links_in_the_places_that_a_session_needs_lead_nowhere_outside() {
    let gateway = Gateway::start();
    let outside = workspace_with(
        &gateway,
        "put passwd outsider:x:77:77::/:/bin/sh; put hosts; put hostname; put resolv.conf",
    );
    let before = snapshot(&outside);
    let place = outside.display();
    for script in [
        format!("for name in proc dev sys; do ln -s {place} $name; done"),
        "ln -s / proc; echo > dev; ln -s proc sys".into(),
        format!("ln -s {place} etc"),
        format!("ln -s ../../../..{place} etc"),
        "ln -s /proc/1/root/etc etc".into(),
        "ln -s etc etc".into(),
        "echo > etc".into(),
        "mkdir conf; ln -s conf etc".into(),
        format!("mkdir etc; for name in passwd hosts hostname resolv.conf; do ln -s {place}/$name etc; done"),
        "mkdir -p etc/hosts etc/hostname/inner; mkfifo etc/passwd etc/resolv.conf; ln -s /dev/zero etc/group"
            .into(),
        "mkdir -p proc/1 proc/self dev/shell; echo fake > proc/1/comm; echo > dev/null".into(),
    ] {
        println!("-- {script}");
        gateway.import("test", Image::busybox().layer(&script).archive());
        let session = on_image(&gateway, json!({}));
        works(&session);
        session.assert_unchanged();
        session.sh("echo changed >> /etc/hosts; touch /written");
        works(&session.fork());
        gateway.post("/session", json!({"image": "test", "user": "outsider"})).expect(400);
    }
    assert_eq!(snapshot(&outside), before);
}

#[test]
fn a_shell_a_directory_or_a_home_that_leads_outside_stays_inside() {
    let gateway = Gateway::start();
    let outside = gateway.workspace();
    let place = outside.display();
    let script = format!(
        "mkdir -p bin etc .{place}; ln -s /usr/bin/bash bin/bash; ln -s {place} work; echo root:x:0:0::/../..{place}:/bin/sh > etc/passwd"
    );
    gateway.import(
        "test",
        Image::busybox().layer(&script).config(json!({"WorkingDir": "../work/new"})).archive(),
    );
    let session = on_image(&gateway, json!({}));
    assert_eq!(
        session.sh("touch here ~/there; echo ${BASH_VERSION-no bash}; pwd -P"),
        format!("no bash\n{place}/new\n")
    );
    assert_eq!(isoexec_integration::host::entries(&outside), [""; 0]);
}

#[test]
fn a_shell_that_cannot_start_is_named() {
    let gateway = Gateway::start();
    gateway.import(
        "test",
        Image::default().layer("mkdir bin; echo nonsense > bin/sh; chmod +x bin/sh").archive(),
    );
    let reply = gateway.post("/session", json!({"image": "test"}));
    assert!(reply.status >= 400 && reply.text().contains("/bin/sh"), "{reply:?}");
}

#[test]
fn a_session_that_removes_its_whole_root_can_be_rolled_back() {
    let gateway = super::gateway_with(&Image::busybox());
    let session = on_image(&gateway, json!({}));
    session.run("rm -rf /bin /etc /home /root /tmp");
    assert_eq!(
        session.changes(),
        ["bin", "etc", "home", "root", "tmp"].map(|name| format!("deleted {name}"))
    );
    session.checkpoint();
    assert_eq!(session.fork().sh("echo /*"), "/dev /proc /sys\n");
    session.rollback(None);
    works(&session);
}
