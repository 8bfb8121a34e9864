//! What the Pod's `/etc/hosts` and `/etc/resolv.conf` say. A static executable cannot ask libc.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

/// The text of either file. As in libc, a line that makes no sense is passed over.
#[derive(Debug, Default)]
pub struct NameFile(String);

impl NameFile {
    /// Reads `/etc/hosts`. A Pod that has none lists no names.
    pub fn hosts() -> Self {
        Self::read("/etc/hosts").unwrap_or_default()
    }

    /// Reads `/etc/resolv.conf`.
    pub fn resolver() -> io::Result<Self> {
        Self::read("/etc/resolv.conf")
    }

    fn read(path: &str) -> io::Result<Self> {
        Ok(Self::from(&*String::from_utf8_lossy(&std::fs::read(path)?)))
    }

    /// The words of each line, without its comment.
    pub fn lines(&self) -> impl Iterator<Item = Vec<&str>> {
        self.0.lines().filter_map(|line| Some(line.split(['#', ';']).next()?.split_whitespace().collect()))
    }

    /// Each name or alias of a hosts file, in lower case, with its address.
    pub fn entries(&self) -> impl Iterator<Item = (String, IpAddr)> {
        self.lines().flat_map(|words| {
            let address = words.first().and_then(|first| first.parse().ok());
            words.into_iter().skip(1).filter_map(move |name| Some((name.to_ascii_lowercase(), address?)))
        })
    }

    /// The name servers. With none named, libc asks this host.
    pub fn servers(&self) -> Vec<IpAddr> {
        let server = |words: Vec<&str>| match words[..] {
            ["nameserver", address, ..] => address.parse().ok(),
            _ => None,
        };
        let servers: Vec<_> = self.lines().filter_map(server).collect();
        if servers.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { servers }
    }

    /// The search domains, in lower case and with no final dot. The last line that gives any wins.
    pub fn search_domains(&self) -> Vec<String> {
        let line = self.lines().filter(|words| matches!(words[..], ["search" | "domain", ..])).last();
        line.iter()
            .flatten()
            .skip(1)
            .map(|domain| domain.trim_end_matches('.').to_ascii_lowercase())
            .collect()
    }
}

impl From<&str> for NameFile {
    fn from(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_file_gives_every_name_and_alias() {
        let text = "\u{feff}192.0.2.1\ta R.test\r\n# 192.0.2.2 r.test\n192.0.2.3 b # r.test\nbad r.test\n\nfd00::1 r.test";
        let entries: Vec<_> =
            NameFile::from(text).entries().map(|(name, at)| format!("{name}={at}")).collect();
        assert_eq!(entries, ["a=192.0.2.1", "r.test=192.0.2.1", "b=192.0.2.3", "r.test=fd00::1"]);
    }

    #[test]
    fn a_resolvers_settings_are_read_as_libc_reads_them() {
        let file =
            NameFile::from("domain old\r\nnameserver ::1 # ours\r\nnameserver\r\nsearch A.test. b\r\n");
        assert_eq!(file.servers(), ["::1".parse::<IpAddr>().unwrap()]);
        assert_eq!(file.search_domains(), ["a.test", "b"]);
        assert_eq!(NameFile::default().servers(), [IpAddr::from([127, 0, 0, 1])]);
    }
}
