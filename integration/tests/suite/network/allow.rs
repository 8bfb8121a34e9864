//! What a private session reaches, by default and with a list.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use isoexec_integration::network::{OUTSIDE, POD};
use isoexec_integration::{Gateway, Session, json};

use super::{Pod, RESOLVER, fetch, python, set_allow};
use crate::fixtures::{assert_has, cli_output, read};
use crate::trees::Calls;
use crate::watching::metrics;

fn can_connect(session: &Session, host: &str, port: u16) -> bool {
    session.run(&format!("(: <>/dev/tcp/{host}/{port})")).exit_code == 0
}

#[test]
fn by_default_nothing_of_the_pod_is_in_reach() {
    let pod = Pod::with(Gateway::builder().args(["--listen", "[::]:0"]), true, RESOLVER);
    let _ray = TcpListener::bind("[::]:6379").unwrap();
    let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name("raylet").unwrap()).unwrap();
    let (shared, other) = (pod.session(), pod.private());
    other.sh("busybox httpd -p 8000");
    let pods = ["127.0.0.1", "0.0.0.0", "::1", POD, "::ffff:198.51.100.2", "2001:db8::2", "rebound.test"];
    let abstract_socket = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('\\0raylet') == 0)";
    assert_eq!(python(&shared, abstract_socket, ""), "True\n");
    for session in [pod.private(), pod.allowing(&["*", "0.0.0.0/0", "::/0", "rebound.test"])] {
        for (host, port) in pods.iter().flat_map(|host| [(host, pod.address().port()), (host, 6379)]) {
            assert!(can_connect(&shared, host, port) && !can_connect(&session, host, port), "{host} {port}");
        }
        for host in ["192.0.0.1", "192.0.0.2", "127.0.0.1", "host.isoexec.internal"] {
            assert!(!can_connect(&session, host, 8000) && !can_connect(&session, host, 6379), "{host}");
        }
        assert_eq!(python(&session, abstract_socket, ""), "False\n");
    }
}

#[test]
fn a_port_of_the_pod_opens_by_its_own_entry() {
    let pod = Pod::start();
    let _servers = ["127.0.0.1:6000", "[::1]:6001", "127.0.0.1:6002", "0.0.0.0:6003"]
        .map(|at| TcpListener::bind(at).unwrap());
    let session =
        pod.allowing(&["host.isoexec.internal:6000", "host.isoexec.internal:6001", "198.51.100.2:6003"]);
    let open = [6000, 6001, 6002, 6003].map(|port| can_connect(&session, "host.isoexec.internal", port));
    assert_eq!(open, [true, true, false, false]);
    assert!(can_connect(&session, POD, 6003));
}

#[test]
fn a_name_opens_only_what_it_resolved_to_for_this_session() {
    let pod = Pod::start();
    let list = ["*.cdn.test", "db:7001", "listed.test:7001", "many.test:7002"];
    let (session, other) = (pod.allowing(&list), pod.allowing(&list));
    assert_eq!(fetch(&session, OUTSIDE), "refused");
    assert_eq!(fetch(&session, "db"), "refused");
    assert!(can_connect(&session, "db", 7001) && can_connect(&session, "listed.test", 7001));
    assert_eq!(fetch(&session, "files.cdn.test"), "page");
    assert_eq!(fetch(&session, OUTSIDE), "page");
    assert_eq!(fetch(&other, OUTSIDE), "refused");
    // This answer comes over TCP.
    other.sh("getent ahostsv4 many.test");
    assert!(can_connect(&other, OUTSIDE, 7002));

    for host in ["answers.test", "web.test", "cdn.test"] {
        assert_eq!(fetch(&session, host), "unresolved", "{host}");
    }
    assert_eq!(fetch(&session, "198.51.100.11"), "refused");
    // Neither TCP nor another server is a way round.
    assert_ne!(session.run("RES_OPTIONS=use-vc getent ahostsv4 answers.test").exit_code, 0);
    assert_ne!(session.run("busybox nslookup answers.test 198.51.100.11").exit_code, 0);
    assert!(!read(pod.site.join("queries.log")).contains("answers"));
    assert!(pod.private().sh("busybox nslookup -type=a answers.test 198.51.100.11").contains("Name:"));
}

#[test]
fn a_task_is_cut_off_while_it_lives_and_its_refusals_are_on_record() {
    let mut pod = Pod::start();
    let session = pod.private();
    assert_eq!(fetch(&session, "answers.test"), "page");
    session.sh("exec 8<>/dev/tcp/answers.test/7000; echo -n e >&8");
    set_allow(&session, &["WEB.test."]);
    assert_has(
        &session.state(),
        json!({"network": {"mode": "private", "allow": ["web.test"]}, "share_net": false}),
    );
    assert_eq!(session.sh("echo earlier >&8; head -n 1 <&8"), "earlier\n");
    assert_eq!(fetch(&session, "answers.test"), "unresolved");
    assert_eq!([fetch(&session, "198.51.100.11"), fetch(&session, "198.51.100.11")], ["refused", "refused"]);
    assert_eq!(fetch(&session, "web.test"), "page");

    let log = cli_output(&pod, &["logs", &session.id]);
    let refused =
        "refused a connection to 198.51.100.11:80 (answers.test): network.allow does not list it (2 times)";
    assert!(log.contains(refused) && log.contains("refused to resolve answers.test:"), "{log}");
    pod.gateway.restart();
    let counted = pod.get("/metrics").expect(200).text();
    assert!(counted.contains("isoexec_network_refusals_total{kind=\"connection\"} 2\n"), "{counted}");
    assert!(metrics(&pod)["network_refusals_total"] > 2.0);

    // Neither a rollback nor a fork opens it again.
    let session = pod.attach(&session.id);
    session.post("/rollback", json!({})).expect(200);
    assert_eq!(fetch(&session, "answers.test"), "unresolved");
    assert_eq!(fetch(&session.fork(), "answers.test"), "unresolved");
    set_allow(&session, &[]);
    assert_eq!(fetch(&session, OUTSIDE), "refused");
    set_allow(&session, &["*"]);
    assert_eq!(fetch(&session, "answers.test"), "page");
}

#[test]
fn root_cannot_reconfigure_its_way_out() {
    let pod = Pod::start();
    let session = pod.allowing(&[]);
    let netfilter = "import socket
try: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
except PermissionError: print('refused')";
    assert_eq!(python(&session, netfilter, ""), "refused\n");
    session.run(
        "PATH+=:/usr/sbin:/sbin; ip link add in type veth peer name out netns 1; ip route flush table all",
    );
    assert_eq!(fetch(&session, OUTSIDE), "refused");
}
