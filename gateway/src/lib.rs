//! The gateway and the command line. Both only start, find, ask and kill supervisors; all work on a session's
//! files and processes is the supervisor's.

mod api;
mod cli;
mod metrics;
mod probe;
mod serve;
mod settings;
mod supervisors;

pub use crate::cli::main;
