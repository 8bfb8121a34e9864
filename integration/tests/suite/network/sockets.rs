//! Connections through the relay, with those of a session on the Pod's own network as the oracle.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use isoexec_integration::network::OUTSIDE;
use isoexec_integration::{Session, eventually, host, json};

use super::{PYTHON, Pod, fetch, python};
use crate::fixtures::{await_exit, cli_output, processes_of};

#[test]
fn every_way_that_a_connection_goes_is_as_on_a_plain_socket() {
    let pod = Pod::start();
    let (shared, private) = (pod.session(), pod.private());
    for host in [OUTSIDE, "2001:db8::10"] {
        let plain = python(&shared, include_str!("peer.py"), host);
        assert!(plain.contains("b'!' beside 4 bytes") && plain.contains("(True, True)"), "{plain}");
        assert_eq!(python(&private, include_str!("peer.py"), host), plain);
    }
}

/// How the server saw its last connection end.
fn ending() -> String {
    let mut server = TcpStream::connect((OUTSIDE, 7000)).unwrap();
    server.write_all(b"?").unwrap();
    let mut seen = String::new();
    server.read_to_string(&mut seen).map(|_| seen).unwrap()
}

fn descriptors(session: &Session) -> usize {
    host::entries(format!("/proc/{}/fd", session.supervisor_pid())).len()
}

#[test]
fn a_rollback_or_a_delete_closes_the_connections() {
    let pod = Pod::start();
    let session = pod.private();
    // The second is half closed, and its server would never close the rest.
    let open =
        format!("exec 8<>/dev/tcp/{OUTSIDE}/7000; echo -n d >&8; read -n 1 <&8; : <>/dev/tcp/{OUTSIDE}/7002");
    let are_closed = || {
        host::sh("/", "ss -Htn state fin-wait-2 state established dport = :7002 -p")
            .matches("isoexec")
            .count()
            == 0
    };
    session.sh(&open);
    assert!(!are_closed());
    session.post("/rollback", json!({})).expect(200);
    assert_ne!(ending(), "");
    eventually("the supervisor has let go", are_closed);
    session.sh(&open);
    session.end();
    assert_ne!(ending(), "");
    eventually("the supervisor has let go", are_closed);
}

#[test]
fn after_a_rollback_a_server_gets_its_port_at_once() {
    let pod = Pod::start();
    let session = pod.private();
    let serve_once = "import socket
server = socket.socket(); server.bind(('', 8000)); server.listen()
client = socket.create_connection(('127.0.0.1', 8000)); server.accept()[0].close(); print(client.recv(1))";
    for _ in 0..2 {
        assert_eq!(python(&session, serve_once, ""), "b''\n");
        session.post("/rollback", json!({})).expect(200);
    }
}

#[test]
fn connections_are_bounded_and_leave_nothing_behind() {
    let pod = Pod::start();
    let session = pod.private();
    let before = descriptors(&session);
    let program = "import resource, socket, struct, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096)); held = []
try:
    while len(held) < 2000: held.append(socket.create_connection((sys.argv[1], 7002)))
except ConnectionRefusedError: print(len(held))
for one in held: one.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))";
    assert_eq!(python(&session, program, OUTSIDE), "1024\n");
    assert!(cli_output(&pod, &["logs", &session.id]).contains("as many connections as it may"));
    eventually("every connection is closed", || descriptors(&session) <= before + 2);
    assert_eq!(fetch(&session, "web.test"), "page");
}

#[test]
fn abandoned_attempts_on_a_silent_host_keep_no_other_out() {
    let pod = Pod::start();
    let program = "import socket, sys
for port in range(1, 1500):
    attempt = socket.socket(); attempt.setblocking(False); attempt.connect_ex(('203.0.113.1', port))
    if port % 100 == 0: print(socket.create_connection((sys.argv[1], 7001)).recv(5).decode())";
    assert_eq!(python(&pod.private(), program, OUTSIDE), "hello\n".repeat(14));
}

#[test]
fn connections_that_only_a_host_keeps_open_keep_no_other_out() {
    let pod = Pod::start();
    let program = "import socket, sys
for _ in range(1100): socket.create_connection((sys.argv[1], 7002)).close()";
    let session = pod.private();
    python(&session, program, OUTSIDE);
    assert_eq!(fetch(&session, "web.test"), "page");
}

#[test]
fn a_connection_to_a_port_leaves_the_sessions_own_port_free() {
    let pod = Pod::start();
    let program = "import socket, sys
client = socket.create_connection((sys.argv[1], 7000)); socket.create_connection((sys.argv[1], 7001)).recv(9)
for port in 7000, 7001: socket.socket().bind(('', port))
server = socket.create_server(('', 7001)); print(socket.create_connection((sys.argv[1], 7001)).recv(9))";
    assert_eq!(python(&pod.private(), program, OUTSIDE), "b'hello'\n");
}

#[test]
fn one_source_port_leads_to_two_hosts_at_once() {
    let pod = Pod::start();
    let program = "import socket
def connect(to):
    client = socket.socket(); client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    client.bind(('', 5555)); client.connect(to); return client
echo, greeter = connect(('198.51.100.10', 7000)), connect(('198.51.100.11', 7001))
echo.sendall(b'eback'); print(greeter.recv(9), echo.recv(9))";
    assert_eq!(python(&pod.private(), program, ""), "b'hello' b'back'\n");
}

#[test]
fn what_a_command_wrote_arrives_though_its_session_ends_at_once() {
    let pod = Pod::start();
    let server = pod.network.outside(|| TcpListener::bind((OUTSIDE, 7003))).unwrap();
    let session = pod.private();
    // It is more than the host takes unread, so the rest waits in the relay.
    session.sh(&format!("head -c 500000 /dev/zero >/dev/tcp/{OUTSIDE}/7003"));
    let processes = processes_of(&session);
    std::thread::scope(|scope| {
        scope.spawn(|| session.end());
        await_exit(&processes[processes.len() - 1..]);
        assert_eq!(std::io::copy(&mut server.accept().unwrap().0, &mut std::io::sink()).unwrap(), 500_000);
    });
}

#[test]
#[ignore = "waits for over three minutes, so only `make test-vm` runs it"]
fn a_half_closed_connection_outlasts_a_long_silence() {
    let pod = Pod::start();
    let server = pod.network.outside(|| TcpListener::bind((OUTSIDE, 7003))).unwrap();
    let program = "import socket, sys, time
client = socket.create_connection((sys.argv[1], 7003)); client.shutdown(socket.SHUT_WR)
time.sleep(200); print(len(client.makefile('rb').read()))";
    let session = pod.private();
    let run = session.background(json!({"argv": [PYTHON, "-c", program, OUTSIDE]}));
    server.accept().unwrap().0.write_all(&vec![0; 32 << 20]).unwrap();
    session.wait_for(&run);
    assert_eq!(session.logs(&run), "33554432\n");
}
