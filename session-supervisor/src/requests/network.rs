//! Changing what a session may reach, and connecting to its ports.

use isoexec_protocol::{Allowed, Reply, Result, Time};

use crate::client::Client;
use crate::log;
use crate::session::Session;

pub fn allow(session: &Session, entries: Vec<Allowed>) -> Result<()> {
    let event = match &entries[..] {
        [] => "network.allow is now empty".into(),
        [only] => format!("network.allow is now {only}"),
        [first, rest @ ..] => format!("network.allow is now {first} and {} more", rest.len()),
    };
    session.restorable()?.network.allow(entries).map(|()| log::event(event))
}

/// Answers with the socket, and returns when the client goes or the connection has been ended. The second answer
/// tells the client of the latter.
pub async fn connect(session: &Session, port: u16, client: &Client) -> Result<()> {
    let live = session.live()?;
    let _busy = session.activity.hold();
    live.network
        .lend_connection(live.sandbox(), port, async |socket| {
            client.channel()?.send_with(&Reply::Done, &[socket]).await?;
            client.closed().await;
            Ok(())
        })
        .await
        .map(|()| session.activity.used(Time::now()))
}
