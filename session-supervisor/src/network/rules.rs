//! The nftables rules of a private network. For each family they are, as `nft` would write them:
//!
//! ```text
//! chain hold { type filter hook output priority raw; policy drop
//!     daddr $loopback_name_servers udp dport 53 queue
//!     daddr $loopback_name_servers tcp dport 53 tcp flags & (syn|ack) == syn queue
//!     daddr { $loopback, $own, $multicast } accept
//!     tcp flags & (syn|ack) == syn queue
//!     meta l4proto tcp accept
//!     udp dport 53 queue
//! }
//! chain divert { type nat hook output priority dstnat; policy accept
//!     daddr $loopback_name_servers tcp dport 53 redirect to :$relay
//!     daddr != { $loopback, $own } meta l4proto tcp redirect to :$relay
//! }
//! ```
//!
//! They only bring packets to the supervisor. What the session may reach does not rest on them, since its network has
//! no device but loopback.

use std::net::IpAddr;

use libc::{IPPROTO_TCP, IPPROTO_UDP, NFT_CMP_EQ, NFT_CMP_GTE, NFT_CMP_NEQ, c_int};

use super::dns;
use super::family::{Family, RELAY_PORT, octets};
use super::netlink::{Attributes, CREATE};

const TABLE: &str = "isoexec";
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// The kinds of request, and the attributes of each thing, from `linux/netfilter/nf_tables.h`.
#[rustfmt::skip]
mod nft {
    pub const SUBSYSTEM: u8 = 10;
    pub const NEW_TABLE: [u8; 2] = [SUBSYSTEM, 0];
    pub const NEW_CHAIN: [u8; 2] = [SUBSYSTEM, 3];
    pub const NEW_RULE: [u8; 2] = [SUBSYSTEM, 6];
    pub const BEGIN_BATCH: [u8; 2] = [0, 16];
    pub const END_BATCH: [u8; 2] = [0, 17];

    /// Of a table, and of all that is in one.
    pub const TABLE_NAME: u16 = 1;
    pub const LIST_ELEMENT: u16 = 1;
    /// The first attribute of every expression that loads, tests or uses a register.
    pub const REGISTER: u16 = 1;
    pub mod chain { pub const NAME: u16 = 3; pub const HOOK: u16 = 4; pub const POLICY: u16 = 5; pub const TYPE: u16 = 7; }
    pub mod hook { pub const NUMBER: u16 = 1; pub const PRIORITY: u16 = 2; }
    pub mod rule { pub const CHAIN: u16 = 2; pub const EXPRESSIONS: u16 = 4; }
    pub mod expression { pub const NAME: u16 = 1; pub const DATA: u16 = 2; }
    pub mod data { pub const VALUE: u16 = 1; pub const VERDICT: u16 = 2; }
    pub mod verdict { pub const CODE: u16 = 1; }
    pub mod payload { pub const BASE: u16 = 2; pub const OFFSET: u16 = 3; pub const LENGTH: u16 = 4; }
    pub mod cmp { pub const OPERATOR: u16 = 2; pub const DATA: u16 = 3; }
    pub mod immediate { pub const DATA: u16 = 2; }
    pub mod meta { pub const KEY: u16 = 2; }
    pub mod bitwise { pub const TO: u16 = 2; pub const LENGTH: u16 = 3; pub const MASK: u16 = 4; pub const XOR: u16 = 5; }
    pub mod target { pub const NAME: u16 = 1; pub const REVISION: u16 = 2; pub const INFO: u16 = 3; }
}

/// The requests that load all the rules, or none.
pub fn batch(families: &[Family], name_servers: &[IpAddr]) -> Vec<u8> {
    let bracket = |kind| Attributes::default().netfilter_request(kind, 0, 0, nft::SUBSYSTEM);
    let tables = families.iter().flat_map(|&family| table(family, name_servers));
    [bracket(nft::BEGIN_BATCH), tables.collect(), bracket(nft::END_BATCH)].concat()
}

fn table(family: Family, name_servers: &[IpAddr]) -> Vec<u8> {
    let rule = || Rule { family, expressions: Attributes::default() };
    let own = octets(family.own());
    let (loopback, multicast) = match family {
        Family::V4 => (vec![127], [224]),
        Family::V6 => (octets(family.loopback()), [0xff]),
    };
    let (mut hold, mut divert) = (Vec::new(), Vec::new());
    for &server in name_servers.iter().filter(|server| server.is_loopback() && Family::of(**server) == family)
    {
        let query = || rule().toward(NFT_CMP_EQ, &octets(server)).port(dns::PORT);
        hold.extend([query().protocol(IPPROTO_UDP).queue(), query().syn().queue()]);
        divert.push(query().protocol(IPPROTO_TCP).redirect());
    }
    hold.extend([
        rule().toward(NFT_CMP_EQ, &loopback).accept(),
        rule().toward(NFT_CMP_EQ, &own).accept(),
        rule().toward(NFT_CMP_GTE, &multicast).accept(),
        rule().syn().queue(),
        rule().protocol(IPPROTO_TCP).accept(),
        rule().protocol(IPPROTO_UDP).port(dns::PORT).queue(),
    ]);
    divert.push(
        rule().toward(NFT_CMP_NEQ, &loopback).toward(NFT_CMP_NEQ, &own).protocol(IPPROTO_TCP).redirect(),
    );
    [
        request(family, nft::NEW_TABLE, |table| table),
        chain(family, "hold", ("filter", libc::NF_IP_PRI_RAW, libc::NF_DROP), hold),
        chain(family, "divert", ("nat", libc::NF_IP_PRI_NAT_DST, libc::NF_ACCEPT), divert),
    ]
    .concat()
}

