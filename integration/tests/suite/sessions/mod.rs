//! Creating, describing and ending sessions.

mod bad_input;
mod bodies;
mod foreseen;
mod idle;
mod lifecycle;
mod spares;
