//! What the gateway and its supervisors say to each other, and what they leave on disk.
//!
//! A connection is a Unix stream socket. The supervisor opens with its version, the client answers with
//! the version that it will speak, and then one [`Request`] at a time is answered by [`Reply`]s. Closing
//! the connection cancels the request.
//!
//! bincode does not describe itself, and after an upgrade a new gateway meets old supervisors. So within a
//! released [`VERSION`] no type here may change shape; `tests/golden.rs` pins the bytes.

mod channel;
mod failure;
mod frame;
mod host;
mod messages;
mod path;
mod record;
mod spec;
mod time;

pub use channel::{AsyncChannel, Channel, ChannelError, VERSION, is_pending, watch};
pub use failure::{Context, Failure, Kind, Result};
pub use frame::{Decoder, Frame, MAX_FRAME_BYTES, encode};
pub use host::{Host, IsolatorKind, RuntimeDir};
pub use messages::*;
pub use path::BytePath;
pub use record::{Ledger, Record, RecordedWorkspace, Records};
pub use spec::*;
pub use time::Time;
pub use uuid::Uuid;

/// A random id. Asks the kernel directly: in a static executable, the usual way needs `/dev/urandom` and a descriptor.
pub fn new_id() -> Uuid {
    let mut bytes = [0; 16];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .expect("the kernel has randomness");
    uuid::Builder::from_random_bytes(bytes).into_uuid()
}