/// A request about the table, or about what `describe` adds to its name.
fn request(family: Family, kind: [u8; 2], describe: impl FnOnce(Attributes) -> Attributes) -> Vec<u8> {
    let table = Attributes::default().text(nft::TABLE_NAME, TABLE);
    describe(table).netfilter_request(kind, CREATE, family.number(), 0)
}

fn chain(
    family: Family,
    name: &str,
    (kind, priority, policy): (&str, c_int, c_int),
    rules: Vec<Rule>,
) -> Vec<u8> {
    use nft::{chain, hook, rule};
    let output =
        Attributes::default().number(hook::NUMBER, libc::NF_INET_LOCAL_OUT).number(hook::PRIORITY, priority);
    let mut requests = request(family, nft::NEW_CHAIN, |table| {
        table
            .text(chain::NAME, name)
            .text(chain::TYPE, kind)
            .nested(chain::HOOK, output)
            .number(chain::POLICY, policy)
    });
    for Rule { expressions, .. } in rules {
        let describe =
            |table: Attributes| table.text(rule::CHAIN, name).nested(rule::EXPRESSIONS, expressions);
        requests.extend(request(family, nft::NEW_RULE, describe));
    }
    requests
}

/// Each method appends a match or an action.
struct Rule {
    family: Family,
    expressions: Attributes,
}

fn value(bytes: &[u8]) -> Attributes {
    Attributes::default().bytes(nft::data::VALUE, bytes)
}

/// The start of an expression on the one register that these rules need.
fn register() -> Attributes {
    Attributes::default().number(nft::REGISTER, libc::NFT_REG_1)
}

impl Rule {
    fn then(self, name: &str, data: Attributes) -> Self {
        let expression =
            Attributes::default().text(nft::expression::NAME, name).nested(nft::expression::DATA, data);
        Self { expressions: self.expressions.nested(nft::LIST_ELEMENT, expression), ..self }
    }

    fn load(self, header: c_int, offset: c_int, length: usize) -> Self {
        use nft::payload::{BASE, LENGTH, OFFSET};
        let length = length.try_into().unwrap_or_default();
        self.then("payload", register().number(BASE, header).number(OFFSET, offset).number(LENGTH, length))
    }

    fn compare(self, operator: c_int, with: &[u8]) -> Self {
        self.then("cmp", register().number(nft::cmp::OPERATOR, operator).nested(nft::cmp::DATA, value(with)))
    }

    /// Compares the first bytes of the destination.
    fn toward(self, operator: c_int, prefix: &[u8]) -> Self {
        let offset = if self.family == Family::V4 { 16 } else { 24 };
        self.load(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, prefix.len()).compare(operator, prefix)
    }

    fn protocol(self, protocol: c_int) -> Self {
        self.then("meta", register().number(nft::meta::KEY, libc::NFT_META_L4PROTO))
            .compare(NFT_CMP_EQ, &protocol.to_le_bytes()[..1])
    }

    fn port(self, port: u16) -> Self {
        self.load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2).compare(NFT_CMP_EQ, &port.to_be_bytes())
    }

    /// The first packet of a TCP connection.
    fn syn(self) -> Self {
        use nft::bitwise::{LENGTH, MASK, TO, XOR};
        let in_place = register().number(TO, libc::NFT_REG_1).number(LENGTH, 1);
        self.protocol(IPPROTO_TCP)
            .load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1)
            .then("bitwise", in_place.nested(MASK, value(&[SYN | ACK])).nested(XOR, value(&[0])))
            .compare(NFT_CMP_EQ, &[SYN])
    }

    /// Sends the connection to the relay's listener.
    fn redirect(self) -> Self {
        self.then("immediate", register().nested(nft::immediate::DATA, value(&RELAY_PORT.to_be_bytes())))
            .then("redir", register())
    }

    /// Holds the packet in queue 0 for the supervisor's verdict. This is the target that iptables uses, since some
    /// kernels are built without nftables' own.
    fn queue(self) -> Self {
        use nft::target::{INFO, NAME, REVISION};
        self.then(
            "target",
            Attributes::default().text(NAME, "NFQUEUE").number(REVISION, 0).bytes(INFO, [0; 8]),
        )
    }

    fn accept(self) -> Self {
        let code = Attributes::default().number(nft::verdict::CODE, libc::NF_ACCEPT);
        let verdict = Attributes::default().nested(nft::data::VERDICT, code);
        let to_verdict = Attributes::default().number(nft::REGISTER, libc::NFT_REG_VERDICT);
        self.then("immediate", to_verdict.nested(nft::immediate::DATA, verdict))
    }
}
