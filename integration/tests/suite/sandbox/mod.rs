//! What a session sees, and what it cannot.

mod confinement;
mod environment;
mod gvisor;
mod identity;
mod isolators;
mod masks;
mod mounts;
mod secrets;
mod tenants;
mod tools;
