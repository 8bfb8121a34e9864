//! What a private session may resolve and reach. Nothing here touches a network.

use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use isoexec_protocol::{Allowed, Hosts, NameFile};

use super::family::POD_LOOPBACK_ADDRESS;

/// How many pairs of a name and an address are remembered.
const MAX_RESOLVED: usize = 4096;

/// Where clouds serve a node's credentials outside the link-local blocks: Alibaba, Azure, AWS twice, Google and Oracle.
const METADATA: [IpAddr; 6] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe)),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    NotAllowed,
    ThePods,
    LinkLocal,
    NoHost,
    TooMany,
}

impl fmt::Display for Refusal {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(match self {
            Self::NotAllowed => "network.allow does not list it",
            Self::ThePods => "it is the Pod's own address, and network.allow does not list that very one",
            Self::LinkLocal => {
                "it is a link-local or metadata address, and network.allow does not list that very one"
            }
            Self::NoHost => "it is no other host's address",
            Self::TooMany => "the session has as many connections as it may",
        })
    }
}

pub struct Policy {
    /// `None` is the same as `*`.
    pub allow: Option<Vec<Allowed>>,
    /// What the Pod's name servers have told this session, oldest first. It outlasts a record's time to live, as
    /// clients' caches do.
    resolved: VecDeque<(String, IpAddr)>,
}

impl Policy {
    pub fn new(allow: Option<Vec<Allowed>>) -> Self {
        Self { allow, resolved: VecDeque::new() }
    }

    fn entries(&self) -> &[Allowed] {
        static ANY: [Allowed; 1] = [Allowed::ANY];
        self.allow.as_deref().unwrap_or(&ANY)
    }

    pub fn may_resolve(&self, name: &str) -> bool {
        self.entries().iter().any(|entry| entry.hosts == Hosts::Any || has_name(&entry.hosts, name))
    }

    pub fn opens_pod_loopback(&self) -> bool {
        self.entries().iter().any(|entry| entry.hosts == Hosts::PodLoopback)
    }

    /// Notes an answer even if no entry has the name, since a later list may.
    pub fn note_resolved(&mut self, name: &str, address: IpAddr) {
        self.resolved.retain(|(known, at)| *at != address || known != name);
        if self.resolved.len() == MAX_RESOLVED {
            self.resolved.pop_front();
        }
        self.resolved.push_back((name.into(), address));
    }

    /// The name that last resolved to `address`.
    pub fn name_of(&self, address: IpAddr) -> Option<&str> {
        self.resolved.iter().rfind(|(_, at)| *at == address).map(|(name, _)| &**name)
    }

    /// Judges a connection. `is_the_pods` says whether the Pod has that address itself. `hosts_file` gives the
    /// names that a session resolves without asking.
    pub fn judge(
        &self,
        to: SocketAddr,
        is_the_pods: bool,
        hosts_file: impl FnOnce() -> NameFile,
    ) -> Result<(), Refusal> {
        let address = to.ip().to_canonical();
        let on_port = self.entries().iter().filter(|entry| entry.port.is_none_or(|port| port == to.port()));
        let lists = |test: &dyn Fn(&Hosts) -> bool| on_port.clone().any(|entry| test(&entry.hosts));
        // Neither a wide block nor a name, which its owner can point anywhere, opens what is guarded.
        let only_by_itself =
            |refusal| lists(&|hosts| *hosts == Hosts::Block(address.into())).then_some(()).ok_or(refusal);
        let is_allowed = if address == POD_LOOPBACK_ADDRESS {
            lists(&|hosts| *hosts == Hosts::PodLoopback)
        } else if address.is_loopback() || address.is_unspecified() || address.is_multicast() {
            return Err(Refusal::NoHost);
        } else if is_the_pods {
            return only_by_itself(Refusal::ThePods);
        } else if is_link_local(address) || METADATA.contains(&address) {
            return only_by_itself(Refusal::LinkLocal);
        } else {
            let opens = |name: &str, at: IpAddr| at == address && lists(&|hosts| has_name(hosts, name));
            lists(&|hosts| {
                *hosts == Hosts::Any || matches!(hosts, Hosts::Block(block) if block.contains(&address))
            }) || self.resolved.iter().any(|(name, at)| opens(name, *at))
                || hosts_file().entries().any(|(name, at)| opens(&name, at))
        };
        is_allowed.then_some(()).ok_or(Refusal::NotAllowed)
    }
}

