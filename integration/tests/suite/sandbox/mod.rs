//! What a session sees, and what it cannot.

mod chroot;
mod confinement;
mod environment;
mod filter;
mod gvisor;
mod hosts;
mod identity;
mod isolators;
mod masks;
mod mounts;
mod programs;
mod secrets;
mod tenants;
mod tools;
mod worktrees;
