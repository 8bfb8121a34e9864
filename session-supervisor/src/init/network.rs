//! A network with only loopback.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::fork::Holder;
use crate::mounts::{self, Reach};
use crate::tree;

/// Moves `init`, and so every later shell, into a new network namespace. No process of the session may exist.
pub fn leave() -> io::Result<()> {
    if rustix::thread::capabilities(None)?
        .effective
        .contains(CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW)
    {
        mounts::unshare(UnshareFlags::NEWNET)?;
    } else {
        // A container lacks the capabilities to set a network up, but has them over a namespace that belongs to a user
        // namespace of its making. Only a dumpable child's namespaces can be opened.
        set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        let network =
            Holder::new(libc::CLONE_NEWUSER | libc::CLONE_NEWNET).and_then(|holder| holder.namespace("net"));
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        move_into_link_name_space(network?.as_fd(), Some(LinkNameSpaceType::Network))?;
    }
    // Without these the session is no less isolated, and some kernels lack them.
    let _ = open_to_every_user();
    raise_loopback()
}

/// Lets any uid listen on any port and send pings, as in a Docker container.
fn open_to_every_user() -> io::Result<()> {
    // This copy lacks the mount that makes `/proc/sys` read-only. What it shows is the network of whoever looks.
    let proc = mounts::clone(tree::open_trusted_dir("/proc".as_ref())?, Reach::One)?;
    let set = |name: &str, value: &str| -> io::Result<usize> {
        let setting = tree::open(&proc, format!("sys/net/ipv4/{name}"), OFlags::WRONLY)?;
        Ok(rustix::io::write(setting, value.as_bytes())?)
    };
    set("ip_unprivileged_port_start", "0")?;
    // A container in a user namespace has fewer groups.
    set("ping_group_range", "0 2147483647").or_else(|_| set("ping_group_range", "0 65535")).map(drop)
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
