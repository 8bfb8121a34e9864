//! Stock programs that need root's rights, or the session's own name.

use std::path::PathBuf;

use isoexec_integration::{Gateway, GatewayBuilder, Session, Value, host, json, merged};

use crate::fixtures::{STRANGER, assert_fails, one_session, with_media};

/// Where `make tools` unpacks the packages of `integration/unpacked.txt`.
pub fn unpacked() -> PathBuf {
    let path = host::checkout().join("target/unpacked");
    assert!(path.is_dir(), "`make tools` makes {path:?}");
    path
}

fn start(builder: GatewayBuilder) -> Gateway {
    builder.arg("--isolation-allowed-writable").arg(unpacked()).args(["--spares", "0"]).start()
}

/// A session on a network of its own, with those packages under `/run/debian`.
fn session_with_packages(gateway: &Gateway, fields: Value) -> Session {
    let binds = json!([{"source": unpacked(), "dest": "/run/debian", "readonly": true}]);
    let session = gateway.session_with(merged(json!({"share_net": false, "binds": binds}), fields));
    session.sh("PATH=$(printf %s: /run/debian/{usr/,}{s,}bin)$PATH
        export LD_LIBRARY_PATH=$(echo /run/debian/usr/lib/*-linux-gnu)");
    session
}

#[test]
fn nginx_serves_port_80_and_its_workers_leave_root() {
    let gateway = start(Gateway::builder());
    let session = session_with_packages(&gateway, json!({}));
    let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let places = kinds.map(|kind| format!("{kind}_temp_path /tmp/{kind};")).concat();
    let settings = format!(
        "user www-data; pid /run/nginx.pid; events {{}}
        http {{ access_log off; {places} server {{ listen 80; root /tmp/site; }} server {{ listen 81; return 200 $hostname; }} }}"
    );
    session.upload("/tmp/nginx.conf", settings).expect(200);
    session.sh("mkdir /tmp/site; echo page > /tmp/site/index.html; nginx -e /tmp/errors -c /tmp/nginx.conf");
    assert_eq!(session.sh("curl -sS --noproxy '*' http://localhost/ http://$HOSTNAME:81/"), "page\nsandbox");
    assert_eq!(session.sh("stat -c %U /proc/[0-9]* 2>/dev/null | sort -u"), "root\nwww-data\n");
}

#[test]
fn sshd_lets_a_user_log_in() {
    let users = "{ grep -v '^sshd:' /etc/passwd; echo 'sshd:*:4320:65534::/run/sshd:/bin/false'
        echo 'guest:*:4321:4321::/:/bin/sh'; } > passwd; mount --bind passwd /etc/passwd";
    let gateway = start(with_media(users));
    let session = session_with_packages(&gateway, json!({}));
    session.sh("set -e; mkdir /run/sshd; cd /tmp; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
        echo \"sandbox $(cat host.pub)\" > known
        $(type -P sshd) -D -f /dev/null -h /tmp/host -E /tmp/log -o StrictModes=no -o AuthorizedKeysFile=/tmp/user.pub &
        until grep -qs listening log; do kill -0 $!; sleep 0.01; done");
    // With a terminal, sshd also reports the login to the kernel's audit log.
    let login = session.run(
        "ssh -F none -tt -i user -o BatchMode=yes -o UserKnownHostsFile=known guest@sandbox 'whoami; tty'",
    );
    assert_eq!(login.stdout, "guest\r\n/dev/pts/0\r\n", "{login:?}\n{}", session.sh("cat log"));
}

#[test]
fn on_a_network_of_its_own_any_user_pings_and_listens_on_port_80() {
    let listen = "python3 -c 'import socket; socket.create_server((\"127.0.0.1\", 80))'";
    let raw = "python3 -c 'from socket import *; socket(AF_INET, SOCK_RAW, IPPROTO_ICMP)'";
    // Without NET_ADMIN, the network belongs to a user namespace.
    for capabilities in ["--bounding-set=-sys_time", "--bounding-set=-net_admin"] {
        let gateway = start(Gateway::builder().prefix(["setpriv", capabilities]));
        for (uid, mode) in [(0, "setpriv"), (STRANGER, "setpriv"), (0, "userns"), (STRANGER, "userns")] {
            let session = session_with_packages(&gateway, json!({"uid": uid, "gid": uid, "uid_mode": mode}));
            session.sh(&format!("ping -c 1 127.0.0.1 && {listen}"));
            if mode == "setpriv" {
                assert_eq!(session.run(raw).exit_code == 0, uid == 0);
            }
        }
        assert_fails(&gateway.session(), raw, "Operation not permitted");
    }
}

#[test]
fn root_listens_on_a_low_port_of_the_pods_network() {
    // A gateway shares the test's network, whose port 80 is the machine's. The command line can have another.
    let gateway = Gateway::start();
    let run = gateway.command();
    let listen = "python3 -c 'import socket; print(socket.create_server((\"\", 80)).getsockname()[1])'";
    let mut command = std::process::Command::new("unshare");
    command.arg("--net").arg(run.get_program()).args(["run", "--", listen]).current_dir(gateway.workspace());
    command.envs(run.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_eq!(host::output(&mut command), "80\n");
}

#[test]
fn java_finds_the_local_host() {
    let (_gateway, session) = one_session();
    let program = "class Host { public static void main(String[] words) throws Exception {
        System.out.println(java.net.InetAddress.getLocalHost()); } }";
    session.upload("Host.java", program).expect(200);
    assert_eq!(session.sh("java -XX:TieredStopAtLevel=1 Host.java"), "sandbox/127.0.1.1\n");
}
