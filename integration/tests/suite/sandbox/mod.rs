//! What a session sees, and what it cannot.

mod confinement;
mod environment;
mod identity;
mod isolators;
mod mounts;
mod tenants;
mod tools;
