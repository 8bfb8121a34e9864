//! Getting in: the `proxy` route and `isoexec forward`.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Stdio;

use isoexec_integration::{API, Gateway, RawConnection, Session, TOKEN, encode, eventually, json};

use super::{PYTHON, Running};
use crate::fixtures::assert_has;

fn serve(session: &Session, address: &str) {
    let run = session.background(json!({"argv": [PYTHON, "-c", include_str!("server.py"), address]}));
    eventually("the server listens", || session.logs(&run).contains("ready"));
}

fn serving(gateway: &Gateway, mode: &str, address: &str) -> Session {
    let session = gateway.session_with(json!({"network": {"mode": mode}}));
    serve(&session, address);
    session
}

fn websocket(session: &Session) -> RawConnection {
    let mut socket =
        session.raw("GET", "/proxy/8000/", &[("Connection", "Upgrade"), ("Upgrade", "websocket")], 0);
    assert_eq!(socket.status(), 101);
    socket.send("one.");
    assert_eq!(socket.read_until("."), "ONE.");
    socket
}

#[test]
fn the_proxy_reaches_a_server_on_any_of_the_sessions_addresses() {
    let gateway = Gateway::start();
    for (mode, address) in
        [("private", "192.0.0.2"), ("private", "::1"), ("none", "127.0.0.1"), ("none", "sandbox")]
    {
        let session = serving(&gateway, mode, address);
        let reply =
            session.request("PATCH", "/proxy/8000/a%2Fb//c/?x=1&purge").body("sent").send().expect(200);
        assert_has(&reply.json(), json!({"method": "PATCH", "path": "/a%2Fb//c/?x=1&purge", "body": "sent"}));
        assert_has(&session.get("/proxy/8000").expect(200).json(), json!({"path": "/"}));
        assert_has(&session.get("/proxy/8000/caf%e9").expect(200).json(), json!({"path": "/caf%e9"}));
        websocket(&session);
        session.get("/proxy/8001/").expect_error_naming(502, "BAD_GATEWAY", "nothing listens on port 8001");
        session.get("/proxy/0/").expect_error_naming(400, "INVALID_REQUEST_BODY", "port");
    }
}

#[test]
fn the_server_gets_no_token_and_cannot_send_the_caller_elsewhere() {
    let gateway = Gateway::start();
    let session = serving(&gateway, "private", "127.0.0.1");
    session.with_token(None).get("/proxy/8000/").expect(401);
    let get =
        |name, value: &str| session.request("GET", "/proxy/8000/").header(name, value).send().expect(200);
    assert!(!get("Authorization", &format!("bearer {TOKEN}")).text().contains(TOKEN));
    assert_has(
        &get("Authorization", "Bearer its-own").json(),
        json!({"headers": {"authorization": "Bearer its-own"}}),
    );
    assert_has(&get("Upgrade", "h2c").json(), json!({"headers": {"upgrade": null}}));

    let redirect = |to| session.get(&format!("/proxy/8000/?to={}", encode(to))).expect(302);
    let inside = format!("{API}/session/{}/proxy/8000/login", session.id);
    assert_eq!(redirect("/login").header("location"), Some(&*inside));
    let away = redirect("http://elsewhere.test/");
    assert_eq!(away.header("uri"), None);
    assert_eq!(
        (away.header("location"), away.header("x-isoexec-location")),
        (None, Some("http://elsewhere.test/"))
    );
}

#[test]
fn a_websocket_ends_with_a_rollback_or_a_delete() {
    let gateway = Gateway::start();
    let session = serving(&gateway, "private", "127.0.0.1");
    let mut first = websocket(&session);
    session.post("/rollback", json!({})).expect(200);
    assert!(!matches!(first.socket.read(&mut [0]), Ok(1)));
    serve(&session, "127.0.0.1");
    let mut second = websocket(&session);
    session.end();
    assert!(!matches!(second.socket.read(&mut [0]), Ok(1)));
}

#[test]
fn forward_carries_plain_tcp_with_no_gateway_until_the_session_ends() {
    let mut gateway = Gateway::start();
    let sessions = ["private", "none"].map(|mode| serving(&gateway, mode, "0.0.0.0"));
    gateway.kill();
    for session in sessions {
        let forward = |ports| {
            Running::start(gateway.command().args(["forward", &session.id[..8], ports]).stderr(Stdio::null()))
        };
        let (mut running, address) = forward("0:8000");
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(b"GET / HTTP/1.1\r\nUpgrade: any\r\n\r\nafter my end").unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        assert!(std::io::read_to_string(socket).unwrap().ends_with("AFTER MY END"));

        let (_running, nowhere) = forward("0:8001");
        let read = TcpStream::connect(nowhere).and_then(std::io::read_to_string);
        assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert!(gateway.cli(["rm", &session.id]).status.success());
        assert!(running.0.wait().unwrap().success());
    }
}

#[test]
fn a_connection_starts_the_idle_time_anew() {
    let gateway = Gateway::start();
    let session = serving(&gateway, "private", "127.0.0.1");
    let before = session.state()["last_run_at"].take();
    session.get("/proxy/8000/").expect(200);
    eventually("the connection has counted", || session.state()["last_run_at"] != before);
}
