//! The nftables rules of a private network. For each family they are, as `nft` would write them:
//!
//! ```text
//! chain out { type filter hook output priority 0; policy drop
//!     daddr $loopback_name_servers udp dport 53 queue
//!     daddr $inside accept
//!     meta l4proto tcp accept
//!     udp dport 53 queue
//! }
//! chain in { type filter hook prerouting priority 0; policy accept
//!     daddr $loopback_name_servers tcp dport 53 tcp flags & (syn|ack) == syn tproxy to $relay queue
//!     daddr $inside accept
//!     tcp flags & (syn|ack) == syn tproxy to $relay queue
//!     tcp flags & (syn|ack) == syn drop
//! }
//! ```
//!
//! They only bring packets to the supervisor. What the session may reach does not rest on them, since its network has
//! no device but loopback. The numbers of attributes are those of `linux/netfilter/nf_tables.h`.

use std::net::IpAddr;

use libc::c_int;

use super::dns;
use super::family::{Family, octets};
use super::netlink::{Attributes, CREATE};

const TABLE: &str = "isoexec";
const SUBSYSTEM: u8 = 10;
const NEW_TABLE: [u8; 2] = [SUBSYSTEM, 0];
const NEW_CHAIN: [u8; 2] = [SUBSYSTEM, 3];
const NEW_RULE: [u8; 2] = [SUBSYSTEM, 6];
const BEGIN_BATCH: [u8; 2] = [0, 16];
const END_BATCH: [u8; 2] = [0, 17];

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// The requests that load all the rules, or none.
pub fn batch(families: &[Family], name_servers: &[IpAddr]) -> Vec<u8> {
    let bracket = |kind| Attributes::default().netfilter_request(kind, 0, 0, SUBSYSTEM);
    let tables = families.iter().flat_map(|&family| table(family, name_servers));
    [bracket(BEGIN_BATCH), tables.collect(), bracket(END_BATCH)].concat()
}

fn table(family: Family, name_servers: &[IpAddr]) -> Vec<u8> {
    let rule = || Rule { family, expressions: Attributes::default() };
    let servers =
        || name_servers.iter().filter(|server| server.is_loopback() && Family::of(**server) == family);
    let inside = || {
        let (loopback, multicast) = match family {
            Family::V4 => (rule().toward(libc::NFT_CMP_EQ, &[127]), rule().toward(libc::NFT_CMP_GTE, &[224])),
            Family::V6 => (rule().toward_host(family.loopback()), rule().toward(libc::NFT_CMP_EQ, &[0xff])),
        };
        [loopback, rule().toward_host(family.own()), multicast].map(|rule| rule.verdict(libc::NF_ACCEPT))
    };

    let queries = |rule: Rule| rule.protocol(libc::IPPROTO_UDP).port(dns::PORT).queue();
    let outgoing = servers().map(|&server| queries(rule().toward_host(server))).chain(inside());
    let outgoing =
        outgoing.chain([rule().protocol(libc::IPPROTO_TCP).verdict(libc::NF_ACCEPT), queries(rule())]);

    let incoming = servers().map(|&server| rule().toward_host(server).syn().port(dns::PORT).tproxy().queue());
    // With the relay gone, a server of the session would otherwise be taken for every host.
    let incoming =
        incoming.chain(inside()).chain([rule().syn().tproxy().queue(), rule().syn().verdict(libc::NF_DROP)]);

    [
        request(family, NEW_TABLE, |table| table),
        chain(family, "out", (libc::NF_INET_LOCAL_OUT, libc::NF_DROP), outgoing),
        chain(family, "in", (libc::NF_INET_PRE_ROUTING, libc::NF_ACCEPT), incoming),
    ]
    .concat()
}

/// A request about the table, or about what `describe` adds to its name.
fn request(family: Family, kind: [u8; 2], describe: impl FnOnce(Attributes) -> Attributes) -> Vec<u8> {
    describe(Attributes::default().text(1, TABLE)).netfilter_request(kind, CREATE, family.number(), 0)
}

