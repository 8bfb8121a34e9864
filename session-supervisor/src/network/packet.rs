//! The two kinds of packet that a session sends to the supervisor, and the two that it gets back.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice};

const TIME_TO_LIVE: u8 = 64;

/// Who sent a packet, and where to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Packet {
    /// The start of a TCP connection.
    Syn {
        flow: Flow,
        sequence: u32,
    },
    Datagram {
        flow: Flow,
        payload: Vec<u8>,
    },
}

impl Packet {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ip(bytes).ok()?;
        let (from, to): (IpAddr, IpAddr) = match packet.net? {
            NetSlice::Ipv4(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
            NetSlice::Ipv6(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
            NetSlice::Arp(_) => return None,
        };
        let flow = |source, destination| Flow { from: (from, source).into(), to: (to, destination).into() };
        match packet.transport? {
            TransportSlice::Tcp(tcp) => Some(Self::Syn {
                flow: flow(tcp.source_port(), tcp.destination_port()),
                sequence: tcp.sequence_number(),
            }),
            TransportSlice::Udp(udp) => Some(Self::Datagram {
                flow: flow(udp.source_port(), udp.destination_port()),
                payload: udp.payload().into(),
            }),
            _ => None,
        }
    }
}

impl Flow {
    /// What a closed port answers to the SYN with this `sequence` number.
    pub fn reset(self, sequence: u32) -> Option<Vec<u8>> {
        let mut packet = Vec::new();
        let segment = self.backward()?.tcp(self.to.port(), self.from.port(), 0, 0);
        segment.rst().ack(sequence.wrapping_add(1)).write(&mut packet, &[]).ok().map(|()| packet)
    }

    /// A datagram that answers one of this flow. `None` if `payload` is too long for one.
    pub fn reply(self, payload: &[u8]) -> Option<Vec<u8>> {
        let mut packet = Vec::new();
        self.backward()?
            .udp(self.to.port(), self.from.port())
            .write(&mut packet, payload)
            .ok()
            .map(|()| packet)
    }

    fn backward(self) -> Option<PacketBuilderStep<IpHeaders>> {
        match (self.to.ip(), self.from.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                Some(PacketBuilder::ipv4(from.octets(), to.octets(), TIME_TO_LIVE))
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                Some(PacketBuilder::ipv6(from.octets(), to.octets(), TIME_TO_LIVE))
            }
            _ => None,
        }
    }
}
