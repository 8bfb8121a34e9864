//! What is hidden without being asked: other gateways' state, mounted Secrets, and credentials in the home.

use std::path::Path;

use isoexec_integration::{Gateway, json};

use crate::fixtures::{assert_fails, with_media};
use crate::trees::Calls;

#[test]
fn two_gateways_in_one_container_hide_their_state_from_each_other() {
    let container = Gateway::builder();
    let peers = container.root().join("peers");
    let listed = || Gateway::builder().env("ISOEXEC_PEERS_DIR", &peers);
    let look = |other: &Path| format!("cd {other:?}; ls gateway.log; find run upper -mindepth 1");
    // A session has a `/tmp` of its own, and would not see the scratch directories that are in the container's.
    let seeing_tmp = json!({"profile": "balanced"});

    let first = listed().start();
    let early = first.session_with(seeing_tmp.clone());
    let builder = listed();
    let waiting = format!(
        "echo started; until [ -e {:?}/go ]; do sleep 0.01; done; {}",
        builder.root(),
        look(builder.root())
    );
    let mut running = early.stream(json!({"code": waiting}));
    running.until_output("started");
    let second = builder.start();
    let late = second.session_with(seeing_tmp.clone());
    late.sh("touch made");
    isoexec_integration::write_file(second.root().join("go"), "");

    assert_eq!(running.finish().stdout, "started\ngateway.log\n");
    assert_eq!(late.sh(&look(first.root())), "gateway.log\n");
    assert_eq!(first.session_with(seeing_tmp).sh(&look(second.root())), "gateway.log\n");
    for mode in ["overlay", "rw", "ro"] {
        let over_it = first.session_over(second.root(), json!({"workspace": {"mode": mode}}));
        over_it.download("run/address").expect(404);
        assert_eq!(over_it.sh(&look(second.root())), "gateway.log\n", "{mode}");
    }
}

#[test]
fn another_gateway_s_settings_are_hidden_and_so_is_its_volume_under_an_overlay() {
    let other = Gateway::builder();
    let (root, peers) = (other.root().to_owned(), other.root().join("peers"));
    isoexec_integration::write_file(root.join("settings"), "# classified");
    let other =
        other.env("ISOEXEC_PEERS_DIR", &peers).arg("--isolation-config").arg(root.join("settings")).start();
    let as_volume = format!("mount --bind {0:?} {0:?}", other.upper_root());
    let gateway = Gateway::builder().env("ISOEXEC_PEERS_DIR", &peers).mounts(&as_volume).start();
    assert_eq!(gateway.session_over(&root, json!({})).sh("cat settings; find run upper -mindepth 1"), "");
}

#[test]
fn a_mounted_secret_is_hidden_unless_it_is_asked_for() {
    let volumes = "for name in secret allowed; do
            mkdir $name; mount -t tmpfs tmpfs $name; mkdir $name/..1; echo $name > $name/..1/key
            ln -s ..1 $name/..data; ln -s ..data/key $name/key; mount -o remount,bind,ro $name
        done
        touch part; mount --bind -o ro secret/key part";
    let gateway = with_media(volumes).args(["--show-secret", "/media/allowed"]).start();
    assert_eq!(gateway.session().sh("cd /media; ls -A secret; cat part allowed/key"), "allowed\n");
    let asking = gateway.session_over("/media/secret".as_ref(), json!({"workspace": {"mode": "ro"}}));
    assert_eq!(asking.sh("cat key"), "secret\n");
}

#[test]
fn the_home_has_none_of_the_daemon_s_credentials_and_room_for_the_session_s() {
    let home = "mkdir -p home/.ssh home/.aws home/.kube home/.config/gh home/.config/git; cd home; mount -t tmpfs tmpfs .aws
        echo classified | tee .ssh/id .aws/credentials .config/gh/hosts.yml .netrc; echo plain | tee .kube/config .config/git/config";
    let gateway =
        with_media(home).env("HOME", "/media/home").args(["--show-secret", "/media/home/.kube"]).start();
    let session = gateway.session();
    gateway.namespace().sh("/", "echo classified > /media/home/.pgpass");
    assert_eq!(session.sh("cd; grep -r . . | sort"), "./.config/git/config:plain\n./.kube/config:plain\n");
    session.sh("mkdir .ssh; echo own > .ssh/known_hosts; mv .config moved");
    let fork = session.fork();
    assert_eq!(fork.sh("ls .ssh moved"), ".ssh:\nknown_hosts\n\nmoved:\ngit\n");
    assert_fails(&fork, "cat .netrc", "No such file");
}
