//! The routes of a private network, and what the Pod's say about an address.

use std::io;
use std::net::IpAddr;

use super::family::{Family, octets};
use super::netlink::{self, Attributes, CREATE};

/// The loopback device is the first in every namespace.
const LOOPBACK: u32 = 1;
/// Where `struct rtmsg` has the type of a route.
const ROUTE_TYPE: usize = 7;

/// Gives the calling thread's network its address, and leads every other address back into it.
pub fn lead_inward(families: &[Family]) -> io::Result<()> {
    let requests = families.iter().flat_map(|&family| [own_address(family), default_route(family)]);
    netlink::perform(netlink::open(None)?, &requests.flatten().collect::<Vec<_>>())
}

fn own_address(family: Family) -> Vec<u8> {
    // An IPv6 address would otherwise be of no use until the kernel had looked for a duplicate.
    let flags = libc::IFA_F_NODAD.to_le_bytes()[0];
    let header = [[family.number(), family.bits(), flags, libc::RT_SCOPE_UNIVERSE], LOOPBACK.to_ne_bytes()];
    let address = Attributes::default().bytes(libc::IFA_LOCAL, octets(family.own()));
    address.request(libc::RTM_NEWADDR, CREATE, header.as_flattened())
}

fn default_route(family: Family) -> Vec<u8> {
    // A local route would let a program bind any IPv4 address, but IPv6 takes no other kind through loopback.
    let kind = if family == Family::V4 { libc::RTN_UNICAST } else { libc::RTN_LOCAL };
    let header = [
        [family.number(), 0, 0, 0],
        [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RT_SCOPE_UNIVERSE, kind],
        [0; 4],
    ];
    let route = Attributes::default().bytes(libc::RTA_OIF, LOOPBACK.to_ne_bytes());
    route.request(libc::RTM_NEWROUTE, CREATE, header.as_flattened())
}

/// Whether a connection to `address` would end in the calling thread's own network. Fails if it has no route there.
pub fn is_local(address: IpAddr) -> io::Result<bool> {
    let family = Family::of(address);
    let header = [[family.number(), family.bits(), 0, 0], [0; 4], [0; 4]];
    let question = Attributes::default().bytes(libc::RTA_DST, octets(address));
    let socket = netlink::open(None)?;
    netlink::send(&socket, &question.request(libc::RTM_GETROUTE, 0, header.as_flattened()))?;
    let kind = netlink::receive(&socket, &mut [0; 64])?.get(ROUTE_TYPE).copied();
    Ok(kind.ok_or(io::ErrorKind::InvalidData)? == libc::RTN_LOCAL)
}

#[cfg(test)]
mod tests {
    #[test]
    fn all_of_loopback_is_local() {
        assert!(super::is_local([127, 9, 9, 9].into()).unwrap());
    }
}
