//! Running code in a session.

mod background;
mod differential;
mod durable;
mod ending;
mod images;
mod input;
mod jobs;
mod output;
mod queue;
mod readers;
mod saving;
mod state;
mod survival;
