//! A server on loopback that is a plain registry, but for the requests that a test's script answers.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use isoexec_integration::{Image, Value, digest, json};
use percent_encoding::percent_decode_str;

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

/// A request that has come.
#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and the query, decoded.
    pub target: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    /// How many with the same method and target came before it.
    pub repeats: usize,
}

impl Request {
    /// Empty if it has none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn is_for(&self, part: &str) -> bool {
        self.target.contains(part)
    }
}

/// What to send back.
#[derive(Clone, Default)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// The connection closes after this much of the body.
    pub cut_at: Option<usize>,
    /// The port on loopback that the connection is joined to afterwards.
    pub tunnel: Option<u16>,
}

impl Answer {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }

    pub fn json(body: Value) -> Self {
        Self::new(200, body.to_string())
    }

    /// An error in the form of the distribution specification.
    pub fn error(status: u16, message: &str) -> Self {
        Self::new(status, json!({"errors": [{"code": "UNKNOWN", "message": message}]}).to_string())
    }

    pub fn redirect(location: impl Into<String>) -> Self {
        Self::new(307, "elsewhere").header("Location", location)
    }

    /// A proxy's consent to `CONNECT`.
    pub fn tunnel_to(port: u16) -> Self {
        Self { tunnel: Some(port), ..Self::new(200, "") }
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn cut_at(self, length: usize) -> Self {
        Self { cut_at: Some(length), ..self }
    }
}

/// It is given each request, and the answer that a plain registry would give.
type Script = dyn Fn(&Request, Answer) -> Answer + Send + Sync;

#[derive(Default)]
struct State {
    /// Manifests and blobs by their tags and digests, whatever the repository.
    content: BTreeMap<String, Vec<u8>>,
    requests: Vec<Request>,
    script: Option<Arc<Script>>,
}

/// Dropping it closes its port.
pub struct Scripted {
    listener: TcpListener,
    state: Arc<Mutex<State>>,
}

impl Scripted {
    pub fn empty() -> Self {
        let server =
            Self { listener: TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), state: Arc::default() };
        let listener = server.listener.try_clone().unwrap();
        let state = server.state.clone();
        thread::spawn(move || {
            while let Ok((stream, _)) = listener.accept() {
                let state = state.clone();
                thread::spawn(move || serve(&stream, &state));
            }
        });
        server
    }

    /// One that has `image` under the tag `1`.
    pub fn with(image: &Image) -> Self {
        let server = Self::empty();
        let (manifest, blobs) = image.blobs();
        server.state.lock().unwrap().content.extend(blobs);
        server.put("1", manifest);
        server
    }

    /// Serves a manifest or an index by `tag` and by its digest, which is returned.
    pub fn put(&self, tag: &str, document: Vec<u8>) -> String {
        let digest = digest(&document);
        self.state
            .lock()
            .unwrap()
            .content
            .extend([(tag.into(), document.clone()), (digest.clone(), document)]);
        digest
    }

    /// What it has under a tag or a digest.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.state.lock().unwrap().content.get(key).cloned()
    }

    /// Replaces the script, and forgets the requests so far.
    pub fn script(&self, script: impl Fn(&Request, Answer) -> Answer + Send + Sync + 'static) {
        let mut state = self.state.lock().unwrap();
        state.script = Some(Arc::new(script));
        state.requests.clear();
    }

    /// The requests whose target holds `part`.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        self.state.lock().unwrap().requests.iter().filter(|request| request.is_for(part)).cloned().collect()
    }

    pub fn port(&self) -> u16 {
        self.listener.local_addr().unwrap().port()
    }

    pub fn host(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.host())
    }

    /// The name of the image that it was started with.
    pub fn name(&self) -> String {
        format!("{}/team/app:1", self.host())
    }
}

impl Drop for Scripted {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

/// Answers one request, and closes the connection.
fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    if reader.fill_buf()?.first().is_none_or(|byte| *byte == HANDSHAKE) {
        return stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    }
    let mut request = read_request(&mut reader)?;
    let (plain, script) = {
        let mut state = state.lock().unwrap();
        let is_same = |other: &&Request| other.method == request.method && other.target == request.target;
        request.repeats = state.requests.iter().filter(is_same).count();
        state.requests.push(request.clone());
        (plain_answer(&request, &state.content), state.script.clone())
    };
    let answer = match script {
        Some(script) => script(&request, plain),
        None => plain,
    };
    if request.method == "PUT" && answer.status == 201 {
        state.lock().unwrap().content.insert(key(&request).into(), request.body.clone());
    }
    let headers: String = answer.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let length = answer.body.len();
    let head = format!(
        "HTTP/1.1 {} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n",
        answer.status
    );
    stream.write_all(head.as_bytes())?;
    if request.method != "HEAD" {
        stream.write_all(&answer.body[..answer.cut_at.unwrap_or(length).min(length)])?;
    }
    if let Some(port) = answer.tunnel {
        let other = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        let pass = |mut from: &TcpStream, mut to: &TcpStream| {
            let _ = io::copy(&mut from, &mut to);
            let _ = to.shutdown(Shutdown::Write);
        };
        thread::scope(|scope| {
            scope.spawn(|| pass(stream, &other));
            pass(&other, stream);
        });
    }
    Ok(())
}

fn read_request(reader: &mut BufReader<&TcpStream>) -> io::Result<Request> {
    let head: Vec<_> = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = head[0].split(' ').map(|word| percent_decode_str(word).decode_utf8_lossy().into_owned());
    let headers = head[1..].iter().filter_map(|line| line.split_once(": "));
    let mut request = Request {
        method: words.next().unwrap(),
        target: words.next().unwrap(),
        headers: headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect(),
        body: Vec::new(),
        repeats: 0,
    };
    reader.take(request.header("content-length").parse().unwrap_or(0)).read_to_end(&mut request.body)?;
    Ok(request)
}

/// The tag or digest that a request is about.
fn key(request: &Request) -> &str {
    match request.target.split_once("digest=") {
        Some((_, digest)) => digest,
        None => request.target.split('?').next().unwrap().rsplit('/').next().unwrap(),
    }
}

fn plain_answer(request: &Request, content: &BTreeMap<String, Vec<u8>>) -> Answer {
    let start = request
        .header("range")
        .strip_prefix("bytes=")
        .map(|rest| rest.trim_end_matches('-').parse().unwrap());
    match (&*request.method, content.get(key(request)), start) {
        ("POST", ..) => Answer::new(202, "").header("Location", "/upload?state=a%3Db"),
        ("PUT", ..) => Answer::new(201, ""),
        (_, None, _) => Answer::error(404, "unknown to this registry"),
        (_, Some(whole), None) => Answer::new(200, &whole[..]).header("Docker-Content-Digest", digest(whole)),
        (_, Some(whole), Some::<usize>(start)) => Answer::new(206, &whole[start..])
            .header("Content-Range", format!("bytes {start}-{}/{}", whole.len() - 1, whole.len())),
    }
}
