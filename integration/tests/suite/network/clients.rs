//! Stock clients in a private session, with no proxy variables.

use std::path::Path;

use isoexec_integration::network::OUTSIDE;
use isoexec_integration::{Gateway, Session, host, json};

use super::{PYTHON, Pod, RESOLVER, fetch, python};
use crate::trees::Calls;

const PIP: &str = "/usr/bin/python3 -m pip -q --isolated --disable-pip-version-check install --cert ca.pem --target lib \
    --index-url https://web.test/simple hello";

/// A session whose workspace has the hosts' certificate.
fn with_packages(pod: &Pod, network: &str) -> Session {
    host::sh(&pod.site, include_str!("site.sh"));
    let workspace = pod.workspace();
    std::fs::copy(pod.site.join("ca.pem"), workspace.join("ca.pem")).unwrap();
    pod.session_over(&workspace, json!({"network": {"mode": network}}))
}

#[test]
fn package_managers_and_runtimes_work_unchanged() {
    let pod = Pod::start();
    let session = with_packages(&pod, "private");
    let apt = "echo 'deb [trusted=yes] http://files.cdn.test/debian ./' > sources.list; mkdir -p lists/partial
        printf 'Dir::Etc::%s \"%s\";' main /dev/null parts - sourceparts - sourcelist $PWD/sources.list > apt.conf
        echo \"Dir::State::lists \\\"$PWD/lists\\\"; Dir::Cache \\\"$PWD\\\";\" >> apt.conf; export APT_CONFIG=apt.conf
        apt-get -qq update && apt-get -qq download hello && dpkg -x hello*.deb deb && cat deb/greeting";
    let npm = "npm install --silent --no-audit --no-update-notifier --userconfig /dev/null --cafile ca.pem \
        --registry https://web.test/npm hello && node -e 'require(\"hello\")'";
    let cargo = format!(
        "printf '%s\\n' '[package]' 'name = \"a\"' '[lib]' 'path = \"a.rs\"' '[dependencies]' \
            'hello = {{ version = \"1\", registry = \"own\" }}' > Cargo.toml
        export CARGO_HOME=$PWD/cargo CARGO_REGISTRIES_OWN_INDEX=sparse+http://web.test/crates/
        PATH={:?}:$PATH cargo -q fetch && cat cargo/registry/src/*/*/src/lib.rs",
        Path::new(env!("CARGO")).parent().unwrap()
    );
    let java = "echo 'class A { public static void main(String[] a) throws Exception {
        System.out.write(new java.net.URL(a[0]).openStream().readAllBytes()); } }' > A.java
        java -XX:TieredStopAtLevel=1 A.java http://web.test/page";
    let node = "NODE_EXTRA_CA_CERTS=ca.pem node -e \
        'fetch(\"https://web.test/page\").then(r => r.text()).then(t => process.stdout.write(t))'";
    for (code, printed) in [
        (&*format!("{PIP} && {PYTHON} lib/hello.py"), "from pip"),
        (apt, "from apt"),
        (npm, "from npm"),
        (
            "GIT_SSL_CAINFO=ca.pem git clone -q https://web.test/repository/.git && cat repository/greeting",
            "from git",
        ),
        (&cargo, "from cargo"),
        (node, "page"),
        (java, "page"),
        ("psql -X -h db -U a -c 'from psql' 2>&1 | tail -n 1", "from psql"),
    ] {
        assert_eq!(session.sh(code).trim_end(), printed);
    }
    assert_eq!(session.sh("env | grep -ci proxy || :"), "0\n");
}