fn chain(
    family: Family,
    name: &str,
    (hook, policy): (c_int, c_int),
    rules: impl Iterator<Item = Rule>,
) -> Vec<u8> {
    let hook = Attributes::default().number(1, hook).number(2, 0);
    let mut requests =
        request(family, NEW_CHAIN, |table| table.text(3, name).nested(4, hook).number(5, policy));
    for Rule { expressions, .. } in rules {
        requests.extend(request(family, NEW_RULE, |table| table.text(2, name).nested(4, expressions)));
    }
    requests
}

/// Each method appends a match or an action.
struct Rule {
    family: Family,
    expressions: Attributes,
}

fn value(bytes: &[u8]) -> Attributes {
    Attributes::default().bytes(1, bytes)
}

impl Rule {
    fn expression(self, name: &str, data: Attributes) -> Self {
        let expression = Attributes::default().text(1, name).nested(2, data);
        Self { expressions: self.expressions.nested(1, expression), ..self }
    }

    /// An expression whose first attribute is a number, which for most is their register.
    fn then(self, name: &str, first: c_int, rest: impl FnOnce(Attributes) -> Attributes) -> Self {
        self.expression(name, rest(Attributes::default().number(1, first)))
    }

    fn load(self, header: c_int, offset: c_int, length: usize) -> Self {
        let length = length.try_into().unwrap_or_default();
        self.then("payload", libc::NFT_REG_1, |load| {
            load.number(2, header).number(3, offset).number(4, length)
        })
    }

    fn compare(self, operator: c_int, with: &[u8]) -> Self {
        self.then("cmp", libc::NFT_REG_1, |compare| compare.number(2, operator).nested(3, value(with)))
    }

    fn set(self, register: c_int, data: Attributes) -> Self {
        self.then("immediate", register, |set| set.nested(2, data))
    }

    /// Compares the first bytes of the destination.
    fn toward(self, operator: c_int, prefix: &[u8]) -> Self {
        let offset = if self.family == Family::V4 { 16 } else { 24 };
        self.load(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, prefix.len()).compare(operator, prefix)
    }

    fn toward_host(self, address: IpAddr) -> Self {
        self.toward(libc::NFT_CMP_EQ, &octets(address))
    }

    fn protocol(self, protocol: c_int) -> Self {
        self.then("meta", libc::NFT_REG_1, |meta| meta.number(2, libc::NFT_META_L4PROTO))
            .compare(libc::NFT_CMP_EQ, &protocol.to_le_bytes()[..1])
    }

    fn port(self, port: u16) -> Self {
        self.load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2).compare(libc::NFT_CMP_EQ, &port.to_be_bytes())
    }

    /// The first packet of a TCP connection.
    fn syn(self) -> Self {
        let mask = |bitwise: Attributes| {
            bitwise
                .number(2, libc::NFT_REG_1)
                .number(3, 1)
                .nested(4, value(&[SYN | ACK]))
                .nested(5, value(&[0]))
        };
        self.protocol(libc::IPPROTO_TCP)
            .load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1)
            .then("bitwise", libc::NFT_REG_1, mask)
            .compare(libc::NFT_CMP_EQ, &[SYN])
    }

    /// Has the relay's listener take the packet, whose addresses stay as they are.
    fn tproxy(self) -> Self {
        let (relay, family) = (self.family.relay(), self.family.number().into());
        self.set(libc::NFT_REG_1, value(&octets(relay.ip())))
            .set(libc::NFT_REG_2, value(&relay.port().to_be_bytes()))
            .then("tproxy", family, |tproxy| tproxy.number(2, libc::NFT_REG_1).number(3, libc::NFT_REG_2))
    }

    /// Holds the packet in queue 0 for the supervisor's verdict. This is the target that iptables uses, since some
    /// kernels are built without nftables' own.
    fn queue(self) -> Self {
        self.expression("target", Attributes::default().text(1, "NFQUEUE").number(2, 0).bytes(3, [0; 8]))
    }

    fn verdict(self, code: c_int) -> Self {
        self.set(
            libc::NFT_REG_VERDICT,
            Attributes::default().nested(2, Attributes::default().number(1, code)),
        )
    }
}
