//! Lists of hosts, as `--insecure-registry` and `NO_PROXY` give them.

use std::net::IpAddr;

use ipnet::IpNet;
use isoexec_protocol::{Kind, Result};
use url::{Host, Url};

/// The host of `url`, with its port unless that is the scheme's own. It is all that an error shows of a URL.
pub fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port().map_or_else(|| host.into(), |port| format!("{host}:{port}"))
}

fn address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.into()),
        Host::Domain(_) => None,
    }
}

/// Some hosts, with loopback always among them.
pub struct Hosts(Vec<Entry>);

struct Entry {
    pattern: Pattern,
    /// Any, if none.
    port: Option<u16>,
}

enum Pattern {
    All,
    Addresses(IpNet),
    Name(String),
    /// What names end with, from the dot on.
    Suffix(String),
}

impl Hosts {
    /// Each entry is a name, an address or a CIDR block. Docker also takes one with a scheme.
    pub fn insecure(entries: &[String]) -> Result<Self> {
        let parse = |text: &String| {
            let bare = text.split_once("://").map_or(&**text, |(_, rest)| rest).trim_end_matches('/');
            Entry::parse(bare).ok_or_else(|| {
                Kind::Invalid.because(format!(
                    "--insecure-registry takes HOST, HOST:PORT or a CIDR block, not {text:?}"
                ))
            })
        };
        entries.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    /// By Go's rules, which Docker has: a name covers those beneath it too, and what is malformed is passed over.
    pub fn no_proxy(list: &str) -> Self {
        let mut entries = Vec::new();
        for entry in list.split([',', ' ']).filter_map(Entry::parse) {
            if let Pattern::Name(name) = &entry.pattern {
                entries.push(Entry { pattern: Pattern::Suffix(format!(".{name}")), port: entry.port });
            }
            entries.push(entry);
        }
        Self(entries)
    }

    pub fn contains(&self, url: &Url) -> bool {
        let is_loopback =
            url.domain() == Some("localhost") || address(url).is_some_and(|ip| ip.is_loopback());
        is_loopback || self.0.iter().any(|entry| entry.matches(url))
    }
}

impl Entry {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        // A bare IPv6 address is tried first, since its last group looks like a port.
        if let Ok(block) = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            return Some(Self { pattern: Pattern::Addresses(block), port: None });
        }
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().ok()?)),
            None => (&*text, None),
        };
        let pattern = match host.trim_start_matches('*') {
            "" if host == "*" => Pattern::All,
            suffix if suffix.starts_with('.') => Pattern::Suffix(suffix.into()),
            _ => match Host::parse(host).ok()? {
                Host::Domain(name) => Pattern::Name(name),
                Host::Ipv4(address) => Pattern::Addresses(IpAddr::from(address).into()),
                Host::Ipv6(address) => Pattern::Addresses(IpAddr::from(address).into()),
            },
        };
        Some(Self { pattern, port })
    }

    fn matches(&self, url: &Url) -> bool {
        let is_host = match &self.pattern {
            Pattern::All => true,
            Pattern::Addresses(block) => address(url).is_some_and(|address| block.contains(&address)),
            Pattern::Name(name) => url.domain() == Some(name),
            Pattern::Suffix(suffix) => url.domain().is_some_and(|name| name.ends_with(suffix)),
        };
        is_host && self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_splits(hosts: &Hosts, inside: &str, outside: &str) {
        for (list, expected) in [(inside, true), (outside, false)] {
            for host in list.split_whitespace() {
                assert_eq!(hosts.contains(&format!("https://{host}").parse().unwrap()), expected, "{host}");
            }
        }
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        assert_splits(
            &Hosts::no_proxy(
                "Corp.test, .svc,*.local,,a.test:5000,b.test:443 10.0.0.0/8,192.0.2.1:80,fd00::1,c:x",
            ),
            "corp.test r.CORP.test:1 a.svc a.b.local a.test:5000 b.test 10.2.3.4:5 192.0.2.1:80 [fd00::1]:1",
            "xcorp.test corp.test.x svc a.test b.test:1 11.0.0.1 192.0.2.1 [fd00::2] c",
        );
        assert_splits(&Hosts::no_proxy("*"), "a.test 192.0.2.1", "");
    }

    #[test]
    fn loopback_is_in_every_list() {
        assert_splits(
            &Hosts::no_proxy(""),
            "localhost:1 127.0.0.1 127.9.9.9:1 [::1]",
            "localhost.test 127.0.0.1.test",
        );
    }

    #[test]
    fn an_insecure_name_covers_no_other() {
        let entries = ["a.test", "http://b.test:5000/", "10.0.0.0/8", "[fd00::1]:1"].map(String::from);
        assert_splits(
            &Hosts::insecure(&entries).unwrap(),
            "a.test a.test:5000 b.test:5000 10.0.0.1 [fd00::1]:1",
            "x.a.test b.test b.test:5001 [fd00::1]:2",
        );
        for text in ["", "a.test/team", "a.test:port", "a b"] {
            assert!(Hosts::insecure(&[text.into()]).is_err(), "{text}");
        }
    }
}
