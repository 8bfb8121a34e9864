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
mod namespace;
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

use isoexec_protocol::{Allowed, Context, Host, Kind, NetworkMode, Result, Watched};
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::egress::{Egress, Senders};
pub use self::family::Family;
use self::guard::Guard;
use self::namespace::NewNetwork;
pub use self::relay::join_sockets;
pub use self::sockets::stream_socket;
use self::wiring::Wiring;
use crate::init::messages::Call;
use crate::log::OrLog;
use crate::plan::HOST_ADDRESS;
use crate::sandbox::Sandbox;
use crate::threads::Task;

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
    /// The namespace that is to come next, if that has been begun.
    next: RefCell<Option<Task<NewNetwork>>>,
    senders: Senders,
    places_in: Semaphore,
}

impl Network {
    /// One that no sandbox is on yet.
    pub fn new(host: &Host, mode: NetworkMode) -> Self {
        Self {
            mode,
            guard: Rc::new(Guard::new(host.runtime_dir.clone())),
            life: RefCell::default(),
            next: RefCell::default(),
            senders: Senders::default(),
            places_in: Semaphore::new(MAX_CONNECTIONS_IN),
        }
    }

    pub fn mode(&self) -> NetworkMode {
        self.mode
    }

    /// Starts to make the namespace that [`Network::renew`] will need. If that fails, it tries for itself.
    pub fn prepare(&self, sandbox: &Sandbox) {
        if self.mode != NetworkMode::Shared && self.next.borrow().is_none() {
            self.next.replace(NewNetwork::begin(sandbox, self.wiring()).ok());
        }
    }

    fn wiring(&self) -> Option<Wiring> {
        (self.mode == NetworkMode::Private).then(Wiring::like_ours)
    }

    /// Puts the sandbox, in which nothing runs yet, on this network, unless it is there already.
    pub async fn enter(&self, sandbox: &Sandbox) -> Result<()> {
        let is_entered = self.life.borrow().is_some();
        if is_entered { Ok(()) } else { self.renew(sandbox).await }
    }

    /// Ends every connection, and moves a sandbox in which nothing runs to a new network. In the old one, closed
    /// connections would keep their ports for a minute.
    pub async fn renew(&self, sandbox: &Sandbox) -> Result<()> {
        self.close().await;
        let life = CancellationToken::new();
        self.life.replace(Some(life.clone().drop_guard()));
        if self.mode == NetworkMode::Shared {
            return Ok(());
        }
        let NewNetwork { namespace, wiring, sockets } = self.take_next(sandbox).await?;
        sandbox.enter_network(namespace).await?;
        if let Some(wiring) = wiring {
            let egress = Egress::new(self.guard.clone(), self.senders.clone(), &wiring, sockets)
                .cannot("watch the network")?;
            let serve = async { egress.serve().await.or_log("carry the session's connections") };
            tokio::task::spawn_local(life.run_until_cancelled_owned(serve));
        }
        Ok(())
    }

    /// The namespace that was prepared, unless the Pod's name servers or addresses have changed since.
    async fn take_next(&self, sandbox: &Sandbox) -> Result<NewNetwork> {
        let wiring = self.wiring();
        if let Some(task) = self.next.take()
            && let Ok(prepared) = task.result().await
            && prepared.wiring == wiring
        {
            return Ok(prepared);
        }
        NewNetwork::begin(sandbox, wiring)?.result().await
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
        self.limit_to(Some(entries));
        Ok(())
    }

    /// Sets what may be reached; `None` is the default reach.
    pub fn limit_to(&self, entries: Option<Vec<Allowed>>) {
        self.guard.policy.borrow_mut().allow = entries;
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
