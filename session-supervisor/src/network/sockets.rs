//! TCP sockets that never block.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use isoexec_protocol::Watched;
use rustix::io::Errno;
use rustix::net::{self, SocketFlags, SocketType, sockopt};
use tokio::io::Interest;

use super::family::Family;

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A socket of the calling thread's network.
pub fn stream_socket(family: Family) -> io::Result<OwnedFd> {
    Ok(net::socket_with(family.domain(), SocketType::STREAM, FLAGS, None)?)
}

pub fn watch(socket: OwnedFd) -> io::Result<Watched> {
    Watched::new(socket, Interest::READABLE | Interest::WRITABLE)
}

pub async fn connect(socket: OwnedFd, to: SocketAddr) -> io::Result<Watched> {
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(errno.into()),
    }
    let socket = watch(socket)?;
    socket.writable().await?.retain_ready();
    // A server may accept, say something and reset, all before this runs. Its words must still get through, and its
    // reset after them, so the error is left where it is if there is anything to read.
    if rustix::io::ioctl_fionread(socket.get_ref())? == 0 {
        sockopt::socket_error(socket.get_ref())??;
    }
    Ok(socket)
}
