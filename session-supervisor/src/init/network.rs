//! A network with only loopback.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use isoexec_protocol::{Context, Result};
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::fork::Holder;
use crate::mounts::{self, Reach};
use crate::network::Wiring;
use crate::tree;

/// Moves `init`, and so every later shell, into a new network, and returns the sockets of its `wiring`. No process of
/// the session may exist.
pub fn leave(wiring: Option<Wiring>) -> Result<Vec<OwnedFd>> {
    unshare().and_then(|()| raise_loopback()).cannot("make a network namespace")?;
    let settings = Settings::open();
    // Without these the session is no less isolated, and some kernels lack them.
    let _ = settings.as_ref().map(Settings::open_to_every_user);
    let Some(wiring) = wiring else { return Ok(Vec::new()) };
    let sockets = wiring.install()?;
    settings.and_then(|settings| settings.track_patiently()).cannot("set up connection tracking")?;
    Ok(sockets)
}

fn unshare() -> io::Result<()> {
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
    Ok(())
}

/// `/proc`, without the mount that makes `/proc/sys` read-only. What it shows is the network of whoever looks.
struct Settings(OwnedFd);

impl Settings {
    fn open() -> io::Result<Self> {
        mounts::clone(tree::open_trusted_dir("/proc".as_ref())?, Reach::One).map(Self)
    }

    fn set(&self, name: &str, value: &str) -> io::Result<()> {
        let setting = tree::open(&self.0, format!("sys/net/{name}"), OFlags::WRONLY)?;
        Ok(rustix::io::write(setting, value.as_bytes()).map(drop)?)
    }

    /// Lets any uid listen on any port and send pings, as in a Docker container.
    fn open_to_every_user(&self) -> io::Result<()> {
        self.set("ipv4/ip_unprivileged_port_start", "0")?;
        // A container in a user namespace has fewer groups.
        self.set("ipv4/ping_group_range", "0 2147483647")
            .or_else(|_| self.set("ipv4/ping_group_range", "0 65535"))
    }

    /// A packet that NAT has lost track of resets its connection. By default that is one outside the window, or any after
    /// a minute's silence on a half-closed connection. The relay's probes come at least every two minutes.
    fn track_patiently(&self) -> io::Result<()> {
        [("be_liberal", "1"), ("timeout_fin_wait", "600"), ("timeout_close_wait", "600")]
            .into_iter()
            .try_for_each(|(name, value)| self.set(&format!("netfilter/nf_conntrack_tcp_{name}"), value))
    }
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
