//! A network with only loopback.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{AddressFamily, SocketType};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::fork::Holder;

/// Moves `init`, and so every later shell, into a new network namespace. No process of the session may exist.
pub fn leave() -> io::Result<()> {
    if rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN) {
        crate::mounts::unshare(UnshareFlags::NEWNET)?;
    } else {
        // A container lacks the capability to raise loopback, but has it over a namespace that belongs to a user
        // namespace of its making. Only a dumpable child's namespaces can be opened.
        set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        let network =
            Holder::new(libc::CLONE_NEWUSER | libc::CLONE_NEWNET).and_then(|holder| holder.namespace("net"));
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        move_into_link_name_space(network?.as_fd(), Some(LinkNameSpaceType::Network))?;
    }
    raise_loopback()
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // `struct ifreq`: sixteen bytes of name, then the flags.
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[libc::IFNAMSIZ] = libc::IFF_UP.to_le_bytes()[0];
    // SAFETY: `request` is as large as the structure that this request reads.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, request.as_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
