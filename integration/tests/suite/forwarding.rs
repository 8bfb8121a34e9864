//! `--execd-url`: routes that are not ours go to another daemon.
//!
//! The test plays both ends on bare sockets, one step at a time, so anything buffered on the way stalls it.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};

use isoexec_integration::{
    Client, Gateway, RawConnection, TOKEN, TOKEN_HEADER, eventually_some, progress_timeout,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, listen, socket_with};

/// A gateway, and the daemon behind it.
struct Pair {
    gateway: Gateway,
    execd: TcpListener,
}

impl Pair {
    /// The daemon's port is reserved, but refuses connections.
    fn with_execd_down() -> Self {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::INET, SocketType::STREAM, flags, None).unwrap();
        bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
        let execd = TcpListener::from(socket);
        let url = format!("http://{}", execd.local_addr().unwrap());
        Self { gateway: Gateway::builder().args(["--spares", "0", "--execd-url", &url]).start(), execd }
    }

    fn start() -> Self {
        let pair = Self::with_execd_down();
        listen(&pair.execd, 8).unwrap();
        pair
    }

    fn client(&self) -> Client {
        self.gateway.at("")
    }

    /// The daemon's end of the next forwarded request, and that request's head.
    fn accept(&self) -> (RawConnection, String) {
        let (socket, _) = eventually_some("a request is forwarded", || self.execd.accept().ok());
        socket.set_read_timeout(Some(progress_timeout())).unwrap();
        let mut connection = RawConnection { socket };
        let head = connection.read_until("\r\n\r\n");
        (connection, head)
    }

    /// Sends the head of a request that has no `Content-Length`.
    fn open(&self, request_line: &str, headers: &str) -> RawConnection {
        let mut client = self.client().connect();
        client.send(format!(
            "{request_line} HTTP/1.1\r\nHost: sandbox\r\n{TOKEN_HEADER}: {TOKEN}\r\n{headers}\r\n"
        ));
        client
    }
}

#[track_caller]
fn assert_headers(head: &str, expected: &[(&str, &str)]) {
    let headers: Vec<_> = head.lines().filter_map(|line| line.split_once(": ")).collect();
    for (name, value) in expected {
        let found = headers.iter().any(|header| header.0.eq_ignore_ascii_case(name) && header.1 == *value);
        assert!(found, "no `{name}: {value}` in\n{head}");
    }
}

#[track_caller]
fn assert_closes(mut connection: RawConnection) {
    let outcome = connection.socket.read_to_end(&mut Vec::new());
    assert!(
        outcome.is_ok() || outcome.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
    );
}

#[test]
fn a_request_and_its_reply_pass_as_they_came() {
    let pair = Pair::start();
    let target = "/files/a%2Fb?path=%2Ftmp%2Fx+y&path=2";
    let headers = [("X-Twice", "one"), ("X-Twice", "two"), ("Content-Type", "application/x-custom")];
    let mut client = pair.client().raw("PATCH", target, &headers, 4);
    client.send("body");

    let (mut execd, head) = pair.accept();
    assert!(head.starts_with(&format!("PATCH {target} HTTP/1.1\r\n")), "{head}");
    assert_headers(&head, &headers);
    assert_headers(&head, &[(TOKEN_HEADER, TOKEN), ("Content-Length", "4")]);
    assert_eq!(execd.read_until("body"), "body");
    execd.send("HTTP/1.1 307 Temporary Redirect\r\nLocation: /moved\r\nContent-Length: 5\r\n\r\nreply");

    let head = client.read_until("\r\n\r\n");
    assert!(head.starts_with("HTTP/1.1 307 "), "{head}");
    assert_headers(&head, &[("Location", "/moved"), ("Content-Length", "5")]);
    assert_eq!(client.read_until("reply"), "reply");
}

#[test]
fn bodies_stream_both_ways() {
    let pair = Pair::start();
    let chunk = |text: &str| format!("{:x}\r\n{text}\r\n", text.len());
    let mut client = pair.open("POST /command", "Transfer-Encoding: chunked\r\n");
    client.send(chunk("first question"));
    let (mut execd, _) = pair.accept();
    execd.read_until("first question");

    execd.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(client.status(), 200);
    execd.send(chunk("first answer"));
    client.read_until("first answer");
    client.send(chunk("second question") + &chunk(""));
    assert!(execd.read_until("0\r\n\r\n").contains("second question"));
    execd.send(chunk("second answer") + &chunk(""));
    assert!(client.read_until("0\r\n\r\n").contains("second answer"));
}

