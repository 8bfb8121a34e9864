//! Sessions' networks. Each test has a Pod's network of its own, with hosts outside it.

mod allow;
mod clients;
mod ingress;
mod modes;
mod sockets;

use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use isoexec_integration::network::TestNetwork;
use isoexec_integration::{Gateway, GatewayBuilder, Image, Session, Value, json, merged};

const PYTHON: &str = "/usr/bin/python3";
const RESOLVER: &str = "nameserver 198.51.100.53\nsearch team.svc.test svc.test\noptions ndots:5\n";

/// A process that ends with this.
struct Running(Child);

impl Running {
    /// Also returns the first line that it prints.
    fn start(command: &mut Command) -> (Self, String) {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        (Self(child), line.trim_end().into())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A gateway in a Pod, and the servers of `hosts.py` outside.
struct Pod {
    gateway: Gateway,
    /// What the hosts serve. `page` holds a line, and `queries.log` each name that DNS was asked for.
    site: PathBuf,
    _hosts: Running,
    network: TestNetwork,
}

impl Pod {
    fn start() -> Self {
        Self::with(Gateway::builder(), true, RESOLVER)
    }

    fn with(builder: GatewayBuilder, has_ipv6: bool, resolver: &str) -> Self {
        let network = TestNetwork::enter(has_ipv6);
        let site = builder.directory("site");
        std::fs::write(site.join("page"), "page\n").unwrap();
        std::fs::write(builder.root().join("resolv.conf"), resolver).unwrap();
        let hosts =
            || Running::start(Command::new(PYTHON).args(["-c", include_str!("hosts.py")]).current_dir(&site));
        let (hosts, said) = network.outside(hosts);
        assert_eq!(said, "ready");
        let names = "printf '127.0.0.1 localhost\\n::1 localhost\\n198.51.100.11 listed.test\\n' > hosts
            mount --bind hosts /etc/hosts; mount --bind resolv.conf /etc/resolv.conf";
        Self { gateway: builder.mounts(names).args(["--spares", "0"]).start(), site, _hosts: hosts, network }
    }

    fn private(&self) -> Session {
        self.session_with(json!({"network": {"mode": "private"}}))
    }

    fn allowing(&self, entries: &[&str]) -> Session {
        self.session_with(json!({"network": {"allow": entries}}))
    }

    /// On BusyBox.
    fn on_image(&self, fields: Value) -> Session {
        self.import("base", Image::busybox().archive());
        self.create(merged(json!({"image": "base"}), fields))
    }
}

impl Deref for Pod {
    type Target = Gateway;

    fn deref(&self) -> &Gateway {
        &self.gateway
    }
}

/// A page's text, or else `unresolved` or `refused`. Anything slower than a refusal fails the test.
#[track_caller]
fn fetch(session: &Session, host: &str) -> String {
    let run = session.run(&format!("curl -sSg http://{host}/page"));
    match run.exit_code {
        6 => "unresolved".into(),
        7 => "refused".into(),
        _ => run.success().trim_end().into(),
    }
}

#[track_caller]
fn python(session: &Session, program: &str, argument: &str) -> String {
    session.run_with(json!({"argv": [PYTHON, "-c", program, argument]})).success()
}

#[track_caller]
fn set_allow(session: &Session, entries: &[&str]) {
    session.request("PUT", "/network").json(&json!({"allow": entries})).send().expect(200);
}
