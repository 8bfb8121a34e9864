//! A session's own network, and the ways out of it and into it.
//!
//! Such a network has no device but loopback, so no packet can leave it. In a private one every address leads back
//! inside, where [`rules`] hold each new connection and each DNS query for the supervisor. [`egress`] asks the
//! [`policy`], makes the same connection from the Pod, and only then lets the session's go ahead, so `connect` succeeds
//! or fails as it would in the Pod. From there on [`relay`] moves the bytes.

mod dns;
mod egress;
mod family;
mod guard;
mod netlink;
mod packet;
mod policy;
mod queue;
mod relay;
mod room;
mod routes;
mod rules;
mod sockets;
mod wiring;

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::Duration;

use isoexec_protocol::{Allowed, Context, Host, Kind, NetworkMode, Result, Shape, Watched};
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::egress::{Egress, Senders};
pub use self::family::Family;
use self::guard::Guard;
pub use self::relay::join_sockets;
pub use self::sockets::stream_socket;
pub use self::wiring::Wiring;
use crate::init::messages::Call;
use crate::log::OrLog;
use crate::plan::HOST_ADDRESS;
use crate::sandbox::Sandbox;

const MAX_CONNECTIONS_IN: usize = 1024;
/// On loopback only a server that has stopped accepting takes any time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// For hosts to take the last bytes of a session that ends.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Network {
    mode: NetworkMode,
    guard: Rc<Guard>,
    /// Every connection ends with it. `None` once the network is closed.
    life: RefCell<Option<DropGuard>>,
    senders: Senders,
    places_in: Semaphore,
}

impl Network {
    /// Puts the sandbox, in which nothing runs yet, on the network that `shape` asks for.
    pub async fn enter(host: &Host, shape: &Shape, sandbox: &Sandbox) -> Result<Self> {
        let network = Self {
            mode: shape.network(),
            guard: Rc::new(Guard::new(host.runtime_dir.clone(), shape.allow.clone())),
            life: RefCell::default(),
            senders: Senders::default(),
            places_in: Semaphore::new(MAX_CONNECTIONS_IN),
        };
        network.renew(sandbox).await.map(|()| network)
    }

    /// Ends every connection, and moves a sandbox in which nothing runs to a new network. In the old one, closed
    /// connections would keep their ports for a minute.
    pub async fn renew(&self, sandbox: &Sandbox) -> Result<()> {
        self.close().await;
        let life = CancellationToken::new();
        self.life.replace(Some(life.clone().drop_guard()));
        match self.mode {
            NetworkMode::Shared => {}
            NetworkMode::None => drop(sandbox.call(Call::LeaveNetwork(None)).await?),
            NetworkMode::Private => {
                let wiring = Wiring::like_ours();
                let sockets = sandbox.call_for_fds(Call::LeaveNetwork(Some(wiring.clone()))).await?;
                let egress = Egress::new(self.guard.clone(), self.senders.clone(), &wiring, sockets)
                    .cannot("watch the network")?;
                let serve = async { egress.serve().await.or_log("carry the session's connections") };
                tokio::task::spawn_local(life.run_until_cancelled_owned(serve));
            }
        }
        Ok(())
    }

    /// Ends every connection of a session whose processes are gone. What they had written is first passed on, as a
    /// kernel would.
    pub async fn close(&self) {
        tokio::time::timeout(FLUSH_TIMEOUT, self.senders.are_done()).await.unwrap_or_default();
        self.life.take();
    }

    pub fn allowed(&self) -> Option<Vec<Allowed>> {
        self.guard.policy.borrow().allow.clone()
    }

    pub fn allow(&self, entries: Vec<Allowed>) -> Result<()> {
        if self.mode != NetworkMode::Private {
            return Err(Kind::Conflict.because(format!(
                "allow: only a private network has such a list, and this session's is {}",
                self.mode
            )));
        }
        self.guard.policy.borrow_mut().allow = Some(entries);
        Ok(())
    }

    /// Connects to `port` inside, and lends the socket to `borrower` until that returns or the connections are ended.
    pub async fn lend_connection(
        &self,
        sandbox: &Sandbox,
        port: u16,
        borrower: impl AsyncFnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<()> {
        let too_many = |_| {
            Kind::TooMany.because(format!("{MAX_CONNECTIONS_IN} connections lead into the session already"))
        };
        let _place = self.places_in.try_acquire().map_err(too_many)?;
        let life = self.life.borrow().as_ref().map(|life| life.token().clone());
        let life = life.ok_or_else(|| Kind::Unavailable.because("the session's network is closed"))?;
        let socket = self.connect(sandbox, port).await?;
        let lent = life.run_until_cancelled(borrower(socket.get_ref().as_fd())).await;
        lent.unwrap_or_else(|| {
            // The borrower's copy keeps the socket open. This resets it, so what is cut short does not look complete.
            rustix::net::connect_unspec(socket.get_ref()).or_log("reset a connection into the session");
            Ok(())
        })
    }

    /// Tries each address that a server may have bound.
    async fn connect(&self, sandbox: &Sandbox, port: u16) -> Result<Watched> {
        let mut addresses: Vec<IpAddr> =
            vec![Family::V4.loopback(), Family::V6.loopback(), HOST_ADDRESS.into()];
        if self.mode == NetworkMode::Private {
            addresses.extend([Family::V4.own(), Family::V6.own()]);
        }
        for address in addresses {
            let socket = match sandbox.call_for_fds(Call::Socket(Family::of(address))).await {
                // The kernel may have no IPv6.
                Err(_) if address.is_ipv6() => continue,
                made => {
                    made?.pop().ok_or(io::Error::from(io::ErrorKind::InvalidData)).cannot("get a socket")?
                }
            };
            let connected = sockets::connect(socket, SocketAddr::new(address, port));
            let silent =
                |_| Kind::NoListener.because(format!("port {port} of the session accepts no connection"));
            if let Ok(socket) = tokio::time::timeout(CONNECT_TIMEOUT, connected).await.map_err(silent)? {
                return Ok(socket);
            }
        }
        Err(Kind::NoListener.because(format!("nothing listens on port {port} of the session")))
    }
}
