//! The integration tests: one module a topic, all against the built executable.

mod artifacts;
mod checkpoints;
mod files;
mod fixtures;
mod properties;
mod runs;
mod sandbox;
mod sessions;
mod settings;
mod trees;
mod cli;
mod crashes;
mod exhaustion;
mod forwarding;
mod limits;
mod watching;