#[test]
fn our_body_limit_does_not_apply() {
    let pair = Pair::start();
    let body: Vec<u8> = (0..=250).cycle().take(20 << 20).collect();
    let mut client = pair.client().raw("POST", "/files/upload", &[], body.len());
    let mut received = vec![0; body.len()];
    std::thread::scope(|scope| {
        scope.spawn(|| client.send(&body));
        let (mut execd, _) = pair.accept();
        execd.socket.read_exact(&mut received).unwrap();
        execd.send("HTTP/1.1 204 No Content\r\n\r\n");
    });
    assert!(received == body);
    assert_eq!(client.status(), 204);
}

#[test]
fn a_client_that_leaves_closes_the_forwarded_stream() {
    let pair = Pair::start();
    let mut client = pair.open("GET /metrics/watch", "");
    let (mut execd, _) = pair.accept();
    execd.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(client.status(), 200);

    drop(client);
    assert_closes(execd);
}

#[test]
fn a_websocket_is_upgraded_and_carries_frames_both_ways() {
    let pair = Pair::start();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let mut client = pair.open("GET /pty/1/ws", &format!("{upgrade}Sec-WebSocket-Key: a2V5\r\n"));
    let (mut execd, head) = pair.accept();
    assert_headers(&head, &[("Upgrade", "websocket"), ("Sec-WebSocket-Key", "a2V5")]);

    // The first frame shares a packet with the reply's head, and must not be lost with it.
    let reply =
        format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}Sec-WebSocket-Accept: cHJvb2Y=\r\n\r\n");
    execd.send([reply.as_bytes(), b"\x81\x05hello"].concat());
    let head = client.read_until("\r\n\r\n");
    assert!(head.starts_with("HTTP/1.1 101 "), "{head}");
    assert_headers(&head, &[("Upgrade", "websocket"), ("Sec-WebSocket-Accept", "cHJvb2Y=")]);
    assert_eq!(client.read_until("hello"), "\u{fffd}\x05hello");
    client.send(b"\x81\x84\0\0\0\0back");
    assert_eq!(execd.read_until("back"), "\u{fffd}\u{fffd}\0\0\0\0back");

    drop(execd);
    assert_closes(client);
}

#[test]
fn neither_our_routes_nor_requests_without_the_token_are_forwarded() {
    let pair = Pair::start();
    for token in [None, Some("wrong")] {
        let stranger = pair.client().with_token(token);
        stranger.get("/command").expect(401);
        let upgrade = [("Connection", "Upgrade"), ("Upgrade", "websocket")];
        assert_eq!(stranger.raw("GET", "/pty/1/ws", &upgrade, 0).status(), 401);
    }
    assert_eq!(pair.gateway.session().sh("echo ours"), "ours\n");
    pair.gateway.get("/session/unknown").expect_error(404, "SESSION_NOT_FOUND");

    let _client = pair.open("GET /first-forwarded", "");
    assert!(pair.accept().1.starts_with("GET /first-forwarded "));
}

#[test]
fn a_daemon_that_is_down_or_hangs_up_is_a_502_with_the_cause() {
    let pair = Pair::with_execd_down();
    let message = pair.client().get("/command").expect(502).json()["message"].to_string().to_lowercase();
    assert!(message.contains("refused"), "{message}");

    listen(&pair.execd, 8).unwrap();
    for (reply, status) in [("", 502), ("not HTTP\r\n\r\n", 502), ("HTTP/1.1 204 No Content\r\n\r\n", 204)] {
        let mut client = pair.open("GET /command", "");
        pair.accept().0.send(reply);
        assert_eq!(client.status(), status, "{reply:?}");
    }
}

#[test]
fn without_the_flag_other_routes_are_unknown() {
    Gateway::start().at("").get("/command").expect_error(404, "NOT_FOUND");
}

#[test]
fn a_bearer_token_of_ours_reaches_execd_in_its_own_header() {
    let pair = Pair::start();
    let bearer = format!("Bearer {TOKEN}");
    let _client = pair.client().with_token(None).raw("GET", "/command", &[("Authorization", &bearer)], 0);
    let (_execd, head) = pair.accept();
    assert_headers(&head, &[(TOKEN_HEADER, TOKEN)]);
    assert!(!head.contains(&bearer), "{head}");
}
