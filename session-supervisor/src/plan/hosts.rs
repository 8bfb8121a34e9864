//! The files that give a session's host name, and an address for it.

use std::io;
use std::net::Ipv4Addr;

use isoexec_bwrap::BaseMounts;
use rustix::fs::OFlags;

use crate::tree::{self, Meta, Root};

pub const HOSTS: &str = "/etc/hosts";
pub const HOSTNAME: &str = "/etc/hostname";

/// On loopback, which every network has, and apart from `localhost`, so that it leads back to the name.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);
const LOCALHOST: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost\n";

/// The text of its `/etc/hostname`.
pub fn name() -> String {
    format!("{}\n", BaseMounts::HOSTNAME)
}

/// The text of its `/etc/hosts`.
pub fn addresses(container: &Root) -> io::Result<String> {
    let entries = tree::read_text(container, HOSTS)?.unwrap_or_else(|| LOCALHOST.into());
    // The first entry wins, and the Pod may have another host of this name.
    Ok(format!("{HOST_ADDRESS}\t{}{entries}", name()))
}

/// What the session gets in place of the container's, each as a path and a text.
pub fn files(root: &Root) -> io::Result<Vec<(&'static str, String)>> {
    let is_file = |path| root.follow(path, OFlags::PATH).and_then(Meta::of).is_ok_and(|meta| meta.is_file());
    let mut files = Vec::new();
    // Nothing can be mounted on a link that leads nowhere.
    if is_file(HOSTS) || root.follow(HOSTS, OFlags::PATH | OFlags::NOFOLLOW).is_err() {
        files.push((HOSTS, addresses(root)?));
    }
    files.extend(is_file(HOSTNAME).then(|| (HOSTNAME, name())));
    Ok(files)
}
