//! Running code in a session.

mod background;
mod bounds;
mod differential;
mod durable;
mod ending;
mod fresh;
mod images;
mod input;
mod jobs;
mod on_images;
mod output;
mod programs;
mod queue;
mod readers;
mod saving;
mod state;
mod survival;
mod terminals;
