//! Creating, describing and ending sessions.

mod accounts;
mod bad_input;
mod bodies;
mod hung_mounts;
mod idle;
mod labels;
mod lifecycle;
mod listing;
mod prepared;
pub mod spares;