fn has_name(hosts: &Hosts, name: &str) -> bool {
    match hosts {
        Hosts::Name(listed) => name == listed,
        Hosts::Below(suffix) => strip_domain(name, suffix).is_some(),
        _ => false,
    }
}

/// What `name` has before `domain`, if it lies below that.
pub fn strip_domain<'a>(name: &'a str, domain: &str) -> Option<&'a str> {
    name.strip_suffix(domain)?.strip_suffix('.')
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowing(entries: &str) -> Policy {
        let allow = entries.split_whitespace().map(|entry| entry.parse().unwrap()).collect();
        Policy::new(Some(allow))
    }

    fn judge(policy: &Policy, to: &str) -> Result<(), Refusal> {
        policy.judge(to.parse().unwrap(), to.starts_with("10.0.0.7:"), || "10.9.9.9 Listed.test".into())
    }

    #[test]
    fn guarded_addresses_open_only_to_an_entry_for_that_very_address() {
        for (to, refusal) in [
            ("10.0.0.7:6379", Refusal::ThePods),
            ("169.254.169.254:80", Refusal::LinkLocal),
            ("[::ffff:169.254.169.254]:80", Refusal::LinkLocal),
            ("[fe80::1]:80", Refusal::LinkLocal),
            ("[fd00:ec2::254]:80", Refusal::LinkLocal),
            ("100.100.100.200:80", Refusal::LinkLocal),
        ] {
            let mut wide = allowing("* 0.0.0.0/0 ::/0 169.254.0.0/16 10.0.0.0/24 rebound.test");
            wide.note_resolved("rebound.test", to.parse::<SocketAddr>().unwrap().ip().to_canonical());
            assert_eq!(judge(&wide, to), Err(refusal), "{to}");
            assert_eq!(judge(&Policy { allow: None, ..wide }, to), Err(refusal), "{to}");
            assert_eq!(judge(&allowing(to), to), Ok(()), "{to}");
        }
    }

    #[test]
    fn the_pods_loopback_opens_only_by_its_name_and_port() {
        let policy = allowing("* 0.0.0.0/0 ::/0 192.0.0.1 host.isoexec.internal:80");
        assert_eq!(judge(&policy, "192.0.0.1:80"), Ok(()));
        assert_eq!(judge(&policy, "192.0.0.1:81"), Err(Refusal::NotAllowed));
        for to in
            ["127.0.0.1:80", "127.1.2.3:80", "0.0.0.0:80", "[::1]:80", "[::]:80", "[::ffff:127.0.0.1]:80"]
        {
            assert_eq!(judge(&policy, to), Err(Refusal::NoHost), "{to}");
        }
    }

    #[test]
    fn a_name_opens_what_it_resolved_to_on_its_port() {
        let mut policy = allowing("a.test:443 *.b.test listed.test 10.1.0.0/16:22");
        for (name, last) in
            [("a.test", 1), ("x.y.b.test", 2), ("b.test", 3), ("notb.test", 4), ("x.a.test", 5)]
        {
            policy.note_resolved(name, [10, 2, 0, last].into());
            assert_eq!(policy.may_resolve(name), last <= 2, "{name}");
            assert_eq!(judge(&policy, &format!("10.2.0.{last}:443")).is_ok(), last <= 2, "{name}");
        }
        for (to, is_open) in
            [("10.2.0.1:80", false), ("10.9.9.9:1", true), ("10.1.5.5:22", true), ("10.1.5.5:23", false)]
        {
            assert_eq!(judge(&policy, to).is_ok(), is_open, "{to}");
        }
    }

    #[test]
    fn the_answers_that_were_given_longest_ago_are_forgotten() {
        let mut policy = allowing("*.test");
        let address =
            |number: usize| IpAddr::from(Ipv4Addr::from(0x0a10_0000 + u32::try_from(number).unwrap()));
        for number in (0..MAX_RESOLVED).chain([0, MAX_RESOLVED]) {
            policy.note_resolved("a.test", address(number));
        }
        assert_eq!(policy.resolved.len(), MAX_RESOLVED);
        assert_eq!(
            [0, 1, 2].map(|number| judge(&policy, &format!("{}:1", address(number))).is_ok()),
            [true, false, true]
        );
    }
}
