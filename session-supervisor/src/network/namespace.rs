//! Making a network namespace with only loopback. That takes the kernel a millisecond, so a thread does it meanwhile.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use isoexec_protocol::{Context, Result};
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::wiring::Wiring;
use crate::fork::Holder;
use crate::mounts::{self, Reach};
use crate::sandbox::Sandbox;
use crate::threads::{self, Task};
use crate::tree;

/// A network that no process has been in.
pub struct NewNetwork {
    pub namespace: OwnedFd,
    /// `None` if it has no way out.
    pub wiring: Option<Wiring>,
    /// Those that installing the wiring gave.
    pub sockets: Vec<OwnedFd>,
}

impl NewNetwork {
    /// Starts to make one for `sandbox`, whose `/proc` must stay mounted meanwhile.
    pub fn begin(sandbox: &Sandbox, wiring: Option<Wiring>) -> Result<Task<Self>> {
        let mounts = sandbox.mount_namespace.clone();
        let procfs = tree::open_dir(sandbox.root(), "proc").cannot("open the session's /proc")?;
        threads::start(move || {
            let namespace = unshare().cannot("make a network namespace")?;
            raise_loopback().cannot("raise the network's loopback")?;
            let settings = mounts::join(&*mounts).and_then(|()| Settings::open(&procfs));
            // Without these the session is no less isolated, and some kernels lack them.
            let _ = settings.as_ref().map(Settings::open_to_every_user);
            let mut sockets = Vec::new();
            if let Some(wiring) = &wiring {
                sockets = wiring.install()?;
                settings
                    .and_then(|settings| settings.track_patiently())
                    .cannot("set up connection tracking")?;
            }
            Ok(Self { namespace, wiring, sockets })
        })
    }
}

/// Moves the calling thread into a new network, and returns that.
fn unshare() -> io::Result<OwnedFd> {
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    if rustix::thread::capabilities(None)?.effective.contains(needed) {
        mounts::unshare(UnshareFlags::NEWNET)?;
        return Ok(std::fs::File::open("/proc/thread-self/ns/net")?.into());
    }
    // A container lacks the capabilities to set a network up, but has them over a namespace that belongs to a user
    // namespace of its making.
    let namespace = Holder::new(libc::CLONE_NEWUSER | libc::CLONE_NEWNET)?.namespace("net")?;
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
    Ok(namespace)
}

/// `/proc`, without the mount that makes `/proc/sys` read-only. What it shows is the network of whoever looks.
struct Settings(OwnedFd);

impl Settings {
    /// `procfs` is the session's, since a runtime may have locked the container's masks in place. The calling thread
    /// must be in its mount namespace.
    fn open(procfs: &OwnedFd) -> io::Result<Self> {
        mounts::clone(procfs, Reach::One).map(Self)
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
