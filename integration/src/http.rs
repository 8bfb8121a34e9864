//! A blocking HTTP client that keeps its connections.

use std::fmt;
use std::io::{self, Read};
use std::net::SocketAddr;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::Value;
use ureq::http::{HeaderMap, Response};
use ureq::{Agent, Body};

use crate::{EventStream, new_id, progress_timeout};

/// What every route but `/ping` starts with.
pub const API: &str = "/v1/isolated";
/// The header that carries the token.
pub const TOKEN_HEADER: &str = "X-EXECD-ACCESS-TOKEN";

/// Percent-encodes the value of a query parameter.
pub fn encode(value: impl AsRef<[u8]>) -> String {
    percent_encode(value.as_ref(), NON_ALPHANUMERIC).to_string()
}

/// Sends requests to the routes beneath one prefix. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    agent: Agent,
    pub(crate) address: SocketAddr,
    pub(crate) prefix: String,
    pub(crate) token: Option<String>,
}

impl Client {
    /// A client for the routes beneath [`API`].
    pub fn new(address: SocketAddr, token: Option<&str>) -> Self {
        let agent = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(progress_timeout() * 4))
            .build();
        Self { agent: agent.into(), address, prefix: API.into(), token: token.map(str::to_owned) }
    }

    /// The same client with another prefix: `""` reaches `/ping`.
    pub fn at(&self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self.clone() }
    }

    /// The same client with another token, or none.
    pub fn with_token(&self, token: Option<&str>) -> Self {
        Self { token: token.map(str::to_owned), ..self.clone() }
    }

    /// Where the gateway listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts a request for `path`, which follows the prefix and so begins with `/` or `?` or is empty.
    pub fn request(&self, method: &str, path: &str) -> Request {
        Request {
            agent: self.agent.clone(),
            method: method.into(),
            url: format!("http://{}{}{path}", self.address, self.prefix),
            headers: self.token.iter().map(|token| (TOKEN_HEADER.into(), token.clone())).collect(),
            body: None,
        }
    }

    /// Sends a GET.
    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.request("GET", path).send()
    }

    /// Sends a POST with a JSON body.
    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.request("POST", path).json(&body).send()
    }

    /// Sends a DELETE.
    #[track_caller]
    pub fn delete(&self, path: &str) -> Reply {
        self.request("DELETE", path).send()
    }
}

/// A request being put together.
#[must_use]
pub struct Request {
    agent: Agent,
    method: String,
    url: String,
    headers: Vec<(String, String)>,
    body: Option<Vec<u8>>,
}

impl Request {
    /// Adds a query parameter.
    pub fn query(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let separator = if self.url.contains('?') { '&' } else { '?' };
        self.url += &format!("{separator}{name}={}", encode(value));
        self
    }

    /// Adds a header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sets the body.
    pub fn body(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.body = Some(bytes.into());
        self
    }

    /// Sets a JSON body.
    pub fn json(self, body: &Value) -> Self {
        self.header("Content-Type", "application/json").body(body.to_string())
    }

    /// Sets a multipart body.
    pub fn multipart(self, form: &Multipart) -> Self {
        self.header("Content-Type", &form.content_type()).body(form.bytes())
    }

    /// Sends the request and reads the whole reply.
    #[track_caller]
    pub fn send(self) -> Reply {
        self.try_send().expect("the gateway answers")
    }

    /// As [`send`](Self::send), for when the gateway may be gone.
    pub fn try_send(self) -> io::Result<Reply> {
        let (request, response) = self.start()?;
        Reply::read(request, response)
    }

    /// Sends the request, which must be answered with an event stream.
    #[track_caller]
    pub fn events(self) -> EventStream {
        self.try_events().expect("the gateway answers").expect("the reply is an event stream")
    }

    /// As [`events`](Self::events), for when the gateway may be gone or may refuse.
    pub fn try_events(self) -> io::Result<Result<EventStream, Box<Reply>>> {
        let (request, response) = self.start()?;
        if response.status() != 200 {
            return Ok(Err(Box::new(Reply::read(request, response)?)));
        }
        Ok(Ok(EventStream::new(response.into_body().into_reader())))
    }

    fn start(self) -> io::Result<(String, Response<Body>)> {
        let mut head = ureq::http::Request::builder().method(&*self.method).uri(&self.url);
        for (name, value) in &self.headers {
            head = head.header(name, value);
        }
        let response = match self.body.or_else(|| (self.method == "POST").then(Vec::new)) {
            Some(bytes) => self.agent.run(head.body(bytes).expect("a valid request")),
            None => self.agent.run(head.body(()).expect("a valid request")),
        };
        let request = format!("{} {:.300}", self.method, self.url);
        let response = response.map_err(|error| io::Error::other(format!("{request}: {error}")))?;
        Ok((request, response))
    }
}

/// A whole reply.
pub struct Reply {
    /// The status code.
    pub status: u16,
    /// The headers.
    pub headers: HeaderMap,
    /// The body.
    pub bytes: Vec<u8>,
    request: String,
}

impl Reply {
    fn read(request: String, response: Response<Body>) -> io::Result<Self> {
        let (head, body) = response.into_parts();
        let mut bytes = Vec::new();
        body.into_reader().read_to_end(&mut bytes)?;
        Ok(Self { status: head.status.as_u16(), headers: head.headers, bytes, request })
    }

    /// Asserts the status.
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert!(self.status == status, "expected {status}: {self:?}");
        self
    }

    /// Asserts an error's status and code, and returns its message.
    #[track_caller]
    pub fn expect_error(self, status: u16, code: &str) -> String {
        let reply = self.expect(status);
        let body = reply.json();
        assert!(body["code"] == code, "expected {code}: {reply:?}");
        crate::text(&body["message"]).to_owned()
    }

    /// Asserts an error's status and code, and that its message holds `culprit`.
    #[track_caller]
    pub fn expect_error_naming(self, status: u16, code: &str, culprit: &str) {
        let message = self.expect_error(status, code);
        assert!(message.contains(culprit), "the message does not name {culprit:?}: {message}");
    }

    /// The body as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// The body as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    /// A header's value.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} answered {} {:.2000}", self.request, self.status, self.text())
    }
}

/// The body of an upload.
#[must_use]
pub struct Multipart {
    boundary: String,
    parts: Vec<u8>,
}

impl Default for Multipart {
    fn default() -> Self {
        Self { boundary: new_id(), parts: Vec::new() }
    }
}

impl Multipart {
    /// Adds one part.
    pub fn part(mut self, name: &str, content: impl AsRef<[u8]>) -> Self {
        let disposition = format!("Content-Disposition: form-data; name=\"{name}\"; filename=\"{name}\"");
        let head = format!("--{}\r\n{disposition}\r\n\r\n", self.boundary);
        self.parts.extend([head.as_bytes(), content.as_ref(), b"\r\n"].concat());
        self
    }

    /// Adds a `metadata` part and its `file` part.
    pub fn file(self, metadata: Value, content: impl AsRef<[u8]>) -> Self {
        self.part("metadata", metadata.to_string()).part("file", content)
    }

    /// The value of the `Content-Type` header.
    pub fn content_type(&self) -> String {
        format!("multipart/form-data; boundary={}", self.boundary)
    }

    /// The whole body.
    pub fn bytes(&self) -> Vec<u8> {
        [&self.parts[..], format!("--{}--\r\n", self.boundary).as_bytes()].concat()
    }
}
