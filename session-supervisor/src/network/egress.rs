//! The way out of a private network: what becomes of each packet that the kernel holds for the supervisor.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use isoexec_protocol::Watched;
use rustix::net::{self, SendFlags, sockopt};
use tokio::io::Interest;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::dns::{self, Resolver};
use super::family::{Family, POD_LOOPBACK_ADDRESS};
use super::guard::Guard;
use super::packet::{Flow, Packet};
use super::policy::Refusal;
use super::queue::{Held, Queue};
use super::room::Room;
use super::wiring::Wiring;
use super::{relay, sockets};

const MAX_CONNECTIONS: usize = 1024;
/// How many of those may wait for a host's answer.
const MAX_DIALING: usize = 512;
/// For the session's half of a handshake. It takes no time, unless the client has given up.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Before accepting again, when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Egress {
    guard: Rc<Guard>,
    resolver: Resolver,
    queue: Queue,
    doors: Vec<Door>,
    handshakes: RefCell<HashMap<Flow, Handshake>>,
    places: Semaphore,
    dialing: Room,
    half_closed: Room,
    senders: Senders,
}

/// The supervisor's sockets in the session's network, for one version of IP.
struct Door {
    family: Family,
    listener: Watched,
    raw: OwnedFd,
}

enum Handshake {
    /// The SYN is held until the host has answered.
    Held,
    /// The listener's socket for the connection is awaited here.
    Released(oneshot::Sender<OwnedFd>),
}

/// The connections on which the session has yet to have all its bytes handed to the Pod's kernel.
#[derive(Clone, Default)]
pub struct Senders(watch::Sender<()>);

impl Senders {
    /// Counts one for as long as the result is kept.
    fn enter(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }

    pub async fn are_done(&self) {
        self.0.closed().await;
    }
}

impl Egress {
    /// `sockets` are those that installing `wiring` gave.
    pub fn new(
        guard: Rc<Guard>,
        senders: Senders,
        wiring: &Wiring,
        sockets: Vec<OwnedFd>,
    ) -> io::Result<Rc<Self>> {
        let mut sockets = sockets.into_iter();
        let mut next = || sockets.next().ok_or(io::ErrorKind::InvalidData);
        let queue = Queue::new(next()?)?;
        let door =
            |&family| Ok(Door { family, listener: Watched::new(next()?, Interest::READABLE)?, raw: next()? });
        Ok(Rc::new(Self {
            doors: wiring.families.iter().map(door).collect::<io::Result<_>>()?,
            resolver: Resolver::new(guard.clone()),
            guard,
            queue,
            handshakes: RefCell::default(),
            places: Semaphore::new(MAX_CONNECTIONS),
            dialing: Room::new(MAX_DIALING),
            half_closed: Room::new(MAX_CONNECTIONS),
            senders,
        }))
    }

    /// Every connection ends when this is dropped.
    pub async fn serve(self: Rc<Self>) -> io::Result<()> {
        let mut tasks = JoinSet::new();
        for door in 0..self.doors.len() {
            tasks.spawn_local(self.clone().accept(door));
        }
        loop {
            tokio::select! {
                Some(_) = tasks.join_next() => {}
                next = self.queue.next() => match next? {
                    (_, Packet::Datagram { flow, payload }) => {
                        tasks.spawn_local(self.clone().answer(flow, payload));
                    }
                    (syn, Packet::Syn { flow, sequence }) => if let Some(syn) = self.unless_repeated(syn, flow) {
                        tasks.spawn_local(self.clone().carry(syn, flow, sequence));
                    }
                },
            }
        }
    }

    /// A client sends its SYN again after a second of waiting.
    fn unless_repeated(&self, syn: Held, flow: Flow) -> Option<Held> {
        let mut handshakes = self.handshakes.borrow_mut();
        match handshakes.get(&flow) {
            Some(Handshake::Held) => {}
            Some(Handshake::Released(_)) => syn.release(),
            None => {
                handshakes.insert(flow, Handshake::Held);
                return Some(syn);
            }
        }
        None
    }

    async fn answer(self: Rc<Self>, flow: Flow, query: Vec<u8>) {
        let answer = Box::pin(self.resolver.answer_datagram(flow.to, &query)).await;
        self.inject(flow, answer.and_then(|answer| flow.reply(&answer)));
    }

