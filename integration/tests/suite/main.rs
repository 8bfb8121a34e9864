//! The integration tests: one module a topic, all against the built executable.

mod artifacts;
mod builds;
mod checkpoints;
mod cleanup_failures;
mod cli;
mod crashes;
mod disk;
mod exhaustion;
mod files;
mod fixtures;
mod floods;
mod forwarding;
mod images;
mod limits;
mod network;
mod pod;
mod properties;
mod roots;
mod runs;
mod sandbox;
mod sessions;
mod settings;
mod snapshots;
mod trees;
mod upgrade;
mod watching;
