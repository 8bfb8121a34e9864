//! Netlink messages, of which this crate needs a handful of kinds: addresses, routes, nftables rules and verdicts.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketType};

use super::sockets::FLAGS;

const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
const ALIGNMENT: usize = 4;
const ERROR: u16 = 2;
const NESTED: u16 = 1 << 15;
const REQUEST: u16 = 1;
/// `NLM_F_CREATE` and `NLM_F_APPEND`.
pub const CREATE: u16 = 0xc00;

/// A socket to the calling thread's network namespace. `None` is the protocol for routes.
pub fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, FLAGS, protocol)?)
}

/// A list of typed values, as it is sent.
#[derive(Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        let length = u16::try_from(value.len() + 4).expect("no attribute of ours is long");
        self.0.extend([&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat());
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    /// In network order, as netfilter takes it.
    pub fn number(self, kind: u16, value: libc::c_int) -> Self {
        self.bytes(kind, value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, [value, "\0"].concat())
    }

    pub fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | NESTED, inner.0)
    }

    /// A request of this `kind`, with these after the fixed `header` that its family has.
    pub fn request(self, kind: u16, flags: u16, header: &[u8]) -> Vec<u8> {
        let length = u32::try_from(HEADER_BYTES + header.len() + self.0.len()).expect("no request is long");
        let flags = flags | REQUEST;
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], header, &self.0]
            .concat()
    }

    /// A request to a subsystem of netfilter, about the `resource` of an address `family`.
    pub fn netfilter_request(
        self,
        [subsystem, kind]: [u8; 2],
        flags: u16,
        family: u8,
        resource: u8,
    ) -> Vec<u8> {
        self.request(u16::from_be_bytes([subsystem, kind]), flags, &[family, 0, 0, resource])
    }
}

/// The value of the attribute of this `kind` in a list that was received.
pub fn find(mut list: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let &[low, high, first, second] = list.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([low, high]));
        let value = list.get(4..length)?;
        if u16::from_ne_bytes([first, second]) == kind {
            return Some(value);
        }
        list = list.get(length.next_multiple_of(ALIGNMENT)..)?;
    }
}

/// Receives a message without waiting, and returns what follows its header. The kernel's refusal is an error.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> rustix::io::Result<&[u8]> {
    let (length, _) = net::recv(socket, &mut *buffer, RecvFlags::empty())?;
    let (header, body) = buffer[..length].split_at_checked(HEADER_BYTES).ok_or(Errno::BADMSG)?;
    match body.first_chunk().map(|code| i32::from_ne_bytes(*code)) {
        Some(code @ -4095..0) if header[4..6] == ERROR.to_ne_bytes() => Err(Errno::from_raw_os_error(-code)),
        _ => Ok(body),
    }
}

pub fn send(socket: impl AsFd, requests: &[u8]) -> io::Result<()> {
    Ok(net::send(socket, requests, SendFlags::empty()).map(drop)?)
}

/// Makes requests that have no answer. The kernel serves them within the call that sends them, so any refusal is
/// there by then.
pub fn perform(socket: impl AsFd, requests: &[u8]) -> io::Result<()> {
    send(&socket, requests)?;
    match receive(&socket, &mut [0; 64]) {
        Ok(_) | Err(Errno::AGAIN) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
