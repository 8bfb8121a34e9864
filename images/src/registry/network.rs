//! One HTTP request with its redirects, and the rules on where it and its secrets may go.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use isoexec_protocol::{Failure, Kind, Result};
use ureq::http::{self, Method, Response};
use ureq::unversioned::transport::{ConnectProxyConnector, Connector, TcpConnector};
use ureq::{Agent, AsSendBody, Body, Error, Proxy, SendBody, Timeout};
use url::Url;

use super::hosts::{Hosts, authority};
use super::reply::{Reply, printable};
use super::resolver::Resolver;
use super::retry::Fault;
use super::tls::TlsConnector;
use super::{Settings, proxy};

/// It covers the proxy's tunnel and the TLS handshake too.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a connection may carry nothing. A transfer that keeps moving has no limit.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// A registry answers an upload only when it has hashed the blob and moved it into place.
const UPLOAD_REPLY_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_REDIRECTS: usize = 10;

/// A request that can be sent more than once.
pub struct Request<'a> {
    method: Method,
    pub url: Url,
    headers: Vec<(&'static str, String)>,
    content: Content<'a>,
}

/// The body of a request.
pub enum Content<'a> {
    None,
    Bytes(&'a [u8]),
    /// A form that goes to the request's own origin alone.
    Secret(&'a str),
    /// A length, and a way to read that much from the start.
    Stream(u64, &'a dyn Fn() -> Box<dyn Read + 'a>),
}

impl<'a> Request<'a> {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: Vec::new(), content: Content::None }
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn content(self, media_type: &str, content: Content<'a>) -> Self {
        Self { content, ..self.header("content-type", media_type) }
    }
}

/// The connections to one registry, and to the hosts that it sends us to.
pub struct Network {
    agent: Agent,
    plain_hosts: Hosts,
    /// A registry that has answered once is worth waiting for. One that has not is more likely misspelt.
    has_answered: AtomicBool,
}

