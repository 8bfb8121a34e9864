//! An HTTP/1.1 client that costs next to nothing, since it shares the CPUs with what it measures.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use isoexec_integration::{API, TOKEN_HEADER, Value, json};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const BUFFER_BYTES: usize = 256 << 10;

/// One connection, kept alive.
pub struct Connection {
    socket: BufReader<TcpStream>,
    token: String,
}

impl Connection {
    pub fn open(address: SocketAddr, token: &str) -> Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Duration::from_secs(120)))?;
        Ok(Self { socket: BufReader::with_capacity(BUFFER_BYTES, socket), token: token.into() })
    }

    /// Sends a request's head and `start` of its body, which has `length` bytes in all.
    pub fn begin(
        &mut self,
        method: &str,
        route: &str,
        kind: &str,
        length: u64,
        start: &[u8],
    ) -> Result<&TcpStream> {
        let head = format!(
            "{method} {API}{route} HTTP/1.1\r\nhost: bench\r\n{TOKEN_HEADER}: {}\r\ncontent-type: {kind}\r\ncontent-length: {length}\r\n\r\n",
            self.token
        );
        self.socket.get_ref().write_all(&[head.as_bytes(), start].concat())?;
        Ok(self.socket.get_ref())
    }

    pub fn send(&mut self, method: &str, route: &str, body: Option<Value>) -> Result<()> {
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        self.begin(method, route, "application/json", body.len() as u64, body.as_bytes()).map(drop)
    }

    /// Reads a reply's body into `sink`, and returns its length. Fails unless the status is 2xx.
    pub fn receive(&mut self, sink: &mut impl Write) -> Result<u64> {
        let (status, mut length) = (self.line()?, None);
        while let Some((name, value)) = self.line()?.split_once(':') {
            if name.eq_ignore_ascii_case("content-length") {
                length = Some(value.trim().parse()?);
            }
        }
        if status.split(' ').nth(1).is_some_and(|code| code.starts_with('2')) {
            return self.body(length, sink);
        }
        let mut error = Vec::new();
        self.body(length, &mut error)?;
        Err(format!("{status}: {}", String::from_utf8_lossy(&error)).into())
    }

    fn body(&mut self, length: Option<u64>, sink: &mut impl Write) -> Result<u64> {
        if let Some(length) = length {
            return pour(&mut (&mut self.socket).take(length), sink);
        }
        let mut total = 0;
        loop {
            let size = u64::from_str_radix(&self.line()?, 16)?;
            total += pour(&mut (&mut self.socket).take(size), sink)?;
            self.line()?;
            if size == 0 {
                return Ok(total);
            }
        }
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        match self.socket.read_line(&mut line)? {
            0 => Err("the server closed the connection".into()),
            _ => Ok(line.trim_end().into()),
        }
    }

    pub fn text(&mut self, method: &str, route: &str, body: Option<Value>) -> Result<String> {
        let mut reply = Vec::new();
        self.send(method, route, body)?;
        self.receive(&mut reply)?;
        Ok(String::from_utf8(reply)?)
    }

    /// Makes a request, and returns only the length of the reply.
    pub fn discard(&mut self, method: &str, route: &str, body: Option<Value>) -> Result<u64> {
        self.send(method, route, body)?;
        self.receive(&mut io::sink())
    }

    pub fn post(&mut self, route: &str, body: Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.text("POST", route, Some(body))?).unwrap_or_default())
    }

    /// Creates a session, and returns its route.
    pub fn create(&mut self, body: Value) -> Result<String> {
        route_of(&self.post("/session", body)?)
    }

    /// Returns the routes of the forks.
    pub fn fork(&mut self, session: &str, body: Value) -> Result<Vec<String>> {
        let reply = self.post(&format!("{session}/fork"), body)?;
        reply["sessions"].as_array().ok_or("the reply has no sessions")?.iter().map(route_of).collect()
    }

    /// Returns the body by which a fork or a rollback names the new checkpoint.
    pub fn checkpoint(&mut self, session: &str) -> Result<Value> {
        let taken = self.post(&format!("{session}/checkpoints"), json!({}))?;
        Ok(json!({"checkpoint_id": taken["checkpoint_id"]}))
    }

    /// Fails unless `code` succeeds.
    pub fn run(&mut self, session: &str, code: &str) -> Result<()> {
        self.run_with(session, json!({"code": code}))
    }

    pub fn run_with(&mut self, session: &str, body: Value) -> Result<()> {
        match self.text("POST", &format!("{session}/run"), Some(body))? {
            events if events.contains("execution_complete") && !events.contains("evalue") => Ok(()),
            events => Err(format!("a run failed: {events}").into()),
        }
    }

    pub fn delete(&mut self, session: &str) -> Result<()> {
        self.discard("DELETE", session, None).map(drop)
    }
}

/// The body that asks for a session with an overlay of `workspace`.
pub fn over(workspace: &Path) -> Value {
    json!({"workspace": {"path": workspace}})
}

/// The same for one on an image.
pub fn on(image: &str) -> Value {
    json!({"image": image})
}

fn route_of(created: &Value) -> Result<String> {
    Ok(format!("/session/{}", created["session_id"].as_str().ok_or("the reply has no session_id")?))
}

/// Copies through the reader's own buffer, as a client that looks at the bytes must.
pub fn pour(from: &mut impl BufRead, to: &mut impl Write) -> Result<u64> {
    let mut total = 0;
    while let bytes @ [_, ..] = from.fill_buf()? {
        let length = bytes.len();
        to.write_all(bytes)?;
        from.consume(length);
        total += length as u64;
    }
    Ok(total)
}
