//! Host names to addresses without libc, whose look-ups load libraries that a static executable cannot.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use std::{fs, io};

use hickory_resolver::config::{LookupIpStrategy, ResolveHosts, ServerOrderingStrategy};
use hickory_resolver::name_server::TokioConnectionProvider;
use hickory_resolver::proto::ProtoErrorKind;
use hickory_resolver::proto::op::ResponseCode;
use hickory_resolver::system_conf::parse_resolv_conf;
use hickory_resolver::{ResolveError, TokioResolver};
use ureq::Error;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{self, ResolvedSocketAddrs};
use ureq::unversioned::transport::NextTimeout;

/// For a name with all its search domains.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// ureq has room for 16 addresses.
const MAX_ADDRESSES_PER_FAMILY: usize = 8;

/// Looks in `/etc/hosts`, and then asks the servers of `/etc/resolv.conf` and no others.
#[derive(Debug)]
pub struct Resolver;

impl resolver::Resolver for Resolver {
    fn resolve(&self, uri: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
        let (v4, v6): (Vec<_>, Vec<_>) = look_up(bare_host(uri))?.into_iter().partition(IpAddr::is_ipv4);
        let mut addresses = self.empty();
        // IPv4 goes first, since many Pods are given IPv6 answers that they have no route to.
        for address in [v4, v6].iter().flat_map(|family| family.iter().take(MAX_ADDRESSES_PER_FAMILY)) {
            addresses.push(SocketAddr::new(*address, port));
        }
        Ok(addresses)
    }
}

/// The host, without the brackets of an IPv6 address.
pub fn bare_host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn look_up(host: &str) -> Result<Vec<IpAddr>, Error> {
    if let Ok(address) = host.parse() {
        return Ok(vec![address]);
    } else if host == "localhost" {
        // This name is trusted with plain HTTP, so no file or server gets to say where it is.
        return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    }
    let listed = listed_addresses(&read("/etc/hosts").unwrap_or_default(), host);
    if listed.is_empty() { ask_servers(host) } else { Ok(listed) }
}

fn read(path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).trim_start_matches('\u{feff}').into())
}

fn uncommented_lines(file: &str) -> impl Iterator<Item = &str> {
    file.lines().filter_map(|line| line.split(['#', ';']).next())
}

fn listed_addresses(hosts_file: &str, host: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words.any(|name| name.eq_ignore_ascii_case(host)).then_some(address)
    };
    uncommented_lines(hosts_file).filter_map(address).collect()
}

/// The settings that bear on a look-up. hickory refuses a whole file for one word that libc would pass over.
fn known_settings(resolv_conf: &str) -> String {
    let is_known = |option: &&str| {
        *option == "edns0" || matches!(option.split_once(':'), Some(("ndots" | "timeout" | "attempts", _)))
    };
    let known = |line: &str| match &line.split_whitespace().collect::<Vec<_>>()[..] {
        [key @ ("nameserver" | "domain"), value, ..] => Some(format!("{key} {value}\n")),
        ["search", domains @ ..] => Some(format!("search {}\n", domains.join(" "))),
        ["options", all @ ..] => {
            Some(all.iter().copied().filter(is_known).map(|one| format!("options {one}\n")).collect())
        }
        _ => None,
    };
    uncommented_lines(resolv_conf).filter_map(known).collect()
}

fn ask_servers(host: &str) -> Result<Vec<IpAddr>, Error> {
    let settings = read("/etc/resolv.conf").map_err(ResolveError::from);
    let (servers, mut options) =
        settings.and_then(|text| parse_resolv_conf(known_settings(&text))).map_err(|error| {
            Error::Other(
                format!("{host} is not in /etc/hosts, and /etc/resolv.conf is of no use: {error}").into(),
            )
        })?;
    options.use_hosts_file = ResolveHosts::Never;
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    // As in libc, a later server is only for when an earlier one fails.
    options.server_ordering_strategy = ServerOrderingStrategy::UserProvidedOrder;
    options.num_concurrent_reqs = 1;
    let builder = TokioResolver::builder_with_config(servers, TokioConnectionProvider::default());
    let lookup = async {
        let resolver = builder.with_options(options).build();
        tokio::time::timeout(LOOKUP_TIMEOUT, resolver.lookup_ip(host)).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match runtime.block_on(lookup).unwrap_or_else(|_| Err("no name server answered".into())) {
        Ok(found) => Ok(found.iter().collect()),
        Err(error) if is_unknown_name(&error) => {
            Err(Error::Other(format!("no host is called {host}").into()))
        }
        Err(error) => Err(io::Error::other(format!("the look-up of {host} failed: {error}")).into()),
    }
}

/// hickory also reports a server's own failure as a lack of records.
fn is_unknown_name(error: &ResolveError) -> bool {
    matches!(
        error.proto().map(|error| error.kind()),
        Some(ProtoErrorKind::NoRecordsFound {
            response_code: ResponseCode::NXDomain | ResponseCode::NoError,
            ..
        })
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_gives_every_address_of_a_name_or_alias() {
        let file =
            "192.0.2.1\ta R.test\r\n# 192.0.2.2 r.test\n192.0.2.3 b # r.test\nbad r.test\nfd00::1 r.test";
        let expected: [IpAddr; 2] = ["192.0.2.1", "fd00::1"].map(|address| address.parse().unwrap());
        assert_eq!(listed_addresses(file, "r.test"), expected);
    }

    #[test]
    fn settings_that_libc_passes_over_do_no_harm() {
        let file = "nameserver 192.0.2.1 # ours\r\nsearch a.test b.test\nnovel 1\noptions novel ndots:5\n";
        let (servers, options) = parse_resolv_conf(known_settings(file)).unwrap();
        assert_eq!(servers.name_servers()[0].socket_addr.to_string(), "192.0.2.1:53");
        assert_eq!((servers.search().len(), options.ndots), (2, 5));
    }
}
