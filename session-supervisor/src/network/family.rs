//! The addresses that every private network has, for each version of IP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rustix::net::AddressFamily;
use serde::{Deserialize, Serialize};

/// The relay's listener takes one port from the session, so it is one that no program wants.
pub const RELAY_PORT: u16 = 1;

/// What the Pod's loopback is called in a session. RFC 7335 keeps its block for use within one host, so neither this
/// nor the session's own address hides a real one.
pub const POD_LOOPBACK_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The session's own address.
    pub fn own(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::new(192, 0, 0, 2).into(),
            Self::V6 => Ipv6Addr::new(0xfd69, 0x736f, 0x6578, 0, 0, 0, 0, 2).into(),
        }
    }

    pub fn loopback(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::LOCALHOST.into(),
            Self::V6 => Ipv6Addr::LOCALHOST.into(),
        }
    }

    pub fn domain(self) -> AddressFamily {
        match self {
            Self::V4 => AddressFamily::INET,
            Self::V6 => AddressFamily::INET6,
        }
    }

    /// The same as netlink's headers have it.
    pub fn number(self) -> u8 {
        self.domain().as_raw().to_le_bytes()[0]
    }

    /// The length of an address.
    pub fn bits(self) -> u8 {
        match self {
            Self::V4 => 32,
            Self::V6 => 128,
        }
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
