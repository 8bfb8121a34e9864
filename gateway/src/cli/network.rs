//! The flags that choose a network, and `forward`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use clap::Args;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use isoexec_protocol::{Allowed, Context, Kind, NetworkMode, Result, Uuid, call};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use super::finder::resolve;
use super::output::{Output, printable};
use crate::network::AskedNetwork;
use crate::service::Sessions;

/// Before accepting again, when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct NetworkFlags {
    /// Whose ports to have: shared, private or none
    #[arg(long, value_name = "MODE")]
    network: Option<NetworkMode>,
    /// Reach only these: a name, *.suffix, an address or a CIDR block, with an optional :PORT
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow: Option<Vec<Allowed>>,
}

impl NetworkFlags {
    pub fn resolve(self) -> Result<AskedNetwork> {
        AskedNetwork::new(self.network, self.allow)
    }
}

#[derive(Args)]
pub struct ForwardFlags {
    id: String,
    /// The session's port, and before it the local one if that differs; a local 0 takes any that is free
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (u16, u16),
    /// Where to listen. Whoever can connect there needs no token
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, port) = text.split_once(':').unwrap_or((text, text));
    local
        .parse()
        .ok()
        .zip(port.parse().ok().filter(|&port| port > 0))
        .ok_or("a port is a number from 1 to 65535")
}

/// Serves until the session ends.
pub async fn forward(sessions: &Sessions, flags: ForwardFlags, output: Output) -> Result<()> {
    let ForwardFlags { id, ports: (local, port), address } = flags;
    let session = resolve(sessions, &id).await?;
    let mut watch = sessions.link(session).await?;
    if watch.call(call::status()).await?.spec.shape.network() == NetworkMode::Shared && local == port {
        return Err(Kind::Invalid
            .because(format!("the session shares the Pod's network, so port {port} is its own already")));
    }
    let asked = SocketAddr::new(address, local);
    let listener = TcpListener::bind(asked).await.cannot(format_args!("listen on {asked}"))?;
    let address = listener.local_addr().cannot("find the local port")?;
    output.show(&json!({"address": address, "port": port}), || format!("{address}\n"))?;

    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((client, _)) => connections.push(carry(sessions, session, port, client)),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            },
            Some(carried) = connections.next() => if let Err(failure) = carried {
                eprintln!("isoexec: {}", printable(&failure.message));
            },
            () = watch.disconnected() => return Ok(()),
        }
    }
}

async fn carry(sessions: &Sessions, session: Uuid, port: u16, client: TcpStream) -> Result<()> {
    // A client whose connection leads nowhere is reset, and does not take that for an empty answer.
    rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO)).cannot("take the connection")?;
    let client = client.into_std().cannot("take the connection")?;
    let mut link = sessions.link(session).await?;
    let server = link.connect(port).await?;
    tokio::select! {
        joined = isoexec_supervisor::join_sockets(client.into(), server) => joined.cannot("join the connections"),
        () = link.disconnected() => Ok(()),
    }
}
