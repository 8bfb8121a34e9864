//! Container images: the store, its routes and commands, and registries.

mod registry;
mod routes;
pub mod store;
