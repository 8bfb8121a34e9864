//! Running code in a session.

mod background;
mod durable;
mod ending;
mod images;
mod input;
mod output;
mod queue;
mod state;
mod survival;
