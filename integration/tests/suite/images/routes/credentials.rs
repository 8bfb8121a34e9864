//! Docker's `config.json`: workers use it, and sessions cannot read it.

use isoexec_integration::{Gateway, Registry, Session, json};

use super::{image_of, pull};
use crate::fixtures::{STRANGER, cli_output, with_media};

/// Writes the file in `directory` as `docker login` does, by a rename, but for anyone to read.
fn login(registry: &Registry, directory: &str) -> String {
    let entry = json!({"username": Registry::USER, "password": Registry::PASSWORD});
    let config = json!({"auths": {format!("127.0.0.1:{}", registry.port()): entry}});
    format!("mkdir -p {directory}; cd {directory}; echo '{config}' > new; chmod 644 new; mv new config.json")
}

#[track_caller]
fn can_read(session: &Session, directory: &str) -> bool {
    let path = format!("{directory}/config.json");
    (session.run(&format!("cat {path}")).stdout + &session.download(&path).text())
        .contains(Registry::PASSWORD)
}

/// Sessions that would each reach `/media` in another way.
fn onlookers(gateway: &Gateway) -> Vec<Session> {
    let over = |path: &str, mode: &str| gateway.create(json!({"workspace": {"path": path, "mode": mode}}));
    let stranger = gateway.session_with(json!({"uid": STRANGER}));
    vec![gateway.session(), stranger, over("/media", "rw"), over("/media", "overlay"), over("/", "overlay")]
}

#[test]
fn the_file_serves_pulls_and_is_hidden_wherever_it_is_unless_it_is_shown() {
    let registry = Registry::with_login();
    let name = registry.push("app:1", &image_of("data", 1));
    for (directory, variable) in [("/media/logins", "/media/logins"), ("/media/home/.docker", "")] {
        let builder = || {
            let builder = with_media(&format!("mkdir home; {}", login(&registry, directory)));
            builder.env("HOME", "/media/home").env("DOCKER_CONFIG", variable)
        };
        let gateway = builder().start();
        pull(&gateway, &name);
        let sessions = onlookers(&gateway);
        assert!(!sessions.iter().any(|session| can_read(session, directory)), "{directory}");
        gateway.namespace().sh("/", &login(&registry, directory));
        assert!(!sessions.iter().any(|session| can_read(session, directory)), "{directory}, replaced");
        sessions[0].sh("mkdir -p ~/.docker; echo own > ~/.docker/config.json");
        assert_eq!(sessions[0].sh("cat ~/.docker/config.json"), "own\n");

        let showing = builder().args(["--show-secret", directory]).start();
        assert!(can_read(&showing.session(), directory));
    }
}

#[test]
fn a_file_that_comes_later_costs_no_mask_until_then_and_is_hidden_before_it_is_used() {
    let registry = Registry::with_login();
    let name = registry.push("app:1", &image_of("data", 1));
    let mut gateway = with_media("mkdir logins").env("DOCKER_CONFIG", "/media/logins").start();
    let earlier = gateway.session();
    assert_eq!(earlier.sh("grep -c /media/logins /proc/self/mountinfo || true"), "0\n");
    gateway.namespace().sh("/", &login(&registry, "/media/logins"));
    pull(&gateway, &name);
    assert!(!onlookers(&gateway).iter().chain([&earlier]).any(|session| can_read(session, "/media/logins")));

    // The command line finds the gateway's file without the gateway's variable.
    gateway.set_env("DOCKER_CONFIG", "");
    gateway.set_env("HOME", "/media");
    cli_output(&gateway, &["image", "pull", &name]);
}
