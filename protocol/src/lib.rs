//! What the gateway and its supervisors say to each other.
//!
//! A connection is a Unix stream socket. Each end sends a greeting, and then one [`Request`] at a time is answered
//! by [`Reply`]s; [`call`] says by which. Closing the connection cancels the request.
//!
//! After an upgrade a new gateway meets old supervisors, so released messages keep their bytes, which
//! `tests/golden.rs` pins. They grow by appending: a variant at the end of an enum, or a field as `appended.rs`
//! describes. A supervisor refuses a request that it does not know, and no sender asks for its version. Only
//! [`Boot`] and [`Create`] with its answer are free to change, since they pass between two copies of one executable.

mod appended;
pub mod call;
mod channel;
mod failure;
mod frame;
mod host;
mod labels;
mod messages;
mod name_files;
mod network;
mod path;
mod refusals;
mod spec;
mod time;
mod watch;

pub use call::{Answer, Call, Piece};
pub use channel::{AsyncChannel, Channel, ChannelError, VERSION};
pub use failure::{Context, Failure, Kind, Result};
pub use frame::{Decoder, Frame, MAX_FRAME_BYTES, encode};
pub use host::{Host, IsolatorKind, Peers, RuntimeDir, ids_in};
pub use labels::{Labels, Provenance, Selector};
pub use messages::*;
pub use name_files::NameFile;
pub use network::{Allowed, Hosts, NetworkMode, POD_LOOPBACK};
pub use path::BytePath;
pub use refusals::Refused;
pub use spec::*;
pub use time::Time;
pub use uuid::Uuid;
pub use watch::{Watched, is_pending, wait_for};

/// A random id. Asks the kernel directly: in a static executable, the usual way needs `/dev/urandom` and a descriptor.
pub fn new_id() -> Uuid {
    let mut bytes = [0; 16];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .expect("the kernel has randomness");
    uuid::Builder::from_random_bytes(bytes).into_uuid()
}
