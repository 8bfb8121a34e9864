//! What an image gives a session, and the create fields that override it.

use isoexec_integration::{Gateway, Image, json, text};

use super::{gateway_with, on_image};
use crate::fixtures::{assert_has, await_process};
use crate::trees::Calls;

const FACTS: &str = "echo $(id -u):$(id -G) $HOME $PWD $GREETING";

fn configured() -> Image {
    Image::busybox()
        .config(json!({"User": "app", "WorkingDir": "/srv/app", "Env": ["GREETING=a=b", "PATH=/bin"]}))
}

#[test]
fn the_image_gives_the_user_the_directory_and_the_variables_unless_the_request_does() {
    let gateway = gateway_with(&configured());
    for (fields, facts) in [
        (json!({}), "1000:1000 50 /home/app /srv/app a=b"),
        (json!({"user": "root", "cwd": "/new/place", "envs": {"GREETING": "hi"}}), "0:0 /root /new/place hi"),
        (json!({"user": "app:staff", "envs": {"HOME": "/tmp"}}), "1000:50 /tmp /srv/app a=b"),
        (json!({"user": "4242"}), "4242:0 / /srv/app a=b"),
        (json!({"uid": 0}), "0:0 /root /srv/app a=b"),
        (json!({"gid": 7}), "1000:7 /home/app /srv/app a=b"),
    ] {
        // The third of each is made in a spare that was prepared for it.
        for _ in 0..3 {
            let session = on_image(&gateway, fields.clone());
            assert_eq!(session.sh(FACTS).trim(), facts, "{fields}");
            assert_eq!(session.created["warnings"], json!([]));
            session.assert_unchanged();
            session.end();
        }
    }
}

#[test]
fn a_session_tells_its_image_and_keeps_it_when_the_name_moves() {
    let gateway = Gateway::start();
    let digest = gateway.import("test", configured().layer("echo old > version").archive());
    let session = on_image(&gateway, json!({}));
    let state = json!({"image": "test:latest", "image_digest": digest, "user": "app", "uid": 1000, "cwd": "/srv/app"});
    assert_has(&session.state(), state);
    (0..3).for_each(|_| on_image(&gateway, json!({})).end());
    gateway.import("test", configured().layer("echo new > version").archive());
    assert_eq!(on_image(&gateway, json!({})).sh("cat /version"), "new\n");
    assert_eq!(session.fork().sh("cat /version"), "old\n");
}

#[test]
fn the_daemons_variables_reach_an_image_only_by_name() {
    let gateway = Gateway::builder().env("GREETING", "daemon").env("PLAIN", "daemon").start();
    gateway.import("test", configured().archive());
    let seen = |body| gateway.create(body).sh("echo $GREETING,$PLAIN,$PATH");
    assert_eq!(seen(json!({"image": "test"})), "a=b,,/bin\n");
    assert_eq!(seen(json!({"isolation": {"image": "test", "profile": "balanced"}})), "a=b,,/bin\n");
    assert_eq!(
        seen(json!({"image": "test", "env_passthrough": {"mode": "deny", "keys": ["X"]}})),
        "a=b,,/bin\n"
    );
    let allow = json!({"mode": "allow", "keys": ["GREETING", "PLAIN"]});
    assert_eq!(seen(json!({"image": "test", "env_passthrough": allow})), "daemon,daemon,/bin\n");
}

#[test]
fn the_same_fields_serve_a_session_with_no_image() {
    let gateway = Gateway::start();
    let session = gateway.session_with(json!({"user": "nobody", "cwd": "/usr", "envs": {"GREETING": "hi"}}));
    assert_eq!(session.sh("echo $(id -un) $PWD $GREETING"), "nobody /usr hi\n");
    let workspace = gateway.workspace();
    let body = json!({"workspace": {"path": workspace}, "cwd": workspace.join("absent")});
    gateway.post("/session", body).expect_error_naming(400, "INVALID_REQUEST_BODY", "cwd");
}

#[test]
fn the_entrypoint_runs_in_the_background_on_request() {
    let command = json!({"Entrypoint": ["sh", "-c"], "Cmd": ["echo $GREETING $PWD; exec sleep 1000"]});
    let gateway = gateway_with(&configured().layer("mkdir -p srv/app").config(command));
    assert_eq!(on_image(&gateway, json!({})).get("/runs").json()["runs"], json!([]));
    let session = on_image(&gateway, json!({"entrypoint": true, "workspace": {"path": gateway.workspace()}}));
    await_process(&session, "sleep 1000");
    let run = text(&session.created["entrypoint_run_id"]);
    isoexec_integration::eventually("it has spoken", || session.logs(run) == "a=b /srv/app\n");
}

#[test]
fn a_bad_create_names_its_cause_and_leaves_nothing() {
    let gateway = gateway_with(&Image::busybox().layer("mkdir -m 700 shut"));
    for (body, culprit) in [
        (json!({"image": "Not A Name"}), "image"),
        (json!({"image": "test", "pull": "sometimes"}), "pull"),
        (json!({"image": "test", "user": "ghost"}), "ghost"),
        (json!({"image": "test", "user": "app:ghosts"}), "ghosts"),
        (json!({"image": "test", "user": "app", "uid": 1}), "user"),
        (json!({"image": "test", "user": "app", "cwd": "/shut"}), "/shut"),
        (json!({"image": "test", "cwd": "/etc/passwd"}), "cwd"),
        (json!({"image": "test", "cwd": "/etc/hosts/inner"}), "cwd"),
        (json!({"image": "test", "cwd": "relative"}), "cwd"),
        (json!({"image": "test", "envs": {"A=B": ""}}), "envs"),
        (json!({"image": "test", "entrypoint": true}), "ENTRYPOINT"),
        (json!({"workspace": {"path": "/"}, "entrypoint": true}), "image"),
    ] {
        gateway.post("/session", body).expect_error_naming(400, "INVALID_REQUEST_BODY", culprit);
    }
    gateway.post("/session", json!({"image": "absent", "pull": "never"})).expect_error_naming(
        404,
        "IMAGE_NOT_FOUND",
        "absent",
    );
    assert_eq!(gateway.get("/sessions").json()["sessions"], json!([]));
}

#[test]
fn a_shell_follows_its_first_directory_when_that_is_moved() {
    let gateway = gateway_with(&configured());
    let session = on_image(&gateway, json!({"user": "root"}));
    session.sh("touch file; mv /srv /moved");
    session.checkpoint();
    assert_eq!(session.sh("pwd; ls"), "/moved/app\nfile\n");
}

#[test]
fn create_warns_where_sudo_could_not_work() {
    let gateway = Gateway::builder().prefix(["setpriv", "--no-new-privs"]).start();
    gateway.import("test", Image::busybox().archive());
    assert!(text(&on_image(&gateway, json!({})).created["warnings"][0]).contains("no_new_privs"));
}