impl Network {
    pub fn new(settings: &Settings) -> Result<Self> {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("isoexec/", env!("CARGO_PKG_VERSION")))
            .max_idle_connections_per_host(8)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_write(Some(SILENCE_TIMEOUT))
            .build();
        let connector = proxy::ForwardingConnector
            .chain(ConnectProxyConnector::default())
            .chain(TcpConnector::default())
            .chain(TlsConnector::new(&settings.authorities)?);
        Ok(Self {
            agent: Agent::with_parts(config, connector, Resolver),
            plain_hosts: Hosts::insecure(&settings.insecure)?,
            has_answered: AtomicBool::new(false),
        })
    }

    /// Where the API of the registry `host` is. It is by plain HTTP only if that is allowed and the host speaks no
    /// TLS: a certificate that is refused is no reason to do without.
    pub fn locate(&self, host: &str) -> Result<Url> {
        let [secure, plain] = ["https", "http"].map(|scheme| {
            Url::parse(&format!("{scheme}://{host}/v2/"))
                .map_err(|error| Kind::Invalid.because(format!("{host} is not a host: {error}")))
        });
        let (secure, plain) = (secure?, plain?);
        if !self.plain_hosts.contains(&plain) {
            return Ok(secure);
        }
        let probe = Request::new(Method::GET, secure.clone());
        match self.exchange(&probe, &secure, None, proxy::for_url(&secure)?) {
            Ok(_) | Err(Error::Other(_)) => Ok(secure),
            Err(_) => Ok(plain),
        }
    }

    /// Sends `request` once and follows its redirects. `authorization` goes to the request's own origin alone.
    pub fn send(&self, request: &Request, authorization: Option<&str>) -> Result<Reply, Fault> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let is_own_origin = url.origin() == request.url.origin();
            if !is_own_origin && matches!(request.content, Content::Secret(_)) {
                return Err(misdirected(&request.url, &url, "which is not to see the login").into());
            }
            let proxy = proxy::for_url(&url)?;
            let response = self
                .exchange(request, &url, authorization.filter(|_| is_own_origin), proxy.clone())
                .map_err(|error| self.fault(error, &url, proxy))?;
            self.has_answered.store(true, Ordering::Relaxed);
            let reply = Reply::new(url, response);
            // The older redirects would turn any other method into a GET.
            let is_redirect = match reply.status() {
                301..=303 => matches!(request.method, Method::GET | Method::HEAD),
                status => matches!(status, 307 | 308),
            };
            if !is_redirect {
                return Ok(reply);
            }
            url = self.location(&reply)?;
            reply.discard();
        }
        let host = authority(&request.url);
        Err(Kind::Registry.because(format!("{host} redirects more than {MAX_REDIRECTS} times")).into())
    }

    /// Where the `Location` header of `reply` points, if we may go there.
    pub fn location(&self, reply: &Reply) -> Result<Url> {
        let location = reply.header("location").ok_or_else(|| reply.failure("answered with no Location"))?;
        self.follow(reply.url(), location)
    }

    /// The URL that the server at `from` means by `reference`, if we may go there.
    pub fn follow(&self, from: &Url, reference: &str) -> Result<Url> {
        let to = from.join(reference).map_err(|error| {
            Kind::Registry.because(format!("{} points to a malformed URL: {error}", authority(from)))
        })?;
        match (from.scheme(), to.scheme()) {
            (_, "https") => Ok(to),
            ("http", "http") if self.plain_hosts.contains(&to) => Ok(to),
            ("http", "http") => Err(misdirected(from, &to, "by plain HTTP, which needs --insecure-registry")),
            _ => Err(misdirected(from, &to, "without HTTPS")),
        }
    }

    fn exchange(
        &self,
        request: &Request,
        url: &Url,
        authorization: Option<&str>,
        proxy: Option<Proxy>,
    ) -> Result<Response<Body>, Error> {
        let mut head = http::Request::builder().method(&request.method).uri(url.as_str());
        for (name, value) in &request.headers {
            head = head.header(*name, value);
        }
        if let Some(authorization) = authorization {
            head = head.header("authorization", authorization);
        }
        match request.content {
            Content::None => self.run(head.body(())?, proxy, SILENCE_TIMEOUT),
            Content::Bytes(bytes) => self.run(head.body(bytes)?, proxy, SILENCE_TIMEOUT),
            Content::Secret(form) => self.run(head.body(form)?, proxy, SILENCE_TIMEOUT),
            Content::Stream(length, open) => {
                let head = head.header("content-length", length);
                self.run(head.body(SendBody::from_reader(&mut open()))?, proxy, UPLOAD_REPLY_TIMEOUT)
            }
        }
    }

    fn run(
        &self,
        request: http::Request<impl AsSendBody>,
        proxy: Option<Proxy>,
        silence: Duration,
    ) -> Result<Response<Body>, Error> {
        let request = self.agent.configure_request(request).proxy(proxy);
        self.agent.run(request.timeout_recv_response(Some(silence)).timeout_per_read(Some(silence)).build())
    }

    fn fault(&self, error: Error, url: &Url, proxy: Option<Proxy>) -> Fault {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
        // A body that could not be read is our own failure.
        if let Error::Io(error) = &error
            && let Some(failure) = error.get_ref().and_then(|cause| cause.downcast_ref::<Failure>())
        {
            return failure.clone().into();
        }
        let may_pass = match &error {
            Error::Io(error)
                if matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable) =>
            {
                self.has_answered.load(Ordering::Relaxed)
            }
            Error::Timeout(Timeout::Connect) | Error::ConnectProxyFailed(_) => {
                self.has_answered.load(Ordering::Relaxed)
            }
            Error::Io(_) | Error::Timeout(_) => true,
            _ => false,
        };
        let route = proxy.map(|proxy| format!(" through the proxy {}:{}", proxy.host(), proxy.port()));
        let message = format!(
            "the request to {}{} failed: {}",
            authority(url),
            route.unwrap_or_default(),
            describe(error)
        );
        let failure = Kind::Registry.because(message);
        if may_pass { Fault::Passing(failure, None) } else { Fault::Lasting(failure) }
    }
}

fn misdirected(from: &Url, to: &Url, objection: &str) -> Failure {
    Kind::Registry.because(format!("{} points to {}, {objection}", authority(from), authority(to)))
}

/// What went wrong on a connection, in a user's words.
pub fn describe(error: Error) -> String {
    let text = match error {
        Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            "the connection was closed".into()
        }
        Error::Io(error) => error.to_string(),
        Error::Other(cause) => cause.to_string(),
        Error::Timeout(Timeout::Connect) => format!("no connection within {} s", CONNECT_TIMEOUT.as_secs()),
        Error::Timeout(_) => "the connection fell silent".into(),
        Error::TlsRequired => "it does not speak TLS, and plain HTTP needs --insecure-registry".into(),
        other => other.to_string(),
    };
    // A certificate's names, for one, are the server's own text.
    printable(&text, &[])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_for_listed_hosts_and_never_follows_https() {
        let network =
            Network::new(&Settings { insecure: vec!["open.test".into()], ..Settings::default() }).unwrap();
        for (from, reference, expected) in [
            ("https://a.test/v2/a/b", "../c?d", Some("https://a.test/v2/c?d")),
            ("https://a.test/v2/", "//b.test/c", Some("https://b.test/c")),
            ("http://open.test/", "https://a.test/", Some("https://a.test/")),
            ("http://open.test/", "http://localhost:1/", Some("http://localhost:1/")),
            ("http://open.test/", "http://a.test/?signature=c", None),
            ("https://open.test/", "http://open.test/?signature=c", None),
            ("https://a.test/", "http://localhost/", None),
            ("https://a.test/", "file:///etc/passwd", None),
        ] {
            let outcome = network.follow(&from.parse().unwrap(), reference);
            assert_eq!(outcome.as_ref().ok().map(Url::as_str), expected, "{reference}");
            assert!(!format!("{outcome:?}").contains("signature"));
        }
    }
}
