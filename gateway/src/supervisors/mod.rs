//! Starting supervisors, finding them and talking to them. Each module uses only those before it in this order:
//! `process`, `peer`, `link`, `starter`, `launcher`, `spares`, `retention`, `table`.

mod launcher;
mod link;
mod peer;
mod process;
mod retention;
mod spares;
mod starter;
mod table;

pub use self::launcher::{Launched, Launcher};
pub use self::link::Link;
pub use self::peer::Peer;
pub use self::process::Process;
pub use self::retention::load_record;
pub use self::starter::Starter;
pub use self::table::{Seen, Table};
