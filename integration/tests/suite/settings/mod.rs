//! The gateway's settings, and what it finds out about its host.

mod auth;
mod capabilities;
mod sources;
