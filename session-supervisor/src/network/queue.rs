//! The kernel's queue of packets that wait for the supervisor's verdict.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use isoexec_protocol::Watched;
use rustix::io::Errno;
use tokio::io::Interest;

use super::netlink::{self, Attributes};
use super::packet::Packet;
use crate::log::OrLog;

/// The kinds of message and of attribute, from `linux/netfilter/nfnetlink_queue.h`.
const VERDICT: [u8; 2] = [3, 1];
const CONFIGURE: [u8; 2] = [3, 2];
const CONFIGURE_COMMAND: u16 = 1;
const CONFIGURE_PARAMETERS: u16 = 2;
const PACKET_HEADER: u16 = 1;
const VERDICT_HEADER: u16 = 2;
const PAYLOAD: u16 = 10;
const BIND: u8 = 1;
const COPY_PACKET: u8 = 2;
const NETFILTER_HEADER_BYTES: usize = 4;

/// More than any DNS query has.
const MAX_PACKET_BYTES: u16 = 2048;

/// Makes `socket` the reader of queue 0. The kernel drops what exceeds 1024 packets, and their senders try again.
pub fn bind(socket: &OwnedFd) -> io::Result<()> {
    let parameters = [&u32::from(MAX_PACKET_BYTES).to_be_bytes()[..], &[COPY_PACKET]].concat();
    let settings = Attributes::default()
        .bytes(CONFIGURE_COMMAND, [BIND, 0, 0, 0])
        .bytes(CONFIGURE_PARAMETERS, parameters);
    // The default has room for only a small burst of connections.
    rustix::net::sockopt::set_socket_recv_buffer_size(socket, 1 << 20)?;
    netlink::perform(socket, &settings.netfilter_request(CONFIGURE, 0, 0, 0))
}

pub struct Queue(Rc<Watched>);

/// A packet in the queue. Unless it is released, it is dropped with this.
pub struct Held {
    queue: Rc<Watched>,
    id: [u8; 4],
    verdict: libc::c_int,
}

impl Queue {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self(Rc::new(Watched::new(socket, Interest::READABLE)?)))
    }

    /// The next packet that makes sense.
    pub async fn next(&self) -> io::Result<(Held, Packet)> {
        loop {
            if let Some(next) = self.0.async_io(Interest::READABLE, |socket| self.receive(socket)).await? {
                return Ok(next);
            }
        }
    }

    fn receive(&self, socket: &OwnedFd) -> io::Result<Option<(Held, Packet)>> {
        let mut buffer = [0; 2 * MAX_PACKET_BYTES as usize];
        let message = match netlink::receive(socket, &mut buffer) {
            // The kernel has dropped a packet for want of room, or one that a verdict was given for.
            Err(Errno::NOBUFS | Errno::NOENT) => return Ok(None),
            received => received?,
        };
        let read = || {
            let attributes = message.get(NETFILTER_HEADER_BYTES..)?;
            let id = *netlink::find(attributes, PACKET_HEADER)?.first_chunk()?;
            let held = Held { queue: self.0.clone(), id, verdict: libc::NF_DROP };
            Some((held, Packet::parse(netlink::find(attributes, PAYLOAD)?)?))
        };
        Ok(read())
    }
}

impl Held {
    /// Lets the packet go on its way.
    pub fn release(mut self) {
        self.verdict = libc::NF_ACCEPT;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let verdict =
            Attributes::default().bytes(VERDICT_HEADER, [self.verdict.to_be_bytes(), self.id].concat());
        netlink::send(self.queue.get_ref(), &verdict.netfilter_request(VERDICT, 0, 0, 0))
            .or_log("give a packet its verdict");
    }
}