#[test]
fn eight_forks_on_one_port_each_get_their_own_answer_while_each_installs_a_package() {
    let pod = Pod::start();
    let parent = pod.session();
    host::sh(&pod.site, include_str!("site.sh"));
    parent.upload("ca.pem", std::fs::read(pod.site.join("ca.pem")).unwrap()).expect(200);
    let forks = parent.forks(json!({"count": 8}));
    let rollout = |fork: &Session| {
        let serve = format!("echo {} > page && busybox httpd -p 8000", fork.id);
        fork.stream(json!({"code": format!("{serve} && {PIP} && {PYTHON} lib/hello.py")}))
    };
    for run in forks.iter().map(rollout).collect::<Vec<_>>() {
        assert_eq!(run.finish().success(), "from pip\n");
    }
    for fork in &forks {
        assert_eq!(fetch(fork, "localhost:8000"), fork.id);
        assert_eq!(fork.get("/proxy/8000/page").expect(200).text().trim_end(), fork.id);
    }
    assert_eq!(fetch(&parent, "localhost:8000"), "refused");
}

const LOOK_UP: &str = "import socket, sys
for name in sys.argv[1].split():
    try: print(name, sorted({found[4][0] for found in socket.getaddrinfo(name, 80, flags=socket.AI_ADDRCONFIG)}))
    except OSError as error: print(name, error)";

#[test]
fn names_resolve_as_in_the_pod_with_ipv6_and_without() {
    for has_ipv6 in [true, false] {
        let pod = Pod::with(Gateway::builder(), has_ipv6, RESOLVER);
        let session = pod.private();
        let names = "web.test WEB.test. db db.team files.cdn.test many.test listed.test localhost absent";
        let found = python(&session, LOOK_UP, names);
        // glibc takes even a link-local address for a sign of IPv6, and then gives answers that lead nowhere.
        let in_pod = python(&pod.session(), LOOK_UP, names);
        let ipv4 = |text: &str| text.replace(", '2001:db8::10'", "").replace(", '::1'", "");
        assert_eq!(found, if has_ipv6 { in_pod } else { ipv4(&in_pod) });
        assert!(found.contains("db ['198.51.100.10']") && found.contains("203.0.113.99"), "{found}");
        assert_eq!(fetch(&session, "web.test"), "page");
        assert_eq!(fetch(&session, "six.test"), if has_ipv6 { "page" } else { "refused" });
    }
}

/// As with Docker's own networks and systemd-resolved.
#[test]
fn a_name_server_on_the_pods_loopback_serves_too() {
    let pod = Pod::with(Gateway::builder(), false, "nameserver 127.0.0.11\n");
    let server = std::net::UdpSocket::bind("127.0.0.11:53").unwrap();
    let upstream = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    let session = pod.private();
    let run = session.stream(json!({"code": "getent ahostsv4 web.test"}));
    let mut message = [0; 512];
    let (length, client) = server.recv_from(&mut message).unwrap();
    upstream.send_to(&message[..length], "198.51.100.53:53").unwrap();
    let length = upstream.recv(&mut message).unwrap();
    server.send_to(&message[..length], client).unwrap();
    assert!(run.finish().success().starts_with(OUTSIDE));
}

#[test]
fn other_udp_is_refused_at_once_but_works_inside() {
    let pod = Pod::start();
    let program = "import socket, sys
own = socket.socket(type=socket.SOCK_DGRAM); own.settimeout(20); own.bind(('', 9))
own.sendto(b'inside', ('127.0.0.1', 9)); print(own.recv(9))
try: own.sendto(b'x', (sys.argv[1], 123))
except OSError as error: print(error.strerror)";
    assert_eq!(python(&pod.private(), program, OUTSIDE), "b'inside'\nOperation not permitted\n");
}

#[test]
fn it_works_for_any_user_on_an_image_and_with_the_gateway_down() {
    let mut pod = Pod::start();
    let before = pod.network.describe();
    let get = "wget -qO- http://db/page";
    assert_eq!(pod.on_image(json!({"uid": 1234, "uid_mode": "userns"})).sh(get), "page\n");
    let session = pod.on_image(json!({"user": "1000"}));
    assert_eq!(session.sh(get), "page\n");
    assert_eq!(pod.network.describe(), before);
    pod.gateway.kill();
    assert_eq!(crate::fixtures::cli_output(&pod, &["exec", &session.id, get]), "page\n");
}
