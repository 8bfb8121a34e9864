//! The harness of the integration tests: it starts the built executable and drives it from outside.
//!
//! Helpers panic with what went wrong instead of returning errors, since every caller is a test.
//!
//! ```no_run
//! let gateway = isoexec_integration::Gateway::start();
//! let session = gateway.session();
//! assert_eq!(session.sh("echo hello"), "hello\n");
//! ```

mod build;
mod events;
mod gateway;
pub mod host;
mod http;
mod image;
mod mounts;
pub mod network;
pub mod process;
mod raw;
mod registry;
mod repository;
mod session;
mod terminal;
mod wait;

pub use build::{Buildah, DebianTask, context};
pub use events::{Event, EventStream, Run};
pub use gateway::{Gateway, GatewayBuilder, TOKEN};
pub use http::{API, Client, Multipart, Reply, Request, TOKEN_HEADER, encode};
pub use image::{Image, digest};
pub use mounts::MountNamespace;
pub use raw::RawConnection;
pub use registry::Registry;
pub use repository::{git, git_repository, snapshot, write_file};
pub use serde_json::{Value, json};
pub use session::{Session, merged, new_id, text};
pub use terminal::Terminal;
pub use wait::{eventually, eventually_some, progress_timeout, short_timeout};
