//! What a gateway holds on the machine, to show that it gives all of it back.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use isoexec_integration::{Gateway, GatewayBuilder, host, process, progress_timeout};

/// Counts that must not grow once every session is gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Footprint {
    /// The gateway, its children (zombies too), and whatever else inherited its environment.
    pub processes: usize,
    /// Mounts in the gateway's namespace.
    pub mounts: usize,
    /// The gateway's open descriptors.
    pub descriptors: usize,
    /// Entries in the runtime directory and the upper root, and one level down.
    pub directories: usize,
}

/// Tags the gateway's environment, so that even orphaned processes of its sessions are counted.
pub fn tagged(builder: GatewayBuilder) -> GatewayBuilder {
    let root = builder.root().to_owned();
    builder.env("FOOTPRINT_OF", root)
}

impl Footprint {
    /// Measures a [`tagged`] gateway.
    pub fn of(gateway: &Gateway) -> Self {
        let read = |pid: u32, file: &str| {
            String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
        };
        let tag = format!("FOOTPRINT_OF={}\0", gateway.root().display());
        let supervisors = gateway.supervisors();
        let is_ours = |pid: &u32| {
            process::parent(*pid) == Some(gateway.pid())
                || supervisors.contains(pid)
                || read(*pid, "environ").contains(&tag)
        };
        let entries = [gateway.runtime_dir(), gateway.upper_root()].map(|top| {
            // A commit's stamp rightly lasts as long as its workspace.
            let names = host::entries(&top).into_iter().filter(|name| name != "commits");
            names.map(|name| 1 + host::entries(top.join(name)).len()).sum::<usize>()
        });
        Self {
            processes: host::entries("/proc").iter().flat_map(|name| name.parse()).filter(is_ours).count(),
            mounts: read(gateway.pid(), "mountinfo").lines().count(),
            descriptors: host::entries(format!("/proc/{}/fd", gateway.pid())).len(),
            directories: entries.iter().sum(),
        }
    }

    /// Measures a gateway that has no sessions, once its spares are ready and nothing changes any more.
    pub fn at_rest(gateway: &Gateway, spares: usize) -> Self {
        let mut last = None;
        isoexec_integration::eventually_some("the gateway is at rest", || {
            sleep(progress_timeout() / 150);
            let now = Self::of(gateway);
            // A spare listens once it is ready.
            let ready = host::entries(gateway.runtime_dir().join("sessions")).len();
            let counts = [ready, gateway.supervisors().len()];
            (last.replace(now) == Some(now) && counts == [spares; 2]).then_some(now)
        })
    }

    /// Waits until the gateway is back at this footprint, and returns the last one measured.
    pub fn await_return(self, gateway: &Gateway) -> Self {
        // Long enough for a pool of spares that grew under load to shrink again.
        let deadline = Instant::now() + progress_timeout() * 4;
        loop {
            let now = Self::of(gateway);
            if now == self || Instant::now() > deadline {
                return now;
            }
            sleep(Duration::from_millis(50));
        }
    }
}
