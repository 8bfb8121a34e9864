//! What makes a new network namespace a private one, and the sockets through which the supervisor serves it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use isoexec_protocol::{Context, NameFile, Result};
use rustix::net::{self, SocketType, ipproto};
use socket2::SockRef;

use super::family::{Family, RELAY_PORT};
use super::sockets::{FLAGS, stream_socket};
use super::{netlink, queue, relay, routes, rules};

/// For what the session has sent. It needs little, since a round trip takes no time here. The kernel doubles it.
const RECEIVE_BYTES: usize = 96 << 10;

/// What a private network takes from the Pod's.
#[derive(Debug, PartialEq)]
pub struct Wiring {
    pub families: Vec<Family>,
    name_servers: Vec<IpAddr>,
}

impl Wiring {
    /// For the calling thread's network.
    pub fn like_ours() -> Self {
        let name_servers = NameFile::resolver().unwrap_or_default().servers();
        let has_ipv6 = name_servers.iter().any(IpAddr::is_ipv6) || has_global_ipv6_address();
        Self {
            families: [Family::V4].into_iter().chain(has_ipv6.then_some(Family::V6)).collect(),
            name_servers,
        }
    }

    /// Wires the calling thread's network. Returns the queue, and then for each family the relay's listener and a
    /// socket that sends whole packets.
    pub fn install(&self) -> Result<Vec<OwnedFd>> {
        routes::lead_inward(&self.families).cannot("give the network its routes")?;
        let netfilter = netlink::open(Some(net::netlink::NETFILTER)).cannot("reach netfilter")?;
        netlink::perform(&netfilter, &rules::batch(&self.families, &self.name_servers))
            .cannot("load the network's nftables rules")?;
        queue::bind(&netfilter).cannot("open netfilter's queue")?;
        let mut sockets = vec![netfilter];
        for &family in &self.families {
            sockets.push(listen(family).cannot("listen for the network's connections")?);
            let raw = net::socket_with(family.domain(), SocketType::RAW, FLAGS, Some(ipproto::RAW));
            sockets.push(raw.cannot("open a raw socket")?);
        }
        Ok(sockets)
    }
}

/// The connections that it accepts inherit its options.
fn listen(family: Family) -> io::Result<OwnedFd> {
    let listener = stream_socket(family)?;
    let socket = SockRef::from(&listener);
    relay::prepare(&listener)?;
    socket.set_recv_buffer_size(RECEIVE_BYTES)?;
    socket.bind(&SocketAddr::new(family.loopback(), RELAY_PORT).into())?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(listener)
}

/// The fourth column of the kernel's list is an address's scope.
fn has_global_ipv6_address() -> bool {
    let list = std::fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
    list.lines().any(|line| line.split_whitespace().nth(3) == Some("00"))
}
