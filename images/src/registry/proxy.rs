//! The proxy that the environment asks for.

use isoexec_protocol::{Kind, Result};
use ureq::{Proxy, ProxyProtocol};
use url::Url;

use super::hosts::Hosts;

fn variable(name: &str) -> Option<String> {
    let values = [name, &name.to_lowercase()].map(std::env::var);
    values.into_iter().flatten().find(|value| !value.trim().is_empty())
}

/// The proxy through which `url` is to be reached, if any.
pub fn for_url(url: &Url) -> Result<Option<Proxy>> {
    let name = if url.scheme() == "https" { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let is_exempt = Hosts::no_proxy(&variable("NO_PROXY").unwrap_or_default()).contains(url);
    let Some(value) = variable(name).filter(|_| !is_exempt) else { return Ok(None) };
    match Proxy::new(value.trim()) {
        Ok(proxy) if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) => {
            Ok(Some(proxy))
        }
        // The value is not repeated, since it may hold a password.
        _ => Err(Kind::Registry.because(format!("{name} is not the URL of an HTTP or HTTPS proxy"))),
    }
}
