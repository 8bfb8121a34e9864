//! Two network namespaces joined by a link: a Pod's, and one outside it where a test's hosts live.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::host;

/// The Pod's address.
pub const POD: &str = "198.51.100.2";
/// An address outside, which is also the Pod's router. It forwards nothing, so any other network is silent.
pub const OUTSIDE: &str = "198.51.100.10";

/// Runs in the Pod's namespace, and makes the other. Both belong to a user namespace, so that a Pod that may not
/// configure networks can run it. `$1` says whether the link has IPv6.
const SET_UP: &str = r#"
    exec 3< <(unshare --net sh -c 'echo $$; read _' <&0); read -r outside <&3
    ip link add eth0 type veth peer name eth0 netns "$outside"
    configure() { printf '%s\n' 'link set lo up' "$@" 'link set eth0 up'; }
    far=("address add 198.51.100."{10,11,53}"/24 dev eth0") near=("address add 198.51.100.2/24 dev eth0")
    if $1; then far+=("address add 2001:db8::10/64 dev eth0 nodad") near+=("address add 2001:db8::2/64 dev eth0 nodad"); fi
    configure "${far[@]}" | nsenter --target "$outside" --net ip -batch -
    { configure "${near[@]}"; echo route add default via 198.51.100.10; } | ip -batch -
    echo "$outside"; read _ <&3"#;

/// While it lasts, the thread that made it is in the Pod's network, with all that the thread starts.
///
/// Outside are `198.51.100.10`, `.11` and `.53`, and with IPv6 `2001:db8::10`. Nothing leads to the machine's network.
pub struct TestNetwork {
    /// Waits on a pipe from the test, so it ends even if the test is killed.
    holder: Child,
    outside: File,
    original: File,
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).expect("setns works");
}

fn namespace_of(process: impl std::fmt::Display) -> File {
    File::open(format!("/proc/{process}/ns/net")).expect("the process has a network")
}

impl TestNetwork {
    /// Makes both, and enters the Pod's.
    pub fn enter(has_ipv6: bool) -> Self {
        let mut holder = Command::new("unshare")
            .args(["--user", "--map-root-user", "--net", "bash", "-ec", SET_UP, "-", &has_ipv6.to_string()])
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("unshare starts");
        let mut outside = String::new();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut outside).unwrap();
        assert_ne!(outside, "", "a test network needs user namespaces, veth and iproute2");
        let (outside, original) = (namespace_of(outside.trim()), namespace_of("thread-self"));
        enter(&namespace_of(holder.id()));
        Self { holder, outside, original }
    }

    /// Does `work` outside. The sockets, threads and processes that it makes stay there.
    pub fn outside<T>(&self, work: impl FnOnce() -> T) -> T {
        enter(&self.outside);
        let result = work();
        enter(&namespace_of(self.holder.id()));
        result
    }

    /// The Pod's devices, addresses and routes, and the ports that it listens on.
    pub fn describe(&self) -> String {
        let list = "PATH+=:/usr/sbin:/sbin; cut -d : -f 1 /proc/net/dev; ip -4 -o address; ip -4 route show table all; ss -Hlntuw";
        // The kernel takes up to a second to note that the link is up.
        host::sh("/", list).replace("linkdown ", "")
    }
}

impl Drop for TestNetwork {
    fn drop(&mut self) {
        enter(&self.original);
        // Waiting closes the pipe first.
        let _ = self.holder.wait();
    }
}
