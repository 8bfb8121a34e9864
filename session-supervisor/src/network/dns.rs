//! A private session's DNS queries. Those that it may ask go to the server that it chose, unchanged, so it gets the
//! answers that the Pod would.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use isoexec_protocol::{NameFile, POD_LOOPBACK};
use rustix::net::{self, SocketType, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::family::{Family, POD_LOOPBACK_ADDRESS};
use super::guard::Guard;
use super::policy::strip_domain;
use super::room::Room;
use super::sockets;

pub const PORT: u16 = 53;
const MAX_QUERIES: usize = 256;
/// Of one answer.
const MAX_ADDRESSES: usize = 256;
/// For a server's answer, and for a client's next query over TCP.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The Pod's settings, if `server` is one of its own. They are read each time, since a long-lived Pod's may change.
pub fn pods_settings_for(server: SocketAddr) -> Option<NameFile> {
    let settings = (server.port() == PORT).then(|| NameFile::resolver().unwrap_or_default())?;
    settings.servers().contains(&server.ip()).then_some(settings)
}

pub struct Resolver {
    guard: Rc<Guard>,
    queries: Room,
}

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

enum Verdict {
    /// The server gets the query. The addresses that it gives are remembered under these names.
    Ask {
        names: Vec<String>,
    },
    Answer(Message),
}

impl Resolver {
    pub fn new(guard: Rc<Guard>) -> Self {
        Self { guard, queries: Room::new(MAX_QUERIES) }
    }

    /// `None` if there is nothing to say, as when the server is silent.
    pub async fn answer_datagram(&self, server: SocketAddr, query: &[u8]) -> Option<Vec<u8>> {
        self.answer(server, query, Transport::Udp).await
    }

    /// Serves a TCP connection that was meant for one of the Pod's servers.
    pub async fn converse(&self, server: SocketAddr, socket: OwnedFd) {
        // An ordinary close lets the client read the last answer.
        let _ = sockopt::set_socket_linger(&socket, None);
        let Ok(mut client) = TcpStream::from_std(socket.into()) else { return };
        while let Ok(Ok(query)) = timeout(TIMEOUT, read_framed(&mut client)).await
            && let Some(answer) = self.answer(server, &query, Transport::Tcp).await
            && let Ok(Ok(())) = timeout(TIMEOUT, write_framed(&mut client, &answer)).await
        {}
    }

    async fn answer(&self, server: SocketAddr, bytes: &[u8], transport: Transport) -> Option<Vec<u8>> {
        // An answer of ours that a client has had sent to port 53 comes back here, and must end here.
        let query =
            Message::from_vec(bytes).ok().filter(|query| query.message_type() == MessageType::Query)?;
        let names = match self.judge(server, &query) {
            Verdict::Ask { names } => names,
            Verdict::Answer(answer) => return answer.to_vec().ok(),
        };
        match self.queries.wait_for(timeout(TIMEOUT, ask(server, bytes, transport))).await {
            Some(Ok(Ok(answer))) => {
                let mut policy = self.guard.policy.borrow_mut();
                for address in addresses_in(&answer) {
                    names.iter().for_each(|name| policy.note_resolved(name, address));
                }
                Some(answer)
            }
            Some(Ok(Err(_))) => empty_answer(&query, ResponseCode::ServFail).to_vec().ok(),
            Some(Err(Elapsed { .. })) | None => None,
        }
    }

    fn judge(&self, server: SocketAddr, query: &Message) -> Verdict {
        let refused = || Verdict::Answer(empty_answer(query, ResponseCode::Refused));
        let Some(settings) = pods_settings_for(server) else {
            // Any other server is a host like the rest, and what it says opens nothing.
            return self
                .guard
                .admit(server)
                .map_or_else(|_| refused(), |()| Verdict::Ask { names: Vec::new() });
        };
        let ([question], OpCode::Query) = (query.queries(), query.op_code()) else { return refused() };
        // A dot within a label must not pass for one between labels.
        let name = question.name().to_lowercase().to_ascii().replace("\\.", "\\046");
        let names = spellings(name.trim_end_matches('.'), &settings);
        self.own_answer(query, &names).map_or(Verdict::Ask { names }, Verdict::Answer)
    }

    /// The answer to a query that no server is to see.
    fn own_answer(&self, query: &Message, names: &[String]) -> Option<Message> {
        let policy = self.guard.policy.borrow();
        let shortest = names.iter().min_by_key(|name| name.len())?;
        let is_pod_loopback = shortest == POD_LOOPBACK;
        if is_pod_loopback && policy.opens_pod_loopback() {
            let mut answer = empty_answer(query, ResponseCode::NoError);
            for question in query.queries().iter().filter(|question| question.query_type() == RecordType::A) {
                let address = RData::A(POD_LOOPBACK_ADDRESS.into());
                answer.add_answer(Record::from_rdata(question.name().clone(), 0, address));
            }
            return Some(answer);
        } else if !is_pod_loopback && names.iter().any(|name| policy.may_resolve(name)) {
            return None;
        }
        // Many programs look up the names of addresses in passing, and do without.
        if !shortest.ends_with(".arpa") {
            self.guard.refuse_name(shortest);
        }
        Some(empty_answer(query, ResponseCode::NXDomain))
    }
}

/// A name, and each that a client may have made it from by adding a search domain.
fn spellings(name: &str, settings: &NameFile) -> Vec<String> {
    let domains = settings.search_domains();
    let short = domains.iter().filter_map(|domain| strip_domain(name, domain));
    [name].into_iter().chain(short).map(String::from).collect()
}

fn empty_answer(query: &Message, code: ResponseCode) -> Message {
    let mut answer = Message::error_msg(query.id(), query.op_code(), code);
    answer.set_recursion_desired(query.recursion_desired()).set_recursion_available(true);
    answer.add_queries(query.queries().iter().cloned());
    answer
}

/// Whatever aliases led to them.
fn addresses_in(answer: &[u8]) -> Vec<IpAddr> {
    let records = Message::from_vec(answer).map(|mut answer| answer.take_answers()).unwrap_or_default();
    records
        .iter()
        .filter_map(|record| Some(record.data().ip_addr()?.to_canonical()))
        .take(MAX_ADDRESSES)
        .collect()
}

async fn ask(server: SocketAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if let Transport::Tcp = transport {
        let mut stream = TcpStream::connect(server).await?;
        write_framed(&mut stream, query).await?;
        return read_framed(&mut stream).await;
    }
    let address = match server.ip().to_canonical() {
        address if address == POD_LOOPBACK_ADDRESS => Family::V4.loopback(),
        address => address,
    };
    let socket = net::socket_with(Family::of(address).domain(), SocketType::DGRAM, sockets::FLAGS, None)?;
    net::connect(&socket, &SocketAddr::new(address, server.port()))?;
    let socket = UdpSocket::from_std(socket.into())?;
    socket.send(query).await?;
    loop {
        // The buffer is had only once there is something for it.
        socket.peek_sender().await?;
        let mut answer = Vec::with_capacity(u16::MAX.into());
        socket.recv_buf(&mut answer).await?;
        if answer.first_chunk::<2>() == query.first_chunk() {
            return Ok(answer);
        }
    }
}

async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