    async fn carry(self: Rc<Self>, syn: Held, flow: Flow, sequence: u32) {
        let open = async {
            let place = self.take_place(flow.to).await?;
            let outer = match dns::pods_settings_for(flow.to) {
                Some(_) => None,
                None => Some((self.dial(flow.to).await?, self.senders.enter())),
            };
            io::Result::Ok((place, self.complete(syn, flow).await?, outer))
        };
        let opened = open.await;
        self.handshakes.borrow_mut().remove(&flow);
        match opened {
            Ok((_place, inner, Some((outer, sending)))) => self.relay(inner, outer, sending).await,
            Ok((_place, inner, None)) => Box::pin(self.resolver.converse(flow.to, inner)).await,
            // A host that is silent is so for the client too.
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
            Err(_) => self.inject(flow, flow.reset(sequence)),
        }
    }

    /// Once the session has sent all, it may not care for the connection any more, and the host may never close it. So
    /// from then on the connection gives way to a new one.
    async fn relay(&self, inner: OwnedFd, outer: Watched, sending: watch::Receiver<()>) {
        let (sent, all_sent) = oneshot::channel();
        let give_way = async {
            all_sent.await.unwrap_or_default();
            drop(sending);
            self.half_closed.wait_for(std::future::pending::<()>()).await
        };
        tokio::select! {
            () = relay::between(inner, outer, || sent.send(()).unwrap_or_default()) => {}
            _ = give_way => {}
        }
    }

    /// With none free, the connection that the session closed its half of longest ago makes room.
    async fn take_place(&self, to: SocketAddr) -> io::Result<SemaphorePermit<'_>> {
        match self.places.try_acquire() {
            Ok(place) => Ok(place),
            Err(_) if self.half_closed.evict_oldest() => {
                self.places.acquire().await.map_err(io::Error::other)
            }
            Err(_) => Err(self.guard.refuse(to, Refusal::TooMany)),
        }
    }

    /// Connects from the Pod, if the session may.
    async fn dial(&self, to: SocketAddr) -> io::Result<Watched> {
        self.guard.admit(to)?;
        let connect = async |address| {
            let socket = sockets::stream_socket(Family::of(address))?;
            relay::prepare(&socket)?;
            sockets::connect(socket, SocketAddr::new(address, to.port())).await
        };
        let dial = async {
            match to.ip().to_canonical() {
                address if address != POD_LOOPBACK_ADDRESS => connect(address).await,
                _ => match connect(Family::V4.loopback()).await {
                    Err(_) => connect(Family::V6.loopback()).await,
                    connected => connected,
                },
            }
        };
        self.dialing.wait_for(dial).await.ok_or(io::ErrorKind::TimedOut)?
    }

    /// Lets the session's handshake go on, and returns our end of its connection.
    async fn complete(&self, syn: Held, flow: Flow) -> io::Result<OwnedFd> {
        let (sender, accepted) = oneshot::channel();
        self.handshakes.borrow_mut().insert(flow, Handshake::Released(sender));
        syn.release();
        timeout(HANDSHAKE_TIMEOUT, accepted).await?.map_err(io::Error::other)
    }

    async fn accept(self: Rc<Self>, door: usize) {
        let Door { family, listener, .. } = &self.doors[door];
        let accept = |listener: &OwnedFd| Ok(net::accept_with(listener, sockets::FLAGS)?);
        loop {
            match listener.async_io(Interest::READABLE, accept).await {
                Ok(socket) => self.hand_over(socket, *family).unwrap_or_default(),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    /// NAT may have changed the client's port, but any handshake with the same destination serves as well as its own.
    /// A connection that none awaits is reset.
    fn hand_over(&self, socket: OwnedFd, family: Family) -> Option<()> {
        let to: SocketAddr = match family {
            Family::V4 => sockopt::ip_original_dst(&socket).ok()?.into(),
            Family::V6 => sockopt::ipv6_original_dst(&socket).ok()?.into(),
        };
        let mut handshakes = self.handshakes.borrow_mut();
        let mut awaited = handshakes.extract_if(|flow, handshake| {
            (flow.to.ip(), flow.to.port()) == (to.ip(), to.port())
                && matches!(handshake, Handshake::Released(_))
        });
        match awaited.next()? {
            (_, Handshake::Released(waiter)) => waiter.send(socket).ok(),
            (_, Handshake::Held) => None,
        }
    }

    /// Sends a packet to where `flow` came from.
    fn inject(&self, flow: Flow, packet: Option<Vec<u8>>) {
        let door = self.doors.iter().find(|door| door.family == Family::of(flow.from.ip()));
        if let Some((door, packet)) = door.zip(packet) {
            // Any packet may be lost, and the client then asks again.
            let _ = net::sendto(&door.raw, &packet, SendFlags::empty(), &SocketAddr::new(flow.from.ip(), 0));
        }
    }
}
