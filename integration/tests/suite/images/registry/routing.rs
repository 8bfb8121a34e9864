//! How a registry is reached: mirrors, proxies, names and plain HTTP.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::Duration;

use isoexec_integration::Registry;

use super::logins::{ALICE, as_alice, grant, guard, save_config};
use super::scripted::Answer;
use super::*;

/// A gateway with its own `/etc/hosts`, and an empty `/etc/resolv.conf`, so that it can find no outside host. They
/// are `hosts` and `resolv.conf` in its scratch directory.
fn with_hosts(hosts: &str) -> GatewayBuilder {
    let builder = builder();
    fs::write(builder.root().join("hosts"), hosts).unwrap();
    builder.mounts(": >resolv.conf; mount --bind hosts /etc/hosts; mount --bind resolv.conf /etc/resolv.conf")
}

#[test]
fn mirrors_are_tried_in_turn_for_docker_hub_alone_and_get_none_of_its_logins() {
    let lacking = Scripted::empty();
    let (mirror, expected) = serving("mirrored");
    // All that is not on loopback ends at this proxy, which lets nothing through.
    let wall = Scripted::empty();
    let gateway = with_hosts("").env("HTTPS_PROXY", wall.url()).env("HTTP_PROXY", wall.url());
    let mirrors =
        ["--registry-mirror", &lacking.url(), "--registry-mirror", &format!("{}/hub/", mirror.url())];
    let gateway = gateway.args(mirrors).start();
    guard(&mirror, |_| grant("granted"));
    let login = json!({"username": "alice", "password": "hunter2"});

    save_config(&gateway, json!({"auths": {"https://index.docker.io/v1/": login}}));
    assert_eq!(transfer(&gateway, "pull", as_alice("python:1", "hunter2")).digest(), expected);
    assert_eq!(lacking.requests("/v2/library/python/manifests/1").len(), 1);
    assert!(!mirror.requests("/hub/v2/library/python/blobs/").is_empty());
    assert!(mirror.requests("").iter().all(|request| request.header("authorization") != ALICE));
    assert!(wall.requests("").is_empty());

    save_config(&gateway, json!({"auths": {mirror.host(): login}}));
    pull(&gateway, "python:2")
        .expect_error(REGISTRY_ERROR, &["registry-1.docker.io", &lacking.host(), &mirror.host()]);
    assert_eq!(mirror.requests("/token").last().unwrap().header("authorization"), ALICE);
    assert_eq!(wall.requests("registry-1.docker.io:443").len(), 1);

    pull(&gateway, "registry.test/team/app:1").expect_error(REGISTRY_ERROR, &[&wall.host()]);
    assert!(mirror.requests("team/app").is_empty());
}

#[test]
fn each_scheme_has_its_proxy_and_no_proxy_goes_round_it() {
    let secure = Registry::with_tls();
    let (plain, expected) = serving("proxied");
    // The proxy has the image itself, so it need forward nothing.
    let (proxy, forwarded) = serving("forwarded");
    let secure_port = secure.port();
    proxy.script(move |request, answer| match (&*request.target, request.header("proxy-authorization")) {
        ("registry.test:443", ALICE) => Answer::tunnel_to(secure_port),
        (target, "Basic Ym9iOkA=") if target.starts_with("http://plain.test/") => answer,
        _ => Answer::new(403, ""),
    });
    let gateway = with_hosts("127.0.0.1 near.corp.test")
        .env("https_proxy", format!("http://alice:hunter2@{}", proxy.host()))
        .env("HTTP_PROXY", format!("bob:%40@{}", proxy.host()))
        .env("no_proxy", "other.test, corp.test")
        .args(["--insecure-registry", "plain.test", "--insecure-registry", "near.corp.test", "--registry-ca"])
        .arg(secure.authority())
        .start();

    assert_eq!(pull(&gateway, &format!("near.corp.test:{}/app:1", plain.port())).digest(), expected);
    assert_eq!(pull(&gateway, &plain.name()).digest(), expected);
    assert!(proxy.requests("").is_empty());

    assert_eq!(pull(&gateway, "plain.test/app:1").digest(), forwarded);
    gateway.import("registry.test/app:1", image("tunnelled").archive());
    assert_eq!(push(&gateway, "registry.test/app:1").digest(), secure.digest("app:1"));
    let message = pull(&gateway, "barred.test/app:1").expect_error(REGISTRY_ERROR, &[&proxy.host(), "403"]);
    assert!(!message.contains("hunter2"), "{message}");
}

