//! Container images: the store that holds them, their archives, their registries and their builds.
//!
//! This crate knows no HTTP routes and no namespaces. All of it blocks, and none of it trusts an image.

pub mod build;
mod config;
mod digest;
mod layer;
mod name;
pub mod oci;
mod pace;
pub mod registry;
mod snapshot;
mod store;
mod stream;

pub use crate::digest::Digest;
pub use crate::name::{Name, Version};
pub use crate::pace::Pace;
pub use crate::snapshot::Snapshot;
pub use crate::store::{
    Blobs, Held, Image, Limits, Lookup, NameRecord, NewLayer, NewMembers, Origin, Packed, Progress, Pruned,
    Recipe, Store,
};
pub use crate::stream::failure_in;
