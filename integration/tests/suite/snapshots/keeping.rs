//! The room that snapshots take, and how long they keep it.

use isoexec_integration::{Gateway, eventually, host, json};

use super::{base, gateway_with_base, on_base, resume, save, try_save};
use crate::fixtures::{await_no_state, without_spares};
use crate::trees::{Calls, layer_files_named, workspace_with};

fn remove(gateway: &Gateway, name: &str) {
    gateway.request("DELETE", "/images").query("name", name).send().expect(200);
}

#[test]
fn a_sealed_layer_is_not_copied_and_goes_with_its_last_user() {
    let mut gateway = gateway_with_base();
    let session = on_base(&gateway, json!({}));
    session.sh("echo text > /written");
    save(&session, "first");
    save(&session, "second");
    assert_eq!(layer_files_named(&gateway, "written"), 1);
    remove(&gateway, "first");
    session.end();
    // A gateway that starts removes the layers that nothing keeps.
    gateway.restart();
    gateway.post("/images/prune", json!({})).expect(200);
    let resumed = resume(&gateway, "second");
    assert_eq!(resumed.sh("cat /written"), "text\n");
    gateway.request("DELETE", "/images").query("name", "second").send().expect_error(409, "CONFLICT");
    resumed.end();
    remove(&gateway, "second");
    await_no_state(&gateway);

    let session = on_base(&gateway, json!({}));
    session.sh("echo text > /written");
    save(&session, "third");
    remove(&gateway, "third");
    assert_eq!(session.sh("cat /written"), "text\n");
    session.end();
    await_no_state(&gateway);
}

#[test]
fn it_outlives_the_name_of_its_base_and_takes_a_name_from_another_image() {
    let gateway = gateway_with_base();
    let session = on_base(&gateway, json!({}));
    session.sh("echo text > /written");
    save(&session, "base");
    session.end();
    assert_eq!(resume(&gateway, "base").sh("cat /written /opt/old/one"), "text\none\n");
    let images = gateway.upper_root().join("images/images");
    eventually("the image that lost its name is gone", || host::entries(&images).len() == 1);
}

#[test]
fn generations_of_long_chains_stay_mountable() {
    let gateway = gateway_with_base();
    let mut session = on_base(&gateway, json!({}));
    for generation in 0..10 {
        for step in 0..22 {
            session
                .sh(&format!("echo {generation} {step} >> /log; mv /opt/old* /opt/old-{generation}-{step}"));
            session.checkpoint();
        }
        save(&session, "saved");
        session.end();
        session = resume(&gateway, "saved");
    }
    assert_eq!(session.sh("wc -l < /log; cat /opt/old-9-21/deep/two"), "220\ntwo\n");
}

#[test]
fn one_that_does_not_fit_is_refused_and_leaves_nothing() {
    let flags = [("--image-layer-max-bytes", "8000000"), ("--image-store-max-bytes", "18000000")];
    for ((flag, bytes), persist) in flags.into_iter().flat_map(|flag| [(flag, true), (flag, false)]) {
        let gateway = without_spares().args([flag, bytes]).start();
        gateway.import("base", base().archive());
        let session = on_base(&gateway, json!({"workspace": {"path": "/", "persist": persist}}));
        session.sh("head -c 12000000 /dev/urandom > /large");
        try_save(&session, "saved").expect_error_naming(413, "TOO_LARGE", flag);
        assert_eq!(session.sh("stat -c %s /large"), "12000000\n");
        session.end();
        await_no_state(&gateway);
        assert_eq!(layer_files_named(&gateway, "large"), 0);
    }
}

#[test]
#[ignore = "mounts loop devices; `make test-vm` runs it"]
fn one_that_answered_survives_a_power_cut() {
    assert!(host::is_vm(), "this test runs only in the VM");
    // The journal would not be committed by itself while the test runs.
    let mount = "mkdir upper; mount -o loop,commit=600 disk upper";
    let gateway =
        without_spares().mounts(&format!("truncate -s 512M disk; /sbin/mkfs.ext4 -q disk; {mount}")).start();
    gateway.import("base", base().archive());
    // A few files are synced one by one, and many all at once.
    for count in [3, 400] {
        let workspace = workspace_with(&gateway, "put copied");
        let session = on_base(&gateway, json!({"workspace": {"path": workspace}}));
        session.sh(&format!("mkdir /many; for n in {{1..{count}}}; do echo $n > /many/$n; done"));
        session.checkpoint();
        session.sh("echo last > /last; state=kept");
        save(&session, "saved");

        // The disk's file has just what the file system has written to it.
        let after =
            without_spares().mounts(&format!("cp {:?} disk; {mount}", gateway.root().join("disk"))).start();
        let seen = resume(&after, "saved").sh("cat /many/* | wc -l; cat /last copied; echo \" $state\"");
        assert_eq!(seen, format!("{count}\nlast\ncopied kept\n"));
    }
}