#[test]
fn a_forwarded_connection_carries_one_request_after_another() {
    // Go's server takes a request for a whole URL as its own, so the registry can stand in for the proxy too.
    let registry = Registry::start();
    let gateway = with_hosts("").env("http_proxy", format!("127.0.0.1:{}", registry.port()));
    let gateway = gateway
        .args(["--insecure-registry", "plain.test"])
        .env("HTTPS_PROXY", format!("127.0.0.1:{}", registry.port()))
        .start();
    gateway.import("plain.test/app:1", image(&"large ".repeat(100)).archive());
    assert_eq!(push(&gateway, "plain.test/app:1").digest(), registry.digest("app:1"));
}

#[test]
fn plain_http_and_certificates_go_by_the_name() {
    let (server, expected) = serving("named");
    let secure = Registry::self_signed();
    let gateway = with_hosts("# ours\r\n127.0.0.1 Listed.test unlisted.test\r\n")
        .args(["--insecure-registry", "listed.test", "--registry-ca"])
        .arg(secure.authority())
        .start();
    let name = |host: &str| format!("{host}:{}/app:1", server.port());

    pull(&gateway, &name("unlisted.test")).expect_error(REGISTRY_ERROR, &["--insecure-registry"]);
    assert!(server.requests("").is_empty());
    for host in ["listed.test", "localhost"] {
        assert_eq!(pull(&gateway, &name(host)).digest(), expected);
    }
    pull(&gateway, &format!("listed.test:{}/app:1", secure.port()))
        .expect_error(REGISTRY_ERROR, &["not valid for name"]);

    let unlisted = format!("http://unlisted.test:{}/", server.port());
    server.script(move |_, _| Answer::redirect(&unlisted));
    pull(&gateway, &name("listed.test"))
        .expect_error(REGISTRY_ERROR, &["unlisted.test", "--insecure-registry"]);
    assert_eq!(server.requests("").len(), 1);

    pull(&gateway, &name("absent.test")).expect_error(REGISTRY_ERROR, &["absent.test", "/etc/resolv.conf"]);
}

/// The reply of a name server that knows one name, whose address is 127.0.0.1.
fn dns_reply(query: &[u8]) -> Vec<u8> {
    const NAME: &[u8] = b"\x08registry\x05tools\x03svc\x07cluster\x05local\0";
    let (header, question) = query.split_at(12);
    let is_known = question.starts_with(NAME);
    let is_answered = is_known && question[NAME.len()..].starts_with(&[0, 1]);
    let code = if is_known { 0x80 } else { 0x83 };
    let record: &[u8] =
        if is_answered { &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 127, 0, 0, 1] } else { &[] };
    [&header[..2], &[0x81, code, 0, 1, 0, is_answered.into(), 0, 0, 0, 0], question, record].concat()
}

#[test]
fn a_name_is_looked_up_with_a_pods_search_domains() {
    let (server, expected) = serving("resolved");
    // resolv.conf cannot name a port, so the name server gets an address of loopback that is this test's own.
    let [high, low] = server.port().to_be_bytes();
    let address = Ipv4Addr::new(127, 53, high, low);
    let socket = UdpSocket::bind((address, 53)).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    let gateway = with_hosts("").args(["--insecure-registry", "registry.tools"]).start();
    let settings =
        format!("search ours.svc.cluster.local svc.cluster.local\nnameserver {address}\noptions ndots:5\n");
    fs::write(gateway.root().join("resolv.conf"), settings).unwrap();

    thread::scope(|scope| {
        let client = scope.spawn(|| {
            assert_eq!(pull(&gateway, &format!("registry.tools:{}/app:1", server.port())).digest(), expected);
            pull(&gateway, "absent.test/app:1")
                .expect_error(REGISTRY_ERROR, &["no host is called absent.test"]);
        });
        let mut query = [0; 512];
        while !client.is_finished() {
            if let Ok((length, sender)) = socket.recv_from(&mut query) {
                socket.send_to(&dns_reply(&query[..length]), sender).unwrap();
            }
        }
    });
}
