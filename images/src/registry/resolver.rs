//! Host names to addresses without libc, whose look-ups load libraries that a static executable cannot.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_resolver::config::{LookupIpStrategy, ResolveHosts, ServerOrderingStrategy};
use hickory_resolver::name_server::TokioConnectionProvider;
use hickory_resolver::proto::ProtoErrorKind;
use hickory_resolver::proto::op::ResponseCode;
use hickory_resolver::system_conf::parse_resolv_conf;
use hickory_resolver::{ResolveError, TokioResolver};
use isoexec_protocol::NameFile;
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
    let address = |(name, address): (String, IpAddr)| name.eq_ignore_ascii_case(host).then_some(address);
    let listed: Vec<_> = NameFile::hosts().entries().filter_map(address).collect();
    if listed.is_empty() { ask_servers(host) } else { Ok(listed) }
}

/// The settings that bear on a look-up. hickory refuses a whole file for one word that libc would pass over.
fn known_settings(resolv_conf: &NameFile) -> String {
    let is_known = |option: &&str| {
        *option == "edns0" || matches!(option.split_once(':'), Some(("ndots" | "timeout" | "attempts", _)))
    };
    let known = |words: Vec<&str>| match &words[..] {
        [key @ ("nameserver" | "domain"), value, ..] => Some(format!("{key} {value}\n")),
        ["search", domains @ ..] => Some(format!("search {}\n", domains.join(" "))),
        ["options", all @ ..] => {
            Some(all.iter().copied().filter(is_known).map(|one| format!("options {one}\n")).collect())
        }
        _ => None,
    };
    resolv_conf.lines().filter_map(known).collect()
}

fn ask_servers(host: &str) -> Result<Vec<IpAddr>, Error> {
    let settings = NameFile::resolver().map_err(ResolveError::from);
    let (servers, mut options) =
        settings.and_then(|file| parse_resolv_conf(known_settings(&file))).map_err(|error| {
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
    fn settings_that_libc_passes_over_do_no_harm() {
        let file = "nameserver 192.0.2.1 # ours\r\nsearch a.test b.test\nnovel 1\noptions novel ndots:5\n";
        let (servers, options) = parse_resolv_conf(known_settings(&file.into())).unwrap();
        assert_eq!(servers.name_servers()[0].socket_addr.to_string(), "192.0.2.1:53");
        assert_eq!((servers.search().len(), options.ndots), (2, 5));
    }
}
