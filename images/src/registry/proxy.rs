//! The proxy that the environment asks for, and plain HTTP through it.

use base64::prelude::{BASE64_STANDARD, Engine};
use isoexec_protocol::{Kind, Result};
use ureq::config::Config;
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};
use ureq::{Error, Proxy, ProxyProtocol};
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

/// Hands requests for `http` URLs to the proxy to forward. ureq would ask for a tunnel, which proxies commonly grant
/// to port 443 alone.
#[derive(Debug)]
pub struct ForwardingConnector;

impl Connector for ForwardingConnector {
    type Out = Forwarding;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Forwarding>, Error> {
        let Some(proxy) = details.config.proxy().filter(|_| !details.needs_tls()) else { return Ok(None) };
        let direct = Config::builder().proxy(None).build();
        let connection = (details.run_connector)(&ConnectionDetails {
            uri: proxy.uri(),
            addrs: details.resolver.resolve(proxy.uri(), &direct, details.timeout)?,
            config: &direct,
            current_time: details.current_time.clone(),
            run_connector: details.run_connector.clone(),
            register_shutdown: details.register_shutdown.clone(),
            ..*details
        })?;
        let login_header = proxy.username().map(|username| {
            let pair = format!("{username}:{}", proxy.password().unwrap_or_default());
            format!("proxy-authorization: Basic {}\r\n", BASE64_STANDARD.encode(pair))
        });
        Ok(Some(Forwarding {
            connection,
            origin: details
                .uri
                .authority()
                .map(|authority| format!("http://{authority}"))
                .unwrap_or_default(),
            login_header: login_header.unwrap_or_default(),
            is_between_requests: true,
        }))
    }
}

/// A connection to a proxy, on which each request names its whole URL.
#[derive(Debug)]
pub struct Forwarding {
    connection: Box<dyn Transport>,
    origin: String,
    login_header: String,
    is_between_requests: bool,
}

impl Transport for Forwarding {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.connection.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        if !std::mem::take(&mut self.is_between_requests) {
            return self.connection.transmit_output(amount, timeout);
        }
        // ureq sends the head of a request by itself, before any of its body.
        let head = String::from_utf8_lossy(&self.connection.buffers().output()[..amount])
            .replacen(' ', &format!(" {}", self.origin), 1)
            .replacen("\r\n", &format!("\r\n{}", self.login_header), 1);
        for part in head.as_bytes().chunks(self.connection.buffers().output().len()) {
            self.connection.buffers().output()[..part.len()].copy_from_slice(part);
            self.connection.transmit_output(part.len(), timeout)?;
        }
        Ok(())
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.is_between_requests = true;
        self.connection.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.connection.is_open()
    }
}
