//! Snapshots on their way to other tools and other gateways.

use std::fs;
use std::path::PathBuf;

use isoexec_integration::{Gateway, Registry, Session, Value, host, json, text};

use super::{gateway_with_base, on_base, resume, save};
use crate::fixtures::{cli_output, without_spares};
use crate::images::store::oracle::{assert_as_umoci, describe, root_of};
use crate::trees::Calls;

/// Each sort of change, some of them to what an earlier one left.
const EDITS: [&str; 3] = [
    "mv /opt/old /opt/new; echo three > /opt/new/deep/three; rm /opt/new/one; ln /opt/new/deep/two /link",
    "rm -r /home/app; mkdir /home/app; mv /opt/new/deep /deep; truncate -s 5M /sparse; echo end >> /sparse",
    "rm /bin/vi; mkdir /bin/vi; chmod 4711 /link; chown 7:8 /deep; ln -s /deep /opt/old; mkfifo /pipe",
];

pub fn unpacked_by_umoci(gateway: &Gateway, name: &str) -> PathBuf {
    let scratch = gateway.workspace();
    fs::write(scratch.join("archive"), gateway.export(name)).unwrap();
    host::sh(&scratch, "mkdir oci; tar -xf archive -C oci; umoci raw unpack --image oci:latest root");
    scratch.join("root")
}

#[track_caller]
fn assert_same_files(one: &Session, other: &Session) {
    let [one, other] = [one, other].map(|session| {
        // A directory that a session's own files are put in gets a new time.
        let described = describe(&root_of(session)).into_iter();
        described
            .map(|(path, (text, time))| (path, text.starts_with('1').then_some(time), text))
            .collect::<Vec<_>>()
    });
    let differing: Vec<_> = one.iter().zip(&other).filter(|(one, other)| one != other).take(3).collect();
    assert!(differing.is_empty() && one.len() == other.len(), "{differing:#?}");
}

fn entry(gateway: &Gateway, name: &str) -> Value {
    gateway.request("GET", "/images").query("name", name).send().expect(200).json()["images"][0].take()
}

#[test]
fn umoci_unpacks_what_the_session_had() {
    let gateway = gateway_with_base();
    for persist in [true, false] {
        let root = json!({"workspace": {"path": "/", "persist": persist}});
        let session = on_base(&gateway, root);
        for edit in EDITS {
            session.sh(edit);
            session.checkpoint();
        }
        save(&session, "saved");
        assert_same_files(&session, &resume(&gateway, "saved"));
        assert_as_umoci(&gateway, "saved", &gateway.export("saved"), "latest");
    }
}

#[test]
fn so_it_does_for_a_snapshot_of_a_snapshot() {
    let gateway = gateway_with_base();
    let (mut session, in_one_go) = (on_base(&gateway, json!({})), on_base(&gateway, json!({})));
    for edit in EDITS {
        in_one_go.sh(edit);
        session.sh(edit);
        save(&session, "saved");
        session.end();
        session = resume(&gateway, "saved");
    }
    let listing = "cd /; find . -xdev | sort; cat /deep/*";
    assert_eq!(session.sh(listing), in_one_go.sh(listing));
    assert_as_umoci(&gateway, "saved", &gateway.export("saved"), "latest");
}

#[test]
fn it_shares_its_base_s_layers_and_skopeo_and_buildah_read_it() {
    let gateway = gateway_with_base();
    let session = on_base(&gateway, json!({"envs": {"A": "b"}, "cwd": "/opt", "user": "app"}));
    let saved = save(&session, "saved");
    let (base, entry) = (entry(&gateway, "base"), entry(&gateway, "saved"));
    assert_eq!((&entry["digest"], &entry["origin"]), (&saved["digest"], &json!("kept")));
    assert_eq!(
        entry["layers"].as_array().unwrap().split_last().unwrap().1,
        base["layers"].as_array().unwrap()
    );

    let archive = gateway.export("saved");
    assert_eq!(gateway.export("saved"), archive);
    let scratch = gateway.workspace();
    fs::write(scratch.join("archive"), archive).unwrap();
    let inspected: Value =
        serde_json::from_str(&host::sh(&scratch, "skopeo inspect --config oci-archive:archive")).unwrap();
    let config = &inspected["config"];
    assert_eq!(
        [&config["Env"], &config["WorkingDir"], &config["User"]],
        [&json!(["A=b"]), &json!("/opt"), &json!("app")]
    );
    let storage = "--root $PWD/root --runroot $PWD/run --storage-driver vfs";
    host::sh(
        &scratch,
        &format!(
            "skopeo copy -q oci-archive:archive docker-archive:for-docker; buildah {storage} from -q oci-archive:archive"
        ),
    );
    gateway.import("converted", fs::read(scratch.join("for-docker")).unwrap());
    assert_eq!(resume(&gateway, "converted").sh("echo $A $PWD"), "b /opt\n");
}

#[test]
fn it_moves_by_push_and_pull_under_the_digest_that_the_push_gives() {
    let (registry, gateway, other) = (Registry::start(), gateway_with_base(), without_spares().start());
    let session = on_base(&gateway, json!({}));
    session.sh(&format!("{}; state=kept", EDITS.join("; ")));
    let name = registry.name("task:1");
    save(&session, &name);
    let events = gateway.request("POST", "/images/push").json(&json!({"name": name})).events();
    let pushed = events.into_iter().last().unwrap().data;
    assert_eq!(pushed["digest"], registry.digest("task:1"));
    assert_eq!(
        cli_output(&gateway, &["image", "push", &name]),
        format!("{name} {}\n", text(&pushed["digest"]))
    );

    let resumed = resume(&other, &format!("{}@{}", registry.name("task"), text(&pushed["digest"])));
    assert_eq!(resumed.sh("echo $state"), "kept\n");
    assert_same_files(&session, &resumed);
}
