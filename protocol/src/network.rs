//! A session's network: whose ports it has, and what it may reach.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

/// The name under which a private session finds the Pod's loopback.
pub const POD_LOOPBACK: &str = "host.isoexec.internal";

/// Whose ports a session has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkMode {
    /// The Pod's.
    Shared,
    /// Its own, and its supervisor carries its connections out.
    Private,
    /// Its own, with no way out.
    None,
}

impl NetworkMode {
    /// Whether a spare that has this network can go on to `other`. It can leave the Pod's, but never return to that.
    pub fn leads_to(self, other: Self) -> bool {
        self == other || self == Self::Shared
    }
}

impl FromStr for NetworkMode {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.into_deserializer())
    }
}

impl fmt::Display for NetworkMode {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(to)
    }
}

/// One entry of a private session's `allow`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Allowed {
    /// What may be reached.
    pub hosts: Hosts,
    /// `None` is every port.
    pub port: Option<u16>,
}

/// The hosts that an entry stands for. Names are in lower case, with no final dot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hosts {
    /// `*`: all that a session with no list reaches.
    Any,
    /// The addresses that this name resolves to.
    Name(String),
    /// `*.suffix`: those of the names below this one.
    Below(String),
    /// An address, or a block of them.
    Block(IpNet),
    /// [`POD_LOOPBACK`].
    PodLoopback,
}

impl Allowed {
    /// The entry `*`.
    pub const ANY: Self = Self { hosts: Hosts::Any, port: None };
}

impl FromStr for Allowed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            if text.contains("://") {
                return Err("is a URL; give its host, or host:port");
            }
            let (hosts, port) = split_port(text.trim_start_matches('\u{feff}').trim())?;
            match (hosts.parse()?, port) {
                (Hosts::PodLoopback, None) => Err("needs a port"),
                (hosts, port) => Ok(Self { hosts, port }),
            }
        };
        parse().map_err(|fault| format!("{text:?} {fault}"))
    }
}

/// An IPv6 address takes a port only in brackets, since one more group could be a part of it.
fn split_port(text: &str) -> Result<(&str, Option<u16>), &'static str> {
    let (hosts, port) = match (text.strip_prefix('['), text.rsplit_once(':')) {
        (Some(rest), _) => match rest.split_once(']').ok_or("lacks its closing bracket")? {
            (hosts, "") => (hosts, None),
            (hosts, port) => (hosts, Some(port.strip_prefix(':').unwrap_or_default())),
        },
        (None, Some((hosts, port))) if !hosts.contains(':') || hosts.contains('/') => (hosts, Some(port)),
        (None, _) => (text, None),
    };
    let number =
        |port: &str| port.parse().ok().filter(|&port| port > 0).ok_or("needs a port from 1 to 65535");
    Ok((hosts, port.map(number).transpose()?))
}

impl FromStr for Hosts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        const NOT_OURS: &str = "is the session's own loopback; the Pod's is host.isoexec.internal:PORT";
        let address = text.parse().map(|address: IpAddr| address.to_canonical().into());
        if let Ok(block) = address.or_else(|_| text.parse::<IpNet>()) {
            return match block.network() {
                first if first.is_loopback() => Err(NOT_OURS),
                _ => Ok(Self::Block(block.trunc())),
            };
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        match name.strip_prefix("*.") {
            _ if name == "*" => Ok(Self::Any),
            _ if name == POD_LOOPBACK => Ok(Self::PodLoopback),
            _ if name == "localhost" => Err(NOT_OURS),
            _ if !name.is_ascii() => Err("is not ASCII; give such a name in its xn-- form"),
            Some(suffix) if is_name(suffix) => Ok(Self::Below(suffix.into())),
            None if is_name(&name) => Ok(Self::Name(name)),
            _ => Err("is not a name, *.suffix, an address or a CIDR block"),
        }
    }
}

/// A last label of digits marks a mistyped address.
fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_number = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    name.len() <= 253 && name.split('.').all(is_label) && !name.rsplit('.').next().is_some_and(is_number)
}

impl fmt::Display for Allowed {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = match &self.hosts {
            Hosts::Any => "*".into(),
            Hosts::Name(name) => name.clone(),
            Hosts::Below(suffix) => format!("*.{suffix}"),
            Hosts::Block(block) if block.prefix_len() == block.max_prefix_len() => block.addr().to_string(),
            Hosts::Block(block) => block.to_string(),
            Hosts::PodLoopback => POD_LOOPBACK.into(),
        };
        match self.port {
            None => to.write_str(&hosts),
            Some(port) if hosts.parse::<Ipv6Addr>().is_ok() => write!(to, "[{hosts}]:{port}"),
            Some(port) => write!(to, "{hosts}:{port}"),
        }
    }
}

impl TryFrom<String> for Allowed {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Allowed> for String {
    fn from(allowed: Allowed) -> Self {
        allowed.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_has_one_spelling_that_reads_back_the_same() {
        for (given, shown) in [
            ("*", "*"),
            ("*:443", "*:443"),
            ("\u{feff}PyPI.org.\r\n", "pypi.org"),
            ("*.Example.COM:8080", "*.example.com:8080"),
            ("my_db:5432", "my_db:5432"),
            ("10.1.2.3/32", "10.1.2.3"),
            ("10.1.2.3/8:22", "10.0.0.0/8:22"),
            ("0.0.0.0/0", "0.0.0.0/0"),
            ("::ffff:10.1.2.3", "10.1.2.3"),
            ("2001:DB8::1:80", "2001:db8::1:80"),
            ("[2001:db8::1]:80", "[2001:db8::1]:80"),
            ("[2001:db8::/32]:80", "2001:db8::/32:80"),
            ("Host.isoexec.internal:6379", "host.isoexec.internal:6379"),
        ] {
            let entry: Allowed = given.parse().unwrap();
            assert_eq!(entry.to_string(), shown);
            assert_eq!(shown.parse(), Ok(entry));
        }
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_cause() {
        for (given, cause) in [
            ("", "is not a name"),
            ("a.test b.test", "is not a name"),
            ("*pypi.org", "is not a name"),
            ("a.*.org", "is not a name"),
            ("10.0.0.256", "is not a name"),
            ("10.0.0.0/33", "is not a name"),
            ("pypi.org/simple", "is not a name"),
            ("https://pypi.org", "is a URL"),
            ("bücher.test", "xn--"),
            ("a.test:0", "port from 1"),
            ("a.test:http", "port from 1"),
            ("[::2]80", "port from 1"),
            ("[::2", "bracket"),
            ("host.isoexec.internal", "needs a port"),
            ("localhost:80", "own loopback"),
            ("127.0.0.1:80", "own loopback"),
            ("::1", "own loopback"),
        ] {
            let refusal = given.parse::<Allowed>().unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
